"""Which rows and columns of a checkpoint's module a rank holds. vLLM's own loader is asked: it knows the heads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.parameter import ModelWeightParameter

from quantplug.errors import CheckpointError

ShardId = str | int | tuple[int, ...] | None

_QKV = {"q": 0, "k": 1, "v": 2}


@dataclass(frozen=True)
class RowRange:
    """Consecutive rows of a checkpoint module, and where they start in this rank's layer."""

    start: int
    stop: int
    destination: int


def shard_indices(shard_id: ShardId, count: int) -> tuple[int, ...]:
    """Return the indices of the shards, of `count` in a fused layer, that a shard id names. None names all."""
    if shard_id is None:
        return tuple(range(count))
    if isinstance(shard_id, tuple):
        return shard_id
    return (_QKV[shard_id] if isinstance(shard_id, str) else shard_id,)


def rows_of_rank(
    layer: Any, vllm_loader: Callable[..., None], own_rows: int, rows: int, shard_id: ShardId
) -> list[RowRange]:
    """Return the runs of a module's `rows` that this rank holds, as the layer's `vllm_loader` would place them.

    Raises a CheckpointError if the rows do not fit the layer.
    """
    ranges = list(_ranges(_probe(layer, vllm_loader, (own_rows, 1), (rows, 1), shard_id)))
    # vLLM's loader may drop surplus rows without a word.
    if layer.tp_size == 1:
        most = sum(each.stop - each.start for each in ranges)
    else:
        most = _whole_rows(layer, shard_id) or rows
    if rows > most:
        raise wrong_row_count(rows)
    return ranges


def first_column_of_rank(layer: Any, vllm_loader: Callable[..., None], own_columns: int, columns: int) -> int:
    """Return the first of a module's `columns` that this rank holds."""
    return int(_probe(layer, vllm_loader, (1, own_columns), (1, columns), None)[0])


def wrong_row_count(rows: int) -> CheckpointError:
    """Return the error for a weight whose rows do not fit its layer."""
    return CheckpointError(f"the weight has {rows} rows, which do not fit the layer")


def _whole_rows(layer: Any, shard_id: ShardId) -> int | None:
    """Return how many rows the shard has over all ranks, or None if the layer does not say."""
    sizes = getattr(layer, "output_sizes", None) or [getattr(layer, "output_size", 0)]
    if isinstance(layer, QKVParallelLinear):  # its sizes count each copy of a replicated head
        sizes = [sizes[0], *(size // layer.num_kv_head_replicas for size in sizes[1:])]
    return sum(sizes[index] for index in shard_indices(shard_id, len(sizes))) or None


def _probe(
    layer: Any, vllm_loader: Callable[..., None], own: tuple[int, int], whole: tuple[int, int], shard_id: ShardId
) -> Tensor:
    """Load row or column numbers through vLLM's loader, and return the number in each of this rank's places, or -1.

    `own` and `whole` are the shapes of this rank's parameter and of the checkpoint's weight. One side of each is 1.
    """
    held = torch.zeros(own, dtype=torch.int32, device="cpu")
    probe = ModelWeightParameter(data=held, input_dim=1, output_dim=0, weight_loader=vllm_loader)
    probe.tp_rank = getattr(layer, "tp_rank", probe.tp_rank)
    probe.tp_size = layer.tp_size
    numbers = torch.arange(1, max(whole) + 1, dtype=torch.int32, device="cpu").view(whole)
    try:
        vllm_loader(probe, numbers, *(() if shard_id is None else (shard_id,)))
    except (AssertionError, RuntimeError, IndexError) as error:
        raise wrong_row_count(max(whole)) from error
    return held.flatten() - 1


def _ranges(sources: Tensor) -> Iterator[RowRange]:
    """Yield the runs of consecutive numbers in the result of `_probe`."""
    offsets = torch.where(sources < 0, len(sources), torch.arange(len(sources), device="cpu") - sources)
    destination = 0
    for count in offsets.unique_consecutive(return_counts=True)[1].tolist():
        start = int(sources[destination])
        if start >= 0:
            yield RowRange(start, start + count, destination)
        destination += count
