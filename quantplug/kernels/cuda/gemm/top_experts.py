"""Chooses each token's experts from a router's logits, in a launch that overlaps with those before and after it."""

import ctypes
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from quantplug.kernels.cuda.gemm import SOURCES
from quantplug.kernels.cuda.runtime import driver, jit
from quantplug.kernels.cuda.runtime.device import Gpu, gpu_of
from quantplug.kernels.cuda.runtime.numbers import CUDA_TYPES
from quantplug.packing import ceil_div

MOST_SLOTS = 32  # A lane holds each.
_WARPS = 4

# This mirrors the struct in csrc/top_experts.cu.
_Arguments = driver.structure(pointers="logits is_padding expert_ids weights", longs="logits_stride", ints="tokens")


class ChoiceConfig(NamedTuple):
    """The logits and the choice that csrc/top_experts.cu is compiled for."""

    dtype: torch.dtype
    experts: int
    slots: int
    renormalizes: bool


def top_experts(logits: Tensor, is_padding: Tensor | None, slots: int, renormalizes: bool) -> tuple[Tensor, Tensor]:
    """Return the `slots` largest values of each token's softmax, in float32, and their experts' ids, in int32.

    A tie goes to the lower id. With `renormalizes`, a token's values sum to 1. Where `is_padding` is true, its ids
    are -1. The first call for a config compiles the kernel.
    """
    tokens, experts = logits.shape
    if slots > min(experts, MOST_SLOTS):
        raise ValueError(f"cannot choose {slots} of {experts} experts; the kernel chooses at most {MOST_SLOTS}")
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    weights = logits.new_empty(tokens, slots, dtype=torch.float32)
    expert_ids = logits.new_empty(tokens, slots, dtype=torch.int32)
    if tokens:
        arguments = _Arguments(*driver.addresses(logits, is_padding, expert_ids, weights), logits.stride(0), tokens)
        function = _load(ChoiceConfig(logits.dtype, experts, slots, renormalizes), logits.device)
        function.launch((ceil_div(tokens, _WARPS), 1), 32 * _WARPS, 0, ctypes.addressof(arguments))
    return weights, expert_ids


def build_top_experts(config: ChoiceConfig, gpu: Gpu) -> bytes:
    """Compile the kernel, and return its cubin."""
    defines: dict[str, int | str] = {
        "ACTIVATION_TYPE": "Half",  # Only the shared headers need it.
        "LOGIT_TYPE": CUDA_TYPES[config.dtype],
        "EXPERTS": config.experts,
        "SLOTS": config.slots,
        "RENORMALIZES": int(config.renormalizes),
        "WARPS": _WARPS,
    }
    return jit.build(SOURCES / "top_experts.cu", defines, gpu.architecture)


@cache
def _load(config: ChoiceConfig, device: torch.device) -> driver.Function:
    """Return the kernel, loaded on the device."""
    gpu = gpu_of(device)
    shared_bytes = 16  # It uses none, but this lets the experts' GEMM start on the same multiprocessor.
    cubin = build_top_experts(config, gpu)
    return driver.Function(cubin, "top_experts", device.index, shared_bytes, overlap=gpu.overlaps_launches)
