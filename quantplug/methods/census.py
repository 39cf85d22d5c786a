"""Which modules of a checkpoint are quantized, read from its safetensors headers."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from safetensors import SafetensorError
from vllm.transformers_utils.config import get_safetensors_params_metadata

from quantplug.errors import CheckpointError
from quantplug.formats import FORMATS
from quantplug.formats.files import read_tensor_names
from quantplug.formats.gptq import EMBEDDING

_CODES = tuple({f".{stored_as.codes_name}" for stored_as in FORMATS.values()})


class Census:
    """Empty where there are no headers to read, as with dummy weights."""

    def __init__(self, tensor_names: Iterable[str] = ()) -> None:
        # vLLM's name for each tensor -> the checkpoint's.
        self._names = {name: name for name in tensor_names if name.endswith((".weight", ".bias", *_CODES))}

    @classmethod
    def of_model(cls, model: str, revision: str | None) -> Self:
        if Path(model).is_dir():
            return cls(read_tensor_names(Path(model)))
        try:
            return cls(get_safetensors_params_metadata(model, revision=revision))
        except (OSError, ValueError, MemoryError, SafetensorError) as error:
            raise CheckpointError(f"cannot read the safetensors headers of {model}: {error!r}") from error

    def rename(self, map_keys: Callable[[dict[str, str]], dict[str, str]]) -> None:
        # Old names stay: vLLM may apply a mapper twice, or only to some prefixes.
        self._names |= map_keys(self._names)

    def is_empty(self) -> bool:
        return not self._names

    def is_quantized(self, module: str) -> bool | None:
        """None if no such module is known."""
        if self._stored_codes(module):
            return True
        return False if f"{module}.weight" in self._names else None

    def lacks_bias(self, module: str) -> bool:
        return self.is_quantized(module) is not None and f"{module}.bias" not in self._names

    def has_quantized_experts(self) -> bool | None:
        if self.is_empty():
            return None
        return any(".experts." in name and name.endswith(_CODES) for name in self._names)

    def checkpoint_name(self, module: str) -> str | None:
        """The name that `dynamic` rules match. None if vLLM renamed the module in a way we were not told."""
        if self.is_empty():
            return module
        stored = self._stored_codes(module)
        return stored and stored.rpartition(".")[0]

    def quantized_embedding(self) -> str | None:
        modules = (name.rpartition(".")[0] for name in self._names if name.endswith(_CODES))
        return next(filter(EMBEDDING.search, modules), None)

    def _stored_codes(self, module: str) -> str | None:
        return next((self._names[module + codes] for codes in _CODES if module + codes in self._names), None)
