"""How the errors of a layer's outputs act together on the block's output.

An attention sees its queries only through the keys, so one output's error can cancel another's. Layers that do not mix
tokens have little to gain from that, and are left out.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from quantplug.hf.calibration.blocks import PausedPass, first_tensor

_BATCHES = 2


def mixing_gradients(stages: Sequence[Sequence[nn.Module]], passes: Sequence[PausedPass]) -> dict[nn.Module, Tensor]:
    """`[tokens, outputs]` for the layers of each stage that mixes tokens, from a random gradient of the block's output.

    That gradient is zero for a sample's first token, so only mixing can give that token any.
    """
    layers = [layer for stage in stages for layer in stage]
    generator = torch.Generator(passes[0].hidden_states.device).manual_seed(0)
    batches = []
    for batch in passes[:_BATCHES]:
        found = _gradients(layers, batch, generator)
        stages = [stage for stage in stages if all(layer in found and found[layer].isfinite().all() for layer in stage)]
        stages = [stage for stage in stages if any(found[layer][:, 0].any() for layer in stage)]
        layers = [layer for stage in stages for layer in stage]
        batches.append({layer: found[layer] for layer in layers})
        del found  # before the next pass
    return {layer: torch.cat([found[layer].flatten(0, 1) for found in batches]) for layer in layers}


def _gradients(layers: Sequence[nn.Module], batch: PausedPass, generator: torch.Generator) -> dict[nn.Module, Tensor]:
    outputs: dict[nn.Module, Tensor] = {}

    def watch(layer: nn.Module, _: Any, output: Any) -> Tensor | None:
        if layer in outputs or not isinstance(output, Tensor) or output.dim() != 3:
            return None
        outputs[layer] = output.requires_grad_()
        return output.clone()  # which the model may change in place

    # On a GPU, the other attention kernels do not give the same gradient twice.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(watch))
        result = first_tensor(batch.call_block())
    if not (outputs and result.requires_grad):
        return {}
    noise = torch.randn(result.shape, generator=generator, device=result.device)
    noise[..., 0, :] = 0
    gradients = torch.autograd.grad(result, list(outputs.values()), noise, materialize_grads=True)
    return dict(zip(outputs, gradients, strict=True))
