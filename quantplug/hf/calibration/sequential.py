"""Quantizes a model's blocks in order. Each sample runs through the dense model and the quantized one side by side."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError, as_checkpoint_error, with_layer_name
from quantplug.hf.calibration.blocks import PausedPass, copy_to, find_blocks, next_block, paused_passes, substituting
from quantplug.hf.calibration.experts import calibrate_experts
from quantplug.hf.calibration.linear import add_batch, joined_gradients, run_up_to, trace
from quantplug.hf.calibration.sensitivity import mixing_gradients
from quantplug.hf.experts import is_experts
from quantplug.hf.modules import matrices_of, output_head
from quantplug.layers import PackedModule
from quantplug.logs import warn_once
from quantplug.module_names import has_parts
from quantplug.progress import progress_bar
from quantplug.quantizers import quantize
from quantplug.quantizers.calibrated import Rounded, Statistics, quantize_calibrated
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 4096
_UNREACHED = "The samples do not reach some layers, so those are rounded and not calibrated"

Memo = Callable[[str, Callable[[], Any]], Any]  # gives a step's result by its name: computed now, or by an earlier run


@dataclass(frozen=True)
class Calibrated:
    """One layer, on the CPU."""

    weights: list[QuantWeight]
    errors: Tensor  # for each output: the mean square of what rounding adds to it
    token_errors: Tensor  # for each token of the first batch: that square, summed over the outputs. Empty for experts
    group: str  # the first of the layers with the same input, which vLLM may fuse


def check_calibratable(model: Any) -> None:
    if not (output_head(model) and model.can_generate()) or model.config.is_encoder_decoder:
        raise CheckpointError(f"calibration needs a causal language model, not a {type(model).__name__}")
    if any(isinstance(module, PackedModule) for module in model.modules()):
        raise CheckpointError("calibration needs the dense model, but this one has quantized layers")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise CheckpointError(f"{name} is offloaded or was never loaded; load the model on the CPU")
        if parameter.numel() and not all(bound.isfinite() for bound in parameter.detach().aminmax()):
            raise CheckpointError(f"{name} holds NaN or infinite values, so the model cannot be calibrated")


def layers_in_blocks(model: nn.Module, names: Sequence[str]) -> list[str]:
    """Those that calibration covers: not the head, nor the embedding."""
    inside = {module for block in find_blocks(model) for module in block.modules()}
    layers = ((name, model.get_submodule(name)) for name in names)
    if not (found := [name for name, layer in layers if layer in inside and not isinstance(layer, nn.Embedding)]):
        raise CheckpointError("none of the layers to quantize is in a list of blocks, so none can be calibrated")
    return found


@contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """With no dropout, and whatever mode of autograd or autocast the caller is in.

    GEMMs on a GPU use TF32, which is faster, and whose error is far below that of any code.
    """
    modes, matmul = {module: module.training for module in model.modules()}, torch.backends.cuda.matmul
    precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            model.eval()
            with as_checkpoint_error(f"this {type(model).__name__} cannot be calibrated"):
                yield
    finally:
        matmul.fp32_precision = precision
        for module, mode in modes.items():
            module.training = mode


def batches_of(samples: Tensor) -> tuple[Tensor, ...]:
    return samples.split(max(_BATCH_TOKENS // samples.shape[1], 1))


def calibrate(
    model: Any,
    schemes: Mapping[str, Scheme],
    samples: Tensor,
    device: torch.device,
    memo: Memo = lambda _, compute: compute(),
    stage: str = "Calibrating",
) -> dict[str, Calibrated]:
    """For each layer that `schemes` names. `memo` is asked for each block."""
    names = {model.get_submodule(name): name for name in schemes}
    batches = batches_of(samples)
    done: dict[str, Calibrated] = {}
    with (
        evaluating(model, device),
        progress_bar(len(find_blocks(model)), stage) as advance,
        paused_passes(model, batches * 2, device) as passes,
    ):
        while len(done) < len(schemes) and (module := next_block(passes)) is not None:
            dtype = next((each.dtype for each in module.parameters() if each.dim() > 1), torch.float32)
            with substituting(module.modules(), partial(copy_to, device=device)):
                block = _Block(module, names, passes, dtype)
                # A model may run a block twice, or share a layer among blocks.
                if new := {layer: schemes[name] for layer, name in block.names.items() if name not in done}:
                    done |= memo(f"{stage} {len(done)}", partial(block.calibrate, new, done))
                block.finish(done)
                del block  # before the next one is loaded
            advance()
    for layer, name in names.items():
        if name not in done:  # its block is for images, for instance
            warn_once(logger, _UNREACHED)
            weights = [quantize(matrix.to(device), schemes[name]).to("cpu") for matrix in matrices_of(layer)]
            done[name] = Calibrated(weights, torch.zeros((), device="cpu"), torch.zeros(0, device="cpu"), name)
    return done


class _Block:
    """A block on the device, and the passes that wait at it."""

    def __init__(
        self, module: nn.Module, names: Mapping[nn.Module, str], passes: Sequence[PausedPass], dtype: torch.dtype
    ) -> None:
        self.module, self.dtype = module, dtype
        self.names = {layer: names[layer] for layer in module.modules() if layer in names}
        self.dense_passes, self.our_passes = passes[: len(passes) // 2], passes[len(passes) // 2 :]
        self._rounded: dict[Tensor, Tensor] = {}  # by dense parameter

    def calibrate(self, schemes: Mapping[nn.Module, Scheme], done: Mapping[str, Calibrated]) -> dict[str, Calibrated]:
        self._adopt(done)
        wiring = trace(self.module, schemes, self.dense_passes[0])
        gradients = mixing_gradients(wiring.stages, self.dense_passes)
        results: dict[str, Calibrated] = {}
        tokens = sum(each.hidden_states.shape[:-1].numel() for each in self.our_passes)
        for stage in wiring.stages:
            for scheme in dict.fromkeys(schemes[layer] for layer in stage):
                layers, group = [layer for layer in stage if schemes[layer] == scheme], self.names[stage[0]]
                with with_layer_name(group):
                    rounded = self._round(layers, scheme, wiring.terms, gradients)
                for layer, own in zip(layers, rounded, strict=True):
                    weights, errors = [weight.to("cpu") for weight in own.weights], own.errors.cpu() / tokens
                    results[self.names[layer]] = Calibrated(weights, errors, own.token_errors.cpu(), group)
                self._adopt(results)
        return results

    def finish(self, done: Mapping[str, Calibrated]) -> None:
        """Sends every pass on to the next block."""
        self._adopt(done)
        torch.cuda.empty_cache()  # or the new hidden states would pin the Hessians' segments
        for each in self.dense_passes:
            each.resume(each.call_block())
        for each in self.our_passes:
            with self._quantized():
                result = each.call_block()
            each.resume(result)

    def _round(
        self,
        layers: Sequence[Any],
        scheme: Scheme,
        terms: Mapping[nn.Module, float],
        gradients: dict[nn.Module, Tensor],
    ) -> list[Rounded]:
        first = layers[0]
        if is_experts(first):
            with self._quantized():
                calls = [run_up_to(first, {}, each)[0] for each in self.our_passes]
            return [calibrate_experts(first, calls, scheme, self.dtype)]
        is_expert = has_parts(self.names[first], "experts")
        statistics, multiple = Statistics([layer.weight for layer in layers], is_expert), terms.get(first)
        if first in gradients:
            statistics.gradients = joined_gradients([gradients.pop(layer) for layer in layers])
        multiple, terms = (multiple, terms) if multiple and len(layers) == 1 else (None, {})
        for dense_pass, our_pass in zip(self.dense_passes, self.our_passes, strict=True):
            with self._quantized():
                inputs, stream = run_up_to(first, terms, our_pass)
            if not (inputs and inputs[0].numel()):
                continue
            # The two models may route other tokens to an expert that is a module, so its rows do not pair up.
            wanted, dense_stream = ([], stream) if is_expert else run_up_to(first, terms, dense_pass)
            x, is_paired = inputs[0].flatten(0, -2), bool(wanted) and wanted[0].shape == inputs[0].shape
            if not (statistics.tokens or is_expert):
                statistics.probe = x.clone()
            add_batch(
                statistics, (x, stream), (wanted[0].flatten(0, -2), dense_stream) if is_paired else None, multiple
            )
        if not statistics.tokens:
            warn_once(logger, _UNREACHED)
        return quantize_calibrated([statistics], scheme, self.dtype)[0]

    def _adopt(self, results: Mapping[str, Calibrated]) -> None:
        for layer, name in self.names.items():
            matrices = [each for each in layer.parameters() if each.dim() > 1]
            if name in results and matrices[0] not in self._rounded:
                self._rounded |= {each: torch.empty_like(each) for each in matrices}
                with self._quantized():
                    for matrix, weight in zip(matrices_of(layer), results[name].weights, strict=True):
                        matrix.copy_(weight.to(matrix.device).dequantize(torch.float32))

    def _quantized(self) -> AbstractContextManager[None]:
        return substituting(self.names, lambda tensor: self._rounded.get(tensor, tensor))
