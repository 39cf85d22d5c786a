"""One operator of the library: what it computes, and how its compiled code is called."""

import ctypes
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quantplug.errors import KernelError
from quantplug.packing import interleave
from quantplug.weight import QuantWeight

LARGEST_BATCH = 1024  # of one call, and of the check


@dataclass(frozen=True)
class Problem:
    """The dtype goes by the library's name, which is torch's without the prefix. Sums are always float32."""

    rows: int
    columns: int
    bits: int
    group_size: int
    dtype: str
    batches: tuple[int, ...]  # (1,) is built for one token only; any other takes all sizes, and is tuned for these
    interleaved: bool
    tuned: bool = False

    @property
    def is_single(self) -> bool:
        return self.batches == (1,)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def __str__(self) -> str:
        form = f"{'tuned, ' * self.tuned}{'interleaved' if self.interleaved else 'plain'} codes"
        return f"{self.rows} x {self.columns} for {'one token' if self.is_single else 'batches'} ({form})"


def operands(weight: QuantWeight, dtype: torch.dtype, interleaved: bool) -> dict[str, Tensor]:
    """Symmetric weights get zero-points too, so that one kind of operator serves all."""
    zeros = torch.full_like(weight.scales, weight.scheme.middle_code) if weight.zeros is None else weight.zeros
    codes = interleave(weight.codes, weight.scheme.bits) if interleaved else weight.codes
    tensors = {"qweight": codes.reshape(-1), "scales": weight.scales.to(dtype), "zeros": zeros.to(dtype)}
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


class Operator:
    """A shared object that needs only the CUDA driver, so the library itself never enters a serving process."""

    def __init__(self, problem: Problem, code: bytes, device: torch.device) -> None:
        self.problem, self._device = problem, device
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(code)
            file.flush()
            try:
                self._code = ctypes.CDLL(file.name)
            except OSError as error:
                raise KernelError(f"its compiled code cannot be loaded: {error}") from error
        with torch.cuda.device(device):
            self._code.init()

    def __call__(self, x: Tensor, tensors: Mapping[str, Tensor], out: Tensor) -> None:
        """`x` and `out` are contiguous and aligned to 16 bytes."""
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, *tensors.values(), out)]
        tokens = [] if self.problem.is_single else [len(x)]
        with torch.cuda.device(self._device):
            self._code.call(*pointers, *tokens, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
