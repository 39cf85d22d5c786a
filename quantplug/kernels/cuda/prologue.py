"""Makes a GEMM's input, in a launch before it: a norm or a gate, a rotation, the weight's order of columns, and FP8."""

import ctypes
import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from quantplug.kernels.base import GATES, Gate, Norm, Prologue, Rotated
from quantplug.kernels.cuda import driver, jit
from quantplug.kernels.cuda.columns import STEP_COLUMNS
from quantplug.kernels.cuda.device import Gpu
from quantplug.kernels.cuda.layout import CUDA_TYPES, Shape
from quantplug.packing import ceil_div, round_up
from quantplug.rotation import is_fusible

_GATHER_THREADS = 512
_GATHER_VECTORS = 4  # of 8 columns, a thread

# As in csrc/prologue.cu and csrc/gather.cu.
_Prologue = driver.structure(
    "x other weights column_scales sources sums out scales",
    "x_stride other_stride",
    "x_width out_width",
    "epsilon offset limit",
)
_Gather = driver.structure("x sources out", "x_stride", "x_width out_width")


class Form(NamedTuple):
    """What csrc/prologue.cu is compiled for."""

    dtype: torch.dtype
    vectors: int  # of 8 columns, that a token's blocks hold
    norms: bool
    gate: str | None
    gathers: bool
    quantizes: bool
    rotates: bool = False
    to_int8: bool = False

    def geometry(self, few_tokens: bool) -> tuple[int, int, int]:
        """Blocks a token, threads a block, and vectors a thread. Few tokens have a multiprocessor each."""
        if not (self.norms or self.gathers or self.quantizes):
            return ceil_div(self.vectors, 256), 256, 1
        each = max(1 if few_tokens else min(ceil_div(self.vectors, 256), 4), ceil_div(self.vectors, 1024))
        return 1, round_up(ceil_div(self.vectors, each), 32), each


@dataclass(frozen=True)
class Quantizing:
    width: int  # of the codes, in whole steps
    limit: float | None
    to_int8: bool

    @classmethod
    def of(cls, shape: Shape, limit: float | None) -> "Quantizing | None":
        return cls(shape.steps * STEP_COLUMNS, limit, shape.encoding.int8_x) if shape.encoding.fp8_x else None


def run_prologue(
    x: Tensor, step: Prologue | None, sources: Tensor | None, quantizing: Quantizing | None, gpu: Gpu
) -> tuple[Tensor, Tensor | None]:
    """The GEMM's input and, if that is quantized, each token's scale. FP8 codes come in pairs, as int16."""
    column_scales = None
    if isinstance(step, Rotated):
        if is_fusible(step.rotation.order, step.rotation.margins):
            column_scales, step = step.rotation.scales, step.first
        else:
            x, step = step(x), None
    has_odd_weight = isinstance(step, Norm) and (step.weight.data_ptr() % 16 or step.weight.stride(0) != 1)
    if step is not None and (x.shape[1] % 8 or has_odd_weight):
        x, step = step(x), None
    if step is None and column_scales is None and sources is None and quantizing is None:
        return aligned(x), None
    x, norm, gate = aligned(x), step if isinstance(step, Norm) else None, step if isinstance(step, Gate) else None
    other = gate.up if gate else norm.residual if norm else None
    other = None if other is None else aligned(other)
    tokens, x_width = x.shape[0], x.shape[1] // 8
    out_width = (quantizing.width if quantizing else x.shape[1] if sources is None else sources.numel()) // 8
    if quantizing:
        out, scales = x.new_empty(tokens, 4 * out_width, dtype=torch.int16), x.new_empty(tokens, dtype=torch.float32)
    else:
        out, scales = x.new_empty(tokens, 8 * out_width), None

    gathers = sources is not None
    vectors = max(x_width + gathers, out_width)  # the padding gathers from a vector of zeros
    weight, sums = (norm.weight, norm.sums) if norm else (None, None)
    activation, rounds = gate.activation if gate else None, ceil_div(tokens, gpu.multiprocessors)
    rotates, to_int8 = column_scales is not None, bool(quantizing and quantizing.to_int8)
    form = Form(x.dtype, vectors, bool(norm), activation, gathers, bool(quantizing), rotates, to_int8)
    arguments = _Prologue(
        *driver.addresses(x, other, weight, column_scales, sources, sums, out, scales),
        *(x.stride(0) // 8, 0 if other is None else other.stride(0) // 8, x_width, out_width),
        *((norm.epsilon, norm.offset) if norm else (0, 0)),
        (quantizing and quantizing.limit) or math.inf,
    )
    function, blocks, threads = load_prologue(form, gpu, x.device.index)[rounds == 1 and not gpu.batch_invariant]
    # Asking for memory that they do not need keeps few blocks from piling onto the multiprocessors a GEMM left idle.
    spreads = gpu.overlaps_launches and blocks == 1 and rounds <= 2
    shared_bytes = max(16 * (x_width + 1) * gathers, spreads * (gpu.shared_bytes // (rounds + 1)))
    function.launch((tokens, blocks), threads, shared_bytes, ctypes.addressof(arguments))
    return out, scales


def build_prologue(form: Form, few_tokens: bool, gpu: Gpu) -> bytes:
    _, threads, vectors = form.geometry(few_tokens)
    defines: dict[str, int | str] = {
        "ACTIVATION_TYPE": CUDA_TYPES[form.dtype],
        "NORMS": int(form.norms),
        "GATE": GATES.index(form.gate) if form.gate else -1,
        "ROTATES": int(form.rotates),
        "GATHERS": int(form.gathers),
        "QUANTIZES": int(form.quantizes),
        "TO_INT8": int(form.to_int8),
        "THREADS": threads,
        "VECTORS": vectors,
    }
    return jit.build(jit.SOURCES / "prologue.cu", defines, gpu.architecture)


@cache
def load_prologue(form: Form, gpu: Gpu, device_index: int) -> list[tuple[driver.Function, int, int]]:
    """For many tokens and for few, each with its blocks a token and its threads."""
    shared_bytes, loaded = max(16 * form.vectors * form.gathers, gpu.shared_bytes // 2), []
    for few_tokens in (False, True):
        cubin = build_prologue(form, few_tokens, gpu)
        function = driver.Function(cubin, "prologue", device_index, shared_bytes, overlap=gpu.overlaps_launches)
        loaded.append((function, *form.geometry(few_tokens)[:2]))
    return loaded


def gather(x: Tensor, sources: Tensor, gpu: Gpu, gemm_shared_bytes: int) -> Tensor:
    """`x`, in the order of a weight's own columns, where nothing else is to be done to it.

    `x` must be in whole, aligned vectors of 8 values. `gemm_shared_bytes` is what a block of the GEMM needs.
    """
    tokens, x_width, out_width = x.shape[0], x.shape[1] // 8, sources.numel() // 8
    out = x.new_empty(tokens, sources.numel())
    arguments = _Gather(x.data_ptr(), sources.data_ptr(), out.data_ptr(), x.stride(0) // 8, x_width, out_width)
    # Blocks that share a token each read all of it, which pays only while multiprocessors are idle.
    shares = min(ceil_div(out_width, _GATHER_THREADS), ceil_div(gpu.multiprocessors - 4, tokens))
    shares = max(shares, ceil_div(out_width, _GATHER_THREADS * _GATHER_VECTORS))
    # They spread as in `run_prologue`, but the next GEMM must still fit beside them, to fetch its weights meanwhile.
    plenty = min(gpu.shared_bytes // 3, gpu.shared_bytes_beside(gemm_shared_bytes))
    shared_bytes = max(16 * (x_width + 1), plenty if tokens <= gpu.multiprocessors else 0)
    load_gather(gpu, x.device.index).launch(
        (tokens, shares), _GATHER_THREADS, shared_bytes, ctypes.addressof(arguments)
    )
    return out


def build_gather(gpu: Gpu) -> bytes:
    defines: dict[str, int | str] = {"THREADS": _GATHER_THREADS, "VECTORS": _GATHER_VECTORS, "ACTIVATION_TYPE": "Half"}
    return jit.build(jit.SOURCES / "gather.cu", defines, gpu.architecture)


@cache
def load_gather(gpu: Gpu, device_index: int) -> driver.Function:
    shared_bytes = gpu.shared_bytes_of_block()
    return driver.Function(build_gather(gpu), "gather", device_index, shared_bytes, overlap=gpu.overlaps_launches)


def aligned(x: Tensor) -> Tensor:
    """`x` in whole 16-byte vectors, as the kernels read it. Copies only if it must."""
    (tokens, columns), (row_stride, column_stride) = x.shape, x.stride()
    if column_stride == 1 and row_stride >= columns and not (columns % 8 or row_stride % 8 or x.data_ptr() % 16):
        return x
    padded = x.new_zeros(tokens, round_up(columns, 8))
    padded[:, :columns] = x
    return padded
