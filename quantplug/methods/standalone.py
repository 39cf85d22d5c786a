"""Lets callers outside vLLM's engine fill parameters of a checkpoint's shapes. Inactive under `vllm serve`."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats import Format, LayerSettings
from quantplug.layers.parts import Weight
from quantplug.methods.linear import QuantplugLinearMethod, weight_loader_for
from quantplug.methods.loading import drop_placeholders, placeholders, register_placeholder
from quantplug.quantizers import random_weight
from quantplug.scheme import FP8
from quantplug.weight import QuantWeight

_UNFILLED_MARK = list(b"not filled yet")


class StandaloneMixin(QuantplugLinearMethod):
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
        layer.quantplug_standalone = None
        if not self.quant_config.in_engine and not layer.quantplug_loader.is_embedding:
            self._create_standalone_weights(layer, sum(output_partition_sizes), input_size_per_partition, params_dtype)

    @abstractmethod
    def _names_to_fill(self, settings: LayerSettings) -> list[str]:
        """The tensors that have no right value to start with."""

    def _standalone_format(self, layer: Any) -> Format | None:
        """With this layer's own settings as the default. None if the layer takes whole tensors only."""
        fmt = self.quant_config.format
        settings = fmt.config.settings_for(layer.quantplug_loader.prefix) or fmt.config.default
        return type(fmt)(replace(fmt.config, default=settings, rules=()))

    def _blank_tensors(self, fmt: Format, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Tensor]:
        settings = fmt.config.default
        form = {"act_order": bool(settings.act_order), "down_columns": settings.down_columns}
        return fmt.encode(random_weight(settings.scheme, rows, columns, dtype, torch.device("cpu"), **form))

    def _decode_filled(self, layer: Any, fmt: Format, tensors: dict[str, Tensor]) -> QuantWeight:
        if unfilled := [name for name, tensor in tensors.items() if is_unfilled(tensor)]:
            raise CheckpointError(f"fill {' and '.join(unfilled)} before the first use")
        return fmt.decode(tensors)

    def _create_standalone_weights(self, layer: Any, rows: int, columns: int, dtype: torch.dtype) -> None:
        fmt, device = self._standalone_format(layer), torch.get_default_device()
        if fmt is None:
            return
        if device.type == "cpu" and torch.cuda.is_available():
            device = torch.device("cuda")
        is_vllm_layer = isinstance(layer, LinearBase | VocabParallelEmbedding)
        try:
            blanks = self._blank_tensors(fmt, rows, columns, dtype)
        except CheckpointError:
            if is_vllm_layer:
                return  # no file could hold this rank's share, but the loaders take whole tensors
            raise
        if not is_vllm_layer:  # nothing else can arrive, and a strict load_state_dict would miss the others
            drop_placeholders(layer)
        for name in self._names_to_fill(fmt.config.default):
            mark = _UNFILLED_MARK[: blanks[name].numel()]
            _markable(blanks[name]).zero_().view(-1)[: len(mark)] = torch.tensor(mark, device="cpu")
        layer.quantplug_standalone, layer.quantplug_source_dtypes = fmt, {}
        for stored in fmt.stored_tensors():
            if stored.name in blanks:
                loader = (weight_loader_for if is_vllm_layer else _in_place_loader)(layer, stored.name)
                register_placeholder(layer, stored, blanks[stored.name].to(device), loader, fmt)

    def _loaded_parts(self, layer: Any, device: torch.device) -> list[Weight]:
        if layer.quantplug_standalone is None or layer.quantplug_loader.has_received:
            return super()._loaded_parts(layer, device)
        tensors = {name: held.data for name, held in placeholders(layer).items() if held.numel()}
        with with_layer_name(layer.quantplug_loader.prefix):
            return [self._decode_filled(layer, layer.quantplug_standalone, tensors)]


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
