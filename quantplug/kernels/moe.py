"""The custom ops behind a mixture-of-experts layer."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from quantplug.kernels.base import Prepared, Spec, gated
from quantplug.kernels.op import check_input, library, needs_plain_ops, reassemble
from quantplug.kernels.reference import expert_by_expert
from quantplug.kernels.selection import KERNELS, restore_expert

_BETWEEN_SPECS = "|"  # not a line break: inductor copies arguments into comments

library.define(
    "experts(Tensor x, Tensor expert_ids, Tensor? weights, Tensor[] tensors, str specs, str activation, "
    "Tensor[] biases) -> Tensor"
)
library.define("stack_matmul(Tensor x, Tensor expert_ids, Tensor[] tensors, str? spec) -> Tensor")

Projection = Callable[[Tensor, Tensor], Tensor]  # `[tokens, in]` and ids `[tokens, slots]` -> `[tokens, slots, out]`


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None,
    tensors: list[Tensor],
    specs: list[str],
    activation: str,
    biases: Sequence[Tensor] = (),
) -> Tensor:
    """The sum over slots of `weights * down(activation(gate(x)) * up(x))`, by the expert that each slot names.

    `x` is `[tokens, hidden]`; `expert_ids` and `weights` are `[tokens, slots]`. An id that names no expert adds
    nothing. The stacks are gate, up and down, or gate and up as one, and down. Any `biases` are `[experts, out]`:
    that of gate and up, side by side, and that of down.
    """
    joined = _BETWEEN_SPECS.join(specs)
    if needs_plain_ops():
        return _by_stacks(_unpacked_matmul, x, _stacks(tensors, joined), expert_ids, weights, activation, biases)
    return torch.ops.quantplug.experts.default(x, expert_ids, weights, tensors, joined, activation, list(biases))


def stack_matmul(x: Tensor, expert_ids: Tensor, tensors: list[Tensor], spec: str | None) -> Tensor:
    """`grouped_matmul` as an op, for layers that `experts` cannot serve. With no spec, the one tensor is dense."""
    multiply = _differentiable_stack_matmul if needs_plain_ops() else torch.ops.quantplug.stack_matmul.default
    return multiply(x, expert_ids, tensors, spec)


def compose(
    gate_up: Projection,
    down: Projection,
    activation: str | Callable[[Tensor], Tensor],
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None,
    biases: Sequence[Tensor],
) -> Tensor:
    """A layer, step by step. `activation` names a gate's, or is a function of all that `gate_up` gives."""
    both = gate_up(x, expert_ids).float()
    both = both + _biases_of(biases[0], expert_ids) if biases else both
    if isinstance(activation, str):
        gate, up = both.chunk(2, -1)
        hidden = gated(gate, up, activation)
    else:
        hidden = activation(both)
    outputs = down(hidden.to(x.dtype).flatten(0, 1), expert_ids.reshape(-1, 1))
    outputs = outputs.view(*expert_ids.shape, outputs.shape[-1]).float()
    outputs = outputs + _biases_of(biases[1], expert_ids) if biases else outputs
    return (outputs if weights is None else outputs * weights[..., None]).sum(1).to(x.dtype)


def grouped_matmul(x: Tensor, stack: Prepared, expert_ids: Tensor) -> Tensor:
    """`[tokens, in]` and `[tokens, slots]` -> `[tokens, slots, out]`."""
    _check(x, stack, expert_ids, None)
    if not expert_ids.numel():
        return x.new_empty(*expert_ids.shape, stack.spec.out_features)
    return KERNELS[stack.spec.kernel].grouped_matmul(stack.rotation(x) if stack.rotation else x, stack, expert_ids)


def _biases_of(biases: Tensor, ids: Tensor) -> Tensor:
    return biases[ids.clamp(0, len(biases) - 1)] * ((ids >= 0) & (ids < len(biases)))[..., None]


def _stacks(tensors: list[Tensor], specs: str) -> list[Prepared]:
    rest = iter(tensors)
    return [
        reassemble(list(islice(rest, len(Spec.parse(spec).tensor_names))), spec) for spec in specs.split(_BETWEEN_SPECS)
    ]


def _check(x: Tensor, stack: Prepared, expert_ids: Tensor, weights: Tensor | None) -> None:
    check_input(x, stack, None)
    if expert_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"expert ids are int32 or int64, not {expert_ids.dtype}")
    for name, tensor in (("expert ids", expert_ids), ("weights", expert_ids if weights is None else weights)):
        if tensor.dim() != 2 or (*tensor.shape, tensor.device) != (len(x), expert_ids.shape[-1], x.device):
            found = f"{list(tensor.shape)} on {tensor.device}"
            raise ValueError(f"the {name} must be [{len(x)} tokens, slots] on {x.device}, not {found}")


def _run(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None,
    tensors: list[Tensor],
    specs: str,
    activation: str,
    biases: list[Tensor],
) -> Tensor:
    stacks = _stacks(tensors, specs)
    _check(x, stacks[0], expert_ids, weights)
    widths = sum(stack.spec.out_features for stack in stacks[:-1]), stacks[-1].spec.out_features
    wanted = [((stacks[0].spec.experts, width), x.dtype, x.device) for width in widths]
    if biases and [(bias.shape, bias.dtype, bias.device) for bias in biases] != wanted:
        raise ValueError(f"the biases must have the shapes, dtype and device {wanted}")
    if not expert_ids.numel():
        return x.new_zeros(len(x), stacks[-1].spec.out_features)
    if len({stack.spec.kernel for stack in stacks}) == 1:
        fused = KERNELS[stacks[0].spec.kernel].fused_experts(x, stacks, expert_ids, weights, activation, biases)
        if fused is not None:
            return fused
    return _by_stacks(grouped_matmul, x, stacks, expert_ids, weights, activation, biases)


def _by_stacks(
    multiply: Callable[[Tensor, Prepared, Tensor], Tensor],
    x: Tensor,
    stacks: list[Prepared],
    expert_ids: Tensor,
    weights: Tensor | None,
    activation: str,
    biases: Sequence[Tensor],
) -> Tensor:
    def gate_up(x: Tensor, ids: Tensor) -> Tensor:
        return torch.cat([multiply(x, stack, ids) for stack in stacks[:-1]], -1)

    return compose(gate_up, lambda x, ids: multiply(x, stacks[-1], ids), activation, x, expert_ids, weights, biases)


def _fake(x: Tensor, expert_ids: Tensor, weights: Tensor | None, tensors: list[Tensor], specs: str, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], Spec.parse(specs.split(_BETWEEN_SPECS)[-1]).out_features)


def _unpacked_matmul(x: Tensor, stack: Prepared, expert_ids: Tensor) -> Tensor:
    """`grouped_matmul` in ops that torch can differentiate."""

    def multiply(rows: Tensor, expert: int) -> Tensor:
        return rows @ restore_expert(stack, expert).dequantize(x.dtype).T

    y = expert_by_expert(x, expert_ids, stack.spec.experts or 0, stack.spec.out_features, multiply)
    return y + x[:0].sum()  # on the graph even with no expert


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, expert_ids, weights, tensors, ctx.specs, ctx.activation, biases = inputs
    ctx.bias_count = len(biases)
    ctx.save_for_backward(x, expert_ids, weights, *biases, *tensors)


@torch.enable_grad()
def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Runs the layer again on unpacked weights."""
    x, expert_ids, weights, *rest = ctx.saved_tensors
    biases, tensors = [bias.detach().requires_grad_() for bias in rest[: ctx.bias_count]], rest[ctx.bias_count :]
    x, weights = x.detach().requires_grad_(), None if weights is None else weights.detach().requires_grad_()
    y = _by_stacks(_unpacked_matmul, x, _stacks(tensors, ctx.specs), expert_ids, weights, ctx.activation, biases)
    y.backward(gradient)
    of_weights, of_biases = None if weights is None else weights.grad, [bias.grad for bias in biases]
    return x.grad, None, of_weights, [None] * len(tensors), None, None, of_biases


def _stack_matmul(x: Tensor, expert_ids: Tensor, tensors: list[Tensor], spec: str | None) -> Tensor:
    if spec:
        return grouped_matmul(x, reassemble(tensors, spec), expert_ids)
    (dense,) = tensors
    return expert_by_expert(x, expert_ids, len(dense), dense.shape[1], lambda rows, expert: rows @ dense[expert].T)


def _differentiable_stack_matmul(x: Tensor, expert_ids: Tensor, tensors: list[Tensor], spec: str | None) -> Tensor:
    if spec:
        return _unpacked_matmul(x, reassemble(tensors, spec), expert_ids)
    return _stack_matmul(x, expert_ids, tensors, None) + x[:0].sum()


def _fake_stack_matmul(x: Tensor, expert_ids: Tensor, tensors: list[Tensor], spec: str | None) -> Tensor:
    return x.new_empty(*expert_ids.shape, Spec.parse(spec).out_features if spec else tensors[0].shape[1])


def _remember_stack(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, expert_ids, tensors, ctx.spec = inputs
    ctx.save_for_backward(x, expert_ids, *tensors)


@torch.enable_grad()
def _stack_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    x, expert_ids, *tensors = ctx.saved_tensors
    x = x.detach().requires_grad_()
    _differentiable_stack_matmul(x, expert_ids, tensors, ctx.spec).backward(gradient)
    return x.grad, None, [None] * len(tensors), None


library.impl("experts", _run, "CompositeExplicitAutograd")
torch.library.register_fake("quantplug::experts", _fake, lib=library)
torch.library.register_autograd("quantplug::experts", _backward, setup_context=_remember, lib=library)
library.impl("stack_matmul", _stack_matmul, "CompositeExplicitAutograd")
torch.library.register_fake("quantplug::stack_matmul", _fake_stack_matmul, lib=library)
torch.library.register_autograd("quantplug::stack_matmul", _stack_backward, setup_context=_remember_stack, lib=library)
