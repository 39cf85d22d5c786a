"""Calibration for `quantplug quantize`: with a size to fit, a report of the harm, and steps that outlive a kill."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from quantplug import formats
from quantplug.atomic import draft_of
from quantplug.checkpoint.reader import Checkpoint
from quantplug.errors import CheckpointError, as_checkpoint_error, with_layer_name
from quantplug.hf.calibration.harm import Fisher, fisher_information, harm_of
from quantplug.hf.calibration.samples import SELF, read_samples, write_samples
from quantplug.hf.calibration.sequential import Calibrated, batches_of, calibrate, check_calibratable, layers_in_blocks
from quantplug.hf.load import load_model
from quantplug.hf.source import load_tokenizer
from quantplug.quantizers import Recipe, random_weight
from quantplug.quantizers.budget import choose_widths
from quantplug.scheme import ActivationQuant, Code, Scheme, ZeroPoint
from quantplug.version import __version__
from quantplug.weight import QuantWeight

_TRIAL_SHARE = 3  # of every so many batches, one measures the harm before the widths are chosen
_STORED_TYPES: list[Any] = [Calibrated, Fisher, QuantWeight, Scheme, Code, ZeroPoint, ActivationQuant]


@dataclass(frozen=True)
class Calibration:
    source: str | Path = SELF  # or a file
    size: int | None = None  # in bytes, of the whole folder
    seed: int = 0

    def check(self, recipe: Recipe) -> None:
        """What can be told before the model is downloaded."""
        if self.source != SELF and not os.path.exists(self.source):
            raise CheckpointError(f"calibration takes '{SELF}' or a file, but there is no {str(self.source)!r}")
        chooses_widths = recipe.least_decibels is not None or recipe.scheme.code is not Code.INTEGER
        if self.size is not None and chooses_widths:
            raise CheckpointError("a size chooses among integer widths, so it needs a recipe such as int4-g128-sym")


@dataclass(frozen=True)
class Layer:
    scheme: Scheme
    shapes: Sequence[tuple[int, int]]  # of its matrices


def calibrate_checkpoint(
    folder: Path,
    layers: Mapping[str, Layer],
    format: str,
    other_bytes: int,
    options: Calibration,
    device: torch.device,
    resume: Path,
) -> tuple[dict[str, list[QuantWeight]], dict[str, float]]:
    """The weights of the layers in blocks, and the harm of each. `other_bytes` is all of the result but `layers`."""
    model = load_model(folder, device="cpu")  # mapped from its files
    check_calibratable(model)
    schemes = {name: layers[name].scheme for name in layers_in_blocks(model, list(layers))}
    tokenizer = load_tokenizer(folder, model.config)
    given = None if options.source == SELF else read_samples(Path(options.source), model, tokenizer)

    # This also shows, before the long work, that the format can hold every layer.
    size_of = partial(_layer_bytes, layers, format, cache(_encoded))
    own_sizes = {name: size_of(name, layer.scheme.bits) for name, layer in layers.items()}
    if options.size is not None:
        other_bytes += sum(size for name, size in own_sizes.items() if name not in schemes)
        widths = [b for b in formats.named(format).widths if b > 1 or _has_float_zeros(schemes)]
        sizes = {name: {bits: size_of(name, bits) for bits in widths} for name in schemes}
        totals = {bits: other_bytes + sum(own[bits] for own in sizes.values()) for bits in widths}
        if not (fitting := [bits for bits in widths if totals[bits] <= options.size]):
            raise CheckpointError(
                f"{options.size:,} bytes cannot be met: with {widths[0]} bits, the model takes {totals[widths[0]]:,}, "
                f"of which {other_bytes:,} are outside the quantized blocks"
            )

    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in _model_files(folder)]
    text = None if given is None else given.tolist()
    settings = __version__, files, text, options.size, options.seed, format, other_bytes * bool(options.size), schemes
    memo = partial(_remembered, resume / hashlib.sha256(repr(settings).encode()).hexdigest()[:16])
    samples = (
        memo("Samples", partial(write_samples, model, tokenizer, device, options.seed)) if given is None else given
    )
    fisher = memo("Fisher", partial(fisher_information, model, schemes, samples, device, options.seed))
    if options.size is not None:
        uniform = {name: replace(scheme, bits=max(fitting)) for name, scheme in schemes.items()}
        trial = calibrate(
            model, uniform, torch.cat(batches_of(samples)[::_TRIAL_SHARE]), device, memo, "Measuring harm"
        )
        chosen = _widths_by_group(trial, harm_of(trial, fisher), sizes, max(fitting), options.size - other_bytes)
        schemes = {name: replace(scheme, bits=chosen[name]) for name, scheme in schemes.items()}
    results = calibrate(model, schemes, samples, device, memo)
    return {name: result.weights for name, result in results.items()}, harm_of(results, fisher)


def listing_bytes(key: str) -> int:
    """No less than a tensor takes in a header, in the index, and as a rule in the two configs."""
    return 4 * len(key) + 200


def _has_float_zeros(schemes: Mapping[str, Scheme]) -> bool:
    return all(scheme.zero_point is ZeroPoint.FLOAT for scheme in schemes.values())


def _model_files(folder: Path) -> list[Path]:
    return [folder / "config.json", *Checkpoint.in_folder(folder).shards]


def _encoded(scheme: Scheme, shape: tuple[int, int], format: str) -> dict[str, int]:
    """The bytes of each of a matrix's tensors."""
    tensors, _ = formats.encode(random_weight(scheme, *shape, torch.float16, torch.device("cpu")), format)
    return {leaf: tensor.nbytes for leaf, tensor in tensors.items()}


def _layer_bytes(
    layers: Mapping[str, Layer], format: str, encoded: Callable[..., dict[str, int]], name: str, bits: int
) -> int:
    with with_layer_name(name):
        matrices = [encoded(replace(layers[name].scheme, bits=bits), shape, format) for shape in layers[name].shapes]
    return sum(size + listing_bytes(f"{name}.{leaf}") for matrix in matrices for leaf, size in matrix.items())


def _widths_by_group(
    trial: Mapping[str, Calibrated],
    harm: Mapping[str, float],
    sizes: Mapping[str, Mapping[int, int]],
    measured_bits: int,
    budget: int,
) -> dict[str, int]:
    """Layers with one input get one width, since vLLM fuses them."""
    groups = {name: result.group for name, result in trial.items()}
    group_sizes: dict[str, Counter[int]] = defaultdict(Counter)
    group_harm: dict[str, float] = defaultdict(float)
    for name, group in groups.items():
        group_sizes[group].update(sizes[name])
        group_harm[group] += harm[name]
    # Later layers mend most of a large error and little of a small one, so the harm a byte counts by its root.
    lasting = {group: (own * group_sizes[group][measured_bits]) ** 0.5 for group, own in group_harm.items()}
    widths = choose_widths(group_sizes, lasting, measured_bits, budget)
    return {name: widths[group] for name, group in groups.items()}


def _remembered(folder: Path, step: str, compute: Callable[[], Any]) -> Any:
    """Mapped from its file, so that finished blocks take no memory."""
    if not (path := folder / f"{step}.pt").exists():
        result = compute()
        with draft_of(path) as draft, draft.open("wb") as file:
            torch.save(result, file)
    with as_checkpoint_error(f"cannot resume from {path}; delete it"), torch.serialization.safe_globals(_STORED_TYPES):
        return torch.load(path, weights_only=True, mmap=True)
