"""Which of a checkpoint's modules are quantized, and which dense. Only the names and dtypes of its tensors tell."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Set

import torch

from quantplug.errors import CheckpointError
from quantplug.formats import FORMATS, Format
from quantplug.module_names import CACHE_SCALES, EMBEDDING, FUSED_WEIGHTS, ROUTERS, canonical_key
from quantplug.scheme import FP8

Dtypes = Mapping[str, torch.dtype]  # of all tensors, by key
Renaming = Callable[[dict[str, str]], dict[str, str]]  # renames the keys of a dict

_DENSE, _QUANTIZED = ".weight", ".qweight"  # in the index, a module's key ends in one of these, whatever the format


def quantized_modules(dtypes: Dtypes, fmt: Format) -> dict[str, bool]:
    """Return each quantized module, with whether it is a layer's fused experts.

    Refuses codes that a reader would take for a dense weight, and tensors that are foreign to a quantized layer.
    """
    fmt.check_keys(dtypes)
    found = {}
    for key, dtype in dtypes.items():
        module, name = fmt.split_key(key)
        is_fused = name in fmt.fused_names
        marker = fmt.fused_names[-1] if is_fused else fmt.marker_name
        if module and (name == marker or name in fmt.other_markers):
            found[module] = is_fused
        is_packed = (is_fused or dtype == FP8 or _holds_codes(key, dtype)) and not fmt.is_dense("weight", dtype)
        has_scale = f"{module}.{marker}" in dtypes or f"{key}_scale" in dtypes or fmt.has_marker(dtypes, f"{module}.")
        if is_packed and not has_scale:
            if f"{key}_scale_inv" in dtypes:
                raise CheckpointError(f"{key} holds all experts, but quantplug reads {fmt.name} experts only as layers")
            raise CheckpointError(f"{key} is {_kind(dtype)}, but {module}.{marker} is missing. Is a shard absent?")
    _refuse_unknown_tensors(dtypes, {module for module, is_fused in found.items() if not is_fused}, fmt)
    return found


def _refuse_unknown_tensors(keys: Iterable[str], layers: Collection[str], fmt: Format) -> None:
    """Refuse a tensor inside a quantized layer that the format does not know: it may change what the layer computes.

    A router may have parameters of its own.
    """
    known = {"weight", "bias", *fmt.unused_names, *(tensor.name for tensor in fmt.stored_tensors())}
    for key in keys:
        module, name = fmt.split_key(key)
        is_unknown = name not in known if module in layers else module.rpartition(".")[0] in layers
        if is_unknown and not (module.endswith(ROUTERS) or key.endswith(CACHE_SCALES)):
            raise CheckpointError(f"{key} is no tensor of any {fmt.name} layer. Unless the model needs it, delete it")


def check_dense(dtypes: Dtypes) -> None:
    """Refuse quantized tensors in a checkpoint whose config says that it is dense."""
    markers = tuple(f".{name}" for cls in FORMATS.values() for name in (cls.marker_name, *cls.fused_names))
    for key, dtype in dtypes.items():
        if key.endswith(".codes") and f"{key.removesuffix('.codes')}.scheme" in dtypes:
            raise CheckpointError(f"{key} is from a state dict, which is no checkpoint; save the model with save_model")
        if dtype == FP8 or _holds_codes(key, dtype) or (key.endswith(markers) and not dtype.is_floating_point):
            raise CheckpointError(f"{key} is {_kind(dtype)}, but config.json has no quantization_config")


def _holds_codes(key: str, dtype: torch.dtype) -> bool:
    """Return whether a tensor has a weight's name, but a dtype that no dense weight has."""
    return key.endswith((".weight", ".weight_packed")) and (dtype.itemsize == 1 or not dtype.is_floating_point)


def _kind(dtype: torch.dtype) -> str:
    """Return the word for codes of this dtype in an error message."""
    return "FP8" if dtype == FP8 else "quantized"


class CheckpointIndex:
    """An index of which modules a checkpoint stores quantized, and with which tensors.

    A module is found by the checkpoint's name for it, or by the model's after `rename`. It is empty until `read`.
    """

    def __init__(self) -> None:
        self.has_cache_scales = False
        self._keys: dict[str, str] = {}  # any name for a module's key -> the checkpoint's
        self._renamings: list[Renaming] = []
        self._tensor_names: dict[str, set[str]] = {}

    def read(self, dtypes: Dtypes, fmt: Format | None) -> None:
        """Index a checkpoint in place of any earlier one. With no format it must be dense. The renamings stay."""
        dtypes = {canonical_key(key): dtype for key, dtype in dtypes.items()}
        if fmt is None:
            check_dense(dtypes)
        quantized = quantized_modules(dtypes, fmt) if fmt else {}
        keys = [key for key in dtypes if key.endswith(_DENSE)]
        # Each of the two tensors of fused experts counts as a module.
        keys += [key + _DENSE for key in dtypes if key.endswith(tuple(f".experts.{name}" for name in FUSED_WEIGHTS))]
        for module, is_fused in quantized.items():
            modules = [f"{module}.{name}" for name in FUSED_WEIGHTS] if is_fused else [module]
            keys += [each + _QUANTIZED for each in modules]
        self._keys = {key: key for key in keys}
        for renaming in self._renamings:
            self._keys |= renaming(self._keys)
        self._tensor_names = _stored_names_by_module(dtypes, fmt) if fmt else {}
        self.has_cache_scales = any(key.endswith(CACHE_SCALES) for key in dtypes)

    def rename(self, renaming: Renaming) -> None:
        """Add the names that a model's class gives to the modules.

        The old names stay, since vLLM may apply a mapper twice, or only to some prefixes.
        """
        self._keys |= renaming(self._keys)
        self._renamings.append(renaming)

    def is_empty(self) -> bool:
        """Return whether it knows no module, as when the checkpoint's headers could not be read."""
        return not self._keys

    def is_quantized(self, module: str) -> bool | None:
        """Return whether a module is stored quantized, or None if no such module is known."""
        if module + _QUANTIZED in self._keys:
            return True
        return False if module + _DENSE in self._keys else None

    def tensor_names(self, module: str) -> Set[str]:
        """Return the names of the format's tensors that a module has, by the checkpoint's name for that module."""
        return self._tensor_names.get(module, frozenset())

    def has_quantized_experts(self, layer: str) -> bool | None:
        """Return whether any expert of a layer is quantized, or None if the index is empty.

        If the model's class renamed the layer, the experts of all layers answer for it.
        """
        if self.is_empty():
            return None
        own = layer.partition(".experts")[0] + ".experts."
        keys = [key for key in self._keys if key.startswith(own)] or [key for key in self._keys if ".experts." in key]
        return any(key.endswith(_QUANTIZED) for key in keys)

    def checkpoint_name(self, module: str) -> str | None:
        """Return the checkpoint's name for a quantized module, or None if no such module is known."""
        if self.is_empty():
            return module
        key = self._keys.get(module + _QUANTIZED)
        return key and key.removesuffix(_QUANTIZED)

    def quantized_embedding(self) -> str | None:
        """Return the name of the token embedding, if that is quantized."""
        modules = (key.removesuffix(_QUANTIZED) for key in self._keys if key.endswith(_QUANTIZED))
        return next(filter(EMBEDDING.search, modules), None)


def _stored_names_by_module(keys: Iterable[str], fmt: Format) -> dict[str, set[str]]:
    """Return, for each module, which of the format's tensors it has."""
    stored = {tensor.name for tensor in fmt.stored_tensors()}
    names = defaultdict(set)
    for module, name in map(fmt.split_key, keys):
        if name in stored:
            names[module].add(name)
    return dict(names)
