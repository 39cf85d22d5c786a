"""Quantize a model's blocks in order. Each sample runs through the dense model and the quantized one side by side."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError, OptionError, as_checkpoint_error, with_layer_name
from quantplug.hf.calibration.blocks import (
    PausedPass,
    copy_to,
    find_blocks,
    next_block,
    paused_passes,
    substitute_tensors,
)
from quantplug.hf.calibration.experts import calibrate_experts
from quantplug.hf.calibration.linear import LayerInput, add_batch, join_gradients, run_up_to, trace
from quantplug.hf.calibration.sensitivity import mixing_gradients
from quantplug.hf.configs import is_causal_lm
from quantplug.hf.experts import is_experts
from quantplug.hf.modules import has_quantized_layers, matrices_of, output_head, weights_of
from quantplug.logs import warn_once
from quantplug.module_names import has_parts
from quantplug.progress import progress_bar
from quantplug.quantizers import quantize
from quantplug.quantizers.calibrated import Rounded, Statistics, quantize_calibrated
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 4096
_UNREACHED = "The samples do not reach some layers, so they are rounded and not calibrated"

# `run_step(name, compute)` returns a step's result: either from `compute()`, or as an earlier run stored it.
StepRunner = Callable[[str, Callable[[], Any]], Any]


@dataclass(frozen=True)
class Calibrated:
    """The result for one layer, on the CPU."""

    weights: list[QuantWeight]
    errors: Tensor  # This is each output's mean squared rounding error.
    token_errors: Tensor  # This is each token's total squared error in the first batch. It is empty for experts.
    group: str  # This names the first of the layers that share this layer's input, which vLLM may fuse.


def run_now(_step: str, compute: Callable[[], Any]) -> Any:
    """Compute a step's result. This is the `StepRunner` of a run that keeps nothing."""
    return compute()


def check_calibratable(model: Any) -> None:
    """Raise unless the model is a dense causal language model whose weights are all loaded and finite."""
    if not (output_head(model) and is_causal_lm(model)):
        raise OptionError(f"calibration needs a causal language model, not a {type(model).__name__}")
    if has_quantized_layers(model):
        raise OptionError("calibration needs the dense model, but this one has quantized layers; call dequantize_model")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise OptionError(f"{name} is offloaded or was never loaded; load the model on the CPU")
        if parameter.numel() and not all(bound.isfinite() for bound in parameter.detach().aminmax()):
            raise CheckpointError(f"{name} holds NaN or infinite values, so the model cannot be calibrated")


def layers_in_blocks(model: nn.Module, names: Sequence[str]) -> list[str]:
    """Return the names that calibration covers: layers inside the blocks, and so neither the head nor an embedding.

    Raise OptionError if there are none.
    """
    in_blocks = {module for block in find_blocks(model) for module in block.modules()}
    layers = {name: model.get_submodule(name) for name in names}
    covered = [name for name, layer in layers.items() if layer in in_blocks and not isinstance(layer, nn.Embedding)]
    if not covered:
        raise OptionError("none of the layers to quantize is in a list of blocks, so none can be calibrated")
    return covered


@contextmanager
def calibration_mode(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Turn off dropout, gradients, inference mode and autocast for a while, whatever mode the caller is in.

    GEMMs on a GPU use TF32, which is faster, and whose error is far below that of any quantization. An error from the
    model's code becomes a CheckpointError.
    """
    was_training = {module: module.training for module in model.modules()}
    matmul = torch.backends.cuda.matmul
    previous_precision = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            model.eval()
            with as_checkpoint_error(f"this {type(model).__name__} cannot be calibrated"):
                yield
    finally:
        matmul.fp32_precision = previous_precision
        for module, training in was_training.items():
            module.training = training


def batches_of(samples: Tensor) -> tuple[Tensor, ...]:
    """Split the samples into batches of about `_BATCH_TOKENS` tokens."""
    return samples.split(max(_BATCH_TOKENS // samples.shape[1], 1))


def calibrate(
    model: Any,
    schemes: Mapping[str, Scheme],
    samples: Tensor,
    device: torch.device,
    run_step: StepRunner = run_now,
    label: str = "Calibrating",
) -> dict[str, Calibrated]:
    """Calibrate each layer that `schemes` names, and return the results by name. The model is not changed.

    Each block is one step of `run_step`. `label` is the title of the progress bar, and starts each step's name.
    Warn of layers that the samples never reach.
    """
    names = {model.get_submodule(name): name for name in schemes}
    batches = batches_of(samples)
    done: dict[str, Calibrated] = {}
    with (
        calibration_mode(model, device),
        progress_bar(len(find_blocks(model)), label) as advance,
        # Each batch has one pass through the dense model, and one through the quantized model.
        paused_passes(model, [*batches, *batches], device) as passes,
    ):
        while len(done) < len(schemes):
            module = next_block(passes)
            if module is None:
                break
            dtype = next((parameter.dtype for parameter in module.parameters() if parameter.dim() > 1), torch.float32)
            with substitute_tensors(module.modules(), partial(copy_to, device=device)):
                block = _Block(module, names, passes, dtype)
                # Some layers may be done already: a model may run a block twice, or share a layer among blocks.
                remaining = {layer: schemes[name] for layer, name in block.names.items() if name not in done}
                if remaining:
                    done |= run_step(f"{label} {len(done)}", partial(block.calibrate, remaining, done))
                block.advance_passes(done)
                del block  # This frees the block's tensors before the next block is loaded.
            advance()
    for layer, name in names.items():
        if name not in done:  # Its block may be for images, for instance.
            warn_once(logger, _UNREACHED)
            weights = [quantize(matrix.to(device), schemes[name]).to("cpu") for matrix in matrices_of(layer)]
            done[name] = Calibrated(weights, torch.zeros((), device="cpu"), torch.zeros(0, device="cpu"), name)
    return done


class _Block:
    """A block on the device, and the passes that wait at it. The first half of the passes is the dense model's."""

    def __init__(
        self, module: nn.Module, names: Mapping[nn.Module, str], passes: Sequence[PausedPass], dtype: torch.dtype
    ) -> None:
        self.module = module
        self.dtype = dtype
        self.names = {layer: names[layer] for layer in module.modules() if layer in names}
        self.dense_passes = passes[: len(passes) // 2]
        self.quantized_passes = passes[len(passes) // 2 :]
        self._dequantized: dict[Tensor, Tensor] = {}  # This maps a dense parameter to its values after rounding.

    def calibrate(self, schemes: Mapping[nn.Module, Scheme], done: Mapping[str, Calibrated]) -> dict[str, Calibrated]:
        """Calibrate these layers in the order of their calls, so that each sees the error of the earlier ones."""
        self._use_results(done)
        wiring = trace(self.module, schemes, self.dense_passes[0])
        gradients = mixing_gradients(wiring.stages, self.dense_passes)
        tokens = sum(paused.hidden_states.shape[:-1].numel() for paused in self.quantized_passes)
        results: dict[str, Calibrated] = {}
        for stage in wiring.stages:
            group = self.names[stage[0]]
            for scheme in dict.fromkeys(schemes[layer] for layer in stage):
                layers = [layer for layer in stage if schemes[layer] == scheme]
                with with_layer_name(group):
                    if is_experts(layers[0]):
                        rounded = [self._round_experts(layers[0], scheme)]
                    else:
                        rounded = self._round_linear(layers, scheme, wiring.residual_scales, gradients)
                for layer, result in zip(layers, rounded, strict=True):
                    weights = [weight.to("cpu") for weight in result.weights]
                    mean_errors = result.errors.cpu() / tokens
                    results[self.names[layer]] = Calibrated(weights, mean_errors, result.token_errors.cpu(), group)
                self._use_results(results)
        return results

    def advance_passes(self, done: Mapping[str, Calibrated]) -> None:
        """Run the block for every pass, dense or quantized, and send the pass on to the next block."""
        self._use_results(done)
        torch.cuda.empty_cache()  # Otherwise the new hidden states would pin the Hessians' segments.
        for paused in self.dense_passes:
            paused.resume(paused.call_block())
        for paused in self.quantized_passes:
            with self._quantized():
                result = paused.call_block()
            paused.resume(result)

    def _round_experts(self, experts: nn.Module, scheme: Scheme) -> Rounded:
        """Round a layer of fused experts, on its inputs in the quantized model."""
        with self._quantized():
            calls = [run_up_to(experts, {}, paused)[0] for paused in self.quantized_passes]
        return calibrate_experts(experts, calls, scheme, self.dtype)

    def _round_linear(
        self,
        layers: Sequence[Any],
        scheme: Scheme,
        residual_scales: Mapping[nn.Module, float],
        gradients: dict[nn.Module, Tensor],
    ) -> list[Rounded]:
        """Round linear layers that share an input. Their entries are removed from `gradients`, to free the memory."""
        first = layers[0]
        is_expert = has_parts(self.names[first], "experts")
        statistics = Statistics([layer.weight for layer in layers], is_expert)
        if first in gradients:
            statistics.gradients = join_gradients([gradients.pop(layer) for layer in layers])
        # Only a lone layer that writes to the residual stream can make up for the stream's error.
        if len(layers) > 1 or first not in residual_scales:
            residual_scales = {}

        for dense_pass, quantized_pass in zip(self.dense_passes, self.quantized_passes, strict=True):
            with self._quantized():
                arguments, residual = run_up_to(first, residual_scales, quantized_pass)
            if not arguments or not arguments[0].numel():
                continue
            quantized = LayerInput(arguments[0].flatten(0, -2), residual)
            dense = None
            # The two models may route different tokens to an expert, so an expert's rows do not pair up.
            if not is_expert:
                dense_arguments, dense_residual = run_up_to(first, residual_scales, dense_pass)
                if dense_arguments and dense_arguments[0].shape == arguments[0].shape:
                    dense = LayerInput(dense_arguments[0].flatten(0, -2), dense_residual)
                if not statistics.tokens:
                    statistics.probe = quantized.x.clone()
            add_batch(statistics, quantized, dense, residual_scales.get(first))
        if not statistics.tokens:
            warn_once(logger, _UNREACHED)
        return quantize_calibrated([statistics], scheme, self.dtype)[0]

    def _use_results(self, results: Mapping[str, Calibrated]) -> None:
        """Dequantize any new results for this block's layers, so that `_quantized` applies them from now on."""
        for layer, name in self.names.items():
            parameters = list(weights_of(layer).values())
            if name not in results or parameters[0] in self._dequantized:
                continue
            self._dequantized |= {parameter: torch.empty_like(parameter) for parameter in parameters}
            # Inside this context the matrices are views of the new tensors, whatever the layer's layout.
            with self._quantized():
                for matrix, weight in zip(matrices_of(layer), results[name].weights, strict=True):
                    matrix.copy_(weight.to(matrix.device).dequantize(torch.float32))

    def _quantized(self) -> AbstractContextManager[None]:
        """Return a context in which the layers that have been rounded so far compute with their rounded weights."""
        return substitute_tensors(self.names, lambda tensor: self._dequantized.get(tensor, tensor))
