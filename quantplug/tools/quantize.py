"""Quantize or convert a checkpoint on disk. Without calibration, only one layer is in memory at a time."""

import logging
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantplug import formats
from quantplug.atomic import resume_folder
from quantplug.checkpoint.config import read_configs
from quantplug.checkpoint.extra_files import EVERYTHING, copy_extra_files, warn_of_adapter
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.index import check_dense
from quantplug.checkpoint.reader import WEIGHTS_KEY, Checkpoint, fetch_model
from quantplug.checkpoint.stored_layer import StoredLayer, dense_modules, stored_layers
from quantplug.checkpoint.targets import Targets
from quantplug.checkpoint.writer import ShardWriter, new_folder, warn_unless_finite, write_configs
from quantplug.errors import CheckpointError, OptionError, with_layer_name
from quantplug.hf.experts import is_llama4, split_fused
from quantplug.hf.modules import check_shapes, choose_modules, matrices_of, output_head, tied_pair, token_embedding
from quantplug.hf.naming import Naming
from quantplug.hf.replace import warn_stays_dense
from quantplug.hf.source import build_empty_model, is_known_to_transformers, load_configs, sanitize_config
from quantplug.hf.validate import check_folder
from quantplug.layers.parts import Weight
from quantplug.module_names import CACHE_SCALES, FUSED_WEIGHTS, fused_name
from quantplug.quantizers import Recipe, quantize_alike, random_weight
from quantplug.tools.calibrate import Calibration, LayerPlan, calibrate_checkpoint, metadata_bytes
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

_MAX_SHARD_BYTES = 2 << 30

# `track(items, label)` iterates over the items, and may show a progress bar.
Track = Callable[[Sequence[Any], str], Iterable[Any]]


@dataclass(frozen=True)
class Written:
    """A summary of the checkpoint that was written."""

    format: str
    schemes: dict[str, str]  # This describes each quantized matrix, by name.
    source_bytes: int
    bytes: int
    readers: list[str] = field(default_factory=list)  # These programs open the checkpoint, besides quantplug.
    kl_estimates: dict[str, float] = field(default_factory=dict)  # Each calibrated layer has one, the largest first.


@dataclass(frozen=True)
class _Source:
    """The checkpoint to quantize or convert."""

    name: str  # This is the folder or hub name as the user gave it.
    folder: Path
    tensors: Checkpoint
    model_config: dict[str, Any]
    stored_config: dict[str, Any] | None  # This is the quantization config, which a dense model lacks.

    @property
    def can_be_checked(self) -> bool:
        """Return whether `check_folder` applies: the model is dense, or transformers knows its type."""
        return self.stored_config is None or is_known_to_transformers(self.model_config)


@dataclass(frozen=True)
class _Job:
    """One quantized layer to write."""

    layer: StoredLayer
    replaced_keys: list[str]  # These tensors of the source are not copied.
    outlines: dict[str, QuantWeight]
    make_weights: Callable[[], Sequence[Weight]]
    # A layer that is being converted has neither of these.
    module_name: str = ""
    plan: LayerPlan | None = None


@torch.no_grad()
def quantize_checkpoint(
    model: ModelFiles | str | Path,
    out: Path,
    recipe: str | None = None,
    format: str | None = None,
    skip: Sequence[str] = (),
    device: torch.device | str = "cpu",
    track: Track = lambda items, _: items,
    calibration: Calibration | None = None,
) -> Written:
    """Quantize a dense checkpoint, or convert a quantized one, into the folder `out`, and return a summary.

    All layers are planned before any is written, since a layer's encoding may depend on the schemes of all others.
    """
    parsed = _recipe_or_default(recipe, format)
    if calibration:
        calibration.check(parsed)
    files = ModelFiles.of(model)
    resume = resume_folder(out)
    kl_estimates: dict[str, float] = {}
    with new_folder(out) as draft:
        source = _open_source(files, recipe)
        if source.stored_config is None:
            format = format or formats.usual_format([parsed.scheme], parsed.embeddings)
            jobs = _QuantizingPlanner(source, parsed, format, skip, device).plan(track)
        elif calibration:
            raise OptionError(f"{files.name} is already quantized, and calibration needs the dense model")
        elif format is None or skip:
            raise OptionError(f"{files.name} is already quantized; name the format to convert it to, and skip nothing")
        else:
            jobs = _plan_converting(source.tensors, formats.format_of(source.stored_config), format, device, track)
        if not jobs:
            raise CheckpointError(f"{files.name} has no layer to quantize or convert")
        copy_extra_files(files, draft, EVERYTHING)
        if not any(draft.glob("tokenizer*")):
            logger.warning("%s has no tokenizer to copy", files.name)

        if calibration:
            plans = {job.module_name: job.plan for job in jobs if job.plan}
            other_bytes = _bytes_outside_layers(source, jobs, draft)
            weights, kl_estimates = calibrate_checkpoint(
                source.folder, plans, format, other_bytes, calibration, torch.device(device), resume
            )
            jobs = [_with_calibrated_weights(job, weights, format) for job in jobs]
        written = _write(source, jobs, format, draft, track)
        _check_result(source, draft, max_bytes=calibration.size if calibration else None)
    shutil.rmtree(resume, ignore_errors=True)
    return replace(written, kl_estimates=kl_estimates)


def _recipe_or_default(recipe: str | None, format: str | None) -> Recipe:
    """Parse the recipe, or else return the format's default one. An unknown format is refused either way."""
    parsed = None if recipe is None else Recipe.parse(recipe)
    format_class = formats.named(next(iter(formats.FORMATS)) if format is None else format)
    return parsed or Recipe.parse(format_class.default_recipe)


def _open_source(files: ModelFiles, recipe: str | None) -> _Source:
    """Find or download the checkpoint, and raise if it is quantized although a recipe is given.

    If it `can_be_checked`, also raise if it would not load. Warn of an adapter beside it.
    """
    folder = fetch_model(files)
    model_config, stored_config = read_configs(folder, recipe)
    source = _Source(str(files.name), folder, Checkpoint.in_folder(folder), model_config, stored_config)
    warn_of_adapter(folder)
    if stored_config is None:
        check_dense(source.tensors.dtypes)
    if source.can_be_checked:
        with with_layer_name(source.name):
            check_folder(folder, source.tensors)
    return source


def _plan_converting(
    tensors: Checkpoint, source_format: formats.Format, format: str, device: torch.device | str, track: Track
) -> list[_Job]:
    """Return a job for each layer of a quantized checkpoint. Each is decoded here, and again when it is written.

    Refuse a checkpoint with KV-cache scales, which would be lost.
    """
    for key in tensors.entries:
        if key.endswith(CACHE_SCALES):
            raise CheckpointError(f"converting would lose the KV-cache scales, such as {key}")

    def decode(layer: StoredLayer) -> list[Weight]:
        weights = layer.decode(tensors, source_format, device)
        return [weight.with_plainest_zeros() if isinstance(weight, QuantWeight) else weight for weight in weights]

    return [
        _Job(layer, layer.keys(tensors, source_format), layer.outlines(format, decode(layer)), partial(decode, layer))
        for layer in track(stored_layers(tensors, source_format), "Reading layers")
    ]


class _QuantizingPlanner:
    """The state of planning a dense checkpoint's jobs. All its tables go by the model's names for the modules."""

    def __init__(
        self, source: _Source, recipe: Recipe, format: str, skip: Sequence[str], device: torch.device | str
    ) -> None:
        self._source = source
        self._recipe = recipe
        self._format = format
        self._device = device
        config, _ = load_configs(source.folder)
        self._model = build_empty_model(config)
        self._chosen = choose_modules(self._model, Targets(tuple(skip), recipe.head, recipe.embeddings))
        self._naming = Naming(self._model)
        # A layer is written where it was read, except for a head that gets a copy of the embedding.
        self._read_from = self._naming.locate(source.tensors.entries)
        self._write_to = dict(self._read_from)
        self._dropped_keys: dict[str, list[str]] = {}  # A quantized embedding makes a stored tied head needless.

    def plan(self, track: Track) -> list[_Job]:
        """Return a job for each layer to quantize. This unties the head in the source's `model_config` if need be.

        Refuse a layer that is stored in a layout of its own. An `auto` recipe quantizes every layer here.
        """
        tied = tied_pair(self._model)
        if tied and any(name in self._chosen for name in tied):
            self._settle_tie(*tied)
        for name in self._chosen:
            if name not in self._write_to:
                raise CheckpointError(f"{name} is stored in a layout of its own; skip it, or use quantize_model")
        names = list(self._chosen)
        is_auto = self._recipe.least_decibels is not None
        jobs = map(self._plan_layer, track(names, "Choosing widths") if is_auto else names)
        return [job for job in jobs if job is not None]

    def _settle_tie(self, embedding: str, head: str) -> None:
        """Keep the head tied if it is quantized along with an equal embedding, and otherwise untie it.

        Raise if it cannot be untied.
        """
        tensors = self._source.tensors
        stored_head_keys = self._read_from[head].keys(tensors, None) if head in self._read_from else []
        source_keys = self._naming.source_keys(tensors.entries)
        embedding_key = source_keys[f"{embedding}.weight"]
        head_key = source_keys[f"{head}.weight"]
        # Where a file has two matrices that differ, transformers does not tie them either.
        is_one_matrix = embedding_key == head_key or torch.equal(tensors.read(embedding_key), tensors.read(head_key))
        if is_one_matrix and embedding in self._chosen and head in self._chosen:
            del self._chosen[head]
            self._dropped_keys[embedding] = stored_head_keys
            return

        if embedding in self._chosen and not stored_head_keys:
            raise OptionError(f"{head} is tied to the embedding, so it cannot be skipped alone")
        if f"{head}.bias" in self._model.all_tied_weights_keys:
            raise CheckpointError(f"{head} has a tied bias too, so it cannot be untied; drop +head")
        if not is_one_matrix and not self._recipe.head:
            self._chosen.pop(head, None)  # It was chosen only because the config says that it is tied.
        model_config = self._source.model_config
        model_config["tie_word_embeddings"] = False
        if model_config.get("text_config"):
            model_config["text_config"]["tie_word_embeddings"] = False
        self._read_from[head] = StoredLayer(head_key.removesuffix(".weight"))
        self._write_to.setdefault(head, StoredLayer(head))

    def _plan_layer(self, name: str) -> _Job | None:
        """Plan the layer's job. An `auto` recipe quantizes the whole layer here, to find its width.

        If no width is good enough, warn and return None, which leaves the layer dense. Raise instead for an untied head
        that has no stored weight of its own.
        """
        module = self._chosen[name]
        stored = self._write_to[name]
        recipe = self._recipe
        if module in (output_head(self._model), token_embedding(self._model)):
            recipe = recipe.for_vocabulary()
        # Only an `auto` recipe has to see the values in order to know the width.
        is_auto = self._recipe.least_decibels is not None
        weights = self._quantize(name, recipe) if is_auto else _meta_weights(name, module, recipe)
        if weights is None:
            if self._read_from[name] != stored:
                raise CheckpointError(f"not even 8 bits keep {self._recipe.least_decibels:g} dB in {name}; drop +head")
            warn_stays_dense(name, self._recipe)
            return None

        layer = replace(stored, fused=stored.fused and is_llama4(module))
        scheme = replace(recipe.scheme, bits=weights[0].scheme.bits)
        # With a fixed width, it never gives None.
        make_weights: Any = partial(self._quantize, name, replace(recipe, scheme=scheme, least_decibels=None))
        return _Job(
            layer,
            replaced_keys=stored.keys(self._source.tensors, None) + self._dropped_keys.get(name, []),
            outlines=layer.outlines(self._format, weights),
            make_weights=make_weights,
            module_name=name,
            plan=LayerPlan(scheme, [weight.shape for weight in weights]),
        )

    def _quantize(self, name: str, recipe: Recipe) -> list[QuantWeight] | None:
        """Read a layer's matrices and quantize them. Return None if an `auto` recipe finds no width."""
        with with_layer_name(self._read_from[name].name):
            matrices = [matrix.to(self._device) for matrix in self._read_matrices(name)]
            return quantize_alike(matrices, recipe, formats.named(self._format).widths or (8,))

    def _read_matrices(self, name: str) -> list[Tensor]:
        """Read a layer's dense matrices, in the order of `matrices_of`."""
        layer = self._read_from[name]
        module = self._chosen[name]
        tensors = self._source.tensors
        if layer.fused:
            keys = [f"{layer.name}.{leaf}" for leaf in FUSED_WEIGHTS]
            converted = self._naming.convert({key: tensors.read(key) for key in keys})
            gate_up, down = (converted[self._naming.parameter_name(key)] for key in keys)
            matrices = split_fused(module, gate_up, down)
        else:
            matrices = [tensors.read(f"{matrix}.weight") for matrix in layer.matrix_names]
        check_shapes(module, [matrix.shape for matrix in matrices])
        return matrices


def _meta_weights(name: str, module: Any, recipe: Recipe) -> list[QuantWeight]:
    """Return weights on the meta device with the module's shapes and the recipe's scheme."""
    shapes = [matrix.shape for matrix in matrices_of(module)]
    meta = torch.device("meta")
    with with_layer_name(name):
        return [random_weight(recipe.scheme, rows, columns, torch.float16, meta) for rows, columns in shapes]


def _with_calibrated_weights(job: _Job, calibrated: Mapping[str, list[QuantWeight]], format: str) -> _Job:
    """Return the job with its layer's calibrated weights, or unchanged if calibration did not cover the layer."""
    if job.module_name not in calibrated:
        return job
    weights = calibrated[job.module_name]
    return replace(job, outlines=job.layer.outlines(format, weights), make_weights=lambda: weights)


def _kept_keys(source: _Source, jobs: Sequence[_Job]) -> list[str]:
    """Return the keys of the source's tensors that are copied unchanged."""
    replaced = {key for job in jobs for key in job.replaced_keys}
    return [key for key in source.tensors.entries if key not in replaced]


def _bytes_outside_layers(source: _Source, jobs: Sequence[_Job], draft: Path) -> int:
    """Estimate the result's size without the jobs' layers: the copied files, the configs and the kept tensors."""
    config_bytes = 2 * (source.folder / "config.json").stat().st_size
    kept_bytes = sum(source.tensors.entries[key].nbytes + metadata_bytes(key) for key in _kept_keys(source, jobs))
    return _folder_bytes(draft) + config_bytes + kept_bytes


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _write(source: _Source, jobs: Sequence[_Job], format: str, folder: Path, track: Track) -> Written:
    """Make the jobs' weights, and write them, the source's other tensors and the configs into the folder.

    Warn of a copied tensor that is not finite.
    """
    entries = source.tensors.entries
    kept_keys = _kept_keys(source, jobs)
    dense_names = dense_modules({key: entries[key].shape for key in kept_keys})
    outlines = {name: outline for job in jobs for name, outline in job.outlines.items()}
    config = formats.describe(outlines, format, dense_names)
    target_format = formats.format_of(config)

    largest_shard = max(shard.stat().st_size for shard in source.tensors.shards)
    writer = ShardWriter(folder, min(largest_shard, _MAX_SHARD_BYTES))
    for job in track(jobs, "Writing layers"):
        writer.add(job.layer.encode(target_format, job.make_weights()))
    for key in track(kept_keys, "Copying the rest"):
        tensor = source.tensors.read(key)
        warn_unless_finite(key, tensor)
        writer.add({key: tensor})
    writer.finish()
    write_configs(folder, _result_config(source.model_config), config)

    schemes = {name: outline.description for name, outline in outlines.items()}
    readers = target_format.other_readers(outlines.values(), _fused_layers_agree(schemes, dense_names))
    source_bytes = sum(entry.nbytes for entry in entries.values())
    return Written(format, schemes, source_bytes, writer.total_bytes, readers)


def _result_config(model_config: dict[str, Any]) -> dict[str, Any]:
    """Return the model's config without the source's weight file, and without float64, which no kernel takes."""
    config = sanitize_config(model_config)
    config.pop(WEIGHTS_KEY, None)
    for key in ("dtype", "torch_dtype"):
        if config.get(key) == "float64":
            config[key] = "float32"
    return config


def _fused_layers_agree(schemes: Mapping[str, str], dense_names: Sequence[str]) -> bool:
    """Return whether each set of layers that vLLM fuses has one scheme, or is all dense."""
    schemes_by_group: dict[str, set[str | None]] = {}
    for name in (*schemes, *dense_names):
        schemes_by_group.setdefault(fused_name(name), set()).add(schemes.get(name))
    return all(len(found) == 1 for found in schemes_by_group.values())


def _check_result(source: _Source, folder: Path, max_bytes: int | None) -> None:
    """Raise if the written checkpoint is over `max_bytes`, or would not load.

    The test of loading is skipped unless `source.can_be_checked`.
    """
    if source.can_be_checked:
        with with_layer_name("the result would not load"):
            check_folder(folder, Checkpoint.in_folder(folder))
    if max_bytes is not None and _folder_bytes(folder) > max_bytes:
        raise OptionError(f"the result takes {_folder_bytes(folder):,} bytes, more than planned; ask for less")
