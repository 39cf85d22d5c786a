"""`--quantization bitblas`, with the constructor that vLLM 0.15 had for it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from quantplug import formats
from quantplug.formats.bitblas import BitBLASFormat
from quantplug.formats.gptq_config import PER_CHANNEL, GPTQFamily
from quantplug.kernels.bitblas import DEFAULT_BATCHES, tuning_for
from quantplug.layers.parts import Part, Weight
from quantplug.logs import warn_once
from quantplug.methods.gptq import GPTQTorchConfig
from quantplug.methods.standalone import LayerInputs, StandaloneConfig, StandaloneLinearMethod, is_unfilled
from quantplug.packing import ceil_div
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)


class BitBLASConfig(StandaloneConfig):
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

    @property
    def zeros_mode(self) -> str:
        """How the zero-points are stored: "quantized" as packed integers, or else as floats."""
        return getattr(self.format.config, "zeros_mode", None) or "quantized"

    @classmethod
    def get_name(cls) -> str:
        return "bitblas"

    def linear_method(self) -> "BitBLASLinearMethod":
        return BitBLASLinearMethod(self)


class GPTQBitBLASConfig(BitBLASConfig):
    """The name under which vLLM served GPTQ files on BitBLAS."""

    own_format = None

    @classmethod
    def get_name(cls) -> str:
        return "gptq_bitblas"


class BitBLASLinearMethod(StandaloneLinearMethod):
    """Outside an engine, `qweight`, `scales` and `zeros` have BitBLAS's shapes and may be filled in place."""

    # For layers that the bitblas kernel serves: whether the library tunes them, and for which batch sizes.
    ENABLE_TUNING = False
    OPT_FEATURES = list(DEFAULT_BATCHES)  # noqa: RUF012 (a list in vLLM 0.15, and instances may have their own)

    quant_config: BitBLASConfig

    def prepare_parts(
        self, staged: nn.Module, weights: Sequence[Weight], dtype: torch.dtype, for_lookups: bool
    ) -> tuple[Part, ...]:
        """Prepare the weights, and let the BitBLAS library tune if `ENABLE_TUNING` is set."""
        with tuning_for(self.OPT_FEATURES if self.ENABLE_TUNING else ()):
            return super().prepare_parts(staged, weights, dtype, for_lookups)

    def _names_to_fill(self, settings: formats.LayerSettings) -> list[str]:
        return ["qweight", "scales", "zeros"]

    def _format_to_fill(self, module: str) -> formats.Format | None:
        fmt = self.quant_config.format
        return BitBLASFormat(replace(fmt.config, rules=())) if isinstance(fmt, GPTQFamily) else None

    def _blank_tensors(self, fmt: formats.Format, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Tensor]:
        bits = self.quant_config.weight_bits
        groups = fmt.config.default.scheme.group_count(columns)
        qweight = torch.empty(rows, ceil_div(columns * bits, 8), dtype=torch.int8, device="cpu")
        scales = torch.empty(rows, groups, dtype=dtype, device="cpu")
        if self.quant_config.zeros_mode == "quantized":
            zeros = torch.empty(groups, ceil_div(rows * bits, 8), dtype=torch.int8, device="cpu")
        else:
            zeros = torch.empty_like(scales)
        return {"qweight": qweight, "scales": scales, "zeros": zeros}

    def _decode_filled(self, inputs: LayerInputs, fmt: formats.Format, tensors: dict[str, Tensor]) -> QuantWeight:
        # A symmetric layer needs no `zeros`, so callers may leave it unfilled, or clear it.
        if self.quant_config.is_sym and (is_unfilled(tensors["zeros"]) or not tensors["zeros"].any()):
            del tensors["zeros"]
        if isinstance(fmt, BitBLASFormat) and fmt.config.interleaved is None:
            interleaved = _is_from_float16_file(inputs, tensors["scales"], self.quant_config.weight_bits)
            fmt = BitBLASFormat(replace(fmt.config, interleaved=interleaved))
        return super()._decode_filled(inputs, fmt, tensors)


def _is_from_float16_file(inputs: LayerInputs, scales: Tensor, bits: int) -> bool:
    """Return whether a layer was filled from a float16 file, whose codes are interleaved. Warn if that is a guess."""
    source_dtype = inputs.source_dtypes.get("scales")
    if source_dtype is None and scales.dtype == torch.bfloat16 and bits < 8:
        warn_once(
            logger,
            "Taking codes filled in beside bfloat16 scales as not interleaved, as vLLM 0.15 did. "
            "If they come from a float16 file, as most do, pass interleaved=True to BitBLASConfig.",
        )
    return (source_dtype or scales.dtype) != torch.bfloat16
