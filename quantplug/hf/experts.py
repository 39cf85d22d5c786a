"""transformers' modules that hold all experts of a layer in two tensors."""

import copy
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError
from quantplug.kernels import ACTIVATIONS
from quantplug.kernels.activations import CLAMP_ALPHA, CLAMP_LIMIT, CLAMPED_GATE
from quantplug.layers import QuantExperts
from quantplug.layers.parts import Weight
from quantplug.logs import warn_once
from quantplug.module_names import EXPERT_BIASES, FUSED_WEIGHTS
from quantplug.weight import QuantWeight, by_projection

logger = logging.getLogger(__name__)


class ModelExperts(QuantExperts):
    """Remembers the module that it replaced, so that it can become one again."""

    def __init__(
        self,
        original: Any,
        weights: Sequence[Weight],
        biases: Mapping[str, Tensor],
        dtype: torch.dtype,
        kernel: str | None,
    ) -> None:
        if reason := unsupported(original):
            raise CheckpointError(f"{type(original).__name__} cannot be quantized: it has {reason}")
        gate, up, down = by_projection(weights)
        super().__init__(gate, up, down, dtype, kernel, _activation(original) or "")
        for name, bias in biases.items():  # under the original's names and in its order, as a checkpoint has them
            self.register_parameter(name, nn.Parameter(bias.detach().to(self.device, dtype, copy=True)))
        shell = copy.copy(original)
        shell._parameters = {}
        self.__dict__["shell"] = shell  # not a child, so that it stays out of `modules()`

    def forward(self, x: Tensor, expert_ids: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """Llama 4 names no experts: it gives each a copy of every token, scaled to zero unless it is routed there."""
        if expert_ids is None:
            owners = torch.arange(len(x), device=x.device) // (len(x) // self.num_experts)
            expert_ids = torch.where(x.any(-1), owners, -1)[:, None]
        return self._like_input(super().forward(x, expert_ids, weights), x)

    def named_parameters(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """PEFT passes over experts in which it finds no parameter, and this call is all that they see of it."""
        if (caller := sys._getframe(1)).f_code.co_name == "_inject_parameters":
            config, name = caller.f_locals.get("peft_config"), caller.f_locals.get("module_name")
            _check_lora_targets(str(name), getattr(config, "target_parameters", ()))
        return super().named_parameters(*arguments, **options)

    def _biases(self) -> Sequence[Tensor]:
        if not has_biases(self):
            return ()
        gate_up, down = (getattr(self, name).to(self.dtype) for name in EXPERT_BIASES)
        return torch.cat(_gate_and_up(self.__dict__["shell"], gate_up), 1), down

    def to_dense(self) -> nn.Module:
        dense = copy.copy(self.__dict__["shell"])
        dense._parameters = dict(self._parameters)
        matrices = [
            w.dequantize(self.dtype) if isinstance(w, QuantWeight) else w.to(self.dtype) for w in self.all_weights()
        ]
        gate, up, down = (torch.stack(list(projection)) for projection in by_projection(matrices))
        gate_up = torch.stack([gate, up], 2 if _is_gpt_oss(dense) else 1).flatten(1, 2)
        for name, tensor in zip(FUSED_WEIGHTS, (gate_up, down), strict=True):
            setattr(dense, name, nn.Parameter(tensor.mT.contiguous() if _is_transposed(dense) else tensor))
        return dense


def is_experts(module: nn.Module) -> bool:
    tensors = [getattr(module, name, None) for name in FUSED_WEIGHTS]
    return all(isinstance(tensor, nn.Parameter) and tensor.dim() == 3 for tensor in tensors)


def is_llama4(module: nn.Module) -> bool:
    return type(module.__dict__.get("shell", module)).__name__ == "Llama4TextExperts"


def has_biases(module: nn.Module) -> bool:
    return hasattr(module, EXPERT_BIASES[0])


def unsupported(module: Any) -> str | None:
    """What it computes beyond `down(activation(gate(x)) * up(x))` or gpt-oss's form of that, if anything."""
    if _is_gpt_oss(module):
        return None if (module.limit, module.alpha) == (CLAMP_LIMIT, CLAMP_ALPHA) else "clamps of its own"
    if not is_llama4(module):
        # transformers describes these modules itself, for its own grouped kernels.
        if not (getattr(module, "has_gate", False) and getattr(module, "is_concatenated", False)):
            return "an unknown layout"
        if module._apply_gate.__name__ != "_default_apply_gate" or getattr(module, "has_post_expert_norm", False):
            return "a gate or a norm of its own"
    if {name for name, _ in module.named_parameters()} != set(FUSED_WEIGHTS):
        return "biases or other parameters"
    return None if _activation(module) else f"an activation other than {', '.join(ACTIVATIONS)}"


def split_fused(module: Any, gate_up: Tensor, down: Tensor) -> list[Tensor]:
    """Tensors laid out as the module's own -> every gate, then every up, then every down projection."""
    if _is_transposed(module):
        gate_up, down = gate_up.mT, down.mT
    return [matrix for projection in (*_gate_and_up(module, gate_up), down) for matrix in projection]


def _check_lora_targets(module: str, targets: Iterable[str]) -> None:
    message = (
        "LoRA cannot train quantized experts. Leave them dense, as with quantize_model(model, "
        "skip=['experts', 'lm_head']), or target only the other layers"
    )
    for target in targets:
        if any(f".{module}.{leaf}".endswith(f".{target}") for leaf in FUSED_WEIGHTS):
            if target not in FUSED_WEIGHTS:
                raise CheckpointError(f"{target}: {message}")
            warn_once(logger, message)  # PEFT itself adds the bare names, as for "all-linear"


def _is_gpt_oss(module: nn.Module) -> bool:
    return type(module).__name__ == "GptOssExperts"


def _gate_and_up(module: nn.Module, both: Tensor) -> tuple[Tensor, ...]:
    """`both` is `[experts, out, ...]`."""
    return (both[:, ::2], both[:, 1::2]) if _is_gpt_oss(module) else both.chunk(2, 1)


def _is_transposed(module: nn.Module) -> bool:
    return is_llama4(module) or _is_gpt_oss(module) or getattr(module, "is_transposed", False)


def _activation(module: Any) -> str | None:
    """By its values, since transformers has several classes for each."""
    if _is_gpt_oss(module):
        return CLAMPED_GATE
    x = torch.linspace(-20, 20, 161, device="cpu")
    y = getattr(module, "act_fn", torch.zeros_like)(x)
    return next((name for name, known in ACTIVATIONS.items() if torch.allclose(known(x), y, atol=2e-6)), None)
