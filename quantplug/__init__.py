"""Low-bit LLM checkpoints in vLLM and in plain PyTorch. Importing this needs torch alone."""

from quantplug.errors import CheckpointError, KernelError
from quantplug.formats import Format, decode, decode_experts, encode
from quantplug.hf import dequantize_model, load_model, quantize_model, save_model
from quantplug.kernels import Kernel
from quantplug.layers import QuantEmbedding, QuantExperts, QuantLinear
from quantplug.quantizer import quantize
from quantplug.version import __version__
from quantplug.weight import QuantWeight, Scheme, ZeroPoint

__all__ = [
    "CheckpointError",
    "Format",
    "Kernel",
    "KernelError",
    "QuantEmbedding",
    "QuantExperts",
    "QuantLinear",
    "QuantWeight",
    "Scheme",
    "ZeroPoint",
    "__version__",
    "decode",
    "decode_experts",
    "dequantize_model",
    "encode",
    "load_model",
    "quantize",
    "quantize_model",
    "save_model",
]
