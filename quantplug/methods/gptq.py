"""`--quantization gptq_torch`: every GPTQ file, at any tensor-parallel size, on the same kernels as all names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from quantplug.errors import OptionError
from quantplug.formats import Format, LayerSettings
from quantplug.formats.gptq import GPTQFormat
from quantplug.formats.gptq_config import PER_CHANNEL, GPTQConfig
from quantplug.methods.standalone import StandaloneConfig, StandaloneLinearMethod
from quantplug.serving.claim_gptq import stock_gptq_fault


class GPTQTorchConfig(StandaloneConfig):
    """Serves GPTQ files, and no dense model."""

    formats_served = (GPTQFormat,)
    own_format = GPTQFormat
    stock_flags = (None, "gptq", "auto_gptq", "gptq_marlin")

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
    def reason_to_claim(cls, fmt: type[Format], config: Mapping[str, Any], hf_config: Any) -> str | None:
        return stock_gptq_fault(config, hf_config)

    def _set_dense(self, model_name: str) -> None:
        raise OptionError(
            f"{model_name} has no GPTQ config. To quantize a dense model as it loads, use --quantization hqq or bitblas"
        )

    def linear_method(self) -> "GPTQTorchLinearMethod":
        return GPTQTorchLinearMethod(self)


class GPTQTorchLinearMethod(StandaloneLinearMethod):
    """Outside an engine, `qweight`, `qzeros`, `scales` and `g_idx` have GPTQ's shapes and may be filled in place."""

    def _names_to_fill(self, settings: LayerSettings) -> list[str]:
        names = ["qweight", "scales"]
        if not settings.declares_symmetry:
            names.append("qzeros")
        if settings.act_order:
            names.append("g_idx")
        return names

    def _blank_tensors(self, fmt: Format, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Tensor]:
        writer = GPTQFormat(replace(cast(GPTQConfig, fmt.config), gptqmodel_version=None))  # we write no such files
        return super()._blank_tensors(writer, rows, columns, dtype)
