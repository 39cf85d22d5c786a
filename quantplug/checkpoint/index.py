"""Which of a checkpoint's modules are quantized, and which dense. Only the names and dtypes of its tensors tell."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Set

import torch

from quantplug.checkpoint.foreign import refuse_foreign_tensors
from quantplug.errors import CheckpointError
from quantplug.formats import FORMATS, Format
from quantplug.formats.experts import split_key
from quantplug.module_names import CACHE_SCALES, EMBEDDING, PROJECTIONS, ROUTERS, canonical_key
from quantplug.scheme import FP8, is_code_dtype

Dtypes = Mapping[str, torch.dtype]  # of all tensors, by key
Renaming = Callable[[dict[str, str]], dict[str, str]]  # renames the keys of a dict

_DENSE, _QUANTIZED = ".weight", ".qweight"  # in the index, a module's key ends in one of these, whatever the format
_EXPERTS = re.compile(rf"\.experts\.|moe\.({'|'.join(PROJECTIONS)})\.")  # in the key of any layer's experts


def keys_by_module(keys: Iterable[str], fmt: Format | None) -> dict[str, dict[str, str]]:
    """Return the keys of each module's tensors, by their names in it. Refuse two keys for one tensor."""
    modules: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        module, name = split_key(fmt, key)
        if modules[module].setdefault(name, key) != key:
            raise CheckpointError(f"{modules[module][name]} and {key} are two names for one tensor; delete one")
    return dict(modules)


def quantized_modules(dtypes: Dtypes, fmt: Format) -> list[str]:
    """Return the quantized modules. A stack, which holds one projection of all experts of a layer, is one module.

    Refuses codes that a reader would take for a dense weight, and tensors that are foreign to a quantized layer.
    """
    fmt.check_keys(dtypes)
    found = []
    for module, keys in keys_by_module(dtypes, fmt).items():
        codes = [key for name, key in keys.items() if _holds_codes(name, dtypes[key])]
        # A format's `has_marker` may also take a name that dense modules have, which counts only beside codes.
        is_marked = fmt.has_marker(keys) if codes else bool(keys.keys() & {fmt.marker_name, *fmt.other_markers})
        if module and is_marked:
            found.append(module)
        elif codes:
            raise CheckpointError(
                f"{codes[0]} is {_kind(dtypes[codes[0]])}, but {module}.{fmt.marker_name} is missing, which a layer "
                f"of a {fmt.name} file has; found {sorted(keys)}"
            )
    _refuse_unknown_tensors(dtypes, set(found), fmt)
    return found


def _refuse_unknown_tensors(keys: Iterable[str], layers: Collection[str], fmt: Format) -> None:
    """Refuse a tensor inside a quantized layer that the format does not know: it may change what the layer computes.

    A router may have parameters of its own.
    """
    known = {"bias", *fmt.unused_names, *(tensor.name for tensor in fmt.stored_tensors())}
    for key in keys:
        module, name = split_key(fmt, key)
        is_unknown = name not in known if module in layers else module.rpartition(".")[0] in layers
        if is_unknown and not (module.endswith(ROUTERS) or key.endswith(CACHE_SCALES)):
            raise CheckpointError(f"{key} is no tensor of any {fmt.name} layer. Unless the model needs it, delete it")


def check_dense(dtypes: Dtypes) -> None:
    """Refuse quantized tensors in a checkpoint whose config says that it is dense."""
    refuse_foreign_tensors(dtypes)
    markers = {cls.marker_name for cls in FORMATS.values()}
    for key, dtype in dtypes.items():
        if key.endswith(".codes") and f"{key.removesuffix('.codes')}.scheme" in dtypes:
            raise CheckpointError(f"{key} is from a state dict, which is no checkpoint; save the model with save_model")
        _, name = split_key(None, key)
        if _holds_codes(name, dtype) or (name in markers and not dtype.is_floating_point):
            raise CheckpointError(f"{key} is {_kind(dtype)}, but config.json has no quantization_config")


def _holds_codes(name: str, dtype: torch.dtype) -> bool:
    """Return whether a module's tensor is FP8, or has a weight's name and a dtype that no dense weight has."""
    return dtype == FP8 or (name in ("weight", "weight_packed") and is_code_dtype(dtype))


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
        quantized = quantized_modules(dtypes, fmt) if fmt else []
        modules = keys_by_module(dtypes, fmt)
        keys = [module + _DENSE for module, names in modules.items() if "weight" in names]
        keys += [module + _QUANTIZED for module in quantized]
        self._keys = {key: key for key in keys}
        for renaming in self._renamings:
            self._keys |= renaming(self._keys)
        stored = {tensor.name for tensor in fmt.stored_tensors()} if fmt else set()
        self._tensor_names = {module: names.keys() & stored for module, names in modules.items()}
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
        parent = layer.partition(".experts")[0]
        stacks = tuple(f"{parent}.{projection}." for projection in PROJECTIONS)
        keys = (
            [key for key in self._keys if key.startswith(f"{parent}.experts.")]
            or [key for key in self._keys if key.startswith(stacks)]
            or [key for key in self._keys if _EXPERTS.search(key)]
        )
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
