"""The custom ops behind every quantized layer.

The choice of a path by batch size has to sit inside them: vLLM's compiler would freeze a branch outside.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from quantplug.kernels.base import Gate, Norm, Prepared, Rotated, Shortcut, Spec
from quantplug.kernels.selection import KERNELS

_MOST_SHORTCUTS = 4096
_shortcuts: dict[tuple[Any, ...], Shortcut | None] = {}

library = torch.library.Library("quantplug", "DEF")
library.define("matmul(Tensor x, Tensor[] tensors, Tensor? bias, str spec) -> Tensor")
library.define(
    "norm_matmul(Tensor x, Tensor? residual, Tensor weight, float epsilon, float offset, "
    "Tensor[] tensors, Tensor? bias, str spec) -> (Tensor, Tensor)"
)
library.define(
    "gated_matmul(Tensor gate, Tensor up, str activation, Tensor[] tensors, Tensor? bias, str spec) -> Tensor"
)
library.define("lookup(Tensor ids, Tensor[] tensors, str spec) -> Tensor")
library.define("dequantize(Tensor[] tensors, str spec) -> Tensor")


def matmul(x: Tensor, tensors: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    """`x @ weight.T + bias` for `x` of shape `[tokens, in]`, given a `Prepared`'s tensors and serialized spec."""
    if not _is_watched(x, bias):
        return _run(x, tensors, bias, spec)  # the dispatcher would take longer than the launch
    if needs_plain_ops():
        return torch.nn.functional.linear(x, dequantize(tensors, spec), bias)
    return torch.ops.quantplug.matmul.default(x, tensors, bias, spec)


def linear(x: Tensor, tensors: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    """`matmul` for any leading dimensions. An uncompiled call that is like an earlier one skips its checks."""
    form: tuple[Any, ...] = ()
    if not _is_watched(x, bias) and x.is_contiguous() and not x.data_ptr() % 16:
        form = spec, x.shape, x.dtype, x.get_device(), *[(tensor.numel(), tensor.get_device()) for tensor in tensors]
        form += () if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.get_device())
        if shortcut := _shortcuts.get(form):
            return shortcut(x, tensors, bias)
    y = matmul(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]), tensors, bias, spec)
    if form and form not in _shortcuts and len(y) and (bias is None or bias.is_contiguous()):
        if len(_shortcuts) >= _MOST_SHORTCUTS:
            _shortcuts.clear()
        prepared = reassemble(tensors, spec)
        _shortcuts[form] = None if prepared.spec.rotation else KERNELS[prepared.spec.kernel].shortcut(x, prepared)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def lookup(ids: Tensor, tensors: list[Tensor], spec: str) -> Tensor:
    """`weight[ids]`, unpacked, for `ids` of shape `[tokens]`."""
    return torch.ops.quantplug.lookup.default(ids, tensors, spec)


def dequantize(tensors: list[Tensor], spec: str) -> Tensor:
    return torch.ops.quantplug.dequantize.default(tensors, spec)


def reassemble(tensors: list[Tensor], spec: str) -> Prepared:
    parsed = Spec.parse(spec)
    return Prepared(parsed, dict(zip(parsed.tensor_names, tensors, strict=True)))


def _run(x: Tensor, tensors: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    prepared = reassemble(tensors, spec)
    check_input(x, prepared, bias)
    if x.shape[0] == 0:
        return _empty_result(x, tensors, bias, spec)
    kernel, rotation = KERNELS[prepared.spec.kernel], prepared.rotation
    return kernel.matmul_after(Rotated(rotation), x, prepared, bias) if rotation else kernel.matmul(x, prepared, bias)


def needs_plain_ops() -> bool:
    """Forward-mode differentiation would take a custom op's tangent for zero, and `torch.func.grad` would fail."""
    if forward_ad._current_level >= 0:
        return True
    transforms = () if torch.compiler.is_compiling() else torch._C._functorch.get_interpreter_stack() or ()
    return any(each.key() == torch._C._functorch.TransformType.Grad for each in transforms)


def _is_watched(x: Tensor, bias: Tensor | None) -> bool:
    """Whether a compiler, autograd, a tracer or the profiler needs to see the op."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or not x.is_cuda
        or (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        or torch.autograd._profiler_enabled()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())
    )


def _run_after(step: Norm | Gate, x: Tensor, tensors: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    prepared = reassemble(tensors, spec)
    check_input(x, prepared, bias)
    other = step.up if isinstance(step, Gate) else step.residual
    if other is not None and (other.shape, other.dtype, other.device) != (x.shape, x.dtype, x.device):
        raise ValueError(f"the inputs differ: {x.dtype} {list(x.shape)}, and {other.dtype} {list(other.shape)}")
    if x.shape[0] == 0:
        return _empty_result(x, tensors, bias, spec)
    prologue = Rotated(rotation, step) if (rotation := prepared.rotation) else step
    return KERNELS[prepared.spec.kernel].matmul_after(prologue, x, prepared, bias)


def _norm_matmul(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float, offset: float, *layer: Any
) -> tuple[Tensor, Tensor]:
    """The result, and `x + residual`, which is empty if there is no residual."""
    if (weight.shape, weight.dtype, weight.device) != (x.shape[1:], x.dtype, x.device):
        raise ValueError(f"the norm's weight must be {x.dtype} [{x.shape[1]}] on {x.device}")
    sums = x.new_empty(0 if residual is None else x.shape)
    return _run_after(Norm(weight, epsilon, offset, residual, sums), x, *layer), sums


def _empty_norm_results(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return _empty_result(x, *rest[-3:]), x.new_empty(0 if residual is None else x.shape)


def check_input(x: Tensor, prepared: Prepared, bias: Tensor | None) -> None:
    """The kernels take raw addresses, so nothing later would catch these."""
    spec, device = prepared.spec, x.device
    if x.dim() != 2 or x.shape[1] != spec.input_width:
        raise ValueError(f"the input has shape {list(x.shape)}, but the layer takes {spec.input_width} features")
    if x.dtype != spec.activation_dtype:
        raise TypeError(
            f"the input is {x.dtype}, but the layer was prepared for {spec.activation_dtype}; load it with that dtype"
        )
    _check_device(device, prepared)
    if bias is not None and (bias.shape, bias.dtype, bias.device) != ((spec.out_features,), x.dtype, device):
        raise ValueError(
            f"the bias must be {x.dtype} [{spec.out_features}] on {device}, "
            f"not {bias.dtype} {list(bias.shape)} on {bias.device}"
        )


def _check_device(device: torch.device, prepared: Prepared) -> None:
    for tensor in prepared.tensors.values():
        if tensor.device != device:
            raise ValueError(f"the input is on {device}, but the layer is on {tensor.device}")


def _look_up(ids: Tensor, tensors: list[Tensor], spec: str) -> Tensor:
    prepared = reassemble(tensors, spec)
    if ids.dim() != 1 or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be a vector of int32 or int64, not {ids.dtype} {list(ids.shape)}")
    _check_device(ids.device, prepared)
    if not len(ids):
        return _empty_rows(ids, tensors, spec)
    return _folded(KERNELS[prepared.spec.kernel].lookup(ids, prepared), prepared)


def _dequantize(tensors: list[Tensor], spec: str) -> Tensor:
    prepared = reassemble(tensors, spec)
    return _folded(KERNELS[prepared.spec.kernel].dequantize(prepared), prepared)


def _folded(rows: Tensor, prepared: Prepared) -> Tensor:
    return rotation.folded_into(rows) if (rotation := prepared.rotation) else rows


def _empty_matrix(tensors: list[Tensor], spec: str) -> Tensor:
    parsed = Spec.parse(spec)
    return tensors[0].new_empty(parsed.out_features, parsed.input_width, dtype=parsed.activation_dtype)


def _empty_rows(ids: Tensor, tensors: list[Tensor], spec: str) -> Tensor:
    return ids.new_empty(ids.shape[0], Spec.parse(spec).input_width, dtype=Spec.parse(spec).activation_dtype)


def _empty_result(x: Tensor, tensors: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    return x.new_empty(x.shape[0], Spec.parse(spec).out_features)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, tensors, bias, ctx.spec = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    tensors = list(ctx.saved_tensors)
    bias_gradient = gradient.sum(0) if ctx.has_bias else None
    return gradient @ dequantize(tensors, ctx.spec), [None] * len(tensors), bias_gradient, None


library.impl("matmul", _run, "CompositeExplicitAutograd")
torch.library.register_fake("quantplug::matmul", _empty_result, lib=library)
library.impl("norm_matmul", _norm_matmul, "CompositeExplicitAutograd")
torch.library.register_fake("quantplug::norm_matmul", _empty_norm_results, lib=library)
library.impl(
    "gated_matmul", lambda x, up, kind, *layer: _run_after(Gate(up, kind), x, *layer), "CompositeExplicitAutograd"
)
torch.library.register_fake("quantplug::gated_matmul", lambda x, _, __, *layer: _empty_result(x, *layer), lib=library)
library.impl("lookup", _look_up, "CompositeExplicitAutograd")
torch.library.register_fake("quantplug::lookup", _empty_rows, lib=library)
library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake("quantplug::dequantize", _empty_matrix, lib=library)
torch.library.register_autograd("quantplug::matmul", _backward, setup_context=_remember, lib=library)
