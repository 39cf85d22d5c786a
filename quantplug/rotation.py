"""The rotation of a layer's input. It spreads outliers over a block of columns, so that the weights round better."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from quantplug.hadamard import hadamard

BLOCK = 64  # the order of the Hadamard blocks under the recipe option `+rotate`


def is_fusible(order: int, margins: tuple[int, int]) -> bool:
    """Return whether the CUDA prologue can apply this rotation."""
    return order == BLOCK and not any(margins)


@dataclass(frozen=True, eq=False)
class Rotation:
    """The transform `hadamard(pad(x, margins) * scales)` of a layer's input, in blocks of `order` columns.

    The transform is linear. So a rank whose columns end within a block takes the whole block, with zeros in the
    `margins` for the columns of other ranks, and the ranks' results still add up.
    """

    order: int
    scales: Tensor  # float16, one for each column of the padded input
    margins: tuple[int, int] = (0, 0)

    def __call__(self, x: Tensor) -> Tensor:
        padded = pad(x, self.margins) if any(self.margins) else x
        return hadamard(padded.float() * self.scales, self.order).to(x.dtype)

    def rotate_weights(self, dense: Tensor) -> Tensor:
        """Return the float32 weights that give, from the rotated input, what `dense` gives from the plain input."""
        return hadamard(pad(dense.float(), self.margins) / self.scales, self.order)

    def folded_into(self, rotated: Tensor) -> Tensor:
        """Fold the rotation into rotated weights, so that they take the plain input. This undoes `rotate_weights`."""
        rows = hadamard(rotated, self.order, inverse=True) * self.scales
        left, right = self.margins
        return rows[:, left : rows.shape[1] - right].to(rotated.dtype).contiguous()
