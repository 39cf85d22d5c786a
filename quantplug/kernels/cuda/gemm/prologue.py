"""Makes a GEMM's input in one launch before it.

The steps, each optional, are a norm or a gate, a rotation, a gather into the weight's order of columns, and quantizing
to 8 bits. The kernels count widths and strides in vectors of 8 values.
"""

import ctypes
import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from quantplug.kernels.activations import FUSED_ACTIVATIONS
from quantplug.kernels.cuda.gemm import SOURCES
from quantplug.kernels.cuda.gemm.columns import STEP_COLUMNS
from quantplug.kernels.cuda.gemm.layout import Shape
from quantplug.kernels.cuda.runtime import driver, jit
from quantplug.kernels.cuda.runtime.device import Gpu
from quantplug.kernels.cuda.runtime.numbers import CUDA_TYPES
from quantplug.kernels.prologues import Gate, Norm, Prologue, Rotated
from quantplug.packing import ceil_div, round_up
from quantplug.rotation import is_fusible

_GATHER_THREADS = 512
_GATHER_VECTORS = 4  # the most vectors that one thread gathers
_MOST_GATE_VECTORS = 6  # With more, a thread's gate and up values would not fit in its 64 registers.

# These mirror the argument structs in csrc/prologue.cu and csrc/gather.cu.
_PrologueArguments = driver.structure(
    pointers="x other weights column_scales sources sums step_out out scales",
    longs="x_stride other_stride",
    ints="x_width out_width",
    floats="epsilon offset limit",
)
_GatherArguments = driver.structure(pointers="x sources out", longs="x_stride", ints="x_width out_width")


class PrologueConfig(NamedTuple):
    """The steps and the width that csrc/prologue.cu is compiled for."""

    dtype: torch.dtype
    vectors: int  # the vectors that the threads of one token hold together
    norms: bool
    gate_activation: str | None
    gathers: bool
    quantizes: bool
    rotates: bool = False
    to_int8: bool = False
    keeps_step: bool = False  # whether the result of the norm or the gate is written too

    def geometry(self, few_tokens: bool) -> tuple[int, int, int]:
        """Return the blocks per token, the threads per block and the vectors per thread.

        `few_tokens` means that each token has a multiprocessor to itself, so it takes as many threads as it can.
        """
        needs_whole_row = self.norms or self.gathers or self.quantizes
        if not needs_whole_row:
            return ceil_div(self.vectors, 256), 256, 1
        preferred = 1 if few_tokens else min(ceil_div(self.vectors, 256), 4)
        is_plain_gate = not (self.norms or self.gathers or self.rotates)
        if is_plain_gate and not few_tokens and self.vectors <= 512 * _MOST_GATE_VECTORS:
            # With up to 512 threads, two blocks share a multiprocessor, so one computes while the other loads.
            preferred = max(preferred, ceil_div(self.vectors, 512))
        thread_vectors = max(preferred, ceil_div(self.vectors, 1024))
        return 1, round_up(ceil_div(self.vectors, thread_vectors), 32), thread_vectors


@dataclass(frozen=True)
class InputQuantization:
    """How the prologue quantizes each token for a GEMM with 8-bit activations."""

    width: int  # the columns of the result, which are a whole number of steps
    limit: float | None  # `ActivationQuant.limit`
    to_int8: bool

    @classmethod
    def of(cls, shape: Shape, limit: float | None) -> "InputQuantization | None":
        """Return the quantization that a GEMM of this shape needs, or None if it takes 16-bit activations."""
        if not shape.encoding.quantized_x:
            return None
        return cls(shape.steps * STEP_COLUMNS, limit, shape.encoding.int8_x)


def run_prologue(
    x: Tensor,
    step: Prologue | None,
    sources: Tensor | None,
    quantization: InputQuantization | None,
    gpu: Gpu,
    step_out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Apply `step`, gather by `sources` and quantize. Return the GEMM's input, and each token's scale if quantized.

    Quantized values come in pairs, as int16. A step that the kernel cannot take runs in plain torch first.
    `step_out`, which is contiguous, receives the result of the norm or the gate.
    """
    rotation = None
    if isinstance(step, Rotated):
        rotation = step.rotation
        step = step.first
    rotates_in_torch = rotation is not None and not is_fusible(rotation.order, rotation.margins)
    has_unaligned_weight = isinstance(step, Norm) and (step.weight.data_ptr() % 16 or step.weight.stride(0) != 1)
    if step is not None and (rotates_in_torch or x.shape[1] % 8 or has_unaligned_weight):
        x = step(x)
        step = None
        if step_out is not None:
            step_out.copy_(x)
            step_out = None
    if rotation and rotates_in_torch:
        x = rotation(x)
        rotation = None
    column_scales = rotation.scales if rotation else None
    x = aligned(x)
    if step is None and column_scales is None and sources is None and quantization is None:
        return x, None

    other = None  # the second input: a norm's residual, or a gate's up projection
    norm_weight = residual_out = gate_activation = None
    epsilon = offset = 0.0
    if isinstance(step, Norm):
        other = step.residual
        norm_weight = step.weight
        residual_out = step.residual_out
        epsilon = step.epsilon
        offset = step.offset
    elif isinstance(step, Gate):
        other = step.up
        gate_activation = step.activation
    other_stride = 0
    if other is not None:
        other = aligned(other)
        other_stride = other.stride(0) // 8

    tokens, columns = x.shape
    x_width = columns // 8
    gathers = sources is not None
    if quantization:
        out_width = quantization.width // 8
        out = x.new_empty(tokens, 4 * out_width, dtype=torch.int16)
        scales = x.new_empty(tokens, dtype=torch.float32)
        limit = quantization.limit or math.inf
    else:
        out_width = x_width if sources is None else sources.numel() // 8
        out = x.new_empty(tokens, 8 * out_width)
        scales = None
        limit = math.inf
    arguments = _PrologueArguments(
        *driver.addresses(x, other, norm_weight, column_scales, sources, residual_out, step_out, out, scales),
        x.stride(0) // 8,
        other_stride,
        x_width,
        out_width,
        epsilon,
        offset,
        limit,
    )

    staged_width = x_width + 1 if gathers else x_width  # The padding is gathered from an extra vector of zeros.
    vectors = max(staged_width, out_width)
    norms = norm_weight is not None
    quantizes = quantization is not None
    rotates = column_scales is not None
    to_int8 = quantization is not None and quantization.to_int8
    keeps_step = step_out is not None
    config = PrologueConfig(x.dtype, vectors, norms, gate_activation, gathers, quantizes, rotates, to_int8, keeps_step)
    waves = ceil_div(tokens, gpu.multiprocessors)
    few_tokens = waves == 1 and not gpu.batch_invariant
    function, blocks, threads = load_prologue(config, gpu, x.device.index)[few_tokens]
    shared_bytes = 16 * staged_width if gathers else 0
    if gpu.overlaps_launches and blocks == 1 and waves <= 2:
        # Asking for more memory than they need keeps a few blocks from piling onto the SMs that a GEMM left idle.
        shared_bytes = max(shared_bytes, gpu.shared_bytes // (waves + 1))
    function.launch((tokens, blocks), threads, shared_bytes, ctypes.addressof(arguments))
    return out, scales


def build_prologue(config: PrologueConfig, few_tokens: bool, gpu: Gpu) -> bytes:
    """Compile the prologue kernel, and return its cubin."""
    _, threads, vectors = config.geometry(few_tokens)
    defines: dict[str, int | str] = {
        "ACTIVATION_TYPE": CUDA_TYPES[config.dtype],
        "NORMS": int(config.norms),
        "GATE": FUSED_ACTIVATIONS.index(config.gate_activation) if config.gate_activation else -1,
        "KEEPS_STEP": int(config.keeps_step),
        "ROTATES": int(config.rotates),
        "GATHERS": int(config.gathers),
        "QUANTIZES": int(config.quantizes),
        "TO_INT8": int(config.to_int8),
        "THREADS": threads,
        "VECTORS": vectors,
    }
    return jit.build(SOURCES / "prologue.cu", defines, gpu.architecture)


@cache
def load_prologue(config: PrologueConfig, gpu: Gpu, device_index: int) -> dict[bool, tuple[driver.Function, int, int]]:
    """Return the loaded kernel, its blocks per token and its threads per block, for each value of `few_tokens`.

    The first call for a config compiles it.
    """
    gather_bytes = 16 * config.vectors if config.gathers else 0
    shared_bytes = max(gather_bytes, gpu.shared_bytes // 2)
    loaded = {}
    for few_tokens in (False, True):
        cubin = build_prologue(config, few_tokens, gpu)
        function = driver.Function(cubin, "prologue", device_index, shared_bytes, overlap=gpu.overlaps_launches)
        blocks, threads, _ = config.geometry(few_tokens)
        loaded[few_tokens] = (function, blocks, threads)
    return loaded


def gather(x: Tensor, sources: Tensor, gpu: Gpu, gemm_shared_bytes: int) -> Tensor:
    """Return `x` in the weight's order of columns. This kernel serves when no other step is needed.

    `x` must be in whole, aligned vectors of 8 values. `gemm_shared_bytes` is what a block of the GEMM needs.
    """
    tokens, columns = x.shape
    x_width = columns // 8
    out_width = sources.numel() // 8
    out = x.new_empty(tokens, sources.numel())
    arguments = _GatherArguments(x.data_ptr(), sources.data_ptr(), out.data_ptr(), x.stride(0) // 8, x_width, out_width)
    # Blocks that share a token each read all of it, which pays only while multiprocessors are idle.
    token_blocks = min(ceil_div(out_width, _GATHER_THREADS), ceil_div(gpu.multiprocessors - 4, tokens))
    token_blocks = max(token_blocks, ceil_div(out_width, _GATHER_THREADS * _GATHER_VECTORS))
    shared_bytes = 16 * (x_width + 1)
    if tokens <= gpu.multiprocessors:
        # The blocks ask for extra memory to spread out, as in `run_prologue`. The next GEMM must still fit beside
        # them, so that it can fetch its weights meanwhile.
        shared_bytes = max(shared_bytes, min(gpu.shared_bytes // 3, gpu.shared_bytes_beside(gemm_shared_bytes)))
    function = load_gather(gpu, x.device.index)
    function.launch((tokens, token_blocks), _GATHER_THREADS, shared_bytes, ctypes.addressof(arguments))
    return out


def build_gather(gpu: Gpu) -> bytes:
    """Compile the gather kernel, and return its cubin. It only moves values, so it serves both 16-bit dtypes."""
    defines: dict[str, int | str] = {"THREADS": _GATHER_THREADS, "VECTORS": _GATHER_VECTORS, "ACTIVATION_TYPE": "Half"}
    return jit.build(SOURCES / "gather.cu", defines, gpu.architecture)


@cache
def load_gather(gpu: Gpu, device_index: int) -> driver.Function:
    """Return the gather kernel, loaded on the device. The first call compiles it."""
    shared_bytes = gpu.shared_bytes_of_block()
    return driver.Function(build_gather(gpu), "gather", device_index, shared_bytes, overlap=gpu.overlaps_launches)


def aligned(x: Tensor) -> Tensor:
    """Return `x` if its rows are whole, aligned 16-byte vectors, as the kernels need, or else a zero-padded copy."""
    tokens, columns = x.shape
    row_stride, column_stride = x.stride()
    if column_stride == 1 and row_stride >= columns and not (columns % 8 or row_stride % 8 or x.data_ptr() % 16):
        return x
    padded = x.new_zeros(tokens, round_up(columns, 8))
    padded[:, :columns] = x
    return padded
