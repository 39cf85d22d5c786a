"""`--quantization hqq`: HQQ files, and dense models, which our own solver quantizes as they load."""

from collections.abc import Sequence
from typing import Any

from quantplug.formats import LayerSettings
from quantplug.formats.hqq import HQQFormat, describe_hqq
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.linear import QuantplugLinearMethod
from quantplug.methods.standalone import StandaloneMixin
from quantplug.scheme import Scheme


class HQQConfig(QuantplugConfig):
    formats_served = (HQQFormat,)
    own_format = HQQFormat

    def __init__(
        self, weight_bits: int = 4, group_size: int | None = 64, skip_modules: Sequence[str] | None = None
    ) -> None:
        super().__init__(describe_hqq({"": (weight_bits, group_size, 1)}, skip_modules or ()))

    @classmethod
    def get_name(cls) -> str:
        return "hqq"

    def _config_of_recipe(self, recipe: Scheme, quantized_head: bool) -> dict[str, Any]:
        config = describe_hqq({"": (recipe.bits, recipe.group_size, 1)}, ())
        return config | {"skip_modules": [], "lm_head": True} if quantized_head else config

    def linear_method(self) -> "HQQLinearMethod":
        return HQQLinearMethod(self)


class HQQLinearMethod(StandaloneMixin, QuantplugLinearMethod):
    """Outside an engine, `W_q`, `scale` and `zero` have HQQ's shapes and may be filled in place."""

    def _names_to_fill(self, settings: LayerSettings) -> list[str]:
        return ["W_q", "scale", "zero"]
