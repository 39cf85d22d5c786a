"""Which modules of a checkpoint are quantized, read from its safetensors headers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

from safetensors import SafetensorError
from vllm.transformers_utils.config import get_safetensors_params_metadata

from quantplug.errors import CheckpointError
from quantplug.formats import FORMATS
from quantplug.formats.checkpoint import Checkpoint
from quantplug.formats.files import shard_paths
from quantplug.formats.gptq import EMBEDDING
from quantplug.weight import FP8

_MARKERS = tuple({f".{stored_as.marker_name}" for stored_as in FORMATS.values()})

Renaming = Callable[[dict[str, str]], dict[str, str]]


class Census:
    """Empty where there are no headers to read, as with dummy weights."""

    def __init__(self, tensor_names: Iterable[str] = ()) -> None:
        # vLLM's name for each tensor -> the checkpoint's.
        self._names = {name: name for name in tensor_names if name.endswith((".weight", ".bias", *_MARKERS))}
        self._renamings: list[Renaming] = []
        self._offered: set[str] = set()

    @classmethod
    def of_model(cls, model: str, revision: str | None) -> Self:
        if Path(model).is_dir():
            entries = Checkpoint(shard_paths(Path(model))).entries
            return cls(_usual_names({name: entry.dtype == FP8 for name, entry in entries.items()}))
        try:
            headers = get_safetensors_params_metadata(model, revision=revision)
        except (OSError, ValueError, MemoryError, SafetensorError) as error:
            raise CheckpointError(f"cannot read the safetensors headers of {model}: {error!r}") from error
        return cls(_usual_names({name: header.get("dtype") == "F8_E4M3" for name, header in headers.items()}))

    def rename(self, map_keys: Renaming) -> None:
        # Old names stay: vLLM may apply a mapper twice, or only to some prefixes.
        self._names |= map_keys(self._names)
        self._renamings.append(map_keys)

    def follow(self, model: str) -> None:
        """Reads the headers of another checkpoint. What vLLM told us as it built the model still holds."""
        self._names = self.of_model(model, None)._names
        for map_keys in self._renamings:
            self._names |= map_keys(self._names)

    def note_offered(self, module: str) -> None:
        """vLLM has asked which method should serve it."""
        self._offered.add(module)

    def was_offered(self, module: str) -> bool:
        return module in self._offered

    def is_empty(self) -> bool:
        return not self._names

    def is_quantized(self, module: str) -> bool | None:
        """None if no such module is known."""
        if self._stored_marker(module):
            return True
        return False if f"{module}.weight" in self._names else None

    def lacks_bias(self, module: str) -> bool:
        return self.is_quantized(module) is not None and f"{module}.bias" not in self._names

    def has_quantized_experts(self, prefix: str) -> bool | None:
        """None if there are no headers. If vLLM renamed the layer, the other layers answer for it."""
        own = prefix.partition(".experts")[0] + ".experts."
        names = [name for name in self._names if name.startswith(own)] or [n for n in self._names if ".experts." in n]
        return None if self.is_empty() else any(name.endswith(_MARKERS) for name in names)

    def checkpoint_name(self, module: str) -> str | None:
        """The name that `dynamic` rules match. None if vLLM renamed the module in a way we were not told."""
        if self.is_empty():
            return module
        stored = self._stored_marker(module)
        return stored and stored.rpartition(".")[0]

    def quantized_embedding(self) -> str | None:
        modules = (name.rpartition(".")[0] for name in self._names if name.endswith(_MARKERS))
        return next(filter(EMBEDDING.search, modules), None)

    def _stored_marker(self, module: str) -> str | None:
        return next((self._names[module + mark] for mark in _MARKERS if module + mark in self._names), None)


def _usual_names(is_fp8: Mapping[str, bool]) -> Iterator[str]:
    """Fused experts count as a module."""
    for name in is_fp8:
        if is_fp8[name] and f"{name}_scale" not in is_fp8:  # a dense layer would take the bare codes
            raise CheckpointError(f"{name} is FP8, but {name}_scale is missing. Is a shard absent?")
        if name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
            yield name + (".weight_scale" if is_fp8[name] else ".weight")
        else:
            yield name
