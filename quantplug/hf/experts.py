"""Recognize and replace the modules in which transformers holds all experts of a layer, as two 3-D tensors."""

import copy
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError, OptionError
from quantplug.kernels import ACTIVATIONS
from quantplug.kernels.activations import CLAMP_ALPHA, CLAMP_LIMIT, CLAMPED_GATE, RELU_SQUARED, gated
from quantplug.layers import QuantExperts
from quantplug.layers.parts import Weight
from quantplug.logs import warn_once
from quantplug.module_names import DOWN, EXPERT_BIASES, GATE_UP, UP
from quantplug.weight import QuantWeight, by_projection

logger = logging.getLogger(__name__)

_LEAVE_DENSE = "leave the experts dense, as with quantize_model(model, skip=['experts'])"


class ModelExperts(QuantExperts):
    """Quantized experts that remember the transformers module that they replaced, so that it can be restored.

    They take no LoRA. PEFT finds no parameter here, and passes over the module without calling it. So the module
    speaks up at the two points where that matters: it warns in training, and refuses an adapter's stored weights.
    """

    def __init__(
        self,
        original: Any,
        weights: Sequence[Weight],
        biases: Mapping[str, Tensor],
        dtype: torch.dtype,
        kernel: str | None,
    ) -> None:
        if feature := unsupported_feature(original):
            raise CheckpointError(f"{type(original).__name__} cannot be quantized: it has {feature}")
        # The shell is the original without its parameters. It is no child, so that it stays out of `modules()`.
        shell = copy.copy(original)
        shell._parameters = {}
        gate, up, down = by_projection(weights, has_gate(original))
        super().__init__(gate, up, down, dtype, kernel, _activation_name(original) or partial(_own_activation, shell))
        self.__dict__["shell"] = shell
        # The biases keep the original's names and order, because a checkpoint stores them that way.
        for name, bias in biases.items():
            self.register_parameter(name, nn.Parameter(bias.detach().to(self.device, dtype, copy=True)))

    def forward(self, x: Tensor, expert_ids: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """Return the weighted sum of each token's experts.

        Llama 4 passes no ids. It gives each expert a copy of every token, scaled to zero unless it is routed there.
        """
        if expert_ids is None:
            rows_per_expert = len(x) // self.num_experts
            expert_of_row = torch.arange(len(x), device=x.device) // rows_per_expert
            expert_ids = torch.where(x.any(-1), expert_of_row, -1)[:, None]
        y = self._like_input(super().forward(x, expert_ids, weights), x)
        if y.requires_grad and not torch.compiler.is_compiling():
            y.register_hook(_warn_of_training)
        return y

    def to_dense(self) -> nn.Module:
        """Return a module of the original class that holds the dequantized weights."""
        dense = copy.copy(self.__dict__["shell"])
        dense._parameters = dict(self._parameters)
        matrices = [
            weight.dequantize(self.dtype) if isinstance(weight, QuantWeight) else weight.to(self.dtype)
            for weight in self.all_weights()
        ]
        for name, tensor in fused_parameters(dense, matrices).items():
            setattr(dense, name, nn.Parameter(tensor))
        return dense

    def _biases(self) -> Sequence[Tensor]:
        """Return the biases in the kernel's order, with the gate's before the up projection's."""
        if not has_biases(self):
            return ()
        gate_up, down = (getattr(self, name).to(self.dtype) for name in EXPERT_BIASES)
        return torch.cat(_split_gate_up(self.__dict__["shell"], gate_up), 1), down

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any, **options: Any) -> None:
        """Refuse LoRA weights for these experts. PEFT loads with `strict=False`, which would drop them in silence."""
        for key in state_dict:
            if key.startswith(prefix) and "lora_" in key.removeprefix(prefix):
                raise OptionError(f"{key} is a LoRA weight, but quantized experts take no LoRA; {_LEAVE_DENSE}")
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)


def _warn_of_training(_gradient: Tensor) -> None:
    """Warn that LoRA cannot train quantized experts. This is a gradient hook."""
    warn_once(logger, f"LoRA cannot train quantized experts, even if it targets them. To train them, {_LEAVE_DENSE}")


def is_experts(module: nn.Module) -> bool:
    """Return whether the module holds dense experts in two 3-D parameters."""
    tensors = [getattr(module, name, None) for name in weight_names(module)]
    return all(isinstance(tensor, nn.Parameter) and tensor.dim() == 3 for tensor in tensors)


def has_gate(module: nn.Module) -> bool:
    """Return whether experts, dense or quantized, have a gate projection. Nemotron-H's have none."""
    return bool(getattr(module, "has_gate", True))


def weight_names(module: nn.Module) -> tuple[str, str]:
    """Return the names of the two parameters that hold dense experts."""
    return (GATE_UP if has_gate(module) else UP), DOWN


def is_llama4(module: nn.Module) -> bool:
    """Return whether the module is Llama 4's experts, dense or quantized."""
    return type(dense_form(module)).__name__ == "Llama4TextExperts"


def has_biases(module: nn.Module) -> bool:
    """Return whether the module is experts with biases, as gpt-oss's are."""
    return hasattr(module, EXPERT_BIASES[0])


def unsupported_feature(module: Any) -> str | None:
    """Describe what dense experts compute that `ModelExperts` does not, or return None.

    That computes `down(activation(gate(x), up(x)))`, with or without the gate, and with or without biases.
    """
    if is_interleaved(module):
        has_usual_clamps = module.limit == CLAMP_LIMIT and module.alpha == CLAMP_ALPHA
        return None if has_usual_clamps else "custom clamps"
    # transformers sets these attributes on the experts that its grouped kernels can run.
    if not is_llama4(module) and not (hasattr(module, "has_gate") and module.is_concatenated):
        return "an unknown layout"
    if getattr(module, "has_post_expert_norm", False):  # transformers 5.17 has no such attribute, and no such experts.
        return "a norm"
    weights = set(weight_names(module))
    if {name for name, _ in module.named_parameters()} not in (weights, weights | set(EXPERT_BIASES)):
        return "other parameters than weights and biases"
    if next(module.buffers(), None) is not None:
        return "buffers"
    return None


def dense_form(module: nn.Module) -> nn.Module:
    """Return the transformers module that quantized experts replaced, without weights, or else the module itself."""
    return module.__dict__.get("shell", module)


def bias_rows(module: Any) -> list[Tensor]:
    """Return the bias of every gate, up and down projection of dense or quantized experts. There may be none."""
    if not has_biases(module):
        return []
    return split_by_projection(dense_form(module), *(getattr(module, name).detach() for name in EXPERT_BIASES))


def split_by_projection(module: Any, gate_up: Tensor, down: Tensor) -> list[Tensor]:
    """Split two tensors in the module's order of rows into every gate, every up, then every down."""
    firsts = _split_gate_up(module, gate_up) if has_gate(module) else (gate_up,)
    return [each for projection in (*firsts, down) for each in projection]


def expert_hidden_state(module: Any, projections: Sequence[Tensor]) -> Tensor:
    """Return the input of an expert's down projection, from the results of its gate, if it has one, and its up."""
    if is_interleaved(module):
        return gated(projections[0], projections[1], CLAMPED_GATE)
    return _own_activation(module, torch.cat(list(projections), -1))


def fused_parameters(module: Any, matrices: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the two weights of dense experts by name, from the matrices that `split_fused` gives."""
    fused = zip(weight_names(module), join_fused(module, matrices), strict=True)
    return {name: tensor.mT.contiguous() if is_transposed(module) else tensor for name, tensor in fused}


def split_fused(module: Any, gate_up: Tensor, down: Tensor) -> list[Tensor]:
    """Split two tensors in the module's layout into `[out, in]` views: every gate, every up, then every down."""
    if is_transposed(module):
        gate_up = gate_up.mT
        down = down.mT
    return split_by_projection(module, gate_up, down)


def join_fused(module: Any, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Stack every gate, up and down projection, or their biases, into two tensors with the module's order of rows."""
    gate, up, down = by_projection(tensors, has_gate(module))
    first = torch.stack(list(up))
    if gate:
        first = torch.stack([torch.stack(list(gate)), first], 2 if is_interleaved(module) else 1).flatten(1, 2)
    return first, torch.stack(list(down))


def is_interleaved(module: nn.Module) -> bool:
    """Return whether the rows of gate and up alternate, as in gpt-oss. Other models put the gate's first."""
    return type(module).__name__ == "GptOssExperts"


def is_transposed(module: Any) -> bool:
    """Return whether the module stores each expert's matrices as `[in, out]`."""
    return is_llama4(module) or is_interleaved(module) or module.is_transposed


def _split_gate_up(module: nn.Module, gate_up: Tensor) -> tuple[Tensor, ...]:
    """Split an `[experts, 2 * out, ...]` tensor into the gate's half and the up projection's."""
    if is_interleaved(module):
        return gate_up[:, ::2], gate_up[:, 1::2]
    return gate_up.chunk(2, 1)


def _has_own_gate(module: Any) -> bool:
    """Return whether the module's class joins gate and up in a way of its own, such as with clamps."""
    from transformers.integrations.moe import _default_apply_gate

    return hasattr(module, "_apply_gate") and module._apply_gate != MethodType(_default_apply_gate, module)


def _own_activation(module: Any, x: Tensor) -> Tensor:
    """Apply the module's activation to the results of gate and up, side by side, or of up alone if it has no gate."""
    if not has_gate(module):
        return module.act_fn(x)
    if _has_own_gate(module):
        return module._apply_gate(x)
    gate, up = x.chunk(2, -1)
    return module.act_fn(gate) * up


def _activation_name(module: Any) -> str | None:
    """Return the kernels' name for the module's activation, or None if they lack it.

    It is recognized by its values, because transformers has several classes for each function.
    """
    if is_interleaved(module):
        return CLAMPED_GATE
    # The outermost values show any clamp.
    values = torch.cat([torch.linspace(-20, 20, 161, device="cpu"), torch.tensor([-1e9, 1e9], device="cpu")])
    if not has_gate(module):
        return RELU_SQUARED if torch.allclose(module.act_fn(values), gated(values, values, RELU_SQUARED)) else None
    pairs = torch.cartesian_prod(values, torch.tensor([-1e9, -1.0, 1.0, 1e9], device="cpu"))
    gate, up = pairs.chunk(2, -1)
    found = _own_activation(module, pairs) / up
    for name, activation in ACTIVATIONS.items():
        if torch.allclose(activation(gate), found, atol=2e-6):
            return name
    return None
