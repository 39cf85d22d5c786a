"""Calibrate for `quantplug quantize`: fit a size, estimate each layer's KL divergence, and resume after a kill."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from quantplug import formats
from quantplug.atomic import draft_of
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.reader import Checkpoint
from quantplug.errors import OptionError, as_checkpoint_error, with_layer_name
from quantplug.hf.calibration.kl_estimate import Fisher, estimate_kl, fisher_information
from quantplug.hf.calibration.samples import SELF, read_samples, write_samples
from quantplug.hf.calibration.sequential import Calibrated, batches_of, calibrate, check_calibratable, layers_in_blocks
from quantplug.hf.load import load_model
from quantplug.hf.text import load_tokenizer
from quantplug.quantizers import Recipe, random_weight
from quantplug.quantizers.budget import choose_widths
from quantplug.scheme import ActivationQuant, Code, Scheme, ZeroPoint
from quantplug.version import __version__
from quantplug.weight import QuantWeight

_TRIAL_STRIDE = 3  # The trial that precedes the choice of widths uses one batch in this many.
_TRIAL_LABEL = "Measuring harm"  # It also names the trial's resume files.

# These are the classes that a resume file may hold. Older files name `Fisher` by another module.
_RESUME_TYPES: list[Any] = [
    Calibrated,
    Fisher,
    (Fisher, "quantplug.hf.calibration.harm.Fisher"),
    QuantWeight,
    Scheme,
    Code,
    ZeroPoint,
    ActivationQuant,
]


@dataclass(frozen=True)
class Calibration:
    """The options of a calibrated run."""

    source: str | Path = SELF  # This is "self", or a file of samples.
    size: int | None = None  # This bounds the bytes of the whole output folder.
    seed: int = 0

    def check(self, recipe: Recipe) -> None:
        """Raise for the faults in these options that can be found before the model is downloaded."""
        if self.source != SELF and not os.path.exists(self.source):
            raise OptionError(f"calibration takes '{SELF}' or a file, but there is no {str(self.source)!r}")
        is_fixed_integer = recipe.least_decibels is None and recipe.scheme.code is Code.INTEGER
        if self.size is not None and not is_fixed_integer:
            raise OptionError("a size chooses among integer widths, so it needs a recipe such as int4-g128-sym")


@dataclass(frozen=True)
class LayerPlan:
    """A layer's scheme, and the shapes of its matrices."""

    scheme: Scheme
    shapes: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class _Budget:
    """What `--size` has to share out among the calibrated layers."""

    layer_bytes: dict[str, dict[int, int]]  # This holds each calibrated layer's size at each width.
    fixed_bytes: int  # All else in the folder takes this much.
    free_bytes: int  # The calibrated layers may take this much together.
    uniform_bits: int  # This is the largest width that fits if all the layers get it.


def calibrate_checkpoint(
    folder: Path,
    layers: Mapping[str, LayerPlan],
    format: str,
    other_bytes: int,
    options: Calibration,
    device: torch.device,
    resume_folder: Path,
) -> tuple[dict[str, list[QuantWeight]], dict[str, float]]:
    """Calibrate the layers that are in the model's blocks, and return their weights and their KL estimates by name.

    `other_bytes` is the size of everything in the output folder except `layers`.
    """
    model = load_model(folder, device="cpu")  # Its tensors are mapped from the files.
    check_calibratable(model)
    schemes = {name: layers[name].scheme for name in layers_in_blocks(model, list(layers))}
    tokenizer = load_tokenizer(ModelFiles(folder), model.config)
    samples = None if options.source == SELF else read_samples(Path(options.source), model, tokenizer)

    # Sizing encodes each layer, so it also shows before the long work that the format can hold them all.
    sizer = _LayerSizer(layers, format)
    planned_bytes = {name: sizer.layer_bytes(name, layer.scheme.bits) for name, layer in layers.items()}
    budget = None
    if options.size is not None:
        uncalibrated_bytes = sum(size for name, size in planned_bytes.items() if name not in schemes)
        budget = _plan_budget(schemes, sizer, format, other_bytes + uncalibrated_bytes, options.size)

    run_id = _run_id(folder, samples, options, format, budget, schemes)
    run_step = partial(_run_or_resume, resume_folder / run_id)
    if samples is None:
        samples = run_step("Samples", partial(write_samples, model, tokenizer, device, options.seed))
    fisher = run_step("Fisher", partial(fisher_information, model, schemes, samples, device, options.seed))
    if budget is not None:
        trial_schemes = {name: replace(scheme, bits=budget.uniform_bits) for name, scheme in schemes.items()}
        trial_samples = torch.cat(batches_of(samples)[::_TRIAL_STRIDE])
        trial = calibrate(model, trial_schemes, trial_samples, device, run_step, _TRIAL_LABEL)
        widths = _choose_widths_by_group(trial, estimate_kl(trial, fisher), budget)
        schemes = {name: replace(scheme, bits=widths[name]) for name, scheme in schemes.items()}
    results = calibrate(model, schemes, samples, device, run_step)
    return {name: result.weights for name, result in results.items()}, estimate_kl(results, fisher)


def metadata_bytes(key: str) -> int:
    """Return an upper bound on what one tensor adds to a header, to the index and, as a rule, to the two configs."""
    return 4 * len(key) + 200


class _LayerSizer:
    """A measure of what layers take in one format. It encodes a random weight, once for each scheme and shape."""

    def __init__(self, layers: Mapping[str, LayerPlan], format: str) -> None:
        self._layers = layers
        self._format = format
        self._measured: dict[tuple[Scheme, tuple[int, int]], dict[str, int]] = {}

    def layer_bytes(self, name: str, bits: int) -> int:
        """Return the bytes that a layer adds to the folder at this width."""
        layer = self._layers[name]
        total = 0
        with with_layer_name(name):
            scheme = replace(layer.scheme, bits=bits)
            for shape in layer.shapes:
                for leaf, size in self._tensor_bytes(scheme, shape).items():
                    total += size + metadata_bytes(f"{name}.{leaf}")
        return total

    def _tensor_bytes(self, scheme: Scheme, shape: tuple[int, int]) -> dict[str, int]:
        """Return the size of each tensor that stores one matrix."""
        if (scheme, shape) not in self._measured:
            weight = random_weight(scheme, *shape, torch.float16, torch.device("cpu"))
            tensors, _ = formats.encode(weight, self._format)
            self._measured[scheme, shape] = {leaf: tensor.nbytes for leaf, tensor in tensors.items()}
        return self._measured[scheme, shape]


def _plan_budget(
    schemes: Mapping[str, Scheme], sizer: _LayerSizer, format: str, fixed_bytes: int, size: int
) -> _Budget:
    """Size the calibrated layers at each width of the format, and raise if even the narrowest exceeds `size`."""
    allows_one_bit = all(scheme.zero_point is ZeroPoint.FLOAT for scheme in schemes.values())
    widths = [bits for bits in formats.named(format).widths if bits > 1 or allows_one_bit]
    layer_bytes = {name: {bits: sizer.layer_bytes(name, bits) for bits in widths} for name in schemes}
    totals = {bits: fixed_bytes + sum(by_width[bits] for by_width in layer_bytes.values()) for bits in widths}
    fitting = [bits for bits in widths if totals[bits] <= size]
    if not fitting:
        raise OptionError(
            f"{size:,} bytes cannot be met: with {widths[0]} bits, the model takes {totals[widths[0]]:,}, "
            f"of which {fixed_bytes:,} are outside the quantized blocks"
        )
    return _Budget(layer_bytes, fixed_bytes, free_bytes=size - fixed_bytes, uniform_bits=max(fitting))


def _choose_widths_by_group(
    trial: Mapping[str, Calibrated], kl_estimates: Mapping[str, float], budget: _Budget
) -> dict[str, int]:
    """Return a width for each layer. Layers that share an input get the same width, since vLLM fuses them."""
    group_bytes: dict[str, Counter[int]] = defaultdict(Counter)
    group_kl: dict[str, float] = defaultdict(float)
    for name, result in trial.items():
        group_bytes[result.group].update(budget.layer_bytes[name])
        group_kl[result.group] += kl_estimates[name]
    # Later layers make up for most of a large error, but for little of a small one. So a group counts as its size
    # times the square root of its divergence per byte.
    lasting_kl = {group: (kl * group_bytes[group][budget.uniform_bits]) ** 0.5 for group, kl in group_kl.items()}
    widths = choose_widths(group_bytes, lasting_kl, budget.uniform_bits, budget.free_bytes)
    return {name: widths[result.group] for name, result in trial.items()}


def _run_id(
    folder: Path,
    file_samples: torch.Tensor | None,
    options: Calibration,
    format: str,
    budget: _Budget | None,
    schemes: dict[str, Scheme],
) -> str:
    """Return a digest of all that the results depend on, so that a run resumes only from an identical one."""
    paths = [folder / "config.json", *Checkpoint.in_folder(folder).shards]
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    tokens = None if file_samples is None else file_samples.tolist()
    fixed_bytes = 0 if budget is None else budget.fixed_bytes
    settings = (__version__, files, tokens, options.size, options.seed, format, fixed_bytes, schemes)
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]


def _run_or_resume(folder: Path, step: str, compute: Callable[[], Any]) -> Any:
    """Return a step's result from its file in `folder`, and first compute and store it if there is no such file.

    The result is always mapped from the file, so that finished blocks take no memory.
    """
    path = folder / f"{step}.pt"
    if not path.exists():
        result = compute()
        with draft_of(path) as draft, draft.open("wb") as file:
            torch.save(result, file)
    with as_checkpoint_error(f"cannot resume from {path}; delete it"), torch.serialization.safe_globals(_RESUME_TYPES):
        return torch.load(path, weights_only=True, mmap=True)
