"""`--quantization gptq_torch`: every GPTQ file, at any tensor-parallel size."""

from collections.abc import Mapping
from typing import Any

from quantplug.errors import CheckpointError
from quantplug.formats.config import PER_CHANNEL, SELF_NAMED_LAYOUTS, LayerSettings
from quantplug.formats.gptq import GPTQFormat
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.detection import STOCK_GPTQ_FLAGS, stock_gptq_fault
from quantplug.methods.fillable import FillableLinearMethod


class GPTQTorchConfig(QuantplugConfig):
    formats_served = (GPTQFormat,)

    def __init__(
        self,
        weight_bits: int = 4,
        group_size: int | None = 128,
        desc_act: bool = False,
        is_sym: bool = True,
        lm_head_quantized: bool = False,
        dynamic: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        checkpoint_format: str = "gptq",
    ) -> None:
        super().__init__(
            {
                "checkpoint_format": checkpoint_format,
                "bits": weight_bits,
                "group_size": PER_CHANNEL if group_size is None else group_size,
                "desc_act": desc_act,
                "sym": is_sym,
                "lm_head": lm_head_quantized,
                "dynamic": dynamic,
            }
        )

    @classmethod
    def get_name(cls) -> str:
        return "gptq_torch"

    @classmethod
    def reason_to_claim(cls, layout: str, config: Mapping[str, Any], flag: str | None, hf_config: Any) -> str | None:
        if layout in ("bitblas", *SELF_NAMED_LAYOUTS) or flag not in STOCK_GPTQ_FLAGS:
            return None
        return stock_gptq_fault(config, hf_config)

    def check_dense_model(self, model_name: str) -> None:
        raise CheckpointError(
            f"{model_name} has no GPTQ config. To quantize a dense model as it loads, use --quantization hqq or bitblas"
        )

    def linear_method(self) -> "GPTQTorchLinearMethod":
        return GPTQTorchLinearMethod(self)


class GPTQTorchLinearMethod(FillableLinearMethod):
    """Outside an engine, `qweight`, `qzeros`, `scales` and `g_idx` have GPTQ's shapes and may be filled in place."""

    def _names_to_fill(self, settings: LayerSettings) -> list[str]:
        return ["qweight", "scales", *["qzeros"] * (not settings.symmetric), *["g_idx"] * bool(settings.act_order)]
