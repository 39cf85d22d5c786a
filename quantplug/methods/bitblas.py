"""`--quantization bitblas`, with the class interface that vLLM 0.15 had for it."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, ClassVar

import torch
from torch import Tensor

from quantplug import formats
from quantplug.formats.bitblas import BitBLASFormat
from quantplug.formats.gptq_config import PER_CHANNEL, GPTQFamily, scheme_keys
from quantplug.kernels.bitblas import DEFAULT_BATCHES, tuning_for
from quantplug.logs import warn_once
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.gptq import GPTQTorchConfig
from quantplug.methods.linear import QuantplugLinearMethod
from quantplug.methods.standalone import StandaloneMixin, is_unfilled
from quantplug.packing import ceil_div
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)


class BitBLASConfig(QuantplugConfig):
    """Serves files of all our formats, and dense models, which it quantizes as these arguments say."""

    own_format: ClassVar[type[formats.Format] | None] = BitBLASFormat
    stock_flags = (*GPTQTorchConfig.stock_flags, "awq", "auto_awq")

    def __init__(
        self,
        weight_bits: int = 4,
        group_size: int | None = 64,
        desc_act: bool | None = False,
        is_sym: bool | None = False,
        quant_method: str | None = "gptq",
        lm_head_quantized: bool = False,
        *,
        zeros_mode: str | None = None,
        interleaved: bool | None = None,
    ) -> None:
        super().__init__(
            {
                "checkpoint_format": "bitblas",
                "quant_method": quant_method,
                "bits": weight_bits,
                "group_size": PER_CHANNEL if group_size is None else group_size,
                "desc_act": desc_act,
                "sym": bool(is_sym),
                "lm_head": lm_head_quantized,
                "zeros_mode": zeros_mode,
                "interleaved": interleaved,
            }
        )

    def _read_config(self, stored_config: Mapping[str, Any]) -> None:
        super()._read_config(stored_config)
        self.nbits, self.quant_method = self.weight_bits, self.format.config.method
        self.zeros_mode = getattr(self.format.config, "zeros_mode", None) or "quantized"
        self.storage_dtype, self.storage_torch_dtype = "int8", torch.int8
        self.pack_factor = Fraction(8, self.nbits) if 8 % self.nbits else 8 // self.nbits

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, quant_method={self.quant_method})"

    @classmethod
    def get_name(cls) -> str:
        return "bitblas"

    def _config_of_recipe(self, recipe: Scheme, quantized_head: bool) -> dict[str, Any]:
        return self.stored_config | scheme_keys(recipe) | {"lm_head": quantized_head}

    def linear_method(self) -> "BitBLASLinearMethod":
        return BitBLASLinearMethod(self)

    def format_for(self, names: Collection[str]) -> formats.Format:
        # Code written for vLLM 0.15 gives BitBLAS tensors whatever layout its config names.
        as_configured = self.in_engine or "qzeros" in names or "qweight" not in names
        is_bitblas = isinstance(self.format, GPTQFamily) and not as_configured
        return BitBLASFormat(self.format.config) if is_bitblas else self.format


class GPTQBitBLASConfig(BitBLASConfig):
    """The name under which vLLM served GPTQ files on BitBLAS."""

    own_format = None

    @classmethod
    def get_name(cls) -> str:
        return "gptq_bitblas"


class BitBLASLinearMethod(StandaloneMixin, QuantplugLinearMethod):
    """Outside an engine, `qweight`, `scales` and `zeros` have BitBLAS's shapes and may be filled in place."""

    # For layers that the bitblas kernel serves: whether the library tunes them, and for which batch sizes.
    ENABLE_TUNING = False
    OPT_FEATURES = list(DEFAULT_BATCHES)  # noqa: RUF012 (a list in vLLM 0.15, and instances may have their own)

    quant_config: BitBLASConfig

    def _prepare(self, layer: Any, device: torch.device) -> None:
        with tuning_for(self.OPT_FEATURES if self.ENABLE_TUNING else ()):
            super()._prepare(layer, device)

    def _names_to_fill(self, settings: formats.LayerSettings) -> list[str]:
        return ["qweight", "scales", "zeros"]

    def _standalone_format(self, layer: Any) -> formats.Format | None:
        fmt = self.quant_config.format
        return BitBLASFormat(replace(fmt.config, rules=())) if isinstance(fmt, GPTQFamily) else None

    def _blank_tensors(self, fmt: formats.Format, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Tensor]:
        bits, groups = self.quant_config.weight_bits, fmt.config.default.scheme.group_count(columns)
        packed_zeros = (groups, ceil_div(rows * bits, 8)), torch.int8
        forms = {
            "qweight": ((rows, ceil_div(columns * bits, 8)), torch.int8),
            "scales": ((rows, groups), dtype),
            "zeros": packed_zeros if self.quant_config.zeros_mode == "quantized" else ((rows, groups), dtype),
        }
        return {name: torch.empty(shape, dtype=kind, device="cpu") for name, (shape, kind) in forms.items()}

    def _decode_filled(self, layer: Any, fmt: formats.Format, tensors: dict[str, Tensor]) -> QuantWeight:
        # vLLM 0.15 never read a symmetric layer's `zeros`, so callers may leave it unfilled, or clear it.
        if self.quant_config.is_sym and (is_unfilled(tensors["zeros"]) or not tensors["zeros"].any()):
            del tensors["zeros"]
        if isinstance(fmt, BitBLASFormat) and fmt.config.interleaved is None:
            interleaved = _was_written_in_float16(layer, self.quant_config.weight_bits)
            fmt = BitBLASFormat(replace(fmt.config, interleaved=interleaved))
        return super()._decode_filled(layer, fmt, tensors)


def _was_written_in_float16(layer: Any, bits: int) -> bool:
    source_dtype = layer.quantplug_source_dtypes.get("scales")
    if source_dtype is None and layer.scales.dtype == torch.bfloat16 and bits < 8:
        warn_once(
            logger,
            "Taking codes filled in beside bfloat16 scales as not interleaved, as vLLM 0.15 did. "
            "If they come from a float16 file, as most do, pass interleaved=True to BitBLASConfig.",
        )
    return bool((source_dtype or layer.scales.dtype) != torch.bfloat16)
