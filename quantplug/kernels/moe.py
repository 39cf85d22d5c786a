"""The custom op behind a mixture-of-experts layer."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from quantplug.kernels.base import ACTIVATIONS, Prepared, Spec
from quantplug.kernels.op import check_input, library, reassemble
from quantplug.kernels.selection import KERNELS

_BETWEEN_SPECS = "|"  # not a line break: inductor copies arguments into comments

library.define(
    "experts(Tensor x, Tensor expert_ids, Tensor? weights, Tensor[] tensors, str specs, str activation) -> Tensor"
)


def experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor | None, tensors: list[Tensor], specs: list[str], activation: str
) -> Tensor:
    """The sum over slots of `weights * down(activation(gate(x)) * up(x))`, by the expert that each slot names.

    `x` is `[tokens, hidden]`; `expert_ids` and `weights` are `[tokens, slots]`. An id that names no expert adds
    nothing. The stacks are gate, up and down, or gate and up as one, and down.
    """
    return torch.ops.quantplug.experts.default(x, expert_ids, weights, tensors, _BETWEEN_SPECS.join(specs), activation)


def grouped_matmul(x: Tensor, stack: Prepared, expert_ids: Tensor) -> Tensor:
    """`[tokens, in]` and `[tokens, slots]` -> `[tokens, slots, out]`."""
    _check(x, stack, expert_ids, None)
    if not expert_ids.numel():
        return x.new_empty(*expert_ids.shape, stack.spec.out_features)
    return KERNELS[stack.spec.kernel].grouped_matmul(x, stack, expert_ids)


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
    x: Tensor, expert_ids: Tensor, weights: Tensor | None, tensors: list[Tensor], specs: str, activation: str
) -> Tensor:
    stacks = _stacks(tensors, specs)
    _check(x, stacks[0], expert_ids, weights)
    if not expert_ids.numel():
        return x.new_zeros(len(x), stacks[-1].spec.out_features)
    if len({stack.spec.kernel for stack in stacks}) == 1:
        fused = KERNELS[stacks[0].spec.kernel].fused_experts(x, stacks, expert_ids, weights, activation)
        if fused is not None:
            return fused
    return _compose(grouped_matmul, x, stacks, expert_ids, weights, activation)


def _compose(
    multiply: Callable[[Tensor, Prepared, Tensor], Tensor],
    x: Tensor,
    stacks: list[Prepared],
    expert_ids: Tensor,
    weights: Tensor | None,
    activation: str,
) -> Tensor:
    gate, up = torch.cat([multiply(x, stack, expert_ids) for stack in stacks[:-1]], -1).float().chunk(2, -1)
    hidden = (ACTIVATIONS[activation](gate) * up).to(x.dtype).flatten(0, 1)
    outputs = multiply(hidden, stacks[-1], expert_ids.reshape(-1, 1)).view(*expert_ids.shape, -1).float()
    return (outputs if weights is None else outputs * weights[..., None]).sum(1).to(x.dtype)


def _fake(
    x: Tensor, expert_ids: Tensor, weights: Tensor | None, tensors: list[Tensor], specs: str, activation: str
) -> Tensor:
    return x.new_empty(x.shape[0], Spec.parse(specs.split(_BETWEEN_SPECS)[-1]).out_features)


def _dense_grouped_matmul(x: Tensor, stack: Prepared, expert_ids: Tensor) -> Tensor:
    y = x.new_zeros(*expert_ids.shape, stack.spec.out_features) + x[:0].sum()  # on the graph even with no expert
    for expert in filter(range(stack.spec.experts or 0).__contains__, expert_ids.unique().tolist()):
        tokens, slots = torch.where(expert_ids == expert)
        y[tokens, slots] = x[tokens] @ KERNELS[stack.spec.kernel].restore_expert(stack, expert).dequantize(x.dtype).T
    return y


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, expert_ids, weights, tensors, ctx.specs, ctx.activation = inputs
    ctx.save_for_backward(x, expert_ids, weights, *tensors)


@torch.enable_grad()
def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Runs the layer again on unpacked weights."""
    x, expert_ids, weights, *tensors = ctx.saved_tensors
    x, weights = x.detach().requires_grad_(), None if weights is None else weights.detach().requires_grad_()
    _compose(_dense_grouped_matmul, x, _stacks(tensors, ctx.specs), expert_ids, weights, ctx.activation).backward(
        gradient
    )
    return x.grad, None, None if weights is None else weights.grad, [None] * len(tensors), None, None


library.impl("experts", _run, "CompositeExplicitAutograd")
torch.library.register_fake("quantplug::experts", _fake, lib=library)
torch.library.register_autograd("quantplug::experts", _backward, setup_context=_remember, lib=library)
