"""`--quantization gptq_torch`: every GPTQ file, at any tensor-parallel size, on the same kernels as all names."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats import Format, Keys, LayerSettings, format_of, recognized_format
from quantplug.formats.gptq import GPTQFormat
from quantplug.formats.gptq_config import PER_CHANNEL, GPTQConfig, is_rotated, scheme_keys, unsupported_feature
from quantplug.formats.patterns import InvalidPatternError
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.linear import QuantplugLinearMethod
from quantplug.methods.standalone import StandaloneMixin
from quantplug.scheme import Scheme

# Each of vLLM's fused layers, then its parts.
_MLP = ("gate_up_proj", "gate_proj", "up_proj")
_FUSED = [
    ("self_attn.qkv_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    tuple(f"mlp.{name}" for name in _MLP),
]
_FUSED_WITH_EXPERTS = [
    *(tuple(f"mlp.{block}.{name}" for name in _MLP) for block in ("shared_expert", "shared_experts")),
    ("mlp.experts", *(f"mlp.experts.0.{name}_proj" for name in ("gate", "up", "down"))),
    ("block_sparse_moe.experts", *(f"block_sparse_moe.experts.0.w{number}" for number in (1, 2, 3))),
]
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_STACKS = ("model", "model.language_model", "language_model.model")
_MAX_LAYERS = 256


class GPTQTorchConfig(QuantplugConfig):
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
    def reason_to_claim(cls, layout: str, config: Mapping[str, Any], flag: str | None, hf_config: Any) -> str | None:
        """Only what the installed vLLM would refuse or misread."""
        is_own = recognized_format(config) is GPTQFormat and flag in cls.stock_flags
        return _stock_vllm_fault(config, hf_config) if is_own else None

    def _config_of_recipe(self, recipe: Scheme, quantized_head: bool) -> dict[str, Any]:
        return self.stored_config | scheme_keys(recipe) | {"lm_head": quantized_head}

    def check_dense_model(self, model_name: str) -> None:
        raise CheckpointError(
            f"{model_name} has no GPTQ config. To quantize a dense model as it loads, use --quantization hqq or bitblas"
        )

    def linear_method(self) -> "GPTQTorchLinearMethod":
        return GPTQTorchLinearMethod(self)


class GPTQTorchLinearMethod(StandaloneMixin, QuantplugLinearMethod):
    """Outside an engine, `qweight`, `qzeros`, `scales` and `g_idx` have GPTQ's shapes and may be filled in place."""

    def _names_to_fill(self, settings: LayerSettings) -> list[str]:
        return [
            "qweight",
            "scales",
            *["qzeros"] * (not settings.declares_symmetry),
            *["g_idx"] * bool(settings.act_order),
        ]

    def _blank_tensors(self, fmt: Format, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Tensor]:
        writer = GPTQFormat(replace(cast(GPTQConfig, fmt.config), gptqmodel_version=None))  # we write no such files
        return super()._blank_tensors(writer, rows, columns, dtype)


def _stock_vllm_fault(raw: Mapping[str, Any], hf_config: Any = None) -> str | None:
    """What would go wrong without quantplug. None if nothing would."""
    if not raw.get("quant_method"):
        return "stock vLLM needs 'quant_method'"
    if is_rotated(keys := Keys(raw, "quantization_config")):
        return "stock vLLM would ignore its 'rotation'"
    if reason := unsupported_feature(keys) or _stock_refusal(raw):
        return reason
    try:
        return next(_misreadings(raw, cast(GPTQConfig, format_of(raw).config), hf_config), None)
    except InvalidPatternError as error:
        return str(error)
    except CheckpointError:
        return None  # stock vLLM takes it, and we could not


def _stock_refusal(raw: Mapping[str, Any]) -> str | None:
    """The installed version answers for itself: 0.26 takes act-order, and 0.35 does not."""
    from vllm.model_executor.layers.quantization import get_quantization_config

    try:
        get_quantization_config("gptq").from_config(dict(raw))
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        return f"stock vLLM refuses it: {error}"
    return None


def _misreadings(raw: Mapping[str, Any], config: GPTQConfig, hf_config: Any) -> Iterator[str]:
    from vllm.model_executor.layers.quantization.utils.marlin_utils import MARLIN_SUPPORTED_GROUP_SIZES

    rules = raw["dynamic"].values() if raw.get("dynamic") else ()
    for keys in (raw, *filter(None, rules)):
        if any(not isinstance(keys.get(name, 0), int) for name in ("bits", "group_size")):
            yield "stock vLLM needs 'bits' and 'group_size' as plain whole numbers"
        if not isinstance(keys.get("desc_act", False), int):
            yield "stock vLLM needs 'desc_act' as true or false"
    for settings in dict.fromkeys(config.candidates_for(None)):
        stated = {"bits": settings.bits, "sym": settings.symmetric, "desc_act": bool(settings.act_order)}
        if reason := _stock_refusal(stated | {"group_size": settings.group_size}):
            yield reason
        if settings.group_size not in MARLIN_SUPPORTED_GROUP_SIZES:
            yield f"stock vLLM refuses group size {settings.group_size}"
        if settings.word_type not in (None, "int32", "torch.int32"):
            yield f"stock vLLM reads only int32 words, not {settings.word_type}"
    if config.rules:
        yield from _misread_rules(config, hf_config)


def _misread_rules(config: GPTQConfig, hf_config: Any) -> Iterator[str]:
    """Stock vLLM matches rules against the names of its fused layers, which no writer knows."""
    if any(rule.settings not in (None, config.default) and "embed" in rule.pattern.text for rule in config.rules):
        yield "stock vLLM has no quantized embeddings"
    model = hf_config and hf_config.get_text_config()
    layers = getattr(model, "num_hidden_layers", None) or _MAX_LAYERS
    has_experts = any(getattr(model, name, None) for name in _EXPERT_COUNTS)
    has_only_experts = getattr(model, "first_k_dense_replace", None) == 0 or (
        getattr(model, "decoder_sparse_step", None) == 1 and not getattr(model, "mlp_only_layers", None)
    )
    has_dense_mlp = not (has_experts and has_only_experts)
    for layer in (f"{stack}.layers.{index}" for index in range(min(layers, _MAX_LAYERS)) for stack in _STACKS):
        for names in _FUSED[: 1 + has_dense_mlp] + _FUSED_WITH_EXPERTS * has_experts:
            fused, *parts = (_essentials(config.settings_for(f"{layer}.{name}")) for name in names)
            # It does tell from the tensors when all parts are dense.
            if any(parts) and any(part != fused for part in parts):
                yield f"stock vLLM would misapply the 'dynamic' rules to the parts of {layer}.{names[0]}"


def _essentials(settings: LayerSettings | None) -> tuple[object, ...] | None:
    return None if settings is None else (settings.scheme, bool(settings.act_order))
