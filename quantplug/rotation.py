"""What a rotated layer does to its input. That spreads outliers over a block of columns, so weights round better."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from quantplug.hadamard import hadamard

BLOCK = 64  # the order of `+rotate`


def is_fusible(order: int, margins: tuple[int, int]) -> bool:
    """Whether the CUDA prologue can do it."""
    return order == BLOCK and not any(margins)


@dataclass(frozen=True, eq=False)
class Rotation:
    """`hadamard(pad(x, margins) * scales)`, in blocks of `order` columns.

    The transform is linear. So a rank whose columns end within a block takes the whole block, with zeros in the
    `margins` for the columns of other ranks, and the ranks' results still add up.
    """

    order: int
    scales: Tensor  # float16, one for each column of the padded input
    margins: tuple[int, int] = (0, 0)

    def __call__(self, x: Tensor) -> Tensor:
        padded = pad(x, self.margins) if any(self.margins) else x
        return hadamard(padded.float() * self.scales, self.order).to(x.dtype)

    def of_weights(self, dense: Tensor) -> Tensor:
        """The float32 rows that give, from the rotated input, what these give from the plain one."""
        return hadamard(pad(dense.float(), self.margins) / self.scales, self.order)

    def folded_into(self, rotated: Tensor) -> Tensor:
        """The inverse of `of_weights`, in the dtype of the rows."""
        rows = hadamard(rotated, self.order, inverse=True) * self.scales
        return rows[:, self.margins[0] : rows.shape[1] - self.margins[1]].to(rotated.dtype).contiguous()
