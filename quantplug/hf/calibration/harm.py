"""Estimates how much of the KL divergence from the dense model each layer causes.

For small errors, that is half the Fisher information of the layer's outputs times their squared errors. The Fisher
information is the mean squared gradient of the log-likelihood of tokens that are drawn from the model itself. It is
kept by output and by token, since the tokens with large errors are seldom those with large gradients.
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
from quantplug.hf.calibration.blocks import copy_to, find_blocks, intercepting, outside, substituting
from quantplug.hf.calibration.sequential import Calibrated, batches_of, evaluating
from quantplug.progress import track

_BATCH = 4


@dataclass(frozen=True)
class Fisher:
    by_output: Tensor  # the mean over the tokens
    by_token: Tensor  # the sum over the outputs


def fisher_information(
    model: Any, names: Collection[str], samples: Tensor, device: torch.device, seed: int
) -> dict[str, Fisher]:
    """For each layer that the first batch of the samples reaches."""
    blocks, load = find_blocks(model), partial(copy_to, device=device)
    sums: dict[str, Any] = {}
    tokens: dict[str, list[Tensor]] = {}

    def record(name: str, gradient: Tensor) -> None:
        squares = gradient.flatten(0, -2).square()
        sums[name] = sums.get(name, 0) + squares.sum(0)
        tokens.setdefault(name, []).append(squares.sum(1))

    def watch(name: str, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        output.requires_grad_().register_hook(partial(record, name))
        return output.clone()  # which the model may change in place

    def run(block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        def loaded() -> Any:
            with substituting(block.modules(), load):
                return forward(*arguments, **options)

        return checkpoint(loaded, use_reentrant=False)  # the backward pass loads the block again

    generator = torch.Generator(device).manual_seed(seed)
    with evaluating(model, device), substituting(outside(model, blocks), load), ExitStack() as hooks:
        hooks.enter_context(intercepting(blocks, run))
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(watch, name)))
        for ids in track(batches_of(samples)[0].split(_BATCH), "Weighing layers"):
            with torch.enable_grad():
                logits = model(input_ids=ids.to(device), use_cache=False).logits.flatten(0, 1)
                if not (likelihoods := logits.detach().softmax(-1)).isfinite().all():
                    raise CheckpointError("the model's outputs overflow or hold NaN on the calibration samples")
                drawn = likelihoods.multinomial(1, generator=generator)[:, 0]
                cross_entropy(logits, drawn, reduction="sum").backward()
    by_token = {name: torch.cat(own).cpu() for name, own in tokens.items()}
    return {name: Fisher(sums[name].cpu() / max(len(own), 1), own) for name, own in by_token.items()}


def harm_of(layers: Mapping[str, Calibrated], fisher: Mapping[str, Fisher]) -> dict[str, float]:
    """In nats a token, the worst first. It leaves out that later layers mend a part."""
    harm = {name: _harm(layer, fisher[name]) if name in fisher else 0.0 for name, layer in layers.items()}
    return dict(sorted(harm.items(), key=lambda pair: -pair[1]))


def _harm(layer: Calibrated, fisher: Fisher) -> float:
    harm, errors, gradients = (layer.errors * fisher.by_output).sum() / 2, layer.token_errors, fisher.by_token
    if errors.shape == gradients.shape:
        harm *= (errors / errors.mean() * (gradients / gradients.mean())).mean().nan_to_num(1)
    return harm.item()
