"""`--quantization hqq`: HQQ files, and dense models, which our own solver quantizes as they load."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantplug.formats.config import LayerSettings
from quantplug.formats.hqq import HQQFormat
from quantplug.formats.hqq_config import describe_hqq
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.fillable import FillableLinearMethod
from quantplug.weight import Scheme


class HQQConfig(QuantplugConfig):
    formats_served = (HQQFormat,)

    def __init__(
        self, weight_bits: int = 4, group_size: int | None = 64, skip_modules: Sequence[str] | None = None
    ) -> None:
        super().__init__(describe_hqq({"": (weight_bits, group_size, 1)}, skip_modules or ()))

    @classmethod
    def get_name(cls) -> str:
        return "hqq"

    @classmethod
    def reason_to_claim(cls, layout: str, config: Mapping[str, Any], flag: str | None, hf_config: Any) -> str | None:
        return "stock vLLM has dropped HQQ" if layout == "hqq" and flag is None else None

    def _config_of_recipe(self, recipe: Scheme, quantized_head: bool) -> dict[str, Any]:
        config = describe_hqq({"": (recipe.bits, recipe.group_size, 1)}, ())
        return config | {"skip_modules": [], "lm_head": True} if quantized_head else config

    def linear_method(self) -> "HQQLinearMethod":
        return HQQLinearMethod(self)


class HQQLinearMethod(FillableLinearMethod):
    """Outside an engine, `W_q`, `scale` and `zero` have HQQ's shapes and may be filled in place."""

    def _names_to_fill(self, settings: LayerSettings) -> list[str]:
        return ["W_q", "scale", "zero"]
