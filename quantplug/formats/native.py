"""quantplug's own files, for what no other format can say, such as a rotation: each layer in its canonical form.

A reader that does not know them must fail. vLLM refuses the method by name. transformers only warns of it, so the
codes are a flat `weight`, which fits no layer.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format, StoredTensor, require
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings
from quantplug.module_names import HEAD
from quantplug.scheme import E8M0, FLOAT_DTYPES, FP8, Scheme, ZeroPoint
from quantplug.serialization import header_of, weight_from
from quantplug.weight import QuantWeight

_VERSION = 1
_HEADER = "weight_header"
# The dtypes and the number of axes of each.
_TABLES = {
    "scales": ((*FLOAT_DTYPES, FP8, E8M0), 2),
    "zeros": ((torch.uint8, *FLOAT_DTYPES), 2),
    "row_group": ((torch.int32,), 1),
    "column_group": ((torch.int32,), 1),
    "row_scale": ((torch.float32,), 1),
    "input_scales": ((torch.float16,), 1),
}


class NativeFormat(Format):
    name = "quantplug"
    marker_name = _HEADER
    header_names = (_HEADER,)
    widths = tuple(range(1, 9))
    holds_rotation = True

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        if config.whole("version") != _VERSION:
            raise config.unsupported("version", f"this release reads version {_VERSION}; upgrade quantplug")
        try:
            settings = LayerSettings(Scheme(**config.first("scheme")))
        except (TypeError, ValueError) as error:
            raise config.invalid("scheme", config.first("scheme"), f"the fields of a Scheme ({error})") from error
        skipped = config.names("modules_to_not_convert") or ()
        return cls(CheckpointConfig(cls.name, cls.name, settings, (), skipped, bool(config.flag("lm_head"))))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        dtypes = {"weight": torch.uint8, _HEADER: torch.uint8} | {name: own[0][0] for name, own in _TABLES.items()}
        return tuple(StoredTensor(name, dtype, output_axis=None) for name, dtype in dtypes.items())

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        header, codes = (require(tensors, name, [torch.uint8], axes=1) for name in (_HEADER, "weight"))
        tables = {name: require(tensors, name, *own) for name, own in _TABLES.items() if name in (*tensors, "scales")}
        weight = weight_from(header, codes, tables, "this layer")
        if weight.scheme.fp8:
            require({"weight": codes.view(FP8)}, "weight", [FP8], axes=1)
        is_whole = weight.scheme.zero_point is ZeroPoint.INTEGER and not codes.is_meta
        if is_whole and tables["zeros"].max() > weight.scheme.largest_code:
            raise CheckpointError(f"'zeros' exceed the codes of {weight.scheme}; the checkpoint is damaged")
        return weight

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        return True

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        """Each layer's header has its own scheme. The commonest is here for what reads no tensors."""
        commonest = Counter(weight.scheme for weight in weights.values()).most_common(1)[0][0]
        return {
            "quant_method": cls.name,
            "version": _VERSION,
            "scheme": asdict(commonest),
            "modules_to_not_convert": list(dense),
            "lm_head": any(map(HEAD.search, weights)),
        }

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        # Copies, since layers may share a tensor, and safetensors refuses that.
        tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in weight.tensors().items()}
        groups = {name: index.int() for name, index in tensors.items() if name.endswith("_group")}
        return {"weight": tensors.pop("codes").flatten(), _HEADER: header_of(weight), **tensors, **groups}
