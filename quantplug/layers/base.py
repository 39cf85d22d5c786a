"""The base class of all quantized modules.

A kernel's layout never leaves a module: whatever moves or stores a module goes through its canonical weights.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantplug import kernels
from quantplug.errors import CheckpointError
from quantplug.layers.parts import Part, Weight
from quantplug.layers.state import read_weight, state_of


class PackedModule(nn.Module, ABC):
    """A module whose weights stay in a kernel's packed layout.

    The packed tensors are buffers, so that optimizers and a model's `dtype` ignore them.
    """

    dtype: torch.dtype  # the dtype of the activations
    # Whether to accept and return float32 too. Training tools such as PEFT upcast other parameters, but not ours.
    takes_float32 = False

    def __init__(self, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None) -> None:
        nn.Module.__init__(self)  # nn.Linear's constructor is skipped, because it would allocate a dense weight.
        self.requested_kernel = kernel
        self.parts: tuple[Part, ...] = ()
        self._set_weights(weights, dtype)

    @abstractmethod
    def all_weights(self) -> list[Weight]:
        """Return every weight in canonical form, whatever layout its kernel holds it in."""

    @abstractmethod
    def _weight_shapes(self) -> dict[str, tuple[int, int]]:
        """Return the shape of each weight by its prefix in a state dict, in the order of `all_weights`."""

    @abstractmethod
    def _prepare(
        self, host: nn.Module, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None
    ) -> tuple[Part, ...]:
        """Prepare the weights for their kernels, register the tensors on `host`, and return the parts."""

    @property
    def device(self) -> torch.device:
        """Return the device of the packed weights."""
        return self.parts[0].tensors(self)[0].device

    @property
    def kernels(self) -> list[str]:
        """Return the name of the kernel that serves each quantized part."""
        return [kernels.Spec.parse(part.spec).kernel for part in self.parts if part.spec]

    def _kernels_repr(self) -> str:
        """Return the end of the module's repr, which gives the scheme and the kernel of each quantized part."""
        described = (part.description for part in self.parts if part.spec)
        return "".join(f", {scheme} on {kernel}" for scheme, kernel in zip(described, self.kernels, strict=True))

    def _autocast(self, x: Tensor) -> Tensor:
        """Return `x` in the layer's dtype. Raise TypeError unless autocast or `takes_float32` allows the cast."""
        if x.dtype == self.dtype or x.is_meta:
            return x
        if torch.is_autocast_enabled(x.device.type) or (self.takes_float32 and x.dtype == torch.float32):
            return x.to(self.dtype)
        raise TypeError(
            f"the input is {x.dtype}, but the layer was prepared for {self.dtype}; "
            f"make it with dtype={x.dtype}, or call .to({x.dtype}) on it"
        )

    def _like_input(self, y: Tensor, x: Tensor) -> Tensor:
        """Return the result `y` in the dtype of the input `x`. Under autocast, it keeps the layer's dtype."""
        return y if y.dtype == x.dtype or torch.is_autocast_enabled(x.device.type) else y.to(x.dtype)

    def _packed_names(self) -> list[str]:
        """Return the names of the buffers that hold the parts' tensors."""
        return [name for part in self.parts for name in part.attributes]

    def _set_weights(self, weights: Sequence[Weight], dtype: torch.dtype) -> None:
        """Prepare the weights, and put them in place of the present ones. On an error, the module stays as it was."""
        staged = nn.Module()
        parts = self._prepare(staged, weights, dtype, self._kernel_for(weights[0].device))
        tensors = {_buffer_name(name): tensor.detach() for name, tensor in staged.named_parameters()}
        parts = tuple(replace(part, attributes=tuple(map(_buffer_name, part.attributes))) for part in parts)
        if parts == self.parts and all(_are_alike(tensor, getattr(self, name)) for name, tensor in tensors.items()):
            self._overwrite(tensors)
            return
        for name in self._packed_names():
            delattr(self, name)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)
        self.parts = parts
        self.dtype = dtype

    @torch.inference_mode()
    def _overwrite(self, tensors: dict[str, Tensor]) -> None:
        """Copy the tensors into the present buffers, because a captured CUDA graph holds their addresses."""
        for name, tensor in tensors.items():
            getattr(self, name).copy_(tensor)
        self._synchronize()

    def _synchronize(self) -> None:
        """Wait until the packed tensors are written. The kernels read weights before they wait for earlier work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _kernel_for(self, device: torch.device) -> str | None:
        """Return the requested kernel, unless the module is moving to a type of device that the kernel cannot run on.

        A new module always gets the requested kernel, or an error. On the meta device, the torch kernel stands in.
        """
        if device.type == "meta":
            return "torch"
        requested = kernels.KERNELS.get(self.requested_kernel or "")
        is_new = not self.parts
        if is_new or requested is None or requested.device_type in (None, device.type):
            return self.requested_kernel
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Implement `to`, `cuda`, `half`, `to_empty` and the like, by preparing the weights again for the target.

        Only the activations change dtype, never the scales. `fn` itself never sees the packed tensors.
        """
        target = fn(torch.zeros(1, dtype=self.dtype, device=self.device))
        if (target.dtype, target.device) != (self.dtype, self.device):
            self._set_weights([_moved(weight, target.device) for weight in self.all_weights()], target.dtype)
        packed = {name: self._buffers.pop(name) for name in self._packed_names()}
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers.update(packed)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Save each weight in canonical form, so that the state does not depend on the kernel."""
        for name, weight in zip(self._weight_shapes(), self.all_weights(), strict=True):
            destination |= {prefix + name + leaf: tensor for leaf, tensor in state_of(weight).items()}
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load the weights, which may have another scheme than the present ones, and leave the rest to torch.

        Refuse a state that has only some of the weights.
        """
        shapes = self._weight_shapes()
        assigns = local_metadata.get("assign_to_params_buffers", False)
        try:
            found = {name: read_weight(state_dict, prefix + name, shape) for name, shape in shapes.items()}
            weights = [weight for weight in found.values() if weight is not None]
            missing_keys += [f"{prefix}{name}codes" for name, weight in found.items() if weight is None]
            if weights and len(weights) < len(found):
                raise CheckpointError(f"{prefix}* has {len(weights)} of {len(found)} weights; they load only together")
            if weights and self.device.type == "meta" and not assigns:
                raise CheckpointError(f"{prefix}* is on the meta device; pass assign=True, or call to_empty first")
            if weights:
                self._set_weights([weight if assigns else weight.to(self.device) for weight in weights], self.dtype)
        except CheckpointError as error:
            error_msgs.append(str(error))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the packed tensors as they are. Unlike a pickle, a copy stays in this process and keeps its kernel."""
        copied = type(self).__new__(type(self))
        memo[id(self)] = copied
        copied.__dict__.update(copy.deepcopy(super().__getstate__(), memo))
        copied._synchronize()
        return copied

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a pickle, with the canonical weights in place of the packed tensors."""
        packed = self._packed_names()
        buffers = {name: buffer for name, buffer in self._buffers.items() if name not in packed}
        parts = tuple(replace(part, attributes=(), spec=None) for part in self.parts)
        return super().__getstate__() | {"_buffers": buffers, "parts": parts, "canonical": self.all_weights()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights = state.pop("canonical")
        super().__setstate__(state)
        self._set_weights(weights, self.dtype)


def _buffer_name(name: str) -> str:
    """Return the buffer's name for a part's tensor. The name `weight` is taken by the modules' own property."""
    return "dense_weight" if name == "weight" else name


def _are_alike(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have the same shape, dtype and device."""
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _moved(weight: Weight, device: torch.device) -> Weight:
    """Return the weight on `device`. A meta weight is filled with zeros, because kernels index by its values."""
    if weight.device.type != "meta":
        return weight.to(device)
    if isinstance(weight, Tensor):
        return torch.zeros_like(weight, device=device)
    blank: dict[str, Any] = {name: torch.zeros_like(tensor, device=device) for name, tensor in weight.tensors().items()}
    return replace(weight, **blank)
