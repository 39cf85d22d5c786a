"""Loads first and converts after: collects each unfused module whole, decodes it, then slices for this rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.parameter import ModelWeightParameter

from quantplug.errors import CheckpointError, blaming
from quantplug.methods.config import QuantplugConfig
from quantplug.parts import Weight
from quantplug.quantizer import quantize, random_weight
from quantplug.weight import QuantWeight

ShardId = str | int | tuple[int, ...] | None

_QKV = {"q": 0, "k": 1, "v": 2}


@dataclass(frozen=True)
class Run:
    """Consecutive rows of a checkpoint module, and where they start in this rank's layer."""

    start: int
    stop: int
    destination: int


@dataclass
class LayerLoader:
    config: QuantplugConfig
    prefix: str
    part_rows: list[int]  # on this rank
    columns: int  # on this rank
    whole_columns: int
    dtype: torch.dtype
    vllm_loader: Callable[..., None]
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

    def dummy_parts(self, device: torch.device) -> list[Weight]:
        names = self.config.unfused_names(self.prefix)
        parts: list[Weight] = []
        order = torch.randperm(self.whole_columns, device=device)
        for index, rows in enumerate(self.part_rows):
            settings = self.config.format.config.settings_for(names[min(index, len(names) - 1)])
            if settings is None:
                parts.append(torch.randn(rows, self.columns, dtype=self.dtype, device=device) / self.columns**0.5)
                continue
            weight = random_weight(settings.scheme, rows, self.whole_columns, self.dtype, device)
            if settings.act_order:
                weight = replace(weight, column_group=weight.column_groups()[order])
            parts.append(weight.slice_columns(0, self.columns))
        return parts

    def _decode(self, layer: Any, shard_id: ShardId, device: torch.device) -> None:
        tensors = {name: tensor.to(device) for name, tensor in self._waiting.pop(shard_id).items()}
        with blaming(self._label(shard_id)):
            module = self.config.census.checkpoint_name(self._label(shard_id))
            weight = self.config.format_for(tensors).decode(tensors, module)
            self._place(layer, weight, shard_id, device)

    def _label(self, shard_id: ShardId) -> str:
        names, index = self.config.unfused_names(self.prefix), _QKV.get(str(shard_id), shard_id)
        return names[index] if isinstance(index, int) and len(names) == len(self.part_rows) else self.prefix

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
            rows = weight.slice_rows(run.start, run.stop)
        elif self.config.recipe is not None:
            # Before the columns are cut, so that every tensor-parallel size gets the same model.
            rows = quantize(weight[run.start : run.stop].to(device), self.config.recipe)
        else:
            return weight[run.start : run.stop, first_column : first_column + self.columns]
        return rows.slice_columns(first_column, first_column + self.columns)

    def _share(self, layer: Any, rows: int, shard_id: ShardId) -> tuple[list[Run], int]:
        """This rank's rows and first column. Numbers go through vLLM's own loader, which knows the heads."""
        own_rows = sum(self.part_rows)
        if self.columns != self.whole_columns:
            runs = [Run(0, own_rows, 0)]
            first_column = int(self._probe(layer, (1, self.columns), (1, self.whole_columns), shard_id)[0])
        else:
            runs, first_column = list(_runs(self._probe(layer, (own_rows, 1), (rows, 1), shard_id))), 0
        sees_all_rows = self.columns != self.whole_columns or layer.tp_size == 1
        if sees_all_rows and sum(run.stop - run.start for run in runs) != rows:
            raise CheckpointError(f"the weight has {rows} rows, which do not fit the layer")
        return runs, first_column

    def _probe(self, layer: Any, own_shape: tuple[int, int], whole_shape: tuple[int, int], shard_id: ShardId) -> Tensor:
        """The index that each of this rank's positions has in the whole, or -1."""
        own = torch.zeros(own_shape, dtype=torch.int32, device="cpu")
        probe = ModelWeightParameter(data=own, input_dim=1, output_dim=0, weight_loader=self.vllm_loader)
        probe.tp_rank, probe.tp_size = getattr(layer, "tp_rank", probe.tp_rank), layer.tp_size
        numbers = torch.arange(1, max(whole_shape) + 1, dtype=torch.int32, device="cpu").view(whole_shape)
        try:
            self.vllm_loader(probe, numbers, *(() if shard_id is None else (shard_id,)))
        except (AssertionError, RuntimeError, IndexError) as error:
            raise CheckpointError(f"the weight has {max(whole_shape)} rows, which do not fit the layer") from error
        return own.flatten() - 1


def _runs(sources: Tensor) -> Iterator[Run]:
    offsets = torch.where(sources < 0, len(sources), torch.arange(len(sources), device="cpu") - sources)
    destination = 0
    for count in offsets.unique_consecutive(return_counts=True)[1].tolist():
        if (start := int(sources[destination])) >= 0:
            yield Run(start, start + count, destination)
        destination += count
