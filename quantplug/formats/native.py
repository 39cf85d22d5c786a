"""quantplug's own files, for what no other format can say, such as a rotation: each layer in its canonical form.

A reader that does not know them must fail. vLLM refuses the method by name. transformers only warns of it, so the
codes are a flat `weight`, which fits no layer.

A layer has the tensors that layers/state.py lists, with `weight_header` for `scheme`, and `weight` for `codes`.
compressed-tensors could not hold a rotation, because its `transform_config` cannot express a scale for each column.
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
from quantplug.formats.readers import TransformersOutline
from quantplug.module_names import HEAD
from quantplug.scheme import E8M0, FLOAT_DTYPES, FP8, Scheme, ZeroPoint
from quantplug.serialization import header_of, weight_from
from quantplug.weight import QuantWeight

_VERSION = 1
_HEADER = "weight_header"
# The allowed dtypes and the number of axes of each tensor besides the codes.
_TABLES = {
    "scales": ((*FLOAT_DTYPES, FP8, E8M0), 2),
    "zeros": ((torch.uint8, *FLOAT_DTYPES), 2),
    "row_group": ((torch.int32,), 1),
    "column_group": ((torch.int32,), 1),
    "row_scale": ((torch.float32,), 1),
    "input_scales": ((torch.float16,), 1),
}


class NativeFormat(Format):
    """Reads and writes the tensors of a `QuantWeight` as they are, with a header for each layer's scheme."""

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
            settings = LayerSettings(Scheme.from_stored(config.first("scheme")))
        except (TypeError, ValueError) as error:
            raise config.invalid("scheme", config.first("scheme"), f"the fields of a Scheme ({error})") from error
        skipped = config.names("modules_to_not_convert") or ()
        has_head = bool(config.flag("lm_head"))
        return cls(CheckpointConfig(cls.name, cls.name, settings, skipped=skipped, quantized_head=has_head))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return (
            StoredTensor("weight", torch.uint8, output_axis=None),
            StoredTensor(_HEADER, torch.uint8, output_axis=None),
            *(StoredTensor(name, dtypes[0], output_axis=None) for name, (dtypes, _) in _TABLES.items()),
        )

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        header = require(tensors, _HEADER, [torch.uint8], axes=1)
        codes = require(tensors, "weight", [torch.uint8], axes=1)
        tables = {}
        for name, (dtypes, axes) in _TABLES.items():
            if name == "scales" or name in tensors:  # all others are optional
                tables[name] = require(tensors, name, dtypes, axes)
        weight = weight_from(header, codes, tables, "this layer")
        if weight.scheme.fp8:
            require({"weight": codes.view(FP8)}, "weight", [FP8], axes=1)  # refuses codes that are NaN
        has_integer_zeros = weight.scheme.zero_point is ZeroPoint.INTEGER
        if has_integer_zeros and not codes.is_meta and tables["zeros"].max() > weight.scheme.largest_code:
            raise CheckpointError(f"'zeros' exceed the codes of {weight.scheme}; the checkpoint is damaged")
        return weight

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        return True

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        """Return a config with the commonest scheme, for code that reads no tensors. Each layer has its own header."""
        commonest = Counter(weight.scheme for weight in weights.values()).most_common(1)[0][0]
        return {
            "quant_method": cls.name,
            "version": _VERSION,
            "scheme": asdict(commonest),
            "modules_to_not_convert": list(dense),
            "lm_head": any(map(HEAD.search, weights)),
        }

    @classmethod
    def might_mislead_transformers(cls, model: TransformersOutline) -> bool:
        return not (model.layer_schemes or model.joins_experts)  # Any weight that it can place has the wrong shape.

    @classmethod
    def refused_by_transformers(cls, config: dict[str, Any], reason: str) -> dict[str, Any]:
        # It reads no other keys of a method that it does not know, and refuses these two together.
        return config | {"load_in_4bit": True, "load_in_8bit": True, "note": reason}

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        # Copy the tensors, because layers may share one, and safetensors refuses that.
        tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in weight.tensors().items()}
        groups = {name: index.int() for name, index in tensors.items() if name.endswith("_group")}
        return {"weight": tensors.pop("codes").flatten(), _HEADER: header_of(weight), **tensors, **groups}
