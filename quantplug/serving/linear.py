"""The `LinearMethod` of every format. It serves output heads and embeddings too. layer.py tells the steps."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from quantplug.checkpoint.targets import Role
from quantplug.errors import CheckpointError
from quantplug.kernels import Spec, likely_kernel, prepare
from quantplug.layers.parts import Part, Weight, apply_parts, prepare_parts, register_tensors
from quantplug.module_names import EMBEDDING
from quantplug.serving.fusion.modules import note_consumer, pending_matmul
from quantplug.serving.layer import LayerLoader
from quantplug.serving.sharding import (
    RowRange,
    ShardId,
    first_column_of_rank,
    rows_of_rank,
    shard_indices,
    wrong_row_count,
)
from quantplug.serving.state import state_for
from quantplug.weight import QuantWeight


@register_weight_loader_v2_supported_method
class QuantplugLinearMethod(LinearMethodBase):
    """Creates and calls a quantized linear layer. It keeps no state of a layer, so one instance may serve many."""

    def __init_subclass__(cls) -> None:
        register_weight_loader_v2_supported_method(cls)  # vLLM goes by the name of the class

    def __init__(self, quant_config: Any) -> None:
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
        """Give the layer a `LinearLoader`, and an empty `weight` whose `weight_loader` leads there."""
        layer.quantplug = LinearLoader(
            layer,
            self,
            shard_rows=list(output_partition_sizes),
            columns=input_size_per_partition,
            whole_columns=input_size,
            dtype=params_dtype,
            vllm_loader=extra_weight_attrs.get("weight_loader", _copy_into),
        )

    def prepare_parts(
        self, staged: nn.Module, weights: Sequence[Weight], dtype: torch.dtype, for_lookups: bool
    ) -> tuple[Part, ...]:
        """Prepare a layer's weights for their kernels. A subclass may wrap this in settings of its own."""
        return prepare_parts(staged, weights, dtype, for_lookups=for_lookups)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`."""
        loader: LinearLoader = layer.quantplug
        if not loader.parts:
            raise CheckpointError(f"{loader.name}: the layer is called, but no weights were loaded into it")
        if not torch.compiler.is_compiling():
            note_consumer(loader, x)
            if pending := pending_matmul(loader, x):
                return pending(bias)
        parts = loader.parts[-1:] if loader.is_head_too else loader.parts
        all_gather = tensor_model_parallel_all_gather if loader.columns < loader.whole_columns else None
        return apply_parts(layer, parts, x, bias, all_gather)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        """Return the rows of an embedding for these token ids."""
        return layer.quantplug.parts[0].lookup(layer, input_)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """Return the embedding itself as the head, in place of `layer`: a packed weight cannot be shared."""
        if hasattr(embed_tokens, "quantplug"):
            embed_tokens.quantplug.is_head_too = True
        embed_tokens.bias = getattr(layer, "bias", None)
        return embed_tokens


class LinearLoader(LayerLoader[ShardId]):
    """Turns the modules of a linear layer, a head or an embedding into this rank's parts.

    `shard_rows` has this rank's rows of each module, such as q, k and v, and `columns` its columns. Shards that are
    alike become one of the `parts`. `_slices` is keyed by each slice's first row in the layer.
    """

    def __init__(
        self,
        layer: Any,
        method: QuantplugLinearMethod,
        shard_rows: list[int],
        columns: int,
        whole_columns: int,
        dtype: torch.dtype,
        vllm_loader: Callable[..., None],
    ) -> None:
        state = state_for(method.quant_config)
        super().__init__(layer, state, state.layer_name(layer, getattr(layer, "prefix", "")), dtype)
        self.shard_rows = shard_rows
        self.columns = columns
        self.whole_columns = whole_columns
        self.vllm_loader = vllm_loader  # the layer's own. It is asked which rows and columns are this rank's
        self.role = _role_of(layer)
        self.is_head_too = False  # an embedding then looks up in its first part, and multiplies by its last
        self._method = method
        self._module_names = state.unfused_names(self.name, method.quant_config.packed_modules_mapping)
        if self.role is Role.EMBEDDING and not EMBEDDING.search(state.index.checkpoint_name(self.name) or ""):
            raise CheckpointError(f"{self.name}: only token embeddings may be quantized, and they have other names")
        placeholder = self.add_placeholder("weight", self.weight_loader)
        placeholder.output_dim = 0  # as on a dense weight. Falcon's class reorders the rows only if it finds this
        placeholder.input_dim = 1

    def weight_loader(self, param: Tensor, loaded_weight: Tensor, loaded_shard_id: ShardId = None) -> None:
        """Take a whole module's weight from the model's `load_weights`."""
        self.receive(loaded_weight, loaded_shard_id)

    def after_model_is_built(self) -> None:
        """Restore our `weight_loader` if the model's class replaced it, and keep the class's one for sharding.

        Mamba's class does so, and picks other rows than the layer's own loader would.
        """
        super().after_model_is_built()
        placeholder: Any = self.placeholders["weight"]
        if placeholder.weight_loader != self.weight_loader:
            self.vllm_loader = placeholder.weight_loader
            placeholder.weight_loader = self.weight_loader

    def set_own_weight(self, weight: Weight) -> None:
        """Take a weight that is already cut to this rank as the whole of the layer."""
        self._slices = {0: weight}

    def module_name(self, shard: ShardId) -> str:
        indices = shard_indices(shard, len(self.shard_rows))
        is_one_module = len(indices) == 1 and len(self._module_names) == len(self.shard_rows)
        return self._module_names[indices[0]] if is_one_module else self.name

    def fill_with_dummies(self) -> None:
        first_row = 0
        for rows in self.shard_rows:
            dummy = self._dummy(self._module_at(first_row), rows, self.whole_columns)
            self._slices[first_row] = self._slice(dummy, RowRange(0, rows, first_row), first_column=0)
            first_row += rows
        self.prepare()

    def _keep_slice(self, weight: Weight, shard: ShardId) -> None:
        if len(weight.shape) != 2 or weight.shape[1] != self.whole_columns:
            raise CheckpointError(
                f"the weight is {list(weight.shape)}, but the layer has {self.whole_columns} inputs; "
                "check that the config belongs to these weights"
            )
        ranges, first_column = self._ranges_of_rank(weight.shape[0], shard)
        if not ranges and self.role is not Role.LINEAR:  # this rank holds only the padding of the vocabulary
            self._slices[0] = torch.zeros(1, self.columns, dtype=self.dtype, device=self.device)
        for rows in ranges:
            own = self._slice(weight, rows, first_column)
            self._slices[rows.destination] = own.to(self.device, copy=True)  # a view would keep all ranks' rows

    def _missing(self) -> str | None:
        filled = sum(weight.shape[0] for weight in self._leading_slices())
        is_padded_vocabulary = filled > 0 and self.role is not Role.LINEAR
        if filled == sum(self.shard_rows) or is_padded_vocabulary:
            return None
        names = ", ".join(self._module_names)
        return f"{self.name}: the checkpoint has no weights for its rows from {filled} on (from {names})"

    def _prepare_parts(self, staged: nn.Module) -> tuple[Part, ...]:
        weights = [weight.to(self.device) for weight in self._leading_slices()]
        padding = sum(self.shard_rows) - sum(weight.shape[0] for weight in weights)
        if padding:
            weights[-1] = _pad_rows(weights[-1], padding)
        if self.columns < self.whole_columns:
            weights = [_without_second_rounding(weight) for weight in weights]
        parts = self._method.prepare_parts(staged, weights, self.dtype, for_lookups=self.role is Role.EMBEDDING)
        if self.is_head_too:
            parts += _prepare_as_head(staged, weights[0], parts[0], self.dtype)
        if self.role is not Role.LINEAR and not hasattr(staged, "weight"):
            # vLLM asks `weight` for its dtype, device and width. It also compares a drafter's with the target's, to
            # share them if they are equal. NaN equals nothing.
            stand_in = torch.full((1, self.columns), torch.nan, dtype=self.dtype, device=self.device)
            register_tensors(staged, {"weight": stand_in})
        return parts

    def _leading_slices(self) -> list[Weight]:
        """Return the slices in order, from the layer's first row up to the first row that has not arrived."""
        slices = []
        row = 0
        while row in self._slices:
            slices.append(self._slices[row])
            row += slices[-1].shape[0]
        return slices

    def _module_at(self, row: int) -> str:
        """Return the name of the checkpoint's module that holds one of the layer's rows."""
        return self.module_name(bisect_right(list(accumulate(self.shard_rows)), row))

    def _ranges_of_rank(self, rows: int, shard: ShardId) -> tuple[list[RowRange], int]:
        """Return this rank's rows of a module that has `rows` in all, and its first column. Refuse a wrong count."""
        if self.columns == self.whole_columns:
            return rows_of_rank(self.layer, self.vllm_loader, sum(self.shard_rows), rows, shard), 0
        if rows != sum(self.shard_rows):
            raise wrong_row_count(rows)
        first_column = first_column_of_rank(self.layer, self.vllm_loader, self.columns, self.whole_columns)
        return [RowRange(0, rows, 0)], first_column

    def _slice(self, weight: Weight, rows: RowRange, first_column: int) -> Weight:
        """Cut this rank's rows and columns out of a whole module's weight, and apply the options."""
        if isinstance(weight, QuantWeight):
            own: Weight = weight.slice_rows(rows.start, rows.stop).without_unused_scales()
        else:
            own = weight[rows.start : rows.stop]
        # Before the columns are cut, so that every tensor-parallel size gets the same model.
        own = self.state.apply_options(own, self._module_at(rows.destination), self.role, self.dtype, self.device)
        stop = first_column + self.columns
        return own.slice_columns(first_column, stop) if isinstance(own, QuantWeight) else own[:, first_column:stop]


def _role_of(layer: nn.Module) -> Role:
    if isinstance(layer, ParallelLMHead):
        return Role.HEAD
    return Role.EMBEDDING if isinstance(layer, VocabParallelEmbedding) else Role.LINEAR


def _pad_rows(weight: Weight, count: int) -> Weight:
    """Append `count` rows of zeros."""
    return weight.pad_rows(count) if isinstance(weight, QuantWeight) else nn.functional.pad(weight, (0, 0, 0, count))


def _without_second_rounding(weight: Weight) -> Weight:
    """Forbid int8 activations to a BitNet weight whose columns are split among ranks.

    Its input is rounded under the peak of all ranks. A kernel would round it again, under this rank's peak.
    """
    if isinstance(weight, QuantWeight) and weight.scheme.int8_input:
        return replace(weight, scheme=replace(weight.scheme, activations=None))
    return weight


def _prepare_as_head(staged: nn.Module, table: Weight, lookup_part: Part, dtype: torch.dtype) -> tuple[Part, ...]:
    """Prepare an embedding a second time, for its use as the head: the kernels that look up rows multiply slowly.

    Returns no part if the same kernel would serve both uses.
    """
    if not isinstance(table, QuantWeight) or likely_kernel(table, dtype) == Spec.parse(lookup_part.spec or "").kernel:
        return ()
    prepared = prepare(table, dtype)
    names = register_tensors(staged, {f"head_{name}": tensor for name, tensor in prepared.tensors.items()})
    return (replace(lookup_part, attributes=names, spec=prepared.spec.serialize()),)


def _copy_into(param: Tensor, loaded_weight: Tensor) -> None:
    param.data.copy_(loaded_weight)
