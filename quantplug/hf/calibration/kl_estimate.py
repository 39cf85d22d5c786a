"""Estimate how much of the KL divergence from the dense model each layer causes.

For small errors, that is half the Fisher information of the layer's outputs times their squared errors. The Fisher
information is the mean squared gradient of the log-likelihood of tokens that are drawn from the model itself. It is
kept by output and by token, since the tokens with large errors seldom have large gradients.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from quantplug.errors import CheckpointError
from quantplug.hf.calibration.blocks import copy_to, find_blocks, intercept_calls, modules_outside, substitute_tensors
from quantplug.hf.calibration.sequential import Calibrated, batches_of, calibration_mode
from quantplug.hf.logits import Readout
from quantplug.progress import track

_SAMPLES_PER_BACKWARD = 4


@dataclass(frozen=True)
class Fisher:
    """The squared gradients of one layer's outputs."""

    by_output: Tensor  # Each entry is a mean over the tokens.
    by_token: Tensor  # Each entry is a sum over the outputs.


def fisher_information(
    model: Any, names: Collection[str], samples: Tensor, device: torch.device, seed: int
) -> dict[str, Fisher]:
    """Measure the Fisher information of the named layers on the first batch. A layer that it misses is left out."""
    blocks = find_blocks(model)
    to_device = partial(copy_to, device=device)
    output_sums: dict[str, Any] = {}
    token_sums: dict[str, list[Tensor]] = {}

    def record_gradient(name: str, gradient: Tensor) -> None:
        squares = gradient.flatten(0, -2).square()
        output_sums[name] = output_sums.get(name, 0) + squares.sum(0)
        token_sums.setdefault(name, []).append(squares.sum(1))

    def watch_output(name: str, _layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        output.requires_grad_().register_hook(partial(record_gradient, name))
        return output.clone()  # The model may change the output in place.

    def run_block(block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        def run_on_device() -> Any:
            with substitute_tensors(block.modules(), to_device):
                return forward(*arguments, **options)

        return checkpoint(run_on_device, use_reentrant=False)  # The backward pass loads the block again.

    generator = torch.Generator(device).manual_seed(seed)
    with (
        calibration_mode(model, device),
        substitute_tensors(modules_outside(model, blocks), to_device),
        intercept_calls(blocks, run_block),
        ExitStack() as hooks,
    ):
        readout = Readout.of(model, samples[:1].to(device))
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(watch_output, name)))
        for ids in track(batches_of(samples)[0].split(_SAMPLES_PER_BACKWARD), "Weighing layers"):
            _backpropagate_drawn_tokens(model, readout, ids.to(device), generator)

    fisher = {}
    for name, sums in token_sums.items():
        by_token = torch.cat(sums).cpu()
        fisher[name] = Fisher(output_sums[name].cpu() / max(len(by_token), 1), by_token)
    return fisher


@torch.enable_grad()
def _backpropagate_drawn_tokens(model: Any, readout: Readout, ids: Tensor, generator: torch.Generator) -> None:
    """Draw a next token from the model at each position, and backpropagate the negative log-likelihood of the draw."""
    states = readout.states(model, ids)
    gradients = torch.empty_like(states)
    for rows in readout.chunks(states):
        chunk = states[rows].detach().requires_grad_()
        logits = readout.logits(chunk)
        probabilities = logits.detach().softmax(-1)
        if not probabilities.isfinite().all():
            raise CheckpointError("the model's outputs overflow or hold NaN on the calibration samples")
        drawn = probabilities.multinomial(1, generator=generator)[:, 0]
        gradients[rows] = torch.autograd.grad(cross_entropy(logits, drawn, reduction="sum"), chunk)[0]
    states.backward(gradients)


def estimate_kl(layers: Mapping[str, Calibrated], fisher: Mapping[str, Fisher]) -> dict[str, float]:
    """Return each layer's estimated KL divergence in nats a token, the largest first.

    The estimate ignores that later layers make up for a part of the error.
    """
    estimates = {name: _layer_kl(layer, fisher[name]) if name in fisher else 0.0 for name, layer in layers.items()}
    return dict(sorted(estimates.items(), key=lambda item: -item[1]))


def _layer_kl(layer: Calibrated, fisher: Fisher) -> float:
    """Return one layer's estimate, corrected for how far its errors and its gradients fall on the same tokens."""
    estimate = (layer.errors * fisher.by_output).sum() / 2
    if layer.token_errors.shape == fisher.by_token.shape:  # Experts have no errors by token.
        relative_errors = layer.token_errors / layer.token_errors.mean()
        relative_gradients = fisher.by_token / fisher.by_token.mean()
        estimate *= (relative_errors * relative_gradients).mean().nan_to_num(1)
    return estimate.item()
