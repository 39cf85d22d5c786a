"""vLLM's quantization configs and methods. The only importer of vllm."""

import logging

from vllm.model_executor.layers.quantization import register_quantization_config

from quantplug.methods.bitblas import BitBLASConfig, BitBLASLinearMethod

__all__ = ["BitBLASConfig", "BitBLASLinearMethod", "register"]


def register() -> None:
    """vLLM calls this in every process, through the entry point. It is safe to repeat, and starts no CUDA."""
    register_quantization_config(BitBLASConfig.get_name())(BitBLASConfig)
    # Our messages then share the engine's log, at the engine's level.
    logging.getLogger("quantplug").parent = logging.getLogger("vllm")
