from quantplug.layers import QuantLinear
from quantplug.quantizer import quantize
