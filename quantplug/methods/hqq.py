"""`--quantization hqq`: HQQ files, and dense models, which our own solver quantizes as they load."""

from collections.abc import Sequence

from quantplug.formats import LayerSettings
from quantplug.formats.hqq import HQQFormat, describe_hqq
from quantplug.methods.standalone import StandaloneConfig, StandaloneLinearMethod


class HQQConfig(StandaloneConfig):
    """Serves HQQ files, and dense models, which it quantizes as these arguments say."""

    formats_served = (HQQFormat,)
    own_format = HQQFormat

    def __init__(
        self, weight_bits: int = 4, group_size: int | None = 64, skip_modules: Sequence[str] | None = None
    ) -> None:
        super().__init__(describe_hqq({"": (weight_bits, group_size, 1)}, skip_modules or ()))

    @classmethod
    def get_name(cls) -> str:
        return "hqq"

    def linear_method(self) -> "HQQLinearMethod":
        return HQQLinearMethod(self)


class HQQLinearMethod(StandaloneLinearMethod):
    """Outside an engine, `W_q`, `scale` and `zero` have HQQ's shapes and may be filled in place."""

    def _names_to_fill(self, settings: LayerSettings) -> list[str]:
        return ["W_q", "scale", "zero"]
