"""Turns the modules of a linear layer, a head or an embedding into this rank's parts."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from quantplug.errors import CheckpointError
from quantplug.formats.gptq import EMBEDDING
from quantplug.methods import shares
from quantplug.methods.collector import Collector
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.shares import Run, ShardId, part_indices
from quantplug.parts import Weight
from quantplug.quantizer import quantize
from quantplug.weight import QuantWeight


class LayerLoader(Collector[ShardId]):
    def __init__(
        self,
        config: QuantplugConfig,
        prefix: str,
        part_rows: list[int],
        columns: int,
        whole_columns: int,
        dtype: torch.dtype,
        vllm_loader: Callable[..., None],
        is_embedding: bool,
    ) -> None:
        """`part_rows` and `columns` are this rank's."""
        super().__init__(config, prefix, dtype, len(part_rows))
        self.part_rows, self.columns, self.whole_columns = part_rows, columns, whole_columns
        self.vllm_loader, self.is_embedding = vllm_loader, is_embedding
        self._pieces: dict[int, Weight] = {}  # by their first row
        if is_embedding and not EMBEDDING.search(config.census.checkpoint_name(prefix) or ""):
            raise CheckpointError(f"{prefix}: only token embeddings may be quantized, and they have other names")

    def finish(self, layer: Any, device: torch.device) -> list[Weight]:
        """This rank's weight, as parts that stack by rows."""
        if self.wants_dummies:
            return self._dummy_parts(device)
        self._decode_the_rest(layer, device)
        for name in self.config.unfused_names(self.prefix):
            if getattr(layer, "bias", None) is not None and self.config.census.lacks_bias(name):
                raise CheckpointError(f"{name}: the model's config calls for a bias, but the checkpoint has none")
        parts, row = [], 0
        while row in self._pieces:
            parts.append(self._pieces[row])
            row += parts[-1].shape[0]
        missing = sum(self.part_rows) - row
        if missing and parts and isinstance(layer, VocabParallelEmbedding):  # vLLM pads the vocabulary
            last = parts.pop()
            parts.append(
                last.pad_rows(missing) if isinstance(last, QuantWeight) else nn.functional.pad(last, (0, 0, 0, missing))
            )
        elif missing:
            names = ", ".join(self.config.unfused_names(self.prefix))
            raise CheckpointError(
                f"{self.prefix}: the checkpoint has no weights for its rows from {row} on (from {names})"
            )
        return parts

    def clear(self) -> None:
        super().clear()
        self._pieces = {}

    def _dummy_parts(self, device: torch.device) -> list[Weight]:
        runs = [Run(0, rows, end - rows) for rows, end in zip(self.part_rows, accumulate(self.part_rows), strict=True)]
        dummies = (self._dummy(self._module_at(run.destination), run.stop, self.whole_columns, device) for run in runs)
        return [self._cut(dummy, run, 0, device) for dummy, run in zip(dummies, runs, strict=True)]

    def _slots(self, shard_id: ShardId) -> tuple[int, ...]:
        return part_indices(shard_id, len(self.part_rows))

    def _label(self, shard_id: ShardId) -> str:
        names, (index, *others) = self.config.unfused_names(self.prefix), self._slots(shard_id)
        return names[index] if not others and len(names) == len(self.part_rows) else self.prefix

    def _module_at(self, row: int) -> str:
        return self._label(bisect_right(list(accumulate(self.part_rows)), row))

    def _place(self, layer: Any, weight: Weight, shard_id: ShardId, device: torch.device) -> None:
        if len(weight.shape) != 2 or weight.shape[1] != self.whole_columns:
            raise CheckpointError(
                f"the weight is {list(weight.shape)}, but the layer has {self.whole_columns} inputs; "
                "check that the config belongs to these weights"
            )
        runs, first_column = self._share(layer, weight.shape[0], shard_id)
        if not runs:  # this rank holds only the padding of a vocabulary
            self._pieces[0] = torch.zeros(1, self.columns, dtype=self.dtype, device=device)
        for run in runs:
            piece = self._cut(weight, run, first_column, device)
            self._pieces[run.destination] = piece.to(device, copy=True)  # a view would keep all ranks' rows

    def _cut(self, weight: Weight, run: Run, first_column: int, device: torch.device) -> Weight:
        if isinstance(weight, QuantWeight):
            rows = weight.slice_rows(run.start, run.stop).without_unused_scales()
        elif recipe := self.config.recipe_for(self._module_at(run.destination)):
            # Before the columns are cut, so that every tensor-parallel size gets the same model.
            rows = quantize(weight[run.start : run.stop].to(device), recipe)
        else:
            return weight[run.start : run.stop, first_column : first_column + self.columns]
        return rows.slice_columns(first_column, first_column + self.columns)

    def _share(self, layer: Any, rows: int, shard_id: ShardId) -> tuple[list[Run], int]:
        """This rank's rows and first column."""
        if self.columns == self.whole_columns:
            return shares.row_share(layer, self.vllm_loader, sum(self.part_rows), rows, shard_id), 0
        if rows != sum(self.part_rows):
            raise shares.misfit(rows)
        return [Run(0, rows, 0)], shares.first_column(layer, self.vllm_loader, self.columns, self.whole_columns)
