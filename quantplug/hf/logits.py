"""Compute a model's logits a few positions at a time, since those of a whole window take gigabytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.hf.modules import output_head
from quantplug.packing import row_chunks

_CHUNK_LOGITS = 1 << 23
_PROBE_TOKENS = 8


@dataclass(frozen=True)
class Readout:
    """The last step of a model, from each position's state to its logits. It keeps no other part of the model alive.

    A state is the input of the head. If the model's logits cannot be reproduced from that, it is the logits themselves.
    """

    head: nn.Module | None
    logits: Callable[[Tensor], Tensor]  # It takes `[positions, width]` states.
    vocabulary: int

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, ids: Tensor) -> "Readout":
        """Return a model's readout, after checking on the first of the `[batch, length]` tokens that it is exact."""
        head = output_head(model)
        inputs: list[Any] = []
        with (head or nn.Identity()).register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
            expected = model(input_ids=ids[:1, :_PROBE_TOKENS], use_cache=False).logits.flatten(0, -2).float()
        logits = partial(_head_logits, head, model.config.get_text_config())
        if len(inputs) == 1 and torch.equal(logits(inputs[0].flatten(0, -2)), expected):
            return cls(head, logits, expected.shape[1])
        return cls(None, Tensor.float, expected.shape[1])

    def states(self, model: Any, ids: Tensor) -> Tensor:
        """Run the model on `[batch, length]` tokens, and return the `[batch * length, width]` states."""
        if self.head is None:
            return model(input_ids=ids, use_cache=False).logits.flatten(0, -2)
        inputs = []

        def keep_input(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            inputs.append(arguments[0])
            return arguments[0][..., :1, :]  # The model gets the logits of only one position.

        with self.head.register_forward_pre_hook(keep_input):
            model(input_ids=ids, use_cache=False)
        return inputs[0].flatten(0, -2)

    def chunks(self, states: Tensor) -> Iterator[slice]:
        """Yield slices of the states whose logits take little memory."""
        return row_chunks(len(states), self.vocabulary, values=_CHUNK_LOGITS)


def _head_logits(head: nn.Module, config: Any, states: Tensor) -> Tensor:
    """Return the head's output in float32, scaled as in Granite or Cohere, and capped as in Gemma."""
    logits = head(states[None])[0]
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if factor := getattr(config, "logit_scale", None):
        logits = logits * factor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits.float()
