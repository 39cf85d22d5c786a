"""Find again the parts of a model's source that the model in memory lacks, such as a tower or MTP layers."""

import logging
import re
from typing import Any

from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.reader import hub_weight_files
from quantplug.errors import CheckpointError, printable
from quantplug.hf.configs import build_empty_model
from quantplug.hf.modules import is_transformers_model
from quantplug.hf.origin import origin_of
from quantplug.hf.source import Source
from quantplug.hf.unneeded import mtp_settings, promises_mtp

logger = logging.getLogger(__name__)


def note_left_out_parts(model: Any, source: Source) -> None:
    """Warn if a freshly loaded model's source holds more, and record how to recognize that source again."""
    model.source_fingerprint = _fingerprint(source) if _holds_more(source) else None
    if parts := set(source.left_out_keys) - set(source.scale_keys):
        logger.warning(
            "%s has no place for %d tensors, such as %s. They stay on disk, from where save_model copies them",
            type(model).__name__,
            len(parts),
            printable(min(parts)),
        )


def source_with_more(model: Any) -> Source | None:
    """Return the model's source if it holds tensors that the model lacks, and otherwise None.

    Raise if `load_model` saw such tensors, and they are gone or have changed. If the model has changed so that they
    no longer fit it, warn and return None.
    """
    source = _find_source(model)
    if source is None or _still_fits(model, source):
        return source
    first = printable(min([*source.left_out_keys, *source.scale_keys]))
    logger.warning("The model's shape or MTP count is not its source's, so %s and its like are left out", first)
    return None


def _still_fits(model: Any, source: Source) -> bool:
    """Return whether the model's config gives the source's tensors. Its vocabulary counts only if the rest has one."""
    if mtp_settings(model.config).items() - mtp_settings(source.config).items():
        return False
    theirs = source.empty_model.state_dict()
    ours = build_empty_model(model.config, type(source.empty_model)).state_dict()
    changed = {theirs[key].shape for key in theirs.keys() & ours.keys() if theirs[key].shape != ours[key].shape}
    vocabulary = getattr(source.config.get_text_config(), "vocab_size", None)
    left_out = {source.checkpoint.entries[key].shape for key in source.left_out_keys if re.search("embed|head", key)}
    is_only_resized = all(shape[0] == vocabulary and shape not in left_out for shape in changed)
    return is_only_resized and ours.keys() == theirs.keys()


def _find_source(model: Any) -> Source | None:
    """Return what `source_with_more` does, whether or not it fits."""
    files = origin_of(model) if is_transformers_model(model) else None
    if files is None:
        return None
    if not hasattr(model, "source_fingerprint"):
        return _source_of_foreign_model(model, files)
    if model.source_fingerprint is None:
        return None
    advice = "Put it back, or save the model without them with its save_pretrained"
    try:
        source = Source(files)
        is_unchanged = _fingerprint(source) == model.source_fingerprint
    except CheckpointError as error:
        raise CheckpointError(f"parts of the model are only in its source, but {error}. {advice}") from error
    if not is_unchanged:
        raise CheckpointError(f"parts of the model are only in {files.name}, which has changed since. {advice}")
    return source


def _source_of_foreign_model(model: Any, files: ModelFiles) -> Source | None:
    """Return the source of a model that `from_pretrained` loaded, if it is at hand and holds more.

    If the caller chose a class for another task than the source's, the parts that it lacks are not wanted. Warn if the
    config promises MTP layers that cannot be found.
    """
    try:
        source = Source(files)
        if not files.is_local and files.missing(source.folder, list(map(str, hub_weight_files(files, source.folder)))):
            raise CheckpointError(f"the model is not from the main branch of {files.name}; use load_model")
        if type(model).__name__ in source.architectures:
            source.empty_model = build_empty_model(source.config, type(model))
        is_same_class = source.has_model and isinstance(model, type(source.empty_model))
        return source if is_same_class and _holds_more(source) else None
    except CheckpointError as error:
        if promises_mtp(model.config):
            logger.warning("Any MTP layers of the model's source are left out, since %s", error)
        return None


def _holds_more(source: Source) -> bool:
    return bool(source.left_out_keys or source.scale_keys)


def _fingerprint(source: Source) -> list[tuple[str, int, int]]:
    """Return the name, the size and the time of each weight file. A commit on the hub cannot change, so it has none."""
    shards = source.checkpoint.shards if source.files.is_local else []
    return [(shard.name, shard.stat().st_size, shard.stat().st_mtime_ns) for shard in shards]
