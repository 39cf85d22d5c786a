"""Which request owns which row of the recent tokens' corrections."""

from itertools import count

import numpy as np
import torch
from torch import Tensor

_NO_ROW = -1
_LARGEST_TICKET = 2**31 - 1


def to_device(numbers: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the work that is queued there."""
    host = torch.from_numpy(numbers)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


class Owners:
    """Gives each request a ticket, and a row as soon as one is free. A request is its index in the model runner."""

    def __init__(self, max_requests: int, device: torch.device):
        self._by_request = np.full((max_requests, 2), _NO_ROW, np.int32)
        self._free_rows: list[int] = []
        self._admitted = count()
        self._on_device = self._by_request.copy()
        self.of_batch = torch.from_numpy(self._by_request).to(device, copy=True)
        """`Batch.owners` for the step at hand, at an address that CUDA graphs may keep."""

    def set_rows(self, rows: int) -> None:
        """Start over with this many rows."""
        self._by_request[:, 0] = _NO_ROW
        self._free_rows = list(range(rows))

    def admit(self, request: int) -> None:
        """Give a request that starts or resumes a new ticket."""
        self._by_request[request, 1] = next(self._admitted) % _LARGEST_TICKET + 1

    def release(self, request: int) -> None:
        """Take the row of a request that has ended or was preempted."""
        row = int(self._by_request[request, 0])
        if row != _NO_ROW:
            self._free_rows.append(row)
            self._by_request[request, 0] = _NO_ROW

    def begin_step(self, requests: np.ndarray) -> None:
        """Fill `of_batch` for these requests, in their order."""
        waiting = requests[self._by_request[requests, 0] == _NO_ROW]
        for request in waiting[: len(self._free_rows)]:
            self._by_request[request, 0] = self._free_rows.pop()
        owners = self._by_request[requests]
        if not np.array_equal(owners, self._on_device):  # Most steps of decoding have the last one's requests.
            self.of_batch[: len(requests)] = to_device(owners, self.of_batch.device)
            self._on_device = owners
