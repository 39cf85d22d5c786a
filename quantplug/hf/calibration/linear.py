"""Find how a block uses its layers by watching it run, and gather the statistics of the layers' inputs."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantplug.hf.calibration.blocks import PausedPass, StopForward, first_tensor
from quantplug.hf.experts import is_experts
from quantplug.quantizers.calibrated import Statistics

_OUTLIER_RATIO = 3.0  # A token is an outlier if its norm is more than this many times the median norm.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Wiring:
    """How a block's layers are connected."""

    # Each stage holds the layers that share one input. The stages are in the order of their calls.
    stages: list[list[nn.Module]]
    # The block's output is its input plus each of these modules' outputs times its scale. It may be empty.
    residual_scales: dict[nn.Module, float]


class LayerInput(NamedTuple):
    """A layer's input, and the residual stream at the time of its call. Both have a row for each token."""

    x: Tensor
    residual: Tensor


def trace(block: nn.Module, layers: Collection[nn.Module], batch: PausedPass) -> Wiring:
    """Run the block on one batch, and return its wiring. Layers that the batch misses come last, one to a stage."""
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}
    hidden = batch.hidden_states
    children = set(block.children())

    def record(module: nn.Module, arguments: Any, options: Any, result: Any) -> None:
        if module in layers:
            inputs.setdefault(module, first_tensor([*arguments, *options.values()]))
        output = result[0] if isinstance(result, tuple) and result else result
        if isinstance(output, Tensor) and output.numel() == hidden.numel():
            outputs.setdefault(module, output.flatten().clone())

    with ExitStack() as hooks:
        for module in {*layers, *children}:
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        block_output = first_tensor(batch.call_block())

    # A child's output is credited to the innermost module that produced it, such as an attention's last layer.
    # That module is the first of its group, since it returned first.
    branch_outputs = {group[0]: outputs[group[0]] for group in _group_by_value(outputs) if children.intersection(group)}
    return Wiring(_stages(layers, inputs), _fit_residual_scales(branch_outputs, hidden, block_output))


def _stages(layers: Collection[nn.Module], inputs: Mapping[nn.Module, Tensor]) -> list[list[nn.Module]]:
    """Group the layers by their input, in the order of their calls. Experts and layers never called stand alone."""
    stages = [[layer] for layer in layers if layer not in inputs or is_experts(layer)]
    for group in _group_by_value(inputs):
        if linear_layers := [layer for layer in group if not is_experts(layer)]:
            stages.append(linear_layers)
    call_order = [*inputs, *layers]
    return sorted(stages, key=lambda stage: call_order.index(stage[0]))


def _group_by_value(tensors: Mapping[nn.Module, Tensor]) -> list[list[nn.Module]]:
    """Group the modules whose tensors are equal, and keep their order."""
    groups: dict[nn.Module, list[nn.Module]] = {}
    for module, tensor in tensors.items():
        first = next((other for other in groups if torch.equal(tensors[other], tensor)), module)
        groups.setdefault(first, []).append(module)
    return list(groups.values())


def _fit_residual_scales(
    outputs: Mapping[nn.Module, Tensor], block_input: Tensor, block_output: Tensor
) -> dict[nn.Module, float]:
    """Find by least squares the scale at which each output is added to the residual stream.

    The result is empty unless the outputs explain all that the block adds. They do not where a norm follows the sum.
    """
    if not (outputs and block_input.shape == block_output.shape and block_output.isfinite().all()):
        return {}
    basis = torch.stack(list(outputs.values())).double()
    added = (block_output - block_input).flatten().double()
    scales = torch.linalg.pinv(basis @ basis.T, hermitian=True) @ (basis @ added)
    if (scales @ basis - added).norm() > _TOLERANCE * added.norm():
        return {}
    return {module: scale for module, scale in zip(outputs, scales.tolist(), strict=True) if abs(scale) > _TOLERANCE}


def run_up_to(
    layer: nn.Module, residual_scales: Mapping[nn.Module, float], batch: PausedPass
) -> tuple[list[Tensor], Tensor]:
    """Run the block until it calls the layer, and return the layer's tensor arguments and the residual stream there.

    The list of arguments is empty if the batch does not reach the layer.
    """
    layer_arguments: list[Tensor] = []
    residual = batch.hidden_states.clone()

    def add_to_residual(module: nn.Module, _: Any, result: Any) -> None:
        residual.add_(first_tensor(result).reshape(residual.shape), alpha=residual_scales[module])

    def stop(_: nn.Module, arguments: Any, options: Any) -> None:
        layer_arguments.extend(value for value in (*arguments, *options.values()) if isinstance(value, Tensor))
        raise StopForward

    with ExitStack() as hooks, suppress(StopForward):
        hooks.enter_context(layer.register_forward_pre_hook(stop, with_kwargs=True))
        for module in residual_scales:
            hooks.enter_context(module.register_forward_hook(add_to_residual))
        batch.call_block()
    return layer_arguments, residual.flatten(0, -2)


def add_batch(
    statistics: Statistics, quantized: LayerInput, dense: LayerInput | None, residual_scale: float | None
) -> None:
    """Add one batch to a layer's statistics, from what the layer sees in the quantized model and in the dense one.

    If the layer adds its output to the residual stream, at `residual_scale`, it also makes up for the stream's error.

    Outlier tokens are weighted down. A few, such as the first, have activations hundreds of times the usual. Norms
    scale them down again before any layer reads them, so they must not count for more than others.
    """
    excess = _relative_norms(quantized.x) / _OUTLIER_RATIO
    if dense is not None and residual_scale:
        excess = excess.maximum(_relative_norms(dense.residual))
    token_weights = 1 / excess.clamp(min=1)
    input_error = None
    output_error = None
    if dense is not None:
        input_error = (dense.x - quantized.x).mul_(token_weights)
        if residual_scale:
            output_error = (dense.residual - quantized.residual).mul_(token_weights / residual_scale)
    statistics.add(quantized.x * token_weights, input_error, output_error)


def join_gradients(gradients: Sequence[Tensor]) -> Tensor:
    """Concatenate the gradients of a stage's layers, and scale down outlier tokens, which would drown the rest."""
    joined = torch.cat(list(gradients), 1)
    return joined.div_((_relative_norms(joined) / _OUTLIER_RATIO).clamp(min=1))


def _relative_norms(x: Tensor) -> Tensor:
    """Return a column with each row's norm divided by the median norm."""
    norms = x.norm(dim=-1, keepdim=True)
    return (norms / norms.median()).nan_to_num(1, posinf=1)
