"""vLLM's quantization configs and methods. The only importer of vllm."""

import logging

from vllm.model_executor.layers.quantization import DEPRECATED_QUANTIZATION_METHODS, register_quantization_config

from quantplug.methods.bitblas import BitBLASConfig, BitBLASLinearMethod, GPTQBitBLASConfig
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.fbgemm import FbgemmFp8Config, FbgemmFp8LinearMethod
from quantplug.methods.gptq import GPTQTorchConfig, GPTQTorchLinearMethod
from quantplug.methods.hqq import HQQConfig, HQQLinearMethod
from quantplug.methods.linear import QuantplugLinearMethod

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
    "QuantplugLinearMethod",
    "register",
]

CONFIGS = BitBLASConfig, GPTQBitBLASConfig, GPTQTorchConfig, HQQConfig, FbgemmFp8Config, QuantplugConfig


def register() -> None:
    """vLLM calls this in every process, through the entry point. It is safe to repeat, and starts no CUDA."""
    for config in CONFIGS:
        register_quantization_config(config.get_name())(config)
        if config.get_name() in DEPRECATED_QUANTIZATION_METHODS:
            DEPRECATED_QUANTIZATION_METHODS.remove(config.get_name())
    # Our messages then share the engine's log, at the engine's level.
    logging.getLogger("quantplug").parent = logging.getLogger("vllm")
