"""Time GPU work as an engine runs it: replayed from a CUDA graph, with weights that are not in the L2 cache."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache
from itertools import cycle, islice, pairwise

import torch

_COLD_BYTES = 200_000_000  # This is several times the size of any L2 cache.
_LARGE_BATCH = 256  # Past this many tokens a launch is long, and its weights are a small part of its traffic.
_LARGE_BATCH_CALLS = 4
_SMALL_BATCH_CALLS = 24


def cold_copy_count(weight_bytes: int) -> int:
    """Return how many copies of a weight to cycle through, so that each has left the L2 cache before its next use."""
    return min(max(_COLD_BYTES // weight_bytes, 3), 200)


class Replay:
    """A CUDA graph of calls that do the same work, each on a separate copy of the weights."""

    def __init__(self, calls: Sequence[Callable[[], object]], tokens: int) -> None:
        if tokens > _LARGE_BATCH:
            self._count = min(len(calls), _LARGE_BATCH_CALLS)
        else:
            rounds = max(_SMALL_BATCH_CALLS // len(calls), 1)
            self._count = rounds * len(calls)
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            calls[0]()  # Libraries set up their workspaces on a stream's first use.
            self._graph.capture_begin()
            for call in islice(cycle(calls), self._count):
                call()
            self._graph.capture_end()
        torch.cuda.synchronize()

    def microseconds(self, repeats: int = 7) -> float:
        """Replay the graph, and return the median time of one call."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        self._graph.replay()
        for event in events:
            self._graph.replay()
            event.record()
        torch.cuda.synchronize()
        milliseconds = statistics.median(start.elapsed_time(end) for start, end in pairwise(events))
        return milliseconds * 1e3 / self._count


@cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return the one stream on which all of a device's graphs are captured."""
    return torch.cuda.Stream(device_index)
