"""Whole models. The only importer of transformers, and only inside the functions that need it."""

from quantplug.hf.convert import dequantize_model, quantize_model
from quantplug.hf.load import load_model
from quantplug.hf.save import save_model

__all__ = ["dequantize_model", "load_model", "quantize_model", "save_model"]
