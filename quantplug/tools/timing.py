"""Times GPU work as an engine runs it: replayed from a CUDA graph, with weights that are not in the L2."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache

import torch

_COLD_BYTES = 200_000_000  # several times any L2
_LARGE_BATCH = 256  # past it a launch is long, and its weights are a small part of its traffic


def cold_copy_count(weight_bytes: int) -> int:
    return min(max(_COLD_BYTES // weight_bytes, 3), 200)


class Replay:
    """Captures calls that each use their own copy of the weights."""

    def __init__(self, calls: Sequence[Callable[[], object]], tokens: int) -> None:
        calls = calls[:4] if tokens > _LARGE_BATCH else list(calls) * max(24 // len(calls), 1)
        self._count, self._graph = len(calls), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            calls[0]()  # libraries set up their workspaces on a stream's first use
            self._graph.capture_begin()
            for call in calls:
                call()
            self._graph.capture_end()
        torch.cuda.synchronize()

    def microseconds(self, repeats: int = 7) -> float:
        """The median time of one call."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        self._graph.replay()
        for event in events:
            self._graph.replay()
            event.record()
        torch.cuda.synchronize()
        return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / self._count


@cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)
