"""Measure how the errors of a layer's outputs act together on the block's output.

An attention sees its queries only through the keys, so one output's error can cancel another's. Layers that do not mix
tokens have little to gain from that, and are left out.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from quantplug.hf.calibration.blocks import PausedPass, first_tensor

_BATCHES = 2


def mixing_gradients(stages: Sequence[Sequence[nn.Module]], passes: Sequence[PausedPass]) -> dict[nn.Module, Tensor]:
    """Return `[tokens, outputs]` gradients for the layers of each stage whose outputs the block mixes across tokens."""
    layers = [layer for stage in stages for layer in stage]
    generator = torch.Generator(passes[0].hidden_states.device).manual_seed(0)
    by_batch = []
    for batch in passes[:_BATCHES]:
        gradients = _output_gradients(layers, batch, generator)
        stages = [stage for stage in stages if _mixes_tokens(stage, gradients)]
        layers = [layer for stage in stages for layer in stage]
        by_batch.append({layer: gradients[layer] for layer in layers})
        del gradients  # The other layers' gradients are freed before the next pass.
    return {layer: torch.cat([kept[layer].flatten(0, 1) for kept in by_batch]) for layer in layers}


def _mixes_tokens(stage: Sequence[nn.Module], gradients: Mapping[nn.Module, Tensor]) -> bool:
    """Return whether the stage's gradients are all finite, and some reach a sample's first token.

    The block's output has no gradient at that token, so only mixing across tokens can give it one.
    """
    if not all(layer in gradients and gradients[layer].isfinite().all() for layer in stage):
        return False
    return any(gradients[layer][:, 0].any() for layer in stage)


def _output_gradients(
    layers: Sequence[nn.Module], batch: PausedPass, generator: torch.Generator
) -> dict[nn.Module, Tensor]:
    """Backpropagate noise from the block's output, at all tokens but the first, to each layer's output."""
    outputs: dict[nn.Module, Tensor] = {}

    def watch_output(layer: nn.Module, _: Any, output: Any) -> Tensor | None:
        if layer in outputs or not isinstance(output, Tensor) or output.dim() != 3:
            return None
        outputs[layer] = output.requires_grad_()
        return output.clone()  # The model may change the output in place.

    # On a GPU, the other attention kernels do not give the same gradient twice.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(watch_output))
        block_output = first_tensor(batch.call_block())
    if not (outputs and block_output.requires_grad):
        return {}
    noise = torch.randn(block_output.shape, generator=generator, device=block_output.device)
    noise[..., 0, :] = 0
    gradients = torch.autograd.grad(block_output, list(outputs.values()), noise, materialize_grads=True)
    return dict(zip(outputs, gradients, strict=True))
