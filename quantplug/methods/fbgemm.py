"""`--quantization fbgemm_fp8`: FBGEMM FP8 files, and dense models, which it quantizes as they load."""

from collections.abc import Mapping, Sequence
from typing import Any

from quantplug.formats import LayerSettings
from quantplug.formats.fbgemm import FbgemmFp8Format, describe_fp8
from quantplug.methods.standalone import StandaloneConfig, StandaloneLinearMethod
from quantplug.scheme import DEFAULT_ACTIVATION_LIMIT


class FbgemmFp8Config(StandaloneConfig):
    """Serves FBGEMM FP8 files and dense models in place of vLLM's own class, whose arguments it takes."""

    formats_served = (FbgemmFp8Format,)
    own_format = FbgemmFp8Format

    def __init__(
        self, ignore_list: Sequence[str] | None = None, input_scale_ub: float = DEFAULT_ACTIVATION_LIMIT
    ) -> None:
        super().__init__(describe_fp8(input_scale_ub, ignore_list or ()))

    @property
    def ignore_list(self) -> list[str]:
        return list(self.format.config.skipped)

    @property
    def input_scale_ub(self) -> float | None:
        return self.format.config.default.scheme.activation_limit

    @classmethod
    def get_name(cls) -> str:
        return FbgemmFp8Format.name

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> None:
        """Log that this class takes the checkpoint, and return None.

        vLLM picks the class by the config's own `quant_method`, and raises if one under a built-in name overrides.
        """
        name = cls.get_name()
        if hf_quant_cfg.get("quant_method") == name and user_quant in (None, name):
            cls._log_claim(name, str(FbgemmFp8Format.stock_vllm_fault))

    def linear_method(self) -> "FbgemmFp8LinearMethod":
        return FbgemmFp8LinearMethod(self)


class FbgemmFp8LinearMethod(StandaloneLinearMethod):
    """Outside an engine, `weight` and `weight_scale` have a checkpoint's shapes and may be filled in place."""

    def _names_to_fill(self, settings: LayerSettings) -> list[str]:
        return ["weight", "weight_scale"]
