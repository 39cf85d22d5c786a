"""Finds how a block uses its layers by watching it run, and gathers the statistics of their inputs."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.hf.calibration.blocks import PausedPass, Stop, first_tensor
from quantplug.hf.experts import is_experts
from quantplug.quantizers.calibrated import Statistics

_OUTLIER = 3.0  # times the median length of a token's input
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Wiring:
    stages: list[list[nn.Module]]  # the layers that share an input, in the order of their calls
    terms: dict[nn.Module, float]  # the block's output is its input plus these multiples of their outputs


def trace(block: nn.Module, layers: Collection[nn.Module], batch: PausedPass) -> Wiring:
    """Layers that this batch does not reach come last, each alone."""
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}
    hidden, children = batch.hidden_states, set(block.children())

    def record(module: nn.Module, arguments: Any, options: Any, result: Any) -> None:
        if module in layers:
            inputs.setdefault(module, first_tensor([*arguments, *options.values()]))
        output = result[0] if isinstance(result, tuple) and result else result
        if isinstance(output, Tensor) and output.numel() == hidden.numel():
            outputs.setdefault(module, output.flatten().clone())

    with ExitStack() as hooks:
        for module in {*layers, *children}:
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        result = first_tensor(batch.call_block())

    linear = [own for stage in _by_value(inputs) if (own := [layer for layer in stage if not is_experts(layer)])]
    alone = [[layer] for layer in layers if layer not in inputs or is_experts(layer)]
    order = {layer: index for index, layer in enumerate(dict.fromkeys([*inputs, *layers]))}
    # A child's output goes by the innermost module that gave it, as an attention's does by its last layer.
    makers = {same[0]: outputs[same[0]] for same in _by_value(outputs) if children.intersection(same)}
    return Wiring(sorted(linear + alone, key=lambda stage: order[stage[0]]), _terms(makers, hidden, result))


def _by_value(tensors: Mapping[nn.Module, Tensor]) -> list[list[nn.Module]]:
    """The modules whose tensors are equal, in their order."""
    groups: dict[nn.Module, list[nn.Module]] = {}
    for module, tensor in tensors.items():
        first = next((other for other in groups if torch.equal(tensors[other], tensor)), module)
        groups.setdefault(first, []).append(module)
    return list(groups.values())


def _terms(outputs: Mapping[nn.Module, Tensor], before: Tensor, after: Tensor) -> dict[nn.Module, float]:
    """None unless they explain all that the block adds, as they do not where a norm follows the sum."""
    if not (outputs and before.shape == after.shape and after.isfinite().all()):
        return {}
    basis, added = torch.stack(list(outputs.values())).double(), (after - before).flatten().double()
    multiples = torch.linalg.pinv(basis @ basis.T, hermitian=True) @ (basis @ added)
    if (multiples @ basis - added).norm() > _TOLERANCE * added.norm():
        return {}
    return {module: own for module, own in zip(outputs, multiples.tolist(), strict=True) if abs(own) > _TOLERANCE}


def run_up_to(layer: nn.Module, terms: Mapping[nn.Module, float], batch: PausedPass) -> tuple[list[Tensor], Tensor]:
    """The layer's tensor arguments, none if the batch does not reach it, and the residual stream at that point."""
    found: list[Tensor] = []
    stream = batch.hidden_states.clone()

    def add(module: nn.Module, _: Any, result: Any) -> None:
        stream.add_(first_tensor(result).reshape(stream.shape), alpha=terms[module])

    def stop(_: nn.Module, arguments: Any, options: Any) -> None:
        found.extend(each for each in (*arguments, *options.values()) if isinstance(each, Tensor))
        raise Stop

    with ExitStack() as hooks, suppress(Stop):
        hooks.enter_context(layer.register_forward_pre_hook(stop, with_kwargs=True))
        for module in terms:
            hooks.enter_context(module.register_forward_hook(add))
        batch.call_block()
    return found, stream.flatten(0, -2)


def add_batch(
    statistics: Statistics, ours: tuple[Tensor, Tensor], dense: tuple[Tensor, Tensor] | None, multiple: float | None
) -> None:
    """Each pair is the layer's input and the residual stream, to which it adds a `multiple` of its output, or nothing.

    A few tokens, such as the first, have activations hundreds of times the usual. Norms scale them down again before
    any layer reads them, so they must not count for more than others.
    """
    x, stream = ours
    excess = _relative_lengths(x) / _OUTLIER
    if dense and multiple:
        excess = excess.maximum(_relative_lengths(dense[1]))
    weights = 1 / excess.clamp(min=1)
    input_error = (dense[0] - x).mul_(weights) if dense else None
    output_error = (dense[1] - stream).mul_(weights / multiple) if dense and multiple else None
    statistics.add(x * weights, input_error, output_error)


def joined_gradients(gradients: Sequence[Tensor]) -> Tensor:
    """Of all the outputs of a stage. Here too, a few tokens would drown the rest."""
    joined = torch.cat(list(gradients), 1)
    return joined.div_((_relative_lengths(joined) / _OUTLIER).clamp(min=1))


def _relative_lengths(x: Tensor) -> Tensor:
    lengths = x.norm(dim=-1, keepdim=True)
    return (lengths / lengths.median()).nan_to_num(1, posinf=1)
