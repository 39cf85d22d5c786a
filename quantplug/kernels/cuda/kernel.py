"""The tuned CUDA kernels as selection sees them: what they refuse, and how they prepare and restore a weight."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from quantplug.kernels.base import Kernel, Prepared, Spec, rounded_to_fp8
from quantplug.kernels.cuda.columns import STEP_COLUMNS, plan_columns
from quantplug.kernels.cuda.device import Gpu, gpu_of, rejects_device, rejects_numbers
from quantplug.kernels.cuda.fp8 import check_library, quantized_matmul
from quantplug.kernels.cuda.gemm import Gemm
from quantplug.kernels.cuda.layout import pack_weights, shape_of, unpack_weight
from quantplug.kernels.cuda.moe import GroupedGemm
from quantplug.kernels.cuda.tiles import largest_weight_only_batch, widest_gather
from quantplug.packing import round_up
from quantplug.scheme import Code
from quantplug.weight import QuantWeight

_MAX_PADDING = 3  # as a multiple of the real columns
_MAX_EXPERTS = 1024  # the sort gives each a thread


class CudaKernel(Kernel):
    """For SM80 and up: `mma` for small batches; for large ones, unpack and then cuBLAS."""

    name = "cuda"
    device_type = "cuda"
    uses_hopper = False

    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        return rejects_device(weight.device, self.uses_hopper) or rejects_weight(weight, dtype, gpu_of(weight.device))

    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        gpu = gpu_of(weight.device, self.uses_hopper)
        has_fp8_gemm = gpu.has_fp8 and weight.scheme.code is Code.E4M3
        prepared = self.pack(weight, dtype, largest_weight_only_batch(gpu) + 1 if has_fp8_gemm else None)
        self.gemm(prepared)
        if prepared.spec.quantizes_from and has_fp8_gemm:
            check_library(prepared, gpu)
        return _synchronized(prepared)

    def pack(self, weight: QuantWeight, dtype: torch.dtype, quantizes_from: int | None = None) -> Prepared:
        """The part of `prepare` that needs no GPU."""
        tensors, granule = pack_weights([weight])
        flat = {name: tensor.view(-1) for name, tensor in tensors.items()}
        return self._prepared(weight, dtype, flat, granule, quantizes_from)

    def restore(self, prepared: Prepared) -> QuantWeight:
        return unpack_weight(prepared)

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        tensors, gemm = prepared.tensors, self.gemm(prepared)
        if prepared.spec.quantizes(len(x)):
            if gemm.gpu.has_fp8 and prepared.spec.scheme.code is Code.E4M3:
                return quantized_matmul(x, prepared, bias, gemm.gpu)
            x = rounded_to_fp8(x, prepared.spec).to(x.dtype)
        return gemm(x, tensors["qweight"], tensors["scales"], tensors.get("gather"), bias)

    def rejects_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> str | None:
        if reason := self.rejects(experts[0], dtype):
            return reason
        if len(experts) > _MAX_EXPERTS or any(size % 8 for size in experts[0].shape):
            return f"it takes up to {_MAX_EXPERTS} experts, whose sizes are multiples of 8"
        return next(filter(None, (_rejects_values(expert, dtype) for expert in experts)), None)

    def prepare_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> Prepared:
        prepared = self.pack_stack(experts, dtype)
        self.grouped_gemm(prepared)
        return _synchronized(prepared)

    def pack_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> Prepared:
        return self._prepared(experts[0], dtype, *pack_weights(experts), experts=len(experts))

    def restore_expert(self, prepared: Prepared, expert: int) -> QuantWeight:
        return unpack_weight(prepared, expert)

    def grouped_matmul(self, x: Tensor, prepared: Prepared, expert_ids: Tensor) -> Tensor:
        if prepared.spec.quantizes(len(x)):
            x = rounded_to_fp8(x, prepared.spec).to(x.dtype)
        gemm = self.grouped_gemm(prepared)
        routing = gemm.route(expert_ids)
        return routing.combine(gemm(x, prepared, routing), None, 1).view(*expert_ids.shape, -1)

    def fused_experts(
        self, x: Tensor, stacks: Sequence[Prepared], expert_ids: Tensor, weights: Tensor | None, activation: str
    ) -> Tensor | None:
        *inputs, down = stacks
        if any(stack.spec.quantizes(len(x)) for stack in stacks):
            return None
        routing = self.grouped_gemm(down).route(expert_ids)
        results = [self.grouped_gemm(stack)(x, stack, routing) for stack in inputs]
        gate, up = results if len(results) == 2 else results[0].chunk(2, 1)
        outputs = self.grouped_gemm(down)(routing.gate(gate, up, activation), down, routing, is_sorted=True)
        return routing.combine(outputs, weights, expert_ids.shape[1])

    def gemm(self, prepared: Prepared) -> Gemm:
        """Built on first use, and shared by all layers of one shape."""
        codes = prepared.tensors["qweight"]
        return self._build_gemm(prepared.spec, codes.numel(), codes.device)

    def grouped_gemm(self, prepared: Prepared) -> GroupedGemm:
        codes = prepared.tensors["qweight"]
        return self._build_grouped_gemm(prepared.spec, codes.numel(), codes.device)

    @cache  # noqa: B019 (kernels are singletons)
    def _build_gemm(self, spec: Spec, code_bytes: int, device: torch.device) -> Gemm:
        gpu = gpu_of(device, self.uses_hopper)
        return Gemm(
            shape_of(spec, code_bytes),
            gpu,
            device.index,
            spec.quantizes_from if gpu.has_fp8 and spec.scheme.fp8 else None,
        )

    @cache  # noqa: B019
    def _build_grouped_gemm(self, spec: Spec, code_bytes: int, device: torch.device) -> GroupedGemm:
        gpu = gpu_of(device, self.uses_hopper)
        return GroupedGemm(shape_of(spec, code_bytes), spec.experts or 1, gpu, device.index)


class HopperKernel(CudaKernel):
    """For SM90: `mma` for the smallest batches, and `wgmma` for all others."""

    name = "cuda_hopper"
    uses_hopper = True


def rejects_weight(weight: QuantWeight, dtype: torch.dtype, gpu: Gpu) -> str | None:
    if reason := _rejects_values(weight, dtype):
        return reason
    plan = plan_columns(weight)
    if len(plan.sources) > round_up(_MAX_PADDING * weight.in_features, STEP_COLUMNS):
        return "its groups are much smaller than 16 columns"
    if plan.needs_gather and weight.in_features > widest_gather(gpu):
        return f"it reorders at most {widest_gather(gpu)} columns"
    return None


def _rejects_values(weight: QuantWeight, dtype: torch.dtype) -> str | None:
    if reason := rejects_numbers(weight, dtype):
        return reason
    if weight.scheme.code not in (Code.INTEGER, Code.E4M3):
        return f"it cannot unpack {weight.scheme.code} codes"
    if weight.scheme.code is Code.E4M3 and (weight.scales.shape[1], weight.scales.dtype) != (1, torch.float32):
        return "it takes FP8 with one float32 scale a row"
    if weight.zeros is not None and weight.zeros.abs().max().item() > torch.finfo(dtype).max / 2:
        return f"its zero-points are too large for {dtype}"
    return None


def _synchronized(prepared: Prepared) -> Prepared:
    """The kernels read weights before they wait for earlier work on the stream."""
    torch.cuda.current_stream(prepared.tensors["qweight"].device).synchronize()
    return prepared
