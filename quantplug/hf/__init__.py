"""Load, quantize and save whole transformers models. transformers is imported only when a function needs it."""

from quantplug.hf.convert import dequantize_model, quantize_model
from quantplug.hf.load import load_model, register, unregister
from quantplug.hf.save import save_model

__all__ = ["dequantize_model", "load_model", "quantize_model", "register", "save_model", "unregister"]
