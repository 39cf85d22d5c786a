"""The features of vLLM that our layers cannot serve. Each is refused by name."""

from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config_or_none

from quantplug.errors import CheckpointError
from quantplug.methods.moe_activations import activation_of

_PLAIN_DISPATCH = ("allgather_reducescatter", "naive")


def check_engine() -> None:
    if (engine := get_current_vllm_config_or_none()) is None:
        return
    if engine.load_config.load_format in ("sharded_state", "runai_streamer_sharded", "tensorizer"):
        raise CheckpointError(
            f"--load-format {engine.load_config.load_format} holds one kernel's layout, which quantplug does not read; "
            "load the checkpoint itself"
        )
    offload = engine.offload_config
    if offload.prefetch.offload_group_size or (offload.uva.cpu_offload_gb and envs.VLLM_WEIGHT_OFFLOADING_DISABLE_UVA):
        raise CheckpointError("quantplug offloads weights only by --cpu-offload-gb, with unified addressing")


def unsupported_in_experts(layer: Any) -> str | None:
    """The feature of a mixture-of-experts layer that our method lacks, if there is one."""
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    dispatches = parallel.dp_size > 1 or parallel.sp_size > 1
    features = {
        f"the activation {moe.activation.value}": activation_of(layer) is None,
        f"--all2all-backend {parallel.all2all_backend}": dispatches and parallel.all2all_backend not in _PLAIN_DISPATCH,
        "context parallelism": parallel.pcp_size > 1,
        "expert load balancing": parallel.enable_eplb,
    }
    return next((feature for feature, present in features.items() if present), None)
