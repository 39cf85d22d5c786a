"""The setups that tokens.py compares: which files each serves, and with which of vLLM's options and ours."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shapes import Shape

RECIPE = "int4-g128-sym"


class Files(NamedTuple):
    format: str
    recipes: tuple[str, ...]  # that the weights go through in turn
    bits: float  # of a weight, with its share of the scales


INT4 = Files("gptq", (RECIPE,), 4.2)
FP8 = Files("compressed-tensors", (RECIPE, "fp8"), 8)
DENSE = Files("dense", (RECIPE, "dense"), 16)


@dataclass(frozen=True)
class Side:
    title: str
    files: Files
    options: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)


def ours(title: str, files: Files, **options: Any) -> Side:
    """Return a side that quantplug serves, with those of our options."""
    given = {"quantization": "quantplug", "additional_config": {"quantplug": options}}
    return Side(f"quantplug, {title}", files, given, {"VLLM_PLUGINS": "quantplug"})


def with_options(side: Side, title: str, **options: Any) -> Side:
    """Return the side with more of vLLM's options, which `title` names."""
    return replace(side, title=f"{side.title}, {title}", options=side.options | options)


def with_cache(side: Side, dtype: str) -> Side:
    """Return the side with a quantized KV cache."""
    return with_options(side, "FP8 cache" if dtype == "fp8" else "4-bit cache", kv_cache_dtype=dtype)


def with_head(side: Side) -> Side:
    """Return a stock side whose head vLLM quantizes to int8 as it loads."""
    targets = {"lm_head": {"weight": "int8_per_channel_static"}}
    return with_options(side, "int8 head", quantization_config={"targets": targets})


def for_model(side: Side, model: Shape, drafts: bool) -> Side:
    """Return the side with what the model needs, and with its MTP layer if it `drafts`."""
    options = dict(side.options)
    if model.is_hybrid:  # vLLM's default needs a CUDA compiler
        options["additional_config"] = options.get("additional_config", {}) | {"gdn_prefill_backend": "triton"}
    if model.model_type == "gpt_oss" and options.get("quantization") == "humming":  # vLLM refuses that flag for it
        options["moe_backend"] = options.pop("quantization")
    if drafts:
        options["speculative_config"] = MTP | options.get("speculative_config", {})
    return replace(side, options=options)


def drafts_of(side: Side) -> int:
    """Return how many tokens the side drafts in a round."""
    return side.options.get("speculative_config", {}).get("num_speculative_tokens", 0)


MTP = {"method": "mtp", "num_speculative_tokens": 3}
MTP |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3.0}  # random weights draft badly
BOTH_OPTIONS = ours("4 bits, both options", INT4, activations="fp8", head="int8")
STOCK_FP8 = Side("Stock FP8 weights", FP8)
ONLINE_FP8 = Side("Stock FP8 weights, from dense files", DENSE, {"quantization": "fp8_per_channel"})
HUMMING = Side("Stock Humming", INT4, {"quantization": "humming"})
HUMMING_A8 = Side(
    "Stock Humming, FP8 activations",
    INT4,
    HUMMING.options,
    {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'},
)
ONLY_WITH_MTP = {
    "quantplug-a8-stored": ours(
        "both options, the drafter as stored", INT4, activations="fp8", head="int8", quantize_drafter=False
    ),
    # vLLM makes this copy only from a dense head.
    "fp8-draft4": with_options(
        STOCK_FP8, "4-bit draft head", speculative_config={"draft_lm_head_quantization": "nvfp4"}
    ),
}
SIDES = {
    "quantplug": ours("4 bits", INT4),
    "quantplug-a8": BOTH_OPTIONS,
    "quantplug-a8-kv4": with_cache(BOTH_OPTIONS, "quantplug_int4"),
    "quantplug-a8-kv8": with_cache(BOTH_OPTIONS, "fp8"),
    "quantplug-fp8": ours("FP8 weights", FP8),
    "quantplug-unfused": ours("4 bits, no fusion", INT4, fuse=False),
    "gptq": Side("Stock GPTQ", INT4),
    "humming": HUMMING,
    "humming-head": with_head(HUMMING),
    "humming-head-kv8": with_cache(with_head(HUMMING), "fp8"),
    "humming-a8": HUMMING_A8,
    "humming-a8-head": with_head(HUMMING_A8),
    "fp8": STOCK_FP8,
    "fp8-head": with_head(STOCK_FP8),
    "fp8-kv8": with_cache(STOCK_FP8, "fp8"),
    "fp8-head-kv8": with_cache(with_head(STOCK_FP8), "fp8"),
    "fp8-head-triton": with_options(with_head(STOCK_FP8), "Triton's experts", moe_backend="triton"),
    "fp8-online": ONLINE_FP8,
    "fp8-online-triton": with_options(ONLINE_FP8, "Triton's experts", moe_backend="triton"),
    **ONLY_WITH_MTP,
}
SIDES_BY_LOAD = {
    "chat": ["quantplug", "quantplug-a8", "quantplug-fp8", "gptq", "humming", "humming-a8", "fp8"],
    "requests": ["quantplug-a8", "fp8-head", "humming-head", "fp8"],
    "long": ["quantplug-a8", "quantplug-a8-kv4", "fp8-kv8"],
    "crowded": ["quantplug-a8-kv4", "fp8-kv8"],
    "layers": ["quantplug-a8", "fp8-online", "fp8-online-triton", "gptq", "humming", "humming-a8"],
}
