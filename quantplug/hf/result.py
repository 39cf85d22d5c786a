"""Write planned contents as a checkpoint's tensors and configs, in a given format or in the best that holds them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from quantplug import formats
from quantplug.checkpoint.writer import ShardWriter, warn_unless_finite, write_configs
from quantplug.errors import CheckpointError
from quantplug.hf.contents import Contents, PlannedLayer
from quantplug.hf.readers import Readers, formats_to_try
from quantplug.hf.scales import keep_scales
from quantplug.progress import track

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

MAX_SHARD_BYTES = 2 << 30
_REFUSAL = "Use quantplug. transformers would misread it"  # An error quotes no more than 48 characters.


@dataclass(frozen=True)
class Written:
    """A summary of the checkpoint that was written."""

    format: str
    schemes: dict[str, str]  # This describes each quantized matrix, by name.
    bytes: int  # The tensors take this many.
    readers: list[str] = field(default_factory=list)  # These programs open the checkpoint, besides quantplug.


class _UnfitFormatError(CheckpointError):
    """A format cannot hold the contents, although another may."""


class Encoder:
    """The encoding of one checkpoint's contents in one format."""

    def __init__(self, contents: Contents, format: str) -> None:
        """Describe the contents, and raise if their schemes and shapes show that the format cannot hold them."""
        cls = formats.named(format)
        with _blaming_format():
            readers = Readers(contents, format)
            self.readers = readers.names()
            self.outlines = dict(readers.file.weights)
            aliases = {
                name: self.outlines[stored] for name, stored in readers.transformers_names(self.outlines).items()
            }
            dense = list(dict.fromkeys([*readers.file.dense, *readers.transformers_names(readers.file.dense)]))
            self.config = formats.describe(self.outlines | aliases, format, dense)
        self.scales = keep_scales(contents, self.outlines, cls.describes_static_scales)
        if cls.describes_static_scales:
            self.config = cls.with_static_scales(self.config, self.scales.schemes, self.scales.cache_strategy)
        if readers.might_mislead_transformers():
            self.config = cls.refused_by_transformers(self.config, _REFUSAL)
        self.format = formats.format_of(self.config)

    def layer_tensors(self, layer: PlannedLayer) -> dict[str, Tensor]:
        """Make a layer's weights, and return its tensors by key."""
        weights = layer.make_weights()
        with _blaming_format():
            return layer.stored.encode(self.format, weights, layer.biases)


def in_first_fit(contents: Contents, candidates: Sequence[str], use: Callable[[Encoder], Result]) -> Result:
    """Return what `use` gives for an encoder in the first of these formats that turns out to fit.

    Only a weight's values may show that a format cannot hold it, so `use` may be cut short and called again.
    """
    *preferred, last = candidates
    for candidate in preferred:
        try:
            return use(Encoder(contents, candidate))
        except _UnfitFormatError as error:
            logger.debug("Not saving as %s, since %s", candidate, error)
    return use(Encoder(contents, last))


def write_result(contents: Contents, format: str | None, folder: Path, shard_bytes: int = MAX_SHARD_BYTES) -> Written:
    """Write the tensors and the configs into a folder, and warn of a dense tensor that is not finite."""

    def write(encoder: Encoder) -> Written:
        with ShardWriter(folder, shard_bytes) as writer:
            for layer in track(contents.layers, "Writing layers"):
                writer.add(encoder.layer_tensors(layer))
            for planned in track(contents.tensors, "Copying the rest"):
                for key, tensor in planned.make_tensors().items():
                    warn_unless_finite(key, tensor)
                    writer.add({key: tensor})
            writer.add(encoder.scales.tensors)
            encoder.format.check_keys(writer.keys)
        encoder.scales.warn_of_losses()
        write_configs(folder, contents.model_config, encoder.config)
        schemes = {name: outline.description for name, outline in encoder.outlines.items()}
        return Written(encoder.format.name, schemes, writer.total_bytes, encoder.readers)

    return in_first_fit(contents, [format] if format else formats_to_try(contents), write)


@contextmanager
def _blaming_format() -> Iterator[None]:
    """Mark a CheckpointError from the block as one that another format may not have."""
    try:
        yield
    except CheckpointError as error:
        raise _UnfitFormatError(*error.args) from error
