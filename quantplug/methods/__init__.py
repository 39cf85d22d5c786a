"""The config and method classes that users import, and the entry point by which vLLM finds them."""

import logging

from vllm.model_executor.layers.quantization import register_quantization_config

from quantplug.methods.bitblas import BitBLASConfig, BitBLASLinearMethod, GPTQBitBLASConfig
from quantplug.methods.fbgemm import FbgemmFp8Config, FbgemmFp8LinearMethod
from quantplug.methods.gptq import GPTQTorchConfig, GPTQTorchLinearMethod
from quantplug.methods.hqq import HQQConfig, HQQLinearMethod
from quantplug.serving import internals
from quantplug.serving.attention import register_kv_cache
from quantplug.serving.claim import readable_method
from quantplug.serving.config import QuantplugConfig
from quantplug.serving.handover import hand_over
from quantplug.serving.loader import register_loaders

__all__ = [
    "BitBLASConfig",
    "BitBLASLinearMethod",
    "FbgemmFp8Config",
    "FbgemmFp8LinearMethod",
    "GPTQBitBLASConfig",
    "GPTQTorchConfig",
    "GPTQTorchLinearMethod",
    "HQQConfig",
    "HQQLinearMethod",
    "QuantplugConfig",
    "register",
]

CONFIGS = BitBLASConfig, GPTQBitBLASConfig, GPTQTorchConfig, HQQConfig, FbgemmFp8Config, QuantplugConfig


def register() -> None:
    """Register our method names, our model loader and our KV cache with vLLM.

    vLLM calls this in every process, through the entry point. It is safe to repeat, and starts no CUDA.
    """
    register_loaders()
    register_kv_cache()
    internals.survive_unknown_algorithms(readable_method)
    internals.revise_model_configs(hand_over)
    internals.track_method_choice()
    for config in CONFIGS:
        register_quantization_config(config.get_name())(config)
        internals.undeprecate(config.get_name())
    # Our messages then share the engine's log, at the engine's level.
    logging.getLogger("quantplug").parent = logging.getLogger("vllm")
