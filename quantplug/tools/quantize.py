"""Quantizes or converts a checkpoint on disk, holding one layer at a time."""

import logging
import shutil
from collections.abc import Callable, Iterable, Sequence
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
from quantplug.checkpoint.index import check_dense
from quantplug.checkpoint.reader import MODEL_FILES, WEIGHTS_KEY, Checkpoint, local_folder
from quantplug.checkpoint.stored_layer import StoredLayer, dense_modules, stored_layers
from quantplug.checkpoint.targets import Targets
from quantplug.checkpoint.writer import ShardWriter, new_folder, warn_unless_finite, write_configs
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.hf.experts import is_llama4, split_fused
from quantplug.hf.modules import check_shapes, matrices_of, output_head, tied_pair, token_embedding
from quantplug.hf.naming import Naming
from quantplug.hf.replace import choose_modules, warn_of_dense
from quantplug.hf.source import is_known_to_transformers, load_configs, sanitize_config, skeleton_of
from quantplug.hf.validate import check_folder
from quantplug.layers.parts import Weight
from quantplug.module_names import CACHE_SCALES, FUSED_WEIGHTS, fused_name
from quantplug.quantizers import Recipe, quantize_alike, random_weight
from quantplug.tools.calibrate import Calibration, Layer, calibrate_checkpoint, listing_bytes
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

_MAX_SHARD_BYTES = 2 << 30

Track = Callable[[Sequence[Any], str], Iterable[Any]]


@dataclass(frozen=True)
class Written:
    format: str
    schemes: dict[str, str]  # by module
    source_bytes: int
    bytes: int
    readers: list[str] = field(default_factory=list)  # that open it, besides quantplug
    harm: dict[str, float] = field(default_factory=dict)  # of calibrated layers, the worst first


@dataclass(frozen=True)
class _Job:
    layer: StoredLayer
    replaces: list[str]  # keys of the source
    outlines: dict[str, QuantWeight]
    weights: Callable[[], Sequence[Weight]]
    module: str = ""  # the model's name for a dense layer
    plan: Layer | None = None


@torch.no_grad()
def quantize_checkpoint(
    model: str | Path,
    out: Path,
    recipe: str | None = None,
    format: str | None = None,
    skip: Sequence[str] = (),
    device: torch.device | str = "cpu",
    track: Track = lambda items, _: items,
    calibration: Calibration | None = None,
) -> Written:
    """Two passes, since a layer's encoding may depend on the schemes of all others."""
    parsed = None if recipe is None else Recipe.parse(recipe)
    default_recipe = formats.named(next(iter(formats.FORMATS)) if format is None else format).default_recipe
    if calibration:
        calibration.check(parsed or Recipe.parse(default_recipe))
    harm: dict[str, float] = {}
    resume = resume_folder(out)
    with new_folder(out) as draft:
        folder = local_folder(model, MODEL_FILES)
        (model_config, stored_config), source = read_configs(folder, recipe), Checkpoint.in_folder(folder)
        warn_of_adapter(folder)
        if stored_config is None:
            check_dense(source.dtypes)
        is_checked = stored_config is None or is_known_to_transformers(model_config)  # converting needs no model
        if is_checked:
            with with_layer_name(str(model)):
                check_folder(folder, source)
        if stored_config is None:
            parsed = parsed or Recipe.parse(default_recipe)
            format = format or formats.usual_format([parsed.scheme], parsed.embeddings)
            jobs = _plan_quantizing(folder, source, model_config, parsed, format, skip, device, track)
        elif calibration:
            raise CheckpointError(f"{model} is already quantized, and calibration needs the dense model")
        elif format is None or skip:
            raise CheckpointError(f"{model} is already quantized; name the format to convert it to, and skip nothing")
        else:
            jobs = _plan_converting(source, formats.format_of(stored_config), format, device, track)
        if not jobs:
            raise CheckpointError(f"{model} has no layer to quantize or convert")
        copy_extra_files(model, draft, EVERYTHING)
        if not any(draft.glob("tokenizer*")):
            logger.warning("%s has no tokenizer to copy", model)

        replaced = {key for job in jobs for key in job.replaces}
        kept = {key: entry.shape for key, entry in source.entries.items() if key not in replaced}
        if calibration:
            other_bytes = _folder_bytes(draft) + 2 * (folder / "config.json").stat().st_size
            other_bytes += sum(source.entries[key].nbytes + listing_bytes(key) for key in kept)
            layers = {job.module: job.plan for job in jobs if job.plan}
            weights, harm = calibrate_checkpoint(
                folder, layers, format, other_bytes, calibration, torch.device(device), resume
            )
            jobs = [_with_weights(job, weights, format) for job in jobs]
        outlines = {name: outline for job in jobs for name, outline in job.outlines.items()}
        config = formats.describe(outlines, format, dense_modules(kept))
        target = formats.format_of(config)
        writer = ShardWriter(draft, min(max(s.stat().st_size for s in source.shards), _MAX_SHARD_BYTES))
        for job in track(jobs, "Writing layers"):
            writer.add(job.layer.encode(target, job.weights()))
        for key in track(list(kept), "Copying the rest"):
            warn_unless_finite(key, tensor := source.read(key))
            writer.add({key: tensor})
        writer.finish()
        write_configs(draft, _for_result(model_config), config)
        if is_checked:
            with with_layer_name("the result would not load"):
                check_folder(draft, Checkpoint.in_folder(draft))
        if calibration and calibration.size is not None and _folder_bytes(draft) > calibration.size:
            raise CheckpointError(f"the result takes {_folder_bytes(draft):,} bytes, more than planned; ask for less")
    shutil.rmtree(resume, ignore_errors=True)
    source_bytes = sum(entry.nbytes for entry in source.entries.values())
    schemes = {name: outline.description for name, outline in outlines.items()}
    kinds = {(fused_name(name), schemes.get(name)) for name in (*schemes, *dense_modules(kept))}
    readers = target.other_readers(outlines.values(), fuses=len(kinds) == len(dict(kinds)))
    return Written(format, schemes, source_bytes, writer.total_bytes, readers, harm)


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _with_weights(job: _Job, calibrated: dict[str, list[QuantWeight]], format: str) -> _Job:
    if (weights := calibrated.get(job.module)) is None:
        return job
    return replace(job, outlines=job.layer.outlines(format, weights), weights=lambda: weights)


def _plan_converting(
    source: Checkpoint, fmt: formats.Format, format: str, device: torch.device | str, track: Track
) -> list[_Job]:
    if scale := next((key for key in source.entries if key.endswith(CACHE_SCALES)), None):
        raise CheckpointError(f"converting would lose the KV-cache scales, such as {scale}")

    def decode(layer: StoredLayer) -> list[Weight]:
        return [w.with_plainest_zeros() if isinstance(w, QuantWeight) else w for w in layer.decode(source, fmt, device)]

    return [
        _Job(layer, layer.keys(source, fmt), layer.outlines(format, decode(layer)), partial(decode, layer))
        for layer in track(stored_layers(source, fmt), "Reading layers")
    ]


def _plan_quantizing(
    folder: Path,
    source: Checkpoint,
    model_config: dict[str, Any],
    recipe: Recipe,
    format: str,
    skip: Sequence[str],
    device: torch.device | str,
    track: Track,
) -> list[_Job]:
    """Unties the head in `model_config`, if need be."""
    skeleton = skeleton_of(load_configs(folder)[0])
    chosen = choose_modules(skeleton, Targets(tuple(skip), recipe.head, recipe.embeddings))
    naming = Naming(skeleton)
    located = naming.locate(source.entries)
    sources, dropped = dict(located), []
    if (tied := tied_pair(skeleton)) and chosen.keys() & tied:
        embedding, head = tied
        head_keys = located[head].keys(source, None) if head in located else []
        keys = naming.sources(source.entries)
        embedding_key, head_key = keys[f"{embedding}.weight"], keys[f"{head}.weight"]
        # Where a file has two matrices that differ, transformers does not tie them either.
        is_one = embedding_key == head_key or torch.equal(source.read(embedding_key), source.read(head_key))
        if is_one and embedding in chosen and head in chosen:  # the file stays tied, and needs no head
            del chosen[head]
            dropped = head_keys
        else:
            if embedding in chosen and not head_keys:
                raise CheckpointError(f"{head} is tied to the embedding, so it cannot be skipped alone")
            if f"{head}.bias" in skeleton.all_tied_weights_keys:
                raise CheckpointError(f"{head} has a tied bias too, so it cannot be untied; drop +head")
            if not (is_one or recipe.head):
                chosen.pop(head, None)
            for config in (model_config, model_config.get("text_config") or {}):
                config["tie_word_embeddings"] = False
            sources[head] = StoredLayer(head_key.removesuffix(".weight"))
            located.setdefault(head, StoredLayer(head))

    def quantized(name: str, recipe: Recipe) -> list[QuantWeight] | None:
        with with_layer_name(sources[name].name):
            matrices = [matrix.to(device) for matrix in _read_dense(source, naming, sources[name], chosen[name])]
            return quantize_alike(matrices, recipe, formats.named(format).widths or (8,))

    if unfound := [name for name in chosen if name not in located]:
        raise CheckpointError(f"{unfound[0]} is stored in a layout of its own; skip it, or use quantize_model")
    jobs, is_auto, ends = [], recipe.least_decibels is not None, (output_head(skeleton), token_embedding(skeleton))
    for name in track(list(chosen), "Choosing widths") if is_auto else chosen:
        own = recipe.for_vocabulary() if chosen[name] in ends else recipe
        if (weights := quantized(name, own) if is_auto else _blank(name, chosen[name], own)) is None:
            if sources[name] != located[name]:
                raise CheckpointError(f"not even 8 bits keep {recipe.least_decibels:g} dB in {name}; drop +head")
            warn_of_dense(name, recipe)
            continue
        layer = replace(located[name], fused=located[name].fused and is_llama4(chosen[name]))
        replaces = located[name].keys(source, None) + (dropped if tied and name == tied[0] else [])
        scheme = replace(own.scheme, bits=weights[0].scheme.bits)
        make: Any = partial(quantized, name, Recipe(scheme))
        plan = Layer(scheme, [weight.shape for weight in weights])
        jobs.append(_Job(layer, replaces, layer.outlines(format, weights), make, name, plan))
    return jobs


def _blank(name: str, module: Any, recipe: Recipe) -> list[QuantWeight]:
    shapes, meta = (matrix.shape for matrix in matrices_of(module)), torch.device("meta")
    with with_layer_name(name):
        return [random_weight(recipe.scheme, rows, columns, torch.float16, meta) for rows, columns in shapes]


def _read_dense(source: Checkpoint, naming: Naming, layer: StoredLayer, module: Any) -> list[Tensor]:
    if layer.fused:
        keys = [f"{layer.name}.{leaf}" for leaf in FUSED_WEIGHTS]
        converted = naming.convert({key: source.read(key) for key in keys})
        matrices = split_fused(module, *(converted[naming.parameter(key)[0]] for key in keys))
    else:
        matrices = [source.read(f"{name}.weight") for name in layer.matrix_names]
    check_shapes(module, [matrix.shape for matrix in matrices])
    return matrices


def _for_result(model_config: dict[str, Any]) -> dict[str, Any]:
    """Without what holds for the source alone. No kernel takes float64."""
    config = {key: value for key, value in sanitize_config(model_config).items() if key != WEIGHTS_KEY}
    return config | {key: "float32" for key in ("dtype", "torch_dtype") if config.get(key) == "float64"}
