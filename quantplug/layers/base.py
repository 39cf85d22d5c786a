"""What all quantized modules share. A kernel's layout never leaves a module: whatever moves or stores one
goes through its canonical weights."""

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
    """The packed tensors are buffers, so that optimizers and a model's `dtype` pass them by."""

    dtype: torch.dtype  # of the activations
    takes_float32 = False  # and then gives it. Tools for training widen a model's parameters, and pass us by

    def __init__(self, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None) -> None:
        nn.Module.__init__(self)  # not nn.Linear's, which would allocate a dense weight
        self.requested_kernel = kernel
        self.parts: tuple[Part, ...] = ()
        self._set_weights(weights, dtype)

    @abstractmethod
    def all_weights(self) -> list[Weight]:
        """In canonical form."""

    @abstractmethod
    def _weight_shapes(self) -> dict[str, tuple[int, int]]:
        """In the order of `all_weights`, by their prefixes in a state dict."""

    @abstractmethod
    def _prepare(
        self, host: nn.Module, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None
    ) -> tuple[Part, ...]:
        """Prepares the weights, with their tensors on `host`."""

    @property
    def device(self) -> torch.device:
        return self.parts[0].tensors(self)[0].device

    @property
    def kernels(self) -> list[str]:
        """The name of the kernel that serves each quantized part."""
        return [kernels.Spec.parse(part.spec).kernel for part in self.parts if part.spec]

    def _served(self) -> str:
        described = (part.description for part in self.parts if part.spec)
        return "".join(f", {scheme} on {kernel}" for scheme, kernel in zip(described, self.kernels, strict=True))

    def _autocast(self, x: Tensor) -> Tensor:
        if x.dtype == self.dtype or x.is_meta:
            return x
        if torch.is_autocast_enabled(x.device.type) or (self.takes_float32 and x.dtype == torch.float32):
            return x.to(self.dtype)
        raise TypeError(
            f"the input is {x.dtype}, but the layer was prepared for {self.dtype}; "
            f"make it with dtype={x.dtype}, or call .to({x.dtype}) on it"
        )

    def _like_input(self, y: Tensor, x: Tensor) -> Tensor:
        return y if y.dtype == x.dtype or torch.is_autocast_enabled(x.device.type) else y.to(x.dtype)

    def _packed_names(self) -> list[str]:
        return [name for part in self.parts for name in part.attributes]

    def _set_weights(self, weights: Sequence[Weight], dtype: torch.dtype) -> None:
        """On an error, the module is left as it was."""
        staged = nn.Module()
        parts = self._prepare(staged, weights, dtype, self._kernel_for(weights[0].device))
        names = {name: "dense_weight" if name == "weight" else name for name, _ in staged.named_parameters()}
        tensors = {names[name]: tensor.detach() for name, tensor in staged.named_parameters()}
        parts = tuple(replace(part, attributes=tuple(map(names.__getitem__, part.attributes))) for part in parts)
        if parts == self.parts and all(_kind(t) == _kind(getattr(self, name)) for name, t in tensors.items()):
            self._overwrite(tensors)
            return
        for name in self._packed_names():
            delattr(self, name)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)
        self.parts, self.dtype = parts, dtype

    @torch.inference_mode()
    def _overwrite(self, tensors: dict[str, Tensor]) -> None:
        """A captured CUDA graph knows the old addresses."""
        for name, tensor in tensors.items():
            getattr(self, name).copy_(tensor)
        self._synchronize()

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # the kernels read weights before they wait for earlier work

    def _kernel_for(self, device: torch.device) -> str | None:
        """A request binds where the module is made, and later wherever that kernel can run at all."""
        if device.type == "meta":
            return "torch"
        requested = kernels.KERNELS.get(self.requested_kernel or "")
        has_left = bool(self.parts) and requested is not None and requested.device_type not in (None, device.type)
        return None if has_left else self.requested_kernel

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda`, `half`, `to_empty` and the like. Only the activations change dtype, never the scales."""
        target = fn(torch.zeros(1, dtype=self.dtype, device=self.device))
        if (target.dtype, target.device) != (self.dtype, self.device):
            self._set_weights([_moved(weight, target.device) for weight in self.all_weights()], target.dtype)
        packed = {name: self._buffers.pop(name) for name in self._packed_names()}
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers.update(packed)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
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
        """The weights may have another scheme than the present ones."""
        shapes, assigns = self._weight_shapes(), local_metadata.get("assign_to_params_buffers", False)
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
        """Within one process, the kernel's layout may be copied as it is."""
        copied = memo[id(self)] = type(self).__new__(type(self))
        copied.__dict__.update(copy.deepcopy(super().__getstate__(), memo))
        copied._synchronize()
        return copied

    def __getstate__(self) -> dict[str, Any]:
        packed = self._packed_names()
        buffers = {name: buffer for name, buffer in self._buffers.items() if name not in packed}
        parts = tuple(replace(part, attributes=(), spec=None) for part in self.parts)
        return super().__getstate__() | {"_buffers": buffers, "parts": parts, "canonical": self.all_weights()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights = state.pop("canonical")
        super().__setstate__(state)
        self._set_weights(weights, self.dtype)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _moved(weight: Weight, device: torch.device) -> Weight:
    if weight.device.type != "meta":
        return weight.to(device)
    # Not left empty: kernels index by these values.
    if isinstance(weight, Tensor):
        return torch.zeros_like(weight, device=device)
    blank: dict[str, Any] = {name: torch.zeros_like(tensor, device=device) for name, tensor in weight.tensors().items()}
    return replace(weight, **blank)
