"""Which of a checkpoint's modules are quantized, and which dense. Only the names and dtypes of its tensors tell."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

import torch

from quantplug.errors import CheckpointError
from quantplug.formats import FORMATS, Format
from quantplug.module_names import CACHE_SCALES, EMBEDDING, FUSED_WEIGHTS, ROUTERS
from quantplug.scheme import FP8

Dtypes = Mapping[str, torch.dtype]  # of all tensors, by key
Renaming = Callable[[dict[str, str]], dict[str, str]]


def quantized_modules(dtypes: Dtypes, fmt: Format) -> dict[str, bool]:
    """Each, with whether it is a layer's fused experts. Refuses codes that a reader would take for dense."""
    fmt.check_keys(dtypes)
    found = {}
    for key, dtype in dtypes.items():
        module, name = fmt.split_key(key)
        is_fused = name in fmt.fused_names
        marker = fmt.fused_names[-1] if is_fused else fmt.marker_name
        if module and (name == marker or name in fmt.other_markers):
            found[module] = is_fused
        is_scaled = dtypes.keys() & {f"{module}.{marker}", f"{key}_scale"} or fmt.has_marker(dtypes, f"{module}.")
        if (
            (is_fused or dtype == FP8 or _holds_codes(key, dtype))
            and not is_scaled
            and not fmt.is_dense("weight", dtype)
        ):
            if f"{key}_scale_inv" in dtypes:
                raise CheckpointError(f"{key} holds all experts, but quantplug reads {fmt.name} experts only as layers")
            raise CheckpointError(f"{key} is {_kind(dtype)}, but {module}.{marker} is missing. Is a shard absent?")
    _refuse_unknown_tensors(dtypes, {module for module, is_fused in found.items() if not is_fused}, fmt)
    return found


def _refuse_unknown_tensors(keys: Iterable[str], layers: Collection[str], fmt: Format) -> None:
    """Writers put them there to change what a layer computes. A router may have parameters of its own."""
    known = {"weight", "bias", *fmt.unused_names, *(tensor.name for tensor in fmt.stored_tensors())}
    for key in keys:
        module, name = fmt.split_key(key)
        is_unknown = name not in known if module in layers else module.rpartition(".")[0] in layers
        if is_unknown and not (module.endswith(ROUTERS) or key.endswith(CACHE_SCALES)):
            raise CheckpointError(f"{key} is no tensor of any {fmt.name} layer. Unless the model needs it, delete it")


def check_dense(dtypes: Dtypes) -> None:
    """For a checkpoint whose config says that it is."""
    markers = tuple(f".{name}" for cls in FORMATS.values() for name in (cls.marker_name, *cls.fused_names))
    for key, dtype in dtypes.items():
        if key.endswith(".codes") and f"{key.removesuffix('.codes')}.scheme" in dtypes:
            raise CheckpointError(f"{key} is from a state dict, which is no checkpoint; save the model with save_model")
        if dtype == FP8 or _holds_codes(key, dtype) or (key.endswith(markers) and not dtype.is_floating_point):
            raise CheckpointError(f"{key} is {_kind(dtype)}, but config.json has no quantization_config")


def _holds_codes(key: str, dtype: torch.dtype) -> bool:
    return key.endswith((".weight", ".weight_packed")) and (dtype.itemsize == 1 or not dtype.is_floating_point)


def _kind(dtype: torch.dtype) -> str:
    return "FP8" if dtype == FP8 else "quantized"


class CheckpointIndex:
    """Answers under a model's own names for its modules, as well as the checkpoint's. Empty for a dense model."""

    def __init__(self) -> None:
        self._keys: dict[str, str] = {}  # any name for a tensor -> the checkpoint's
        self._marker = ""  # how the key of a quantized module's marker ends
        self._renamings: list[Renaming] = []
        self._tensor_counts: Counter[str] = Counter()
        self.has_cache_scales = False

    def read(self, dtypes: Dtypes, fmt: Format) -> None:
        """Replaces what it knew of another checkpoint. The renamings stay."""
        quantized, self._marker = quantized_modules(dtypes, fmt), f".{fmt.marker_name}"
        keys = [key for key in dtypes if key.endswith((".weight", ".bias"))]
        # Each of the two tensors of fused experts counts as a module.
        keys += [f"{key}.weight" for key in dtypes if key.endswith(tuple(f".experts.{w}" for w in FUSED_WEIGHTS))]
        for module, is_fused in quantized.items():
            keys += [f"{module}.{w}{self._marker}" for w in FUSED_WEIGHTS] if is_fused else [module + self._marker]
        self._keys, names = {key: key for key in keys}, {tensor.name for tensor in fmt.stored_tensors()}
        self._tensor_counts = Counter(module for module, name in map(fmt.split_key, dtypes) if name in names)
        self.has_cache_scales = any(key.endswith(CACHE_SCALES) for key in dtypes)
        for renaming in self._renamings:
            self._keys |= renaming(self._keys)

    def rename(self, renaming: Renaming) -> None:
        # Old names stay: vLLM may apply a mapper twice, or only to some prefixes.
        self._keys |= renaming(self._keys)
        self._renamings.append(renaming)

    def is_empty(self) -> bool:
        return not self._keys

    def is_quantized(self, module: str) -> bool | None:
        """None if no such module is known."""
        if module + self._marker in self._keys:
            return True
        return False if f"{module}.weight" in self._keys else None

    def tensor_count(self, module: str) -> int:
        """Of the format's own, by the checkpoint's name for the module. 0 if it is unknown."""
        return self._tensor_counts[module]

    def lacks_bias(self, module: str) -> bool:
        return self.is_quantized(module) is not None and f"{module}.bias" not in self._keys

    def has_quantized_experts(self, prefix: str) -> bool | None:
        """None if it is empty. If the model renamed the layer, the other layers answer for it."""
        own = prefix.partition(".experts")[0] + ".experts."
        keys = [key for key in self._keys if key.startswith(own)] or [key for key in self._keys if ".experts." in key]
        return None if self.is_empty() else any(key.endswith(self._marker) for key in keys)

    def checkpoint_name(self, module: str) -> str | None:
        """The name that a config's rules match. None if the model renamed the module in a way we were not told."""
        if self.is_empty():
            return module
        key = self._keys.get(module + self._marker)
        return key and key.removesuffix(self._marker)

    def quantized_embedding(self) -> str | None:
        modules = (key.removesuffix(self._marker) for key in self._keys if key.endswith(self._marker))
        return next(filter(EMBEDDING.search, modules), None)
