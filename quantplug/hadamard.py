"""The Hadamard transform. Checkpoints do not hold its matrices, so these must stay GPTQModel's, entry for entry."""

from functools import cache, reduce

import torch
from torch import Tensor

# A matrix is the Kronecker product of a base matrix and Sylvester's matrices. The first base that fits is taken.
_BASE_ORDERS = (172, 156, 140, 108, 60, 52, 36, 28, 40, 20, 12, 1)
_LARGEST_FACTOR = 128
# The first rows of Williamson's matrices, from the lowest bit up. A set bit is 1, and a clear one -1.
_WILLIAMSON_ROWS = {
    52: 0x90D32C7E29E5,
    156: 0x1A83B705639A2909459F898528647E504C320A7,
    172: 0x8F498064BC7ACAF42F535EFC29B650FD8CF5D9BAF31,
}


def hadamard(x: Tensor, order: int, inverse: bool = False) -> Tensor:
    """Apply the orthonormal Hadamard transform to each block of `order` values along the last axis, in float32."""
    y = x.float()
    for factor in reversed(factors(order, x.device)):
        size = len(factor)
        # Each step transforms the last axis of a block and moves it to the front, so the axes end in their first order.
        y = (y.reshape(-1, size) @ (factor if inverse else factor.T)).view(-1, order // size, size).mT
    return y.reshape(x.shape).float()


def base_order(order: int) -> int | None:
    """Return the order of the base matrix, which divides `order` to a power of two. None if no matrix is known."""
    for base in _BASE_ORDERS:
        if order % base == 0 and (order // base).bit_count() == 1:
            return base
    return None


@cache
def factors(order: int, device: torch.device) -> list[Tensor]:
    """Return the float32 matrices whose Kronecker product is the orthonormal Hadamard matrix of this order.

    They are cached, because nothing may be copied to a GPU while a CUDA graph is captured. Raise ValueError if no
    matrix of this order is known.
    """
    base = base_order(order)
    if order < 1 or base is None:
        raise ValueError(f"no Hadamard matrix of order {order} is known")
    with torch.device("cpu"), torch.inference_mode(False):
        matrices = [_base_matrix(base)] if base > 1 else []
        rest = order // base
        while rest > 1:
            size = min(rest, _LARGEST_FACTOR)
            matrices.append(_sylvester(size))
            rest //= size
        return [(matrix.float() / len(matrix) ** 0.5).to(device) for matrix in matrices]


def _sylvester(order: int) -> Tensor:
    """Return Sylvester's Hadamard matrix, whose order is a power of two."""
    return reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]])] * (order.bit_length() - 1))


def _base_matrix(order: int) -> Tensor:
    """Return the Hadamard matrix of one of `_BASE_ORDERS`, with entries of 1 and -1."""
    if order in _WILLIAMSON_ROWS:
        signs = torch.tensor([2 * (_WILLIAMSON_ROWS[order] >> bit & 1) - 1 for bit in range(order)])
        a, b, c, d = map(_circulant, signs.chunk(4))
        return _block_matrix([a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a])
    if order == 40:
        return torch.kron(_sylvester(2), _base_matrix(20))
    if order in (28, 36):  # Paley's second construction
        core = _bordered_residues(order // 2 - 1)
        eye = torch.eye(order // 2, dtype=torch.int64)
        return _block_matrix([core + eye, core - eye], [core - eye, -core - eye])
    skew = -_bordered_residues(order - 1)  # Paley's first construction
    skew[1:, 0] = 1
    return skew + torch.eye(order, dtype=torch.int64)


def _bordered_residues(prime: int) -> Tensor:
    """Return the matrix of quadratic residues modulo `prime`, with a first row and a first column of ones.

    An entry is 1 if its column minus its row is a square, and otherwise -1. The diagonal is 0.
    """
    squares = {number**2 % prime for number in range(prime)}
    core = _circulant(torch.tensor([1 if number in squares else -1 for number in range(prime)]))
    return torch.nn.functional.pad(core, (1, 0, 1, 0), value=1).fill_diagonal_(0)


def _circulant(row: Tensor) -> Tensor:
    return torch.stack([row.roll(shift) for shift in range(len(row))])


def _block_matrix(*rows: list[Tensor]) -> Tensor:
    return torch.cat([torch.cat(row, 1) for row in rows])
