"""The custom ops behind a mixture-of-experts layer.

A stack is one projection of many experts, prepared as one weight. A slot is one of a token's top-k choices.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from quantplug.kernels.activations import gate_and_up, gated
from quantplug.kernels.base import Prepared, Spec
from quantplug.kernels.op import check_input, library, needs_plain_ops, reassemble
from quantplug.kernels.reference import expert_by_expert
from quantplug.kernels.selection import KERNELS, restore_expert

_SPEC_SEPARATOR = "|"  # A line break would not do, because inductor copies arguments into comments.

library.define(
    "experts(Tensor x, Tensor expert_ids, Tensor? weights, Tensor[] tensors, str specs, str activation, "
    "Tensor[] biases) -> Tensor"
)
library.define("stack_matmul(Tensor x, Tensor expert_ids, Tensor[] tensors, str? spec) -> Tensor")

# A projection takes `[tokens, in]` and the expert ids `[tokens, slots]`, and returns `[tokens, slots, out]`.
Projection = Callable[[Tensor, Tensor], Tensor]


def experts(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor | None,
    tensors: list[Tensor],
    specs: list[str],
    gate_activation: str,
    biases: Sequence[Tensor] = (),
) -> Tensor:
    """Return `routing_weights * down(gate_activation(gate(x)) * up(x))`, summed over each token's experts.

    `x` is `[tokens, hidden]`; `expert_ids` and `routing_weights` are `[tokens, slots]`. An id that names no expert
    adds nothing. `specs` and `tensors` hold the stacks gate, up and down; or gate_up and down; or, for `RELU_SQUARED`,
    up and down. `biases` is empty, or two tensors of `[experts, out]`: the biases of gate and up side by side, and the
    biases of down.
    """
    joined = _SPEC_SEPARATOR.join(specs)
    if needs_plain_ops():
        stacks = _reassemble_stacks(tensors, joined)
        return _run_stacks(_dequantized_matmul, x, stacks, expert_ids, routing_weights, gate_activation, biases)
    return torch.ops.quantplug.experts.default(
        x, expert_ids, routing_weights, tensors, joined, gate_activation, list(biases)
    )


def stack_matmul(x: Tensor, expert_ids: Tensor, tensors: list[Tensor], spec: str | None) -> Tensor:
    """Run `grouped_matmul` as a custom op, for layers that `experts` cannot serve.

    With no `spec`, `tensors` holds one dense tensor of `[experts, out, in]`.
    """
    multiply = _differentiable_stack_matmul if needs_plain_ops() else torch.ops.quantplug.stack_matmul.default
    return multiply(x, expert_ids, tensors, spec)


def unfused_experts(
    gate_up: Projection,
    down: Projection,
    gate_activation: str | Callable[[Tensor], Tensor],
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor | None,
    biases: Sequence[Tensor],
) -> Tensor:
    """Compute what `experts` does, one step at a time.

    `gate_activation` is one of `FUSED_ACTIVATIONS`, or a function of the whole output of `gate_up`.
    """
    projected = gate_up(x, expert_ids).float()
    if biases:
        projected = projected + _select_biases(biases[0], expert_ids)
    if isinstance(gate_activation, str):
        hidden = gated(*gate_and_up(projected, gate_activation), gate_activation)
    else:
        hidden = gate_activation(projected)
    # Each slot has its own input now, so it goes through the down projection as a token with one expert.
    outputs = down(hidden.to(x.dtype).flatten(0, 1), expert_ids.reshape(-1, 1))
    outputs = outputs.view(*expert_ids.shape, outputs.shape[-1]).float()
    if biases:
        outputs = outputs + _select_biases(biases[1], expert_ids)
    if routing_weights is not None:
        outputs = outputs * routing_weights[..., None]
    return outputs.sum(1).to(x.dtype)


def grouped_matmul(x: Tensor, stack: Prepared, expert_ids: Tensor) -> Tensor:
    """Check and rotate the input, and run `Kernel.grouped_matmul`, which returns `[tokens, slots, out]`."""
    _check_routed_input(x, stack, expert_ids, None)
    if not expert_ids.numel():
        return x.new_empty(*expert_ids.shape, stack.spec.out_features)
    if rotation := stack.rotation:
        x = rotation(x)
    return KERNELS[stack.spec.kernel].grouped_matmul(x, stack, expert_ids)


def _select_biases(biases: Tensor, expert_ids: Tensor) -> Tensor:
    """Return the bias of each slot's expert, and zeros where an id names no expert."""
    is_expert = (expert_ids >= 0) & (expert_ids < len(biases))
    return biases[expert_ids.clamp(0, len(biases) - 1)] * is_expert[..., None]


def _reassemble_stacks(tensors: list[Tensor], specs: str) -> list[Prepared]:
    """Split the op's flat list of tensors into one `Prepared` for each of the joined specs."""
    remaining = iter(tensors)
    stacks = []
    for spec in specs.split(_SPEC_SEPARATOR):
        count = len(Spec.parse(spec).tensor_names)
        stacks.append(reassemble(list(islice(remaining, count)), spec))
    return stacks


def _check_routed_input(x: Tensor, stack: Prepared, expert_ids: Tensor, routing_weights: Tensor | None) -> None:
    """Raise if `x` does not fit the stack, or the ids or weights are not `[tokens, slots]` on its device."""
    check_input(x, stack, None)
    if expert_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"expert ids are int32 or int64, not {expert_ids.dtype}")
    for name, tensor in (("expert ids", expert_ids), ("weights", routing_weights)):
        if tensor is None:
            continue
        if tensor.dim() != 2 or tensor.shape != (len(x), expert_ids.shape[-1]) or tensor.device != x.device:
            found = f"{list(tensor.shape)} on {tensor.device}"
            raise ValueError(f"the {name} must be [{len(x)} tokens, slots] on {x.device}, not {found}")


def _run_stacks(
    multiply: Callable[[Tensor, Prepared, Tensor], Tensor],
    x: Tensor,
    stacks: list[Prepared],
    expert_ids: Tensor,
    routing_weights: Tensor | None,
    gate_activation: str,
    biases: Sequence[Tensor],
) -> Tensor:
    """Run `unfused_experts`, with `multiply` as the grouped matmul of every stack."""

    def gate_up(x: Tensor, ids: Tensor) -> Tensor:
        return torch.cat([multiply(x, stack, ids) for stack in stacks[:-1]], -1)

    def down(x: Tensor, ids: Tensor) -> Tensor:
        return multiply(x, stacks[-1], ids)

    return unfused_experts(gate_up, down, gate_activation, x, expert_ids, routing_weights, biases)


def _dequantized_matmul(x: Tensor, stack: Prepared, expert_ids: Tensor) -> Tensor:
    """Compute `grouped_matmul` on dequantized weights, in ops that torch can differentiate."""

    def multiply(rows: Tensor, expert: int) -> Tensor:
        return rows @ restore_expert(stack, expert).dequantize(x.dtype).T

    y = expert_by_expert(x, expert_ids, stack.spec.experts or 0, stack.spec.out_features, multiply)
    return y + x[:0].sum()  # Adding this zero keeps `y` in the autograd graph even if no id names an expert.


# The op `experts`.


def _experts(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor | None,
    tensors: list[Tensor],
    specs: str,
    gate_activation: str,
    biases: list[Tensor],
) -> Tensor:
    """Check the inputs, and run the layer fused if one kernel serves all stacks and can fuse them."""
    stacks = _reassemble_stacks(tensors, specs)
    _check_routed_input(x, stacks[0], expert_ids, routing_weights)
    down_width = stacks[-1].spec.out_features
    if biases:
        gate_up_width = sum(stack.spec.out_features for stack in stacks[:-1])
        wanted = [((stacks[0].spec.experts, width), x.dtype, x.device) for width in (gate_up_width, down_width)]
        if [(bias.shape, bias.dtype, bias.device) for bias in biases] != wanted:
            raise ValueError(f"the biases must have the shapes, dtype and device {wanted}")
    if not expert_ids.numel():
        return x.new_zeros(len(x), down_width)
    if len({stack.spec.kernel for stack in stacks}) == 1:
        kernel = KERNELS[stacks[0].spec.kernel]
        fused = kernel.fused_experts(x, stacks, expert_ids, routing_weights, gate_activation, biases)
        if fused is not None:
            return fused
    return _run_stacks(grouped_matmul, x, stacks, expert_ids, routing_weights, gate_activation, biases)


def _fake_experts(
    x: Tensor, expert_ids: Tensor, routing_weights: Tensor | None, tensors: list[Tensor], specs: str, *_: Any
) -> Tensor:
    down_spec = Spec.parse(specs.split(_SPEC_SEPARATOR)[-1])
    return x.new_empty(x.shape[0], down_spec.out_features)


def _setup_experts_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Save what `_experts_backward` needs to run the layer again."""
    x, expert_ids, routing_weights, tensors, specs, gate_activation, biases = inputs
    ctx.specs = specs
    ctx.gate_activation = gate_activation
    ctx.bias_count = len(biases)
    ctx.save_for_backward(x, expert_ids, routing_weights, *biases, *tensors)


@torch.enable_grad()
def _experts_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Return the gradients of `x`, the routing weights and the biases, by running the layer again dequantized."""
    x, expert_ids, routing_weights, *rest = ctx.saved_tensors
    biases = [bias.detach().requires_grad_() for bias in rest[: ctx.bias_count]]
    tensors = rest[ctx.bias_count :]
    x = x.detach().requires_grad_()
    if routing_weights is not None:
        routing_weights = routing_weights.detach().requires_grad_()
    stacks = _reassemble_stacks(tensors, ctx.specs)
    y = _run_stacks(_dequantized_matmul, x, stacks, expert_ids, routing_weights, ctx.gate_activation, biases)
    y.backward(gradient)
    routing_gradient = None if routing_weights is None else routing_weights.grad
    bias_gradients = [bias.grad for bias in biases]
    return x.grad, None, routing_gradient, [None] * len(tensors), None, None, bias_gradients


# The op `stack_matmul`.


def _stack_matmul(x: Tensor, expert_ids: Tensor, tensors: list[Tensor], spec: str | None) -> Tensor:
    """Run the op `stack_matmul`: a grouped matmul on a prepared stack, or with no `spec` on one dense tensor."""
    if spec:
        return grouped_matmul(x, reassemble(tensors, spec), expert_ids)
    (dense,) = tensors
    return expert_by_expert(x, expert_ids, len(dense), dense.shape[1], lambda rows, expert: rows @ dense[expert].T)


def _differentiable_stack_matmul(x: Tensor, expert_ids: Tensor, tensors: list[Tensor], spec: str | None) -> Tensor:
    """Compute `_stack_matmul` in ops that torch can differentiate."""
    if spec:
        return _dequantized_matmul(x, reassemble(tensors, spec), expert_ids)
    return _stack_matmul(x, expert_ids, tensors, None) + x[:0].sum()  # See `_dequantized_matmul` for this zero.


def _fake_stack_matmul(x: Tensor, expert_ids: Tensor, tensors: list[Tensor], spec: str | None) -> Tensor:
    out_features = Spec.parse(spec).out_features if spec else tensors[0].shape[1]
    return x.new_empty(*expert_ids.shape, out_features)


def _setup_stack_matmul_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Save what `_stack_matmul_backward` needs to run the matmul again."""
    x, expert_ids, tensors, spec = inputs
    ctx.spec = spec
    ctx.save_for_backward(x, expert_ids, *tensors)


@torch.enable_grad()
def _stack_matmul_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Return the gradient of `x`, by running the matmul again dequantized."""
    x, expert_ids, *tensors = ctx.saved_tensors
    x = x.detach().requires_grad_()
    _differentiable_stack_matmul(x, expert_ids, tensors, ctx.spec).backward(gradient)
    return x.grad, None, [None] * len(tensors), None


library.impl("experts", _experts, "CompositeExplicitAutograd")
torch.library.register_fake("quantplug::experts", _fake_experts, lib=library)
torch.library.register_autograd(
    "quantplug::experts", _experts_backward, setup_context=_setup_experts_context, lib=library
)
library.impl("stack_matmul", _stack_matmul, "CompositeExplicitAutograd")
torch.library.register_fake("quantplug::stack_matmul", _fake_stack_matmul, lib=library)
torch.library.register_autograd(
    "quantplug::stack_matmul", _stack_matmul_backward, setup_context=_setup_stack_matmul_context, lib=library
)
