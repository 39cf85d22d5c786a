"""The `LinearMethod` of every format. It serves output heads and embeddings too. loading.py tells the steps."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from quantplug.checkpoint.targets import Role
from quantplug.errors import CheckpointError
from quantplug.kernels import Spec, likely_kernel, prepare
from quantplug.layers.parts import Part, Weight, apply_parts, prepare_parts, register_tensors
from quantplug.methods.base_config import CheckpointQuantConfig
from quantplug.methods.loading import LayerLoader, Receiver, install_prepared, placeholders, start_loading
from quantplug.methods.sharding import (
    RowRange,
    ShardId,
    first_column_of_rank,
    part_indices,
    rows_of_rank,
    wrong_row_count,
)
from quantplug.module_names import EMBEDDING
from quantplug.quantizers import quantize
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)


@register_weight_loader_v2_supported_method
class QuantplugLinearMethod(LinearMethodBase):
    """Keeps its state on the layer, so one instance may serve many."""

    def __init_subclass__(cls) -> None:
        register_weight_loader_v2_supported_method(cls)  # vLLM goes by the name of the class

    def __init__(self, quant_config: CheckpointQuantConfig) -> None:
        self.quant_config = quant_config

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        """Registers a placeholder for each tensor that may come."""
        config = self.quant_config
        role = Role.LINEAR
        if isinstance(layer, VocabParallelEmbedding):
            role = Role.HEAD if isinstance(layer, ParallelLMHead) else Role.EMBEDDING
        prefix = getattr(layer, "prefix", "") or config.unnamed_layer(layer)
        loader = LinearLoader(
            config,
            prefix,
            list(output_partition_sizes),
            input_size_per_partition,
            input_size,
            params_dtype,
            extra_weight_attrs.get("weight_loader", _copy_into),
            role,
        )
        start_loading(layer, loader, weight_loader_for)

    def process_weights_after_loading(self, layer: Any) -> None:
        if waiting := placeholders(layer):
            self._prepare(layer, next(iter(waiting.values())).device)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if layer.quantplug_parts is None:
            self._prepare(layer, x.device)
        parts, loader = layer.quantplug_parts, layer.quantplug_loader
        join = tensor_model_parallel_all_gather if loader.columns < loader.whole_columns else None
        return apply_parts(layer, parts[-1:] if loader.is_head_too else parts, x, bias, join)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        if layer.quantplug_parts is None:
            self._prepare(layer, input_.device)
        return layer.quantplug_parts[0].lookup(layer, input_)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """A quantized embedding is its own head."""
        self.quant_config.summary.forget(layer.quantplug_loader.prefix)
        embed_tokens.quantplug_loader.is_head_too = True
        embed_tokens.bias = getattr(layer, "bias", None)
        return embed_tokens

    def _loaded_parts(self, layer: Any, device: torch.device) -> list[Weight]:
        return layer.quantplug_loader.collect_slices(layer, device)

    def _prepare(self, layer: Any, device: torch.device) -> None:
        loader: LinearLoader = layer.quantplug_loader
        weights, staged = [weight.to(device) for weight in self._loaded_parts(layer, device)], nn.Module()
        if loader.columns < loader.whole_columns:
            weights = list(map(_rounding_once, weights))
        parts = prepare_parts(staged, weights, loader.dtype, for_lookups=loader.is_embedding)
        if loader.is_head_too and (copy := _head_copy(staged, weights[0], parts[0], loader.dtype)):
            parts += (copy,)
        del weights
        if isinstance(layer, VocabParallelEmbedding) and not hasattr(staged, "weight"):
            # vLLM asks it for its dtype, device and width. It also compares two, to share them: NaN equals nothing.
            stand_in = torch.full((1, loader.columns), torch.nan, dtype=loader.dtype, device=device)
            staged.weight = nn.Parameter(stand_in, requires_grad=False)
        install_prepared(layer, staged, parts)


class TiedHeadMethod(UnquantizedEmbeddingMethod):
    """For a head that shares the embedding's weight. vLLM ties and loads it dense; logits come from a quantized copy.

    Models tie in several ways, and a reload may never visit the head, so the copy is made when it is next needed.
    """

    def __init__(self, quant_config: CheckpointQuantConfig, scheme: Scheme) -> None:
        super().__init__()
        self.quant_config, self._scheme = quant_config, scheme
        self._copy, self._reloads = nn.Module(), -1
        self._parts: tuple[Part, ...] = ()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._reloads != self.quant_config.reloads:
            self._quantize(layer.weight)
        return apply_parts(self._copy, self._parts, x, bias)

    @torch.inference_mode()
    def _quantize(self, dense: Tensor) -> None:
        fresh = nn.Module()
        parts = prepare_parts(fresh, [quantize(dense, self._scheme)], dense.dtype)
        if parts == self._parts:  # a drafter's captured graph may know the old addresses
            self._copy.load_state_dict(fresh.state_dict())
            if dense.is_cuda:
                torch.cuda.synchronize(dense.device)  # the kernels read weights before they wait for earlier work
        else:
            logger.info("The head shares the embedding's weight, so logits come from a copy in %s", self._scheme)
            self._copy, self._parts = fresh, parts
        self._reloads = self.quant_config.reloads


class LinearLoader(LayerLoader[ShardId]):
    """Turns the modules of a linear layer, a head or an embedding into this rank's parts."""

    def __init__(
        self,
        config: CheckpointQuantConfig,
        prefix: str,
        part_rows: list[int],
        columns: int,
        whole_columns: int,
        dtype: torch.dtype,
        vllm_loader: Callable[..., None],
        role: Role,
    ) -> None:
        """`part_rows` and `columns` are this rank's."""
        super().__init__(config, prefix, dtype, len(part_rows))
        self.part_rows, self.columns, self.whole_columns = part_rows, columns, whole_columns
        self.vllm_loader, self.role, self.is_embedding = vllm_loader, role, role is Role.EMBEDDING
        self.is_head_too = False  # an embedding then looks up in its first part, and multiplies by its last
        self._slices: dict[int, Weight] = {}  # by their first row
        if self.is_embedding and not EMBEDDING.search(config.index.checkpoint_name(prefix) or ""):
            raise CheckpointError(f"{prefix}: only token embeddings may be quantized, and they have other names")

    def collect_slices(self, layer: Any, device: torch.device) -> list[Weight]:
        """This rank's weight, as parts that stack by rows."""
        if self.wants_dummies:
            self.adopt_weight_loader(layer)
            return self._dummy_parts(device)
        self._decode_the_rest(layer, device)
        for name in self.config.unfused_names(self.prefix):
            if getattr(layer, "bias", None) is not None and self.config.index.lacks_bias(name):
                raise CheckpointError(f"{name}: the model's config calls for a bias, but the checkpoint has none")
        parts, row = [], 0
        while row in self._slices:
            parts.append(self._slices[row])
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

    def adopt_weight_loader(self, layer: Any) -> None:
        """Mamba's, for one, picks other rows than the layer's own."""
        weight: Any = placeholders(layer).get("weight")
        if weight is not None and not weight.is_meta and weight.weight_loader.__module__ != __name__:
            self.vllm_loader, weight.weight_loader = weight.weight_loader, weight_loader_for(layer, "weight")
            with weight.device:
                record_metadata_for_reloading(layer)

    def clear(self) -> None:
        super().clear()
        self._slices = {}

    def _dummy_parts(self, device: torch.device) -> list[Weight]:
        runs = [
            RowRange(0, rows, end - rows) for rows, end in zip(self.part_rows, accumulate(self.part_rows), strict=True)
        ]
        dummies = (self._dummy(self._module_at(run.destination), run.stop, self.whole_columns, device) for run in runs)
        return [self._slice(dummy, run, 0, device) for dummy, run in zip(dummies, runs, strict=True)]

    def _slots(self, shard_id: ShardId) -> tuple[int, ...]:
        return part_indices(shard_id, len(self.part_rows))

    def _module_name(self, shard_id: ShardId) -> str:
        names, (index, *others) = self.config.unfused_names(self.prefix), self._slots(shard_id)
        return names[index] if not others and len(names) == len(self.part_rows) else self.prefix

    def _module_at(self, row: int) -> str:
        return self._module_name(bisect_right(list(accumulate(self.part_rows)), row))

    def _keep_slice(self, layer: Any, weight: Weight, shard_id: ShardId, device: torch.device) -> None:
        if len(weight.shape) != 2 or weight.shape[1] != self.whole_columns:
            raise CheckpointError(
                f"the weight is {list(weight.shape)}, but the layer has {self.whole_columns} inputs; "
                "check that the config belongs to these weights"
            )
        runs, first_column = self._slices_of_rank(layer, weight.shape[0], shard_id)
        if not runs:  # this rank holds only the padding of a vocabulary
            self._slices[0] = torch.zeros(1, self.columns, dtype=self.dtype, device=device)
        for run in runs:
            own = self._slice(weight, run, first_column, device)
            self._slices[run.destination] = own.to(device, copy=True)  # a view would keep all ranks' rows

    def _slice(self, weight: Weight, run: RowRange, first_column: int, device: torch.device) -> Weight:
        if isinstance(weight, QuantWeight):
            rows: Weight = weight.slice_rows(run.start, run.stop).without_unused_scales()
        else:
            rows = weight[run.start : run.stop]
        # Before the columns are cut, so that every tensor-parallel size gets the same model.
        rows = self.config.as_asked(rows, self._module_at(run.destination), self.role, self.dtype, device)
        stop = first_column + self.columns
        return rows.slice_columns(first_column, stop) if isinstance(rows, QuantWeight) else rows[:, first_column:stop]

    def _slices_of_rank(self, layer: Any, rows: int, shard_id: ShardId) -> tuple[list[RowRange], int]:
        """This rank's rows and first column."""
        if self.columns == self.whole_columns:
            return rows_of_rank(layer, self.vllm_loader, sum(self.part_rows), rows, shard_id), 0
        if rows != sum(self.part_rows):
            raise wrong_row_count(rows)
        return [RowRange(0, rows, 0)], first_column_of_rank(layer, self.vllm_loader, self.columns, self.whole_columns)


def _rounding_once(shard: Weight) -> Weight:
    """BitNet's input is rounded under the peak of all ranks. A kernel would round it again, under this rank's."""
    if isinstance(shard, QuantWeight) and shard.scheme.int8_input:
        return replace(shard, scheme=replace(shard.scheme, activations=None))
    return shard


def _head_copy(host: nn.Module, table: Weight, for_lookups: Part, dtype: torch.dtype) -> Part | None:
    """The kernels that look up rows multiply slowly, so an embedding that is the head too is prepared twice."""
    if not isinstance(table, QuantWeight) or likely_kernel(table, dtype) == Spec.parse(for_lookups.spec or "").kernel:
        return None
    prepared = prepare(table, dtype)
    names = register_tensors(host, {f"head_{name}": tensor for name, tensor in prepared.tensors.items()})
    return replace(for_lookups, attributes=names, spec=prepared.spec.serialize())


def weight_loader_for(layer: nn.Module, name: str) -> Callable[..., None]:
    """A `weight_loader` that hands its tensor on whole."""
    receiver = Receiver(layer, name)

    def weight_loader(param: Tensor, loaded_weight: Tensor, loaded_shard_id: ShardId = None) -> None:
        receiver(param, loaded_weight, loaded_shard_id)

    return weight_loader


def _copy_into(param: Tensor, loaded_weight: Tensor) -> None:
    param.data.copy_(loaded_weight)
