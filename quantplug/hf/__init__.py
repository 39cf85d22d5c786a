"""Whole models. The only importer of transformers, and not before a function needs it."""

from quantplug.hf.convert import dequantize_model, quantize_model
from quantplug.hf.load import load_model
from quantplug.hf.registry import register, unregister
from quantplug.hf.save import save_model

__all__ = ["dequantize_model", "load_model", "quantize_model", "register", "save_model", "unregister"]
