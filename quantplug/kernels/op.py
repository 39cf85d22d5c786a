"""The custom ops behind every quantized linear layer and embedding.

The choice of a path by batch size has to sit inside them: vLLM's compiler would freeze a branch outside.
An op takes a `Prepared` weight as two arguments: `tensors`, in the order of the spec, and `spec`, serialized.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from quantplug.kernels.base import FastPath, PendingMatmul, Prepared, Spec
from quantplug.kernels.prologues import Gate, Norm, Rotated, Step
from quantplug.kernels.selection import KERNELS

_MAX_FAST_PATHS = 4096
# The key holds all that `check_input` looks at. None records that such a call has no fast path.
_fast_paths: dict[tuple[Any, ...], FastPath | None] = {}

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
    """Return `x @ weight.T + bias`, for `x` of shape `[tokens, in]`."""
    if not needs_dispatcher(x, bias):
        return _matmul(x, tensors, bias, spec)  # The dispatcher would take longer than the launch.
    if needs_plain_ops():
        return torch.nn.functional.linear(x, dequantize(tensors, spec), bias)
    return torch.ops.quantplug.matmul.default(x, tensors, bias, spec)


def linear(x: Tensor, tensors: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    """Return `x @ weight.T + bias`, for `x` with any leading dimensions.

    An uncompiled call skips all checks if an earlier call passed them with the same shapes, dtypes and devices.
    """
    key: tuple[Any, ...] = ()
    if not needs_dispatcher(x, bias) and x.is_contiguous() and not x.data_ptr() % 16:
        key = (spec, x.shape, x.dtype, x.get_device(), *[(tensor.numel(), tensor.get_device()) for tensor in tensors])
        if bias is not None:
            key += (bias.shape, bias.stride(), bias.dtype, bias.get_device())
        if fast_path := _fast_paths.get(key):
            return fast_path(x, tensors, bias)
    y = matmul(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]), tensors, bias, spec)
    if key and key not in _fast_paths and len(y) and (bias is None or bias.is_contiguous()):
        _remember_fast_path(key, x, reassemble(tensors, spec))
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def run_step(step: Step, x: Tensor, tensors: list[Tensor], spec: str) -> tuple[Tensor, PendingMatmul | None]:
    """Check the inputs, and run a norm or a gate ahead of its matmul with `Kernel.run_step`.

    This is `norm_matmul` or `gated_matmul` in two halves, for callers that no compiler sees.
    """
    prepared = reassemble(tensors, spec)
    _check_step(step, x, prepared, None)
    if x.shape[0] == 0:
        return step(x), None
    return KERNELS[prepared.spec.kernel].run_step(step, x, prepared)


def lookup(ids: Tensor, tensors: list[Tensor], spec: str) -> Tensor:
    """Return the dequantized rows `weight[ids]`, for `ids` of shape `[tokens]`."""
    return torch.ops.quantplug.lookup.default(ids, tensors, spec)


def dequantize(tensors: list[Tensor], spec: str) -> Tensor:
    """Return the dense weight in the dtype of the activations, with any rotation folded in."""
    return torch.ops.quantplug.dequantize.default(tensors, spec)


def reassemble(tensors: list[Tensor], spec: str) -> Prepared:
    """Return the `Prepared` weight that an op was given as a list of tensors and a serialized spec."""
    parsed = Spec.parse(spec)
    return Prepared(parsed, dict(zip(parsed.tensor_names, tensors, strict=True)))


def needs_dispatcher(x: Tensor, bias: Tensor | None) -> bool:
    """Return whether the call must go through torch's dispatcher.

    Only a plain CUDA tensor may bypass it, and only if no compiler, autograd, tracer or profiler needs to see the op.
    """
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


def needs_plain_ops() -> bool:
    """Return whether a kind of differentiation is active that cannot handle our custom ops.

    Forward mode would take a custom op's tangent for zero, and `torch.func.grad` would fail.
    """
    if forward_ad._current_level >= 0:
        return True
    if torch.compiler.is_compiling():
        return False
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return any(transform.key() == torch._C._functorch.TransformType.Grad for transform in transforms)


def check_input(x: Tensor, prepared: Prepared, bias: Tensor | None) -> None:
    """Raise if the shape, dtype or device of `x` or `bias` does not fit the weight.

    The kernels take raw addresses, so nothing later would catch the mistake.
    """
    spec = prepared.spec
    device = x.device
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


def _check_step(step: Step, x: Tensor, prepared: Prepared, bias: Tensor | None) -> None:
    """Raise if `x` or `bias` does not fit the weight, or the step's own tensors do not fit `x`."""
    check_input(x, prepared, bias)
    other = step.up if isinstance(step, Gate) else step.residual
    if other is not None and (other.shape, other.dtype, other.device) != (x.shape, x.dtype, x.device):
        raise ValueError(f"the inputs differ: {x.dtype} {list(x.shape)}, and {other.dtype} {list(other.shape)}")
    if isinstance(step, Gate):
        return
    if (step.weight.shape, step.weight.dtype, step.weight.device) != (x.shape[1:], x.dtype, x.device):
        raise ValueError(f"the norm's weight must be {x.dtype} [{x.shape[1]}] on {x.device}")


def _check_device(device: torch.device, prepared: Prepared) -> None:
    """Raise ValueError unless all of the weight's tensors are on the input's device."""
    for tensor in prepared.tensors.values():
        if tensor.device != device:
            raise ValueError(f"the input is on {device}, but the layer is on {tensor.device}")


def _remember_fast_path(key: tuple[Any, ...], x: Tensor, prepared: Prepared) -> None:
    """Store the kernel's fast path for calls like this one, or None if it has none. A full table is emptied first."""
    if len(_fast_paths) >= _MAX_FAST_PATHS:
        _fast_paths.clear()
    kernel = KERNELS[prepared.spec.kernel]
    _fast_paths[key] = None if prepared.spec.rotation else kernel.fast_path(x, prepared)


# The implementations of the ops.


def _matmul(x: Tensor, tensors: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    """Run the op `matmul`: check the input, rotate it if the weight needs that, and multiply on the weight's kernel."""
    prepared = reassemble(tensors, spec)
    check_input(x, prepared, bias)
    if x.shape[0] == 0:
        return _fake_matmul(x, tensors, bias, spec)
    kernel = KERNELS[prepared.spec.kernel]
    if rotation := prepared.rotation:
        return kernel.matmul_after(Rotated(rotation), x, prepared, bias)
    return kernel.matmul(x, prepared, bias)


def _norm_matmul(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    offset: float,
    tensors: list[Tensor],
    bias: Tensor | None,
    spec: str,
) -> tuple[Tensor, Tensor]:
    """Run the op `norm_matmul`: check the inputs, normalize `x + residual`, and multiply.

    Return the product and `x + residual`, which is empty if there is no residual.
    """
    residual_out = x.new_empty(0 if residual is None else x.shape)
    norm = Norm(weight, epsilon, offset, residual, residual_out)
    return _matmul_after(norm, x, tensors, bias, spec), residual_out


def _gated_matmul(
    gate: Tensor, up: Tensor, activation: str, tensors: list[Tensor], bias: Tensor | None, spec: str
) -> Tensor:
    """Run the op `gated_matmul`: check the inputs, and multiply `activation(gate) * up` by the weight."""
    return _matmul_after(Gate(up, activation), gate, tensors, bias, spec)


def _matmul_after(step: Step, x: Tensor, tensors: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    """Check the inputs, and return the matmul of `step(x)`, which is rotated first if the weight needs that."""
    prepared = reassemble(tensors, spec)
    _check_step(step, x, prepared, bias)
    if x.shape[0] == 0:
        return _fake_matmul(x, tensors, bias, spec)
    rotation = prepared.rotation
    prologue = Rotated(rotation, step) if rotation else step
    return KERNELS[prepared.spec.kernel].matmul_after(prologue, x, prepared, bias)


def _lookup(ids: Tensor, tensors: list[Tensor], spec: str) -> Tensor:
    """Run the op `lookup`: check the ids' shape, dtype and device, and dequantize their rows with any rotation."""
    prepared = reassemble(tensors, spec)
    if ids.dim() != 1 or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be a vector of int32 or int64, not {ids.dtype} {list(ids.shape)}")
    _check_device(ids.device, prepared)
    if not len(ids):
        return _fake_lookup(ids, tensors, spec)
    return _fold_rotation(KERNELS[prepared.spec.kernel].lookup(ids, prepared), prepared)


def _dequantize(tensors: list[Tensor], spec: str) -> Tensor:
    """Run the op `dequantize`: unpack the whole weight, and fold in any rotation."""
    prepared = reassemble(tensors, spec)
    return _fold_rotation(KERNELS[prepared.spec.kernel].dequantize(prepared), prepared)


def _fold_rotation(rows: Tensor, prepared: Prepared) -> Tensor:
    """Return dense rows of the weight as they apply to an input that is not rotated."""
    rotation = prepared.rotation
    return rotation.folded_into(rows) if rotation else rows


# The fake implementations only allocate their outputs. They serve tracing, and empty batches.


def _fake_matmul(x: Tensor, tensors: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    return x.new_empty(x.shape[0], Spec.parse(spec).out_features)


def _fake_norm_matmul(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    offset: float,
    tensors: list[Tensor],
    bias: Tensor | None,
    spec: str,
) -> tuple[Tensor, Tensor]:
    return _fake_matmul(x, tensors, bias, spec), x.new_empty(0 if residual is None else x.shape)


def _fake_gated_matmul(
    gate: Tensor, up: Tensor, activation: str, tensors: list[Tensor], bias: Tensor | None, spec: str
) -> Tensor:
    return _fake_matmul(gate, tensors, bias, spec)


def _fake_lookup(ids: Tensor, tensors: list[Tensor], spec: str) -> Tensor:
    parsed = Spec.parse(spec)
    return ids.new_empty(ids.shape[0], parsed.input_width, dtype=parsed.activation_dtype)


def _fake_dequantize(tensors: list[Tensor], spec: str) -> Tensor:
    parsed = Spec.parse(spec)
    return tensors[0].new_empty(parsed.out_features, parsed.input_width, dtype=parsed.activation_dtype)


def _setup_matmul_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Save the packed weight for `_matmul_backward`, which does not need `x`."""
    _, tensors, bias, spec = inputs
    ctx.spec = spec
    ctx.has_bias = bias is not None
    ctx.save_for_backward(*tensors)


def _matmul_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Return the gradients of `x` and the bias. The packed tensors get none."""
    tensors = list(ctx.saved_tensors)
    bias_gradient = gradient.sum(0) if ctx.has_bias else None
    return gradient @ dequantize(tensors, ctx.spec), [None] * len(tensors), bias_gradient, None


library.impl("matmul", _matmul, "CompositeExplicitAutograd")
library.impl("norm_matmul", _norm_matmul, "CompositeExplicitAutograd")
library.impl("gated_matmul", _gated_matmul, "CompositeExplicitAutograd")
library.impl("lookup", _lookup, "CompositeExplicitAutograd")
library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake("quantplug::matmul", _fake_matmul, lib=library)
torch.library.register_fake("quantplug::norm_matmul", _fake_norm_matmul, lib=library)
torch.library.register_fake("quantplug::gated_matmul", _fake_gated_matmul, lib=library)
torch.library.register_fake("quantplug::lookup", _fake_lookup, lib=library)
torch.library.register_fake("quantplug::dequantize", _fake_dequantize, lib=library)
torch.library.register_autograd("quantplug::matmul", _matmul_backward, setup_context=_setup_matmul_context, lib=library)
