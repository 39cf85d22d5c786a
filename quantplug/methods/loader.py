"""Loads first and converts after: collects each unfused module whole, decodes it, then slices for this rank."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from quantplug.errors import CheckpointError, blaming
from quantplug.formats.gptq import EMBEDDING
from quantplug.methods import shares
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.dummy import dummy_weight
from quantplug.methods.shares import Run, ShardId, part_indices
from quantplug.parts import Weight
from quantplug.quantizer import quantize
from quantplug.weight import QuantWeight


@dataclass
class LayerLoader:
    config: QuantplugConfig
    prefix: str
    part_rows: list[int]  # on this rank
    columns: int  # on this rank
    whole_columns: int
    dtype: torch.dtype
    vllm_loader: Callable[..., None]
    is_embedding: bool
    _announced: dict[int, set[str]] = field(default_factory=dict)  # by part
    _waiting: dict[ShardId, dict[str, Tensor]] = field(default_factory=dict)
    _pieces: dict[int, Weight] = field(default_factory=dict)  # by their first row

    @property
    def has_received(self) -> bool:
        return bool(self._waiting or self._pieces)

    def receive(self, layer: Any, name: str, tensor: Tensor, shard_id: ShardId, device: torch.device) -> None:
        if name == "weight":
            with blaming(self._label(shard_id)):
                self._place(layer, tensor, shard_id, device)
            return
        tensors = self._waiting.setdefault(shard_id, {})
        tensors[name] = tensor.detach().to("cpu", copy=True)  # some loaders reuse their buffers
        if self.config.format.is_complete(tensors):
            self._decode(layer, shard_id, device)

    def finish(self, layer: Any, device: torch.device) -> list[Weight]:
        """This rank's weight, as parts that stack by rows."""
        for shard_id in list(self._waiting):
            self._decode(layer, shard_id, device)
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
        self._waiting, self._pieces = {}, {}

    def completes_layer(self, name: str, shard_id: ShardId, is_first: bool) -> bool:
        """Notes a tensor that is yet to be received. True, once, when all the layer's tensors have been noted."""
        if is_first:
            self._announced = {}
        was_complete = self._all_announced()
        for part in part_indices(shard_id, len(self.part_rows)):
            self._announced.setdefault(part, set()).add(name)
        return self._all_announced() and not was_complete

    def dummy_parts(self, device: torch.device) -> list[Weight]:
        """In the form that real weights would take, so that those can be loaded over them."""
        names, recipe = self.config.unfused_names(self.prefix), self.config.recipe
        parts: list[Weight] = []
        for index, rows in enumerate(self.part_rows):
            settings = self.config.format.config.settings_for(names[min(index, len(names) - 1)])
            weight: Weight
            if settings is None or recipe is not None:
                weight = torch.randn(rows, self.whole_columns, dtype=self.dtype, device=device) / self.columns**0.5
            else:
                scale_dtype = self.dtype if settings.float_zeros else torch.float16
                weight = dummy_weight(settings, rows, self.whole_columns, scale_dtype, device)
            parts.append(self._cut(weight, Run(0, rows, sum(self.part_rows[:index])), 0, device))
        return parts

    def _all_announced(self) -> bool:
        parts = (self._announced.get(part, set()) for part in range(len(self.part_rows)))
        return all("weight" in names or self.config.format.is_complete(names) for names in parts)

    def _decode(self, layer: Any, shard_id: ShardId, device: torch.device) -> None:
        tensors = {name: tensor.to(device) for name, tensor in self._waiting.pop(shard_id).items()}
        with blaming(self._label(shard_id)):
            module = self.config.census.checkpoint_name(self._label(shard_id))
            weight = self.config.format_for(tensors).decode(tensors, module)
            if self.is_embedding and not EMBEDDING.search(module or ""):
                raise CheckpointError("only token embeddings may be quantized, and this is not a name that they have")
            self._place(layer, weight, shard_id, device)

    def _label(self, shard_id: ShardId) -> str:
        names, (index, *others) = self.config.unfused_names(self.prefix), part_indices(shard_id, len(self.part_rows))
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
