"""Quantized layers as plain torch modules."""

from quantplug.layers.base import PackedModule
from quantplug.layers.experts import QuantExperts
from quantplug.layers.matrices import QuantEmbedding, QuantLinear

__all__ = ["PackedModule", "QuantEmbedding", "QuantExperts", "QuantLinear"]
