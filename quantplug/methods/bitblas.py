"""`--quantization bitblas`, with the class interface that vLLM 0.15 had for it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from quantplug import formats
from quantplug.formats.base import warn_once
from quantplug.formats.bitblas import BitBLASFormat
from quantplug.formats.config import PER_CHANNEL, LayerSettings
from quantplug.kernels.bitblas import USUAL_BATCHES, tuning_for
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.detection import STOCK_GPTQ_FLAGS
from quantplug.methods.fillable import FillableLinearMethod, is_unfilled
from quantplug.packing import ceil_div
from quantplug.weight import QuantWeight


class BitBLASConfig(QuantplugConfig):
    """Serves files of all our formats, and dense models, which it quantizes as these arguments say."""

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

    def _adopt(self, stored_config: Mapping[str, Any]) -> None:
        super()._adopt(stored_config)
        config, default = self.format.config, self.format.config.default
        self.nbits = default.bits
        self.quant_method = config.method
        self.zeros_mode = config.zeros_mode or "quantized"
        self.storage_dtype, self.storage_torch_dtype = "int8", torch.int8
        self.pack_factor = Fraction(8, default.bits) if 8 % default.bits else 8 // default.bits

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, quant_method={self.quant_method})"

    @classmethod
    def get_name(cls) -> str:
        return "bitblas"

    @classmethod
    def reason_to_claim(cls, layout: str, config: Mapping[str, Any], flag: str | None, hf_config: Any) -> str | None:
        misread = layout == "bitblas" and flag in (*STOCK_GPTQ_FLAGS, "awq", "auto_awq")
        return "stock vLLM would not see that it is packed for BitBLAS" if misread else None

    def linear_method(self) -> "BitBLASLinearMethod":
        return BitBLASLinearMethod(self)

    def format_for(self, names: Collection[str]) -> formats.Format:
        # Code written for vLLM 0.15 gives BitBLAS tensors whatever layout its config names.
        as_configured = self.in_engine or "qzeros" in names or "qweight" not in names
        return self.format if as_configured else BitBLASFormat(self.format.config)


class GPTQBitBLASConfig(BitBLASConfig):
    """The name under which vLLM served GPTQ files on BitBLAS."""

    @classmethod
    def get_name(cls) -> str:
        return "gptq_bitblas"

    @classmethod
    def reason_to_claim(cls, layout: str, config: Mapping[str, Any], flag: str | None, hf_config: Any) -> None:
        return None  # bitblas does


class BitBLASLinearMethod(FillableLinearMethod):
    """Outside an engine, `qweight`, `scales` and `zeros` have BitBLAS's shapes and may be filled in place."""

    # For layers that the bitblas kernel serves: whether the library tunes them, and for which batch sizes.
    ENABLE_TUNING = False
    OPT_FEATURES = list(USUAL_BATCHES)  # noqa: RUF012 (a list in vLLM 0.15, and instances may have their own)

    quant_config: BitBLASConfig

    def _prepare(self, layer: Any, device: torch.device) -> None:
        with tuning_for(self.OPT_FEATURES if self.ENABLE_TUNING else ()):
            super()._prepare(layer, device)

    def _names_to_fill(self, settings: LayerSettings) -> list[str]:
        return ["qweight", "scales", "zeros"]

    def _fillable_format(self, layer: Any) -> formats.Format:
        return BitBLASFormat(replace(self.quant_config.format.config, rules=()))

    def _blank_tensors(
        self, stored_as: formats.Format, rows: int, columns: int, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        bits, groups = self.quant_config.weight_bits, stored_as.config.default.scheme.group_count(columns)
        packed_zeros = (groups, ceil_div(rows * bits, 8)), torch.int8
        forms = {
            "qweight": ((rows, ceil_div(columns * bits, 8)), torch.int8),
            "scales": ((rows, groups), dtype),
            "zeros": packed_zeros if self.quant_config.zeros_mode == "quantized" else ((rows, groups), dtype),
        }
        return {name: torch.empty(shape, dtype=kind, device="cpu") for name, (shape, kind) in forms.items()}

    def _decode_filled(self, layer: Any, stored_as: formats.Format, tensors: dict[str, Tensor]) -> QuantWeight:
        # vLLM 0.15 never read a symmetric layer's `zeros`, so callers may leave it unfilled, or clear it.
        if self.quant_config.is_sym and (is_unfilled(tensors["zeros"]) or not tensors["zeros"].any()):
            del tensors["zeros"]
        if stored_as.config.interleaved is None:
            interleaved = _was_written_in_float16(layer, self.quant_config.weight_bits)
            stored_as = BitBLASFormat(replace(stored_as.config, interleaved=interleaved))
        return super()._decode_filled(layer, stored_as, tensors)


def _was_written_in_float16(layer: Any, bits: int) -> bool:
    source_dtype = layer.quantplug_source_dtypes.get("scales")
    if source_dtype is None and layer.scales.dtype == torch.bfloat16 and bits < 8:
        warn_once(
            "Taking codes filled in beside bfloat16 scales as not interleaved, as vLLM 0.15 did. "
            "If they come from a float16 file, as most do, pass interleaved=True to BitBLASConfig."
        )
    return bool((source_dtype or layer.scales.dtype) != torch.bfloat16)
