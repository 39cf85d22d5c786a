"""Fit a checkpoint into a size: measure each layer at each width, and give the bits to those that need them most."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache

import torch

from quantplug import formats
from quantplug.errors import OptionError, with_layer_name
from quantplug.hf.calibration.sequential import Calibrated
from quantplug.hf.contents import Contents, PlannedLayer
from quantplug.quantizers import random_weight
from quantplug.quantizers.budget import choose_widths
from quantplug.scheme import Scheme, ZeroPoint


@dataclass(frozen=True)
class Budget:
    """What a size has to share out among the calibrated layers."""

    layer_bytes: dict[str, dict[int, int]]  # This holds each calibrated layer's size at each width.
    free_bytes: int  # The calibrated layers may take this much together.
    uniform_bits: int  # This is the largest width that fits if all the layers get it.

    def choose_widths(self, trial: Mapping[str, Calibrated], kl_estimates: Mapping[str, float]) -> dict[str, int]:
        """Return a width for each layer. Layers that share an input get the same width, since vLLM fuses them."""
        group_bytes: dict[str, Counter[int]] = defaultdict(Counter)
        group_kl: dict[str, float] = defaultdict(float)
        for name, result in trial.items():
            group_bytes[result.group].update(self.layer_bytes[name])
            group_kl[result.group] += kl_estimates[name]
        # Later layers make up for most of a large error, but for little of a small one. So a group counts as its size
        # times the square root of its divergence per byte.
        lasting_kl = {group: (kl * group_bytes[group][self.uniform_bits]) ** 0.5 for group, kl in group_kl.items()}
        widths = choose_widths(group_bytes, lasting_kl, self.uniform_bits, self.free_bytes)
        return {name: widths[result.group] for name, result in trial.items()}


def plan_budget(contents: Contents, calibrated: Collection[str], format: str, size: int, file_bytes: int) -> Budget:
    """Size the calibrated layers at each width of the format, and raise if even the narrowest exceeds `size`.

    `file_bytes` is the size of the folder's files other than the weights.
    """
    dense = [*(each.outlines for each in contents.tensors), contents.scales]
    fixed_bytes = file_bytes + sum(t.nbytes + _metadata_bytes(key) for each in dense for key, t in each.items())
    fixed_bytes += sum(layer_bytes(layer, format) for layer in contents.layers if layer.module_name not in calibrated)

    layers = [layer for layer in contents.layers if layer.module_name in calibrated]
    allows_one_bit = all(layer.scheme.zero_point is ZeroPoint.FLOAT for layer in layers)
    widths = [bits for bits in formats.named(format).widths if bits > 1 or allows_one_bit]
    sizes = {layer.module_name: {bits: layer_bytes(layer, format, bits) for bits in widths} for layer in layers}
    totals = {bits: fixed_bytes + sum(by_width[bits] for by_width in sizes.values()) for bits in widths}
    fitting = [bits for bits in widths if totals[bits] <= size]
    if not fitting:
        raise OptionError(
            f"{size:,} bytes cannot be met: with {widths[0]} bits, the model takes {totals[widths[0]]:,}, "
            f"of which {fixed_bytes:,} are outside the quantized blocks"
        )
    return Budget(sizes, free_bytes=size - fixed_bytes, uniform_bits=max(fitting))


def layer_bytes(layer: PlannedLayer, format: str, bits: int | None = None) -> int:
    """Return the bytes that a layer adds to the folder, at `bits` or its own width. Raise if the format is unfit."""
    scheme = replace(layer.scheme, bits=bits or layer.scheme.bits)
    total = 0
    with with_layer_name(layer.stored.name):
        for name, outline in zip(layer.stored.matrix_names, layer.outlines, strict=True):
            for leaf, size in _tensor_bytes(scheme, *outline.shape, format=format).items():
                total += size + _metadata_bytes(f"{name}.{leaf}")
    biases = zip(layer.stored.matrix_names, layer.biases, strict=False)
    return total + sum(bias.nbytes + _metadata_bytes(f"{name}.bias") for name, bias in biases)


@cache
def _tensor_bytes(scheme: Scheme, rows: int, columns: int, *, format: str) -> dict[str, int]:
    """Return the size of each tensor that stores one matrix, by encoding a random one."""
    weight = random_weight(scheme, rows, columns, torch.float16, torch.device("cpu"))
    tensors, _ = formats.encode(weight, format)
    return {leaf: tensor.nbytes for leaf, tensor in tensors.items()}


def _metadata_bytes(key: str) -> int:
    """Return an upper bound on what one tensor adds to a header, to the index and, as a rule, to the two configs."""
    return 4 * len(key) + 200
