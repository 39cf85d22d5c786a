"""Low-bit LLM checkpoints in vLLM and in plain PyTorch. Importing this needs torch alone."""

import sys
from importlib import import_module

from quantplug.errors import CheckpointError, KernelError, OptionError
from quantplug.formats import Format, decode, decode_experts, encode, register_format
from quantplug.hf import dequantize_model, load_model, quantize_model, save_model
from quantplug.kernels import Kernel
from quantplug.layers import QuantEmbedding, QuantExperts, QuantLinear
from quantplug.quantizers import quantize
from quantplug.scheme import ActivationQuant, Code, Scheme, ZeroPoint
from quantplug.version import __version__
from quantplug.weight import QuantWeight

__all__ = [
    "ActivationQuant",
    "CheckpointError",
    "Code",
    "Format",
    "Kernel",
    "KernelError",
    "OptionError",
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
    "register_format",
    "save_model",
]

# Models pickled by release 0.1 name these modules by their old paths.
_MOVED = {
    "quantplug.formats.hqq_config": "quantplug.formats.hqq",
    "quantplug.parts": "quantplug.layers.parts",
}
for _old, _new in _MOVED.items():
    sys.modules[_old] = import_module(_new)
