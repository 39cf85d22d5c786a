"""Quantize or convert a checkpoint on disk. Only one layer is in memory at a time, or one block under calibration."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from quantplug import formats
from quantplug.atomic import resume_folder
from quantplug.checkpoint.extra_files import EVERYTHING, copy_extra_files
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.writer import new_folder
from quantplug.errors import CheckpointError, OptionError, with_layer_name
from quantplug.hf.calibration import CalibrationRun
from quantplug.hf.calibration.kl_estimate import estimate_kl
from quantplug.hf.calibration.resume import ResumableSteps
from quantplug.hf.calibration.sequential import check_calibratable, layers_in_blocks
from quantplug.hf.calibration.size import layer_bytes, plan_budget
from quantplug.hf.card import MAX_CARD_BYTES, Card
from quantplug.hf.configs import is_causal_lm
from quantplug.hf.contents import Contents
from quantplug.hf.corpus import check_text_source
from quantplug.hf.load import load_lazily
from quantplug.hf.plan import Planner
from quantplug.hf.readers import formats_to_try
from quantplug.hf.request import NONE, Calibration, Request, calibration_for
from quantplug.hf.result import MAX_SHARD_BYTES, in_first_fit, write_result
from quantplug.hf.source import Source
from quantplug.quantizers import Recipe
from quantplug.scheme import Code
from quantplug.tools.evaluate import measure_divergence

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """What `quantplug quantize` is asked to do. The fields are its options."""

    recipe: str | None = None
    format: str | None = None
    skip: Sequence[str] = ()
    calibration: str | None = None
    size: int | None = None  # This bounds the bytes of the whole output folder.
    seed: int = 0
    samples: int | None = None
    sample_length: int | None = None
    eval_text: str | None = None  # The card states the result's divergence from the source on this text.


@dataclass(frozen=True)
class Outcome:
    """What a job has written."""

    card: Card
    source_bytes: int
    could_be_calibrated: bool  # It was quantized with no calibration, although the model is of a kind that takes one.
    kl_estimates: dict[str, float] = field(default_factory=dict)  # Each calibrated layer has one, the largest first.


@torch.no_grad()
def quantize_checkpoint(
    model: ModelFiles | str | Path, out: Path, job: Job, device: torch.device | str = "cpu"
) -> Outcome:
    """Quantize a checkpoint, or convert a quantized one, into the folder `out`.

    All layers are planned before any is written, since a layer's encoding may depend on the schemes of all others.
    """
    recipe = _recipe_or_default(job)
    implies_calibration = job.size is not None or bool(recipe.scheme.rotation)
    calibration = calibration_for(job.calibration, implies_calibration, job.seed, job.samples, job.sample_length)
    if job.size is not None:
        _check_size_options(recipe, calibration)
    if job.eval_text is not None:
        check_text_source(job.eval_text)
    resume = resume_folder(out)
    with new_folder(out) as draft:
        source = Source(ModelFiles.of(model))
        is_conversion = _is_conversion(source, job)
        with with_layer_name(str(source.files.name)):
            source.check()
        generates_text = source.has_model and is_causal_lm(source.empty_model)
        if job.eval_text is not None and not generates_text:
            raise OptionError(f"{source.files.name} is no causal language model, so it cannot be scored on a text")
        takes_calibration = generates_text and not is_conversion
        if job.calibration is None and job.size is None and not takes_calibration:
            calibration = None  # Only the rotation implied it.

        if is_conversion:
            contents = Planner(source, device).plan_converting()
        else:
            contents = Planner(source, device, _widths(recipe, job.format)).plan_quantizing(recipe, job.skip)
        if not contents.layers:
            raise CheckpointError(f"{source.files.name} has no layer to quantize or convert")
        copy_extra_files(source.files, draft, EVERYTHING)
        if not (source.is_drafter or any(draft.glob("tokenizer*"))):
            logger.warning("%s has no tokenizer to copy", source.files.name)

        format = job.format
        kl_estimates: dict[str, float] = {}
        if calibration:
            format, kl_estimates = _calibrate(source, contents, job, calibration, torch.device(device), draft, resume)
        largest_shard = max(shard.stat().st_size for shard in source.checkpoint.shards)
        written = write_result(contents, format, draft, min(largest_shard, MAX_SHARD_BYTES))
        requests = [] if is_conversion else [Request(recipe, job.skip, calibration)]
        card = Card(draft.name, source.pinned_files, requests, written, source.speculation, source.needs_own_code)
        card.write(draft)
        _check_result(draft, source, job.size)
    shutil.rmtree(resume, ignore_errors=True)
    if job.eval_text is not None:  # The result is already in place, so that a failure here does not lose it.
        with with_layer_name(f"{out} is complete, but has no score"):
            divergence = measure_divergence(out, source.pinned_files, job.eval_text, torch.device(device))
        card = replace(card, divergence=divergence)
        card.write(out)
    source_bytes = sum(entry.nbytes for entry in source.checkpoint.entries.values())
    return Outcome(card, source_bytes, takes_calibration and not calibration, kl_estimates)


def _recipe_or_default(job: Job) -> Recipe:
    """Parse the job's recipe, or else return its format's default one. An unknown format is refused either way."""
    parsed = None if job.recipe is None else Recipe.parse(job.recipe)
    format_class = formats.named(next(iter(formats.FORMATS)) if job.format is None else job.format)
    return parsed or Recipe.parse(format_class.default_recipe)


def _check_size_options(recipe: Recipe, calibration: Calibration | None) -> None:
    if recipe.least_decibels is not None or recipe.scheme.code is not Code.INTEGER:
        raise OptionError("a size chooses among integer widths, so it needs a recipe such as int4-g128-sym")
    if calibration is None:
        raise OptionError("a size needs a calibration, which finds the layers that need the most bits")


def _is_conversion(source: Source, job: Job) -> bool:
    """Return whether the job keeps the source's codes. It does if it names a format, and nothing about quantizing.

    Rounding a source of fewer than 8 bits again does great harm, so that is refused unless the job names a recipe.
    """
    if source.format is None or job.recipe is not None:
        return False
    asks_to_quantize = bool(job.skip) or job.size is not None or job.calibration not in (None, NONE)
    if job.format is not None and not asks_to_quantize:
        return True
    if source.format.config.default.scheme.bits < 8:
        raise OptionError(
            f"{source.files.name} is already quantized; name a format alone to convert it, or a recipe to apply anew"
        )
    return False


def _widths(recipe: Recipe, format: str | None) -> tuple[int, ...]:
    """Return the widths among which an `auto` recipe chooses: those of the format, or of the recipe's usual one."""
    return formats.named(format or formats.usual_format([recipe.scheme], recipe.embeddings)).widths or (8,)


def _calibrate(
    source: Source, contents: Contents, job: Job, options: Calibration, device: torch.device, draft: Path, resume: Path
) -> tuple[str | None, dict[str, float]]:
    """Give the layers in the model's blocks calibrated weights. Return the format to write, and their KL estimates."""
    if source.is_drafter:
        raise OptionError("a drafter runs only beside its target, so it cannot be calibrated")
    # Sizing encodes each layer, so it also shows before the long work that a format can hold them all.
    candidates = formats_to_try(contents, prefers=lambda cls: job.size is None or cls.mixes_in_stock_vllm)
    format = in_first_fit(contents, [job.format] if job.format else candidates, lambda encoder: encoder.format.name)
    for layer in contents.layers:
        layer_bytes(layer, format)

    model = load_lazily(source)
    check_calibratable(model)
    planned = {layer.module_name: layer.scheme for layer in contents.layers if layer.module_name}
    schemes = {name: planned[name] for name in layers_in_blocks(model, list(planned))}
    budget = None
    if job.size is not None:
        config_bytes = 2 * (source.folder / "config.json").stat().st_size
        budget = plan_budget(contents, schemes, format, job.size, _folder_bytes(draft) + config_bytes + MAX_CARD_BYTES)

    steps = ResumableSteps(resume, [source.folder / "config.json", *source.checkpoint.shards])
    run = CalibrationRun(model, schemes, options, source.pinned_files, device, steps)
    fisher = run.fisher  # It comes first, since a model that it fails on should fail early.
    if budget is not None:
        run.fit_widths(budget)
    results = run.calibrate()
    for index, layer in enumerate(contents.layers):
        if layer.module_name in results:
            weights = results[layer.module_name].weights
            contents.layers[index] = replace(layer, outlines=weights, make_weights=partial(list, weights))
    return (job.format if budget is None else format), estimate_kl(results, fisher)


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _check_result(folder: Path, source: Source, max_bytes: int | None) -> None:
    """Raise if the written checkpoint would not load, or is over `max_bytes`."""
    with with_layer_name("the result would not load"):
        Source(ModelFiles(folder, trust_remote_code=source.files.trust_remote_code)).check()
    if max_bytes is not None and _folder_bytes(folder) > max_bytes:
        raise OptionError(f"the result takes {_folder_bytes(folder):,} bytes, more than planned; ask for less")
