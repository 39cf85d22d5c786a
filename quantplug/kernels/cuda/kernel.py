"""The tuned CUDA kernels as selection sees them: what they refuse, and how they prepare and restore a weight."""

from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from quantplug.kernels.base import Kernel, Prepared, Spec
from quantplug.kernels.cuda import layout
from quantplug.kernels.cuda.columns import GRANULE_WIDTHS, PADDING, STEP_COLUMNS, ColumnPlan, plan_columns
from quantplug.kernels.cuda.support import gpu_of, needing_cuda_bindings, rejects_device, rejects_numbers
from quantplug.kernels.cuda.tiles import Gpu, Shape, widest_gather
from quantplug.packing import ceil_div, round_up
from quantplug.weight import QuantWeight, unless_consecutive

if TYPE_CHECKING:
    from quantplug.kernels.cuda.launch import Gemm

_MOST_PADDING = 3  # as a multiple of the real columns


class CudaKernel(Kernel):
    """For SM80 and up: `mma` for small batches; for large ones, unpack and then cuBLAS."""

    name = "cuda"
    uses_hopper = False

    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        return rejects_device(weight.device, self.uses_hopper) or rejects_weight(weight, dtype, gpu_of(weight.device))

    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        prepared = self.pack(weight, dtype)
        self.gemm(prepared)
        # The kernels read weights before they wait for earlier work on the stream.
        torch.cuda.current_stream(weight.device).synchronize()
        return prepared

    def pack(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        """The part of `prepare` that needs no GPU."""
        weight, plan = weight.with_scales_by_row(), plan_columns(weight)
        tensors = {
            "qweight": layout.pack_codes(weight, plan).view(-1),
            "scales": layout.pack_groups(weight, plan).view(-1),
            "granule_group": plan.granule_group.to(weight.device, torch.int32),
        }
        if plan.needs_gather:
            past_x = round_up(weight.in_features, 8)
            sources = plan.sources.masked_fill(plan.sources == PADDING, past_x)
            tensors["gather"] = sources.to(torch.int16).to(weight.device)  # read as unsigned
        return self._prepared(weight, dtype, tensors, plan.granule)

    def restore(self, prepared: Prepared) -> QuantWeight:
        spec, tensors, plan = prepared.spec, prepared.tensors, _stored_plan(prepared)
        encoding, rows = _encoding(spec), spec.out_features
        row_tiles = ceil_div(rows, layout.TILE_ROWS)
        tiled_codes = tensors["qweight"].view(-1, row_tiles, encoding.code_tile_bytes)
        tiled_groups = tensors["scales"].view(-1, row_tiles, encoding.group_tile_bytes)
        scales, zeros = layout.unpack_groups(tiled_groups, encoding, rows)

        column_granule = plan.position_granule()[layout.positions_of_columns(plan.sources)]
        used, column_group = plan.granule_group[column_granule].unique(return_inverse=True)
        first_granule = (plan.granule_group == used[:, None]).byte().argmax(1)
        return QuantWeight(
            spec.scheme,
            spec.in_features,
            layout.unpack_codes(tiled_codes, encoding.bits, rows, plan.sources),
            scales[:, first_granule],
            None if zeros is None else zeros[:, first_granule],
            column_group=unless_consecutive(column_group, spec.scheme),
        )

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        tensors = prepared.tensors
        return self.gemm(prepared)(x, tensors["qweight"], tensors["scales"], tensors.get("gather"), bias)

    def gemm(self, prepared: Prepared) -> "Gemm":
        """Built on first use, and shared by all layers of one shape."""
        codes = prepared.tensors["qweight"]
        return self._build_gemm(prepared.spec, codes.numel(), codes.device)

    @cache  # noqa: B019 (kernels are singletons)
    def _build_gemm(self, spec: Spec, code_bytes: int, device: torch.device) -> "Gemm":
        gpu = gpu_of(device, self.uses_hopper)
        with needing_cuda_bindings():
            from quantplug.kernels.cuda.launch import Gemm
        encoding = _encoding(spec)
        steps = code_bytes // encoding.code_tile_bytes // ceil_div(spec.out_features, layout.TILE_ROWS)
        gathers = "gather" in spec.tensor_names
        return Gemm(Shape(encoding, spec.out_features, steps, gathers), gpu, device.index)


class HopperKernel(CudaKernel):
    """For SM90: `mma` for the smallest batches, and `wgmma` for all others."""

    name = "cuda_hopper"
    uses_hopper = True


def rejects_weight(weight: QuantWeight, dtype: torch.dtype, gpu: Gpu) -> str | None:
    if reason := rejects_numbers(weight, dtype):
        return reason
    if weight.zeros is not None and weight.zeros.abs().max().item() > torch.finfo(dtype).max / 2:
        return f"its zero-points are too large for {dtype}"
    plan = plan_columns(weight)
    if len(plan.sources) > round_up(_MOST_PADDING * weight.in_features, STEP_COLUMNS):
        return "its groups are much smaller than 16 columns"
    if plan.needs_gather and weight.in_features > widest_gather(gpu):
        return f"it reorders at most {widest_gather(gpu)} columns"
    return None


def _encoding(spec: Spec) -> layout.Encoding:
    assert spec.granule is not None
    return layout.Encoding(spec.scheme.bits, spec.granule, spec.scale_dtype, spec.zero_dtype, spec.activation_dtype)


def _stored_plan(prepared: Prepared) -> ColumnPlan:
    granule, granule_group = _encoding(prepared.spec).granule, prepared.tensors["granule_group"]
    if "gather" in prepared.tensors:
        sources = prepared.tensors["gather"].long() & 0xFFFF
    else:
        steps = len(granule_group) // len(GRANULE_WIDTHS[granule])
        sources = torch.arange(steps * STEP_COLUMNS, device=granule_group.device)
    return ColumnPlan(granule, sources.masked_fill(sources >= prepared.spec.in_features, PADDING), granule_group)
