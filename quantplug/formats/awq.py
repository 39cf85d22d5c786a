"""AWQ files in the `gemm` packing: 4-bit codes and zero-points, both packed along the outputs."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format, LayerInfo, StoredTensor, require, require_shape
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings, Rule
from quantplug.formats.gptq_config import GPTQSettings, layer_settings, method_and_layout
from quantplug.formats.patterns import wildcard_pattern
from quantplug.packing import as_bytes, deinterleave, transpose, unpack
from quantplug.scheme import FLOAT_DTYPES, Scheme, ZeroPoint
from quantplug.weight import QuantWeight

_BITS = 4
_SKIPPED = "modules_to_not_convert"


class AWQFormat(Format):
    """Reads AutoAWQ's `qweight`, `qzeros` and `scales`."""

    name = transformers_name = "awq"
    side_files = ("quant_config.json",)
    needs_calibration = True
    stock_vllm_fault = None

    @classmethod
    def layout_of(cls, config: Keys) -> str | None:
        method, layout = method_and_layout(config)
        return cls.name if method == cls.name and layout != "bitblas" else None

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        for key in ("version", "format", "checkpoint_format"):
            if config.text(key) not in (None, "gemm"):
                raise config.unsupported(key, "quantplug reads only gemm, the usual AWQ packing")
        if config.text("backend") in ("llm-awq", "llm_awq"):
            raise config.unsupported("backend", "quantplug reads only AutoAWQ's gemm packing")
        config.refuse_transforms("rotation", "adapter")
        settings = layer_settings(config, GPTQSettings(Scheme(_BITS), group_size=128, symmetric=False))
        if settings.bits != _BITS:
            raise config.invalid("bits", settings.bits, "4, the only width that AWQ packs")
        rules = tuple(Rule(wildcard_pattern(entry, _SKIPPED), None) for entry in config.names(_SKIPPED) or ())
        return cls(CheckpointConfig(cls.name, cls.name, LayerSettings(settings.scheme), rules))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return (
            StoredTensor("qweight", torch.int32, output_axis=1),
            StoredTensor("qzeros", torch.int32, output_axis=1),
            StoredTensor("scales", torch.float16, output_axis=1),
        )

    def check_keys(self, keys: Collection[str]) -> None:
        """Refuse scaled activations, which AutoAWQ stores for an MLP that has no gate to fold them into."""
        for key in keys:
            if key.endswith((".act.scales", ".gelu_impl.scales")):
                raise CheckpointError(f"{key} divides that activation as the model runs, which quantplug does not do")

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        return awq_layer_info(tensors, self.config.default.scheme)

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        return decode_awq(tensors, self.config.default.scheme)

    def joining_key(self, module: str) -> Hashable | None:
        scheme = self.config.default.scheme
        return None if scheme.symmetric else scheme  # or each layer's zeros tell whether it is symmetric


def awq_layer_info(tensors: Mapping[str, Tensor], scheme: Scheme) -> LayerInfo:
    """Check the dtypes and shapes of an AWQ layer's tensors, and return its scheme and shape."""
    columns, words = require(tensors, "qweight", [torch.int32]).shape
    rows = words * 32 // scheme.bits
    groups = scheme.group_count(columns)
    cause = f"{rows} x {columns} weights in {scheme}"
    require_shape("scales", require(tensors, "scales", FLOAT_DTYPES), (groups, rows), cause)
    require_shape("qzeros", require(tensors, "qzeros", [torch.int32]), (groups, words), cause)
    return LayerInfo(scheme, (rows, columns))


def decode_awq(tensors: Mapping[str, Tensor], scheme: Scheme) -> QuantWeight:
    """Decode an AWQ layer, in which a word holds eight outputs in the order 0 2 4 6 1 3 5 7.

    Zero-points are stored even if the config says that there are none.
    """
    rows, columns = awq_layer_info(tensors, scheme).shape
    codes = transpose(deinterleave(as_bytes(tensors["qweight"]), _BITS), _BITS, rows)
    zeros = unpack(deinterleave(as_bytes(tensors["qzeros"]), _BITS), _BITS, rows).T
    weight = QuantWeight(replace(scheme, zero_point=ZeroPoint.INTEGER), columns, codes, tensors["scales"].T, zeros)
    return weight.with_plainest_zeros() if scheme.symmetric else weight
