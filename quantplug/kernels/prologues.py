"""The steps that a kernel may fuse in front of a matmul. Calling one computes it in plain torch."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from quantplug.kernels.activations import gated
from quantplug.rotation import Rotation


@dataclass(frozen=True, eq=False)
class Norm:
    """Computes `rms_norm(x + residual) * (weight + offset)`, and writes any `x + residual` to `residual_out`.

    `residual_out` is contiguous, and may be `residual` itself.
    """

    weight: Tensor
    epsilon: float
    offset: float = 0.0
    residual: Tensor | None = None
    residual_out: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        total = x.float() if self.residual is None else x.float() + self.residual
        if self.residual is not None and self.residual_out is not None:
            self.residual_out.copy_(total)
        return functional.rms_norm(total, x.shape[1:], self.weight.float() + self.offset, self.epsilon).to(x.dtype)


@dataclass(frozen=True, eq=False)
class Gate:
    """Computes `activation(x) * up`, where `x` is the output of the gate projection."""

    up: Tensor
    activation: str  # one of `FUSED_ACTIVATIONS`

    def __call__(self, x: Tensor) -> Tensor:
        return gated(x.float(), self.up.float(), self.activation).to(x.dtype)


@dataclass(frozen=True, eq=False)
class Rotated:
    """Applies a Hadamard rotation, after the norm or gate in `first` if there is one."""

    rotation: Rotation
    first: "Step | None" = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.rotation(self.first(x) if self.first else x)


Step = Norm | Gate
Prologue = Step | Rotated
