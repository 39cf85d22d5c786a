"""For servers that own their layers: parameters of a checkpoint's shapes, which the caller fills in place."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from quantplug.errors import CheckpointError, blaming
from quantplug.formats import Format
from quantplug.formats.config import LayerSettings
from quantplug.methods.dummy import dummy_weight
from quantplug.methods.linear import QuantplugLinearMethod, receiver
from quantplug.methods.placeholders import drop_placeholders, placeholders, register_placeholder
from quantplug.parts import Weight
from quantplug.weight import FP8, QuantWeight

_UNFILLED_MARK = list(b"not filled yet")


class FillableLinearMethod(QuantplugLinearMethod):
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
        sizes = input_size_per_partition, output_partition_sizes, input_size, output_size
        super().create_weights(layer, *sizes, params_dtype, **extra_weight_attrs)
        layer.quantplug_fillable = None
        if not self.quant_config.in_engine and not layer.quantplug_loader.is_embedding:
            self._create_fillable_weights(layer, sum(output_partition_sizes), input_size_per_partition, params_dtype)

    @abstractmethod
    def _names_to_fill(self, settings: LayerSettings) -> list[str]:
        """The tensors that have no right value to start with."""

    def _fillable_format(self, layer: Any) -> Format:
        """With this layer's own settings as the default."""
        stored_as = self.quant_config.format
        settings = stored_as.config.settings_for(layer.quantplug_loader.prefix) or stored_as.config.default
        return type(stored_as)(replace(stored_as.config, default=settings, rules=()))

    def _blank_tensors(self, stored_as: Format, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Tensor]:
        writer = type(stored_as)(replace(stored_as.config, gptqmodel_version=None))
        return writer.encode(dummy_weight(stored_as.config.default, rows, columns, dtype, torch.device("cpu")))

    def _decode_filled(self, layer: Any, stored_as: Format, tensors: dict[str, Tensor]) -> QuantWeight:
        if unfilled := [name for name, tensor in tensors.items() if is_unfilled(tensor)]:
            raise CheckpointError(f"fill {' and '.join(unfilled)} before the first use")
        return stored_as.decode(tensors)

    def _create_fillable_weights(self, layer: Any, rows: int, columns: int, dtype: torch.dtype) -> None:
        stored_as, device = self._fillable_format(layer), torch.get_default_device()
        if device.type == "cpu" and torch.cuda.is_available():
            device = torch.device("cuda")
        is_vllm_layer = isinstance(layer, LinearBase | VocabParallelEmbedding)
        try:
            blanks = self._blank_tensors(stored_as, rows, columns, dtype)
        except CheckpointError:
            if is_vllm_layer:
                return  # no file could hold this rank's share, but the loaders take whole tensors
            raise
        if not is_vllm_layer:  # nothing else can arrive, and a strict load_state_dict would miss the others
            drop_placeholders(layer)
        for name in self._names_to_fill(stored_as.config.default):
            mark = _UNFILLED_MARK[: blanks[name].numel()]
            _markable(blanks[name]).zero_().view(-1)[: len(mark)] = torch.tensor(mark, device="cpu")
        layer.quantplug_fillable, layer.quantplug_source_dtypes = stored_as, {}
        for stored in stored_as.stored_tensors():
            if stored.name in blanks:
                loader = (receiver if is_vllm_layer else _in_place_loader)(layer, stored.name)
                register_placeholder(layer, stored, blanks[stored.name].to(device), loader, stored_as)

    def _loaded_parts(self, layer: Any, device: torch.device) -> list[Weight]:
        if layer.quantplug_fillable is None or layer.quantplug_loader.has_received:
            return super()._loaded_parts(layer, device)
        tensors = {name: held.data for name, held in placeholders(layer).items() if held.numel()}
        with blaming(layer.quantplug_loader.prefix):
            return [self._decode_filled(layer, layer.quantplug_fillable, tensors)]


def is_unfilled(tensor: Tensor) -> bool:
    """A blank starts with a pattern that no real tensor has."""
    return _markable(tensor).flatten()[: len(_UNFILLED_MARK)].tolist() == _UNFILLED_MARK[: tensor.numel()]


def _markable(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


def _in_place_loader(layer: Any, name: str) -> Callable[..., None]:
    """The caller's own loader, which may cast. The dtype is noted first, as it tells the order of BitBLAS's codes."""
    own_loader = layer.quantplug_loader.vllm_loader

    def weight_loader(param: Tensor, loaded_weight: Tensor, *arguments: Any, **options: Any) -> None:
        layer.quantplug_source_dtypes[name] = loaded_weight.dtype
        own_loader(param, loaded_weight, *arguments, **options)

    return weight_loader
