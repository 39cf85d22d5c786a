"""Reads the GPU's time for a step or a layer from a profiler's trace."""

import statistics
from typing import NamedTuple

CACHE_WRITERS = ("reshape_and_cache", "write_tokens")  # stock's kernel and ours


class Kernel(NamedTuple):
    name: str
    start: float  # in microseconds
    end: float
    launch: int  # the same for all kernels of one replay of a CUDA graph


def busy_microseconds(kernels: list[Kernel]) -> float:
    """Return for how long any of the kernels ran. The log gets each one's share, counted from the last one's end."""
    shares = {}
    last_end = kernels[0].start
    for kernel in kernels:
        shares.setdefault(kernel.name[:80], []).append(kernel.end - max(kernel.start, last_end))
        last_end = kernel.end
    for name, times in sorted(shares.items(), key=lambda item: -sum(item[1])):
        print(f"Profile: {sum(times):9.1f} us {len(times):4}x {name}")
    return sum(map(sum, shares.values()))


def graph_microseconds(kernels: list[Kernel]) -> float:
    """Return the duration of the median decoding step, whose kernels all come from one launch of a CUDA graph."""
    launches = {}
    for kernel in kernels:
        launches.setdefault(kernel.launch, []).append(kernel)
    longest = max(map(len, launches.values()))
    steps = [each for each in launches.values() if len(each) > 0.8 * longest][1:6]  # while no request has ended
    durations = [step[-1].end - min(kernel.start for kernel in step) for step in steps]
    median = statistics.median_low(durations)
    busy_microseconds(steps[durations.index(median)])
    return median


def layer_microseconds(kernels: list[Kernel], layers: int) -> float:
    """Return the time for one layer in the median step. The log gets each kernel's share of all layers but one."""
    marks = [index for index, kernel in enumerate(kernels) if any(each in kernel.name for each in CACHE_WRITERS)]
    steps = zip(marks[::layers], marks[layers - 1 :: layers], strict=True)
    by_duration = sorted((kernels[last].end - kernels[first].end, first, last) for first, last in steps)
    duration, first, last = statistics.median_low(by_duration)
    busy_microseconds(kernels[first:last])
    return duration / (layers - 1)
