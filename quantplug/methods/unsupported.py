"""What vLLM's model classes do that a quantized layer cannot follow. Each is refused by name."""

from typing import Any

from vllm.config import get_current_vllm_config_or_none

from quantplug.errors import CheckpointError
from quantplug.formats import Format
from quantplug.kernels import ACTIVATIONS
from quantplug.methods.base_config import CheckpointQuantConfig
from quantplug.module_names import ROUTERS


def model_config() -> Any:
    engine = get_current_vllm_config_or_none()
    return engine and engine.model_config


def check_attention_order(prefix: str, fmt: Format) -> None:
    """For a layer that is stored quantized. These classes reorder its rows, where they expect to find them."""
    model = model_config()
    if not model or not prefix.endswith(("query_key_value", "qkv_proj")) or model.using_transformers_backend():
        return
    tensors = fmt.stored_tensors()
    scrambling = ["bloom", "gpt_neox"]
    if all(tensor.output_axis is None for tensor in tensors):
        scrambling += ["falcon", "RefinedWeb", "RefinedWebModel"]
    passes_for_dense = all(tensor.name.startswith("weight") for tensor in tensors)  # by which vLLM finds q and k
    if model.hf_text_config.model_type == "llama4_text" and not passes_for_dense and "vision" not in prefix:
        raise CheckpointError(f"{prefix}: vLLM reorders Llama 4's q and k only if they are dense or FP8")
    if model.hf_text_config.model_type in scrambling:
        raise CheckpointError(f"{prefix}: vLLM's own class would scramble this layer; try --model-impl transformers")


def check_routers(experts_prefix: str, config: CheckpointQuantConfig) -> None:
    """Once all layers are built. Mixtral's class and others build their routers dense, and ask no method."""
    for router in (experts_prefix.rpartition(".")[0] + leaf for leaf in ROUTERS):
        if config.index.is_quantized(router) and router not in config.offered:
            raise CheckpointError(f"{router}: vLLM's class takes only a dense router; quantize again, and skip it")


def unsupported_in_experts(layer: Any) -> str | None:
    """The feature of a mixture-of-experts layer that our method lacks, if there is one."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    features = {
        f"the activation {moe.activation.value}": moe.activation.value not in ACTIVATIONS,
        "a clamped activation": getattr(layer, "swiglu_limit", None) is not None,
        "biases": moe.has_bias,
        "LoRA": moe.is_lora_enabled,
        "data, sequence or context parallelism": parallel.dp_size > 1 or parallel.sp_size > 1 or parallel.pcp_size > 1,
        "expert load balancing": parallel.enable_eplb,
    }
    return next((feature for feature, present in features.items() if present), None)
