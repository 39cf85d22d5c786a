"""The `cuda` and `cuda_hopper` kernels: which weights they take, and how they prepare, run and restore them.

Of a prepared weight's tensors, `qweight` holds the codes, and `scales` holds the zero-points as well as the scales.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from quantplug import settings
from quantplug.errors import KernelError
from quantplug.kernels.activations import gate_and_up
from quantplug.kernels.base import TOLERANCE_8BIT, FastPath, Kernel, PendingMatmul, Prepared, Spec
from quantplug.kernels.cuda.gemm.columns import STEP_COLUMNS, plan_columns
from quantplug.kernels.cuda.gemm.layout import (
    Shape,
    is_fp8_by_row,
    pack_weights,
    rejects_dtypes_or_range,
    row_scales_for_8bit,
    shape_of,
    unpack_weight,
)
from quantplug.kernels.cuda.gemm.linear import Gemm
from quantplug.kernels.cuda.gemm.moe import GroupedGemm
from quantplug.kernels.cuda.gemm.pairs import PairGemm, experts_by_pair
from quantplug.kernels.cuda.gemm.tile_choice import smallest_8bit_batch, widest_gather
from quantplug.kernels.cuda.runtime.device import Gpu, gpu_of, rejects_device
from quantplug.kernels.prologues import Gate, Prologue, Step
from quantplug.kernels.reference import rounded_to_fp8
from quantplug.logs import warn_once
from quantplug.packing import round_up
from quantplug.scheme import E8M0, FP8, FP8_MAX, Code
from quantplug.weight import QuantWeight, joined_if_alike

logger = logging.getLogger(__name__)

_MAX_PADDING = 3  # as a multiple of the real columns
_MAX_EXPERTS = 1024  # The sort gives each expert one thread of a single block.
_MAX_FP8_ZERO_POINT = 1024
_MAX_INT8_COLUMNS = 1 << 17  # More columns could overflow the int32 sums.
_MAX_INTEGER_SCALE = 2**18  # csrc/dequantize.cuh multiplies it by 2^109, in bfloat16.
_MIN_FP8_GROUP_SCALE = 1e-20
_MAX_FP8_GROUP_SCALE = 128
_MIN_FP4_SCALE_IN_FLOAT16 = 2**-10  # If the largest scale reaches this, scales up to 64 times smaller stay exact.
_8BIT_TOKENS_PER_EXPERT = 96  # From this many tokens per expert on average, quantizing them is faster.
_HUGE_BATCH = 1 << 40  # larger than any real batch
_CHECKED_ROWS = 64  # the rows of a weight on which the 8-bit GEMM is checked


class CudaKernel(Kernel):
    """Runs on SM80 and up. It uses `mma` for small batches, and unpacks the weight for cuBLAS for large ones."""

    name = "cuda"
    device_type = "cuda"
    uses_hopper = False

    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        return rejects_device(weight.device, self.uses_hopper) or rejects_weight(weight, dtype, gpu_of(weight.device))

    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        """Pack the weight and compile its GEMMs. If it may take 8-bit activations, test that GEMM on the GPU.

        If the test fails, warn and pack again for 16-bit activations, or raise KernelError if the settings demand 8
        bits.
        """
        gpu = self._gpu(weight.device, weight.out_features, settings.is_batch_invariant())
        has_8bit_gemm = _has_8bit_gemm([weight], gpu)
        prepared = self.pack(weight, dtype, smallest_8bit_batch(weight.scheme, gpu) if has_8bit_gemm else None)
        _synchronize(prepared)
        self.gemm_for(prepared, 1)  # This compiles the GEMM kernels.
        if not has_8bit_gemm:
            return prepared
        if fault := _8bit_gemm_fault(self.gemm_for(prepared, _HUGE_BATCH), prepared, weight):
            if settings.always_quantizes_activations():
                raise KernelError(fault)
            warn_once(logger, f"{weight.description} keeps 16-bit activations: {fault}")
            prepared = self.pack(weight, dtype)
            _synchronize(prepared)
            self.gemm_for(prepared, 1)
        return prepared

    def pack(self, weight: QuantWeight, dtype: torch.dtype, quantizes_from: int | None = None) -> Prepared:
        """Convert the weight to the packed layout. This is the part of `prepare` that needs no GPU."""
        tensors, granule = _pack([weight], quantizes_from)
        flat = {name: tensor.view(-1) for name, tensor in tensors.items()}
        return self._make_prepared(weight, dtype, flat, granule, quantizes_from)

    def restore(self, prepared: Prepared) -> QuantWeight:
        return unpack_weight(prepared)

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        tokens = x.shape[0]
        gemm = self.gemm_for(prepared, tokens)
        return gemm(_emulate_fp8_if_needed(x, prepared.spec, gemm.shape, tokens), prepared.tensors, bias)

    def matmul_after(self, prologue: Prologue, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        gemm = self.gemm_for(prepared, x.shape[0])
        if prepared.spec.quantizes(x.shape[0]) and not gemm.shape.encoding.quantized_x:
            return super().matmul_after(prologue, x, prepared, bias)  # `matmul` emulates the FP8 activations.
        return gemm(x, prepared.tensors, bias, prologue)

    def run_step(self, step: Step, x: Tensor, prepared: Prepared) -> tuple[Tensor, PendingMatmul | None]:
        gemm = self.gemm_for(prepared, x.shape[0])
        if prepared.spec.quantizes(x.shape[0]) and not gemm.shape.encoding.quantized_x:
            return gemm.run_step_alone(step, x), None  # `matmul` emulates the FP8 activations.
        return gemm.run_step(step, x, prepared.tensors, prepared.rotation)

    def prepare_rotation(self, prepared: Prepared) -> None:
        super().prepare_rotation(prepared)
        _synchronize(prepared)
        gemm_for = self.grouped_gemm_for if prepared.spec.experts else self.gemm_for
        for tokens in (1, _HUGE_BATCH):
            gemm_for(prepared, tokens).load_rotation(prepared)

    def fast_path(self, x: Tensor, prepared: Prepared) -> FastPath | None:
        tokens = x.numel() // x.shape[-1]
        if prepared.spec.quantizes(tokens):
            return None
        return self.gemm_for(prepared, tokens).fast_path(x, prepared.tensors)

    def rejects_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> str | None:
        if reason := self.rejects(experts[0], dtype):
            return reason
        if len(experts) > _MAX_EXPERTS or any(size % 8 for size in experts[0].shape):
            return f"it takes up to {_MAX_EXPERTS} experts, whose sizes are multiples of 8"
        is_fp4 = experts[0].scheme.code is Code.E2M1  # whose checks depend on each expert's own largest scale
        for weight in experts if is_fp4 else joined_if_alike(experts):
            if reason := _rejects_values(weight, dtype):
                return reason
        return None

    def prepare_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> Prepared:
        gpu = gpu_of(experts[0].device, self.uses_hopper)
        has_8bit_gemm = gpu.uses_hopper and _has_8bit_gemm(experts, gpu)
        prepared = self.pack_stack(experts, dtype, _8BIT_TOKENS_PER_EXPERT * len(experts) if has_8bit_gemm else None)
        _synchronize(prepared)
        for pairs in (1, _HUGE_BATCH):
            self.grouped_gemm_for(prepared, pairs)  # This compiles the GEMM kernels.
        self.pair_gemm_for(prepared)
        return prepared

    def pack_stack(
        self, experts: Sequence[QuantWeight], dtype: torch.dtype, quantizes_from: int | None = None
    ) -> Prepared:
        """Convert the experts to the packed layout. This is the part of `prepare_stack` that needs no GPU."""
        tensors, granule = _pack(experts, quantizes_from)
        return self._make_prepared(experts[0], dtype, tensors, granule, quantizes_from, len(experts))

    def restore_expert(self, prepared: Prepared, expert: int) -> QuantWeight:
        return unpack_weight(prepared, expert)

    def grouped_matmul(self, x: Tensor, prepared: Prepared, expert_ids: Tensor) -> Tensor:
        pairs = expert_ids.numel()
        gemm = self.grouped_gemm_for(prepared, pairs)
        routing = gemm.route(expert_ids)
        x = _emulate_fp8_if_needed(x, prepared.spec, gemm.shape, pairs)
        return routing.combine(gemm(x, prepared, routing), None, 1).view(*expert_ids.shape, -1)

    def fused_experts(
        self,
        x: Tensor,
        stacks: Sequence[Prepared],
        expert_ids: Tensor,
        routing_weights: Tensor | None,
        gate_activation: str,
        biases: Sequence[Tensor] = (),
    ) -> Tensor | None:
        pairs = expert_ids.numel()
        if pair_gemms := self._pair_gemms_taking(stacks, pairs, gate_activation):
            return experts_by_pair(pair_gemms, x, stacks, expert_ids, routing_weights, gate_activation, biases)
        gemms = [self.grouped_gemm_for(stack, pairs) for stack in stacks]
        # Either every stack asks for 8-bit activations and has a GEMM for them, or none does.
        asks_for_8bit = {stack.spec.quantizes(pairs) for stack in stacks}
        runs_in_8bit = {gemm.shape.encoding.quantized_x for gemm in gemms}
        if len(asks_for_8bit | runs_in_8bit) > 1:
            return None
        # The GEMM with the fewest block sizes picks one, so that all the others have that size too.
        routing = min(gemms, key=lambda gemm: len(gemm.launchers)).route(expert_ids)
        stack_biases = [*biases[0].chunk(len(stacks) - 1, 1), biases[1]] if biases else [None] * len(stacks)
        results = [
            gemm(x, stack, routing, bias, rotation=stack.rotation)
            for gemm, stack, bias in zip(gemms[:-1], stacks, stack_biases, strict=False)
        ]
        gate, up = results if len(results) == 2 else gate_and_up(results[0], gate_activation)
        down = stacks[-1]
        outputs = gemms[-1](gate, down, routing, stack_biases[-1], Gate(up, gate_activation), down.rotation)
        return routing.combine(outputs, routing_weights, expert_ids.shape[1])

    def gemm_for(self, prepared: Prepared, tokens: int) -> Gemm:
        """Return the `Gemm` for a batch of this size. It is built on first use, and layers of one shape share it."""
        codes = prepared.tensors["qweight"]
        return self._build_gemm(prepared.spec.text, codes.numel(), codes.device, prepared.spec.quantizes(tokens))

    def grouped_gemm_for(self, prepared: Prepared, pairs: int) -> GroupedGemm:
        """Return the `GroupedGemm` for this many pairs of a token and an expert. It is shared as a `Gemm` is."""
        codes = prepared.tensors["qweight"]
        return self._build_grouped_gemm(prepared.spec.text, codes.numel(), codes.device, prepared.spec.quantizes(pairs))

    def pair_gemm_for(self, prepared: Prepared) -> PairGemm | None:
        """Return the `PairGemm` for a stack, or None if it can have none. It is shared as a `Gemm` is."""
        codes = prepared.tensors["qweight"]
        return self._build_pair_gemm(prepared.spec.text, codes.numel(), codes.device)

    def _pair_gemms_taking(self, stacks: Sequence[Prepared], pairs: int, activation: str) -> list[PairGemm]:
        """Return a layer's two `PairGemm`s if both take the batch, and else none."""
        if len(stacks) != 2 or any(stack.spec.quantizes(pairs) for stack in stacks):
            return []
        first, down = map(self.pair_gemm_for, stacks)
        return [first, down] if first and down and first.takes(pairs, activation) and down.takes(pairs, None) else []

    def _gpu(self, device: torch.device, rows: int, batch_invariant: bool) -> Gpu:
        """Describe the GPU for one layer. Hopper counts as any other if `wgmma` cannot serve a batch-invariant one."""
        avoids_hopper = batch_invariant and rows % 8 != 0
        gpu = gpu_of(device, self.uses_hopper and not avoids_hopper)
        return replace(gpu, batch_invariant=batch_invariant)

    @cache  # noqa: B019 (kernels are singletons)
    def _build_gemm(self, spec_text: str, code_bytes: int, device: torch.device, quantizes: bool) -> Gemm:
        """Build the `Gemm` for the batch sizes that the spec quantizes, or the one for all smaller sizes."""
        spec = Spec.parse(spec_text)
        gpu = self._gpu(device, spec.out_features, spec.batch_invariant)
        first_quantized = spec.quantizes_from or _HUGE_BATCH
        batches = range(first_quantized, _HUGE_BATCH + 1) if quantizes else range(1, first_quantized)
        shape = shape_of(spec, code_bytes, quantized_x=quantizes and gpu.has_fp8 and _has_row_scales(spec))
        return Gemm(shape, gpu, device.index, batches, spec.scheme.activation_limit)

    @cache  # noqa: B019
    def _build_grouped_gemm(
        self, spec_text: str, code_bytes: int, device: torch.device, quantizes: bool
    ) -> GroupedGemm:
        """Build the `GroupedGemm` for a stack. It takes 8-bit activations if `quantizes` and it is able to."""
        spec = Spec.parse(spec_text)
        gpu = self._gpu(device, spec.out_features, spec.batch_invariant)
        shape = shape_of(spec, code_bytes, quantized_x=quantizes and gpu.uses_hopper and _has_row_scales(spec))
        return GroupedGemm(shape, spec.experts or 1, gpu, device.index, spec.scheme.activation_limit)

    @cache  # noqa: B019
    def _build_pair_gemm(self, spec_text: str, code_bytes: int, device: torch.device) -> PairGemm | None:
        """Build the `PairGemm` for a stack that reads `x` as it is, and whose order of adding may vary by batch."""
        spec = Spec.parse(spec_text)
        if spec.batch_invariant or spec.rotation or "gather" in spec.tensor_names:
            return None
        gpu = self._gpu(device, spec.out_features, batch_invariant=False)
        return PairGemm(shape_of(spec, code_bytes), spec.experts or 1, gpu, device.index)


class HopperKernel(CudaKernel):
    """Runs on SM90. It uses `mma` for the smallest batches, and `wgmma` for all others."""

    name = "cuda_hopper"
    uses_hopper = True


def rejects_weight(weight: QuantWeight, dtype: torch.dtype, gpu: Gpu) -> str | None:
    """Return why the tuned kernels cannot take the weight's values or its grouping of columns, or None."""
    if reason := _rejects_values(weight, dtype):
        return reason
    plan = plan_columns(weight)
    if len(plan.sources) > round_up(_MAX_PADDING * weight.in_features, STEP_COLUMNS):
        return "its groups are much smaller than 16 columns"
    if plan.needs_gather and weight.in_features > widest_gather(gpu):
        return f"it reorders at most {widest_gather(gpu)} columns"
    return None


def _rejects_values(weight: QuantWeight, dtype: torch.dtype) -> str | None:
    """Return why the tuned kernels cannot take the weight's scales or zero-points, or None."""
    if reason := rejects_dtypes_or_range(weight, dtype):
        return reason
    if weight.scheme.code is Code.E2M1:
        return _rejects_fp4_scales(weight, dtype)
    if weight.scheme.code is Code.INTEGER and weight.scales.abs().max().item() > _MAX_INTEGER_SCALE:
        return f"it takes integer codes under scales of up to {_MAX_INTEGER_SCALE}"
    if is_fp8_by_row(weight.scheme) and (weight.scales.shape[1], weight.scales.dtype) != (1, torch.float32):
        return "it takes FP8 with one float32 scale a row, or in groups"
    if weight.scheme.fp8 and weight.scheme.group_size and weight.scales.abs().max().item() > _MAX_FP8_GROUP_SCALE:
        return f"it takes FP8 in groups under scales of up to {_MAX_FP8_GROUP_SCALE}"
    if weight.zeros is not None and weight.zeros.abs().max().item() > torch.finfo(dtype).max / 2:
        return f"its zero-points are too large for {dtype}"
    return None


def _rejects_fp4_scales(weight: QuantWeight, dtype: torch.dtype) -> str | None:
    """Return why an FP4 weight's scales cannot serve, or None. The kernels scale them by a power of two, in `dtype`."""
    if weight.scales.dtype != (E8M0 if weight.row_scale is None else FP8):
        return "it takes FP4 with the scales of NVFP4 or MXFP4"
    scales = weight.scales.float()
    if scales.signbit().any() or scales.max() > FP8_MAX:
        return f"it takes FP4 under scales from 0 to {FP8_MAX:g}"
    is_tiny = dtype == torch.float16 and 0 < scales.max() < _MIN_FP4_SCALE_IN_FLOAT16
    return f"its weights are too small for {dtype}" if is_tiny else None


def _has_8bit_gemm(weights: Sequence[QuantWeight], gpu: Gpu) -> bool:
    """Return whether the weights' scheme allows FP8 or int8 activations, and a GEMM for them can serve on this GPU.

    For FP8, the weights are rounded to E4M3, which would cost integers of more than 4 bits their precision. They are
    unpacked through float16, which limits their zero-points.
    """
    scheme = weights[0].scheme
    rows, columns = weights[0].shape
    if scheme.int8_activations:  # They take the path of FP8 activations, but only on `wgmma`.
        return gpu.uses_hopper and scheme.fits_int8_gemm and rows % 8 == 0 and columns <= _MAX_INT8_COLUMNS
    if not (scheme.activations and gpu.has_fp8 and (scheme.fp8 or scheme.bits <= 4)):
        return False
    if scheme.fp8 and not is_fp8_by_row(scheme):
        return gpu.uses_hopper and all(map(_can_rescale, weights))
    zeros = [weight.zeros for weight in weights if weight.zeros is not None]
    return not zeros or torch.cat([table.flatten() for table in zeros]).abs().max().item() <= _MAX_FP8_ZERO_POINT


def _can_rescale(weight: QuantWeight) -> bool:
    """Return whether `wgmma` can carry its sums from one block of FP8 to the next, by the ratio of their scales."""
    is_regular = weight.column_group is None and (weight.scheme.group_size or 1) % STEP_COLUMNS == 0
    return is_regular and weight.out_features % 8 == 0 and weight.scales.abs().min().item() >= _MIN_FP8_GROUP_SCALE


def _has_row_scales(spec: Spec) -> bool:
    """Return whether the prepared weight has the one scale a row that a GEMM with 8-bit activations needs."""
    return is_fp8_by_row(spec.scheme) or "row_scales" in spec.tensor_names


def _pack(weights: Sequence[QuantWeight], quantizes_from: int | None) -> tuple[dict[str, Tensor], int]:
    """Return the result of `pack_weights`, with the row scales added if any batch has 8-bit activations."""
    tensors, granule = pack_weights(weights)
    if quantizes_from and not is_fp8_by_row(weights[0].scheme):
        tensors["row_scales"] = row_scales_for_8bit(weights)
    return tensors, granule


def _emulate_fp8_if_needed(x: Tensor, spec: Spec, shape: Shape, tokens: int) -> Tensor:
    """Return `x`, rounded to FP8 values in its own dtype if the spec demands FP8 but the GEMM takes 16 bits."""
    if spec.quantizes(tokens) and not shape.encoding.quantized_x:
        return rounded_to_fp8(x, spec).to(x.dtype)
    return x


def _8bit_gemm_fault(gemm: Gemm, prepared: Prepared, weight: QuantWeight) -> str | None:
    """Run one GEMM with 8-bit activations against the reference, and return what is wrong with it, or None.

    Which GPUs and dtypes torch's FP8 GEMM takes, and gets right, varies with its build, so it is the one that runs
    if any batch size uses it. The run also compiles the prologue that quantizes.
    """
    spec = prepared.spec
    sample = weight.slice_rows(0, min(_CHECKED_ROWS, weight.out_features))
    tokens = max(spec.quantizes_from or 0, 16)
    # The input looks random, but leaves torch's random state alone.
    angles = torch.arange(tokens * spec.in_features, dtype=torch.float32, device=weight.device)
    x = (angles.square().sin() / 256).view(-1, spec.in_features).to(spec.activation_dtype)
    tile = None if None in gemm.tiles else gemm.tiles[0]
    try:
        y = gemm.run(tile, x, prepared.tensors, None)
    except (torch.OutOfMemoryError, KernelError):
        raise  # 16-bit activations would not cure these.
    except (RuntimeError, ValueError) as error:
        return f"the 8-bit GEMM fails here ({error})"
    expected = rounded_to_fp8(x, spec) @ sample.dequantize(torch.float32).T
    gap = (y[:, : sample.out_features] - expected).norm() / expected.norm().clamp(min=1e-3)
    return None if gap <= 4 * TOLERANCE_8BIT else f"the 8-bit GEMM is wrong here by {gap:.2g}"


def _synchronize(prepared: Prepared) -> None:
    """Wait until the packed tensors are written. The kernels read weights before they wait for earlier work."""
    torch.cuda.current_stream(prepared.tensors["qweight"].device).synchronize()
