"""Lets callers outside vLLM's engine fill a layer with a checkpoint's own tensors. An engine uses none of this."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from quantplug.checkpoint.targets import Role
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats import Format, LayerSettings, StoredTensor
from quantplug.quantizers import random_weight
from quantplug.scheme import FP8
from quantplug.serving.config import QuantplugConfig
from quantplug.serving.linear import LinearLoader, QuantplugLinearMethod
from quantplug.serving.sharding import ShardId
from quantplug.weight import QuantWeight

_UNFILLED_MARK = list(b"not filled yet")


class StandaloneConfig(QuantplugConfig):
    """A config whose constructor takes one scheme's settings. The properties give them back."""

    format: Format  # outside an engine

    @property
    def weight_bits(self) -> int:
        return self.format.config.default.scheme.bits

    @property
    def group_size(self) -> int:
        return self.format.config.default.scheme.group_size or -1

    @property
    def desc_act(self) -> bool:
        return bool(self.format.config.default.act_order) and self.group_size > 0

    @property
    def is_sym(self) -> bool:
        return self.format.config.default.declares_symmetry

    @property
    def lm_head_quantized(self) -> bool:
        return self.format.config.quantized_head


class StandaloneLinearMethod(QuantplugLinearMethod):
    """Outside an engine, it gives a layer a parameter for each of the format's tensors.

    On vLLM's own layers, their `weight_loader`s take whole tensors. On any layer they may be filled in place.
    """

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
        """Create the layer's parameters, with a checkpoint's shapes if this is no engine."""
        sizes = input_size_per_partition, output_partition_sizes, input_size, output_size
        super().create_weights(layer, *sizes, params_dtype, **extra_weight_attrs)
        loader: LinearLoader = layer.quantplug
        if loader.state.in_engine:
            return
        inputs = layer.quantplug_inputs = LayerInputs(loader, self.quant_config.format)
        is_vllm_layer = isinstance(layer, LinearBase | VocabParallelEmbedding)
        if is_vllm_layer:
            inputs.accept_whole_tensors()
        fmt = None if loader.role is Role.EMBEDDING else self._format_to_fill(loader.name)
        if fmt is None:
            return
        try:
            blanks = self._blank_tensors(fmt, sum(output_partition_sizes), input_size_per_partition, params_dtype)
        except CheckpointError:
            if is_vllm_layer:
                return  # no file could hold this rank's share, but the loaders take whole tensors
            raise
        for name in self._names_to_fill(fmt.config.default):
            _mark_unfilled(blanks[name])
        inputs.add_blanks(fmt, blanks, takes_whole_tensors=is_vllm_layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Repack the filled parameters for a kernel, on the device where they are."""
        loader: LinearLoader = layer.quantplug
        if not loader.parts and not loader.state.in_engine:
            first_name = next(iter(loader.placeholders))
            self._prepare(layer, getattr(layer, first_name).device)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`. The first call repacks the layer, on the device of `x`, if need be."""
        if not layer.quantplug.parts and not layer.quantplug.state.in_engine:
            self._prepare(layer, x.device)
        return super().apply(layer, x, bias)

    @abstractmethod
    def _names_to_fill(self, settings: LayerSettings) -> list[str]:
        """Return the names of the tensors that the caller must fill. The others start with their right values."""

    def _format_to_fill(self, module: str) -> Format | None:
        """Return the format of a layer that is filled in place, or None if the layer takes whole tensors only."""
        fmt = self.quant_config.format
        settings = fmt.config.settings_for(module) or fmt.config.default
        return type(fmt)(replace(fmt.config, default=settings, rules=()))

    def _blank_tensors(self, fmt: Format, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return tensors of the shapes and dtypes that a checkpoint has for such a layer."""
        settings = fmt.config.default
        grouping = {"act_order": bool(settings.act_order), "down_columns": settings.down_columns}
        return fmt.encode(random_weight(settings.scheme, rows, columns, dtype, torch.device("cpu"), **grouping))

    def _decode_filled(self, inputs: "LayerInputs", fmt: Format, tensors: dict[str, Tensor]) -> QuantWeight:
        """Decode the parameters that were filled in place, and refuse any that was forgotten."""
        if unfilled := [name for name, tensor in tensors.items() if is_unfilled(tensor)]:
            raise CheckpointError(f"fill {' and '.join(unfilled)} before the first use")
        return fmt.decode(tensors)

    def _prepare(self, layer: Any, device: torch.device) -> None:
        """Replace the parameters that the caller has filled by a kernel's own."""
        loader: LinearLoader = layer.quantplug
        inputs: LayerInputs = layer.quantplug_inputs
        loader.device = device
        if inputs.has_whole_tensors or inputs.filled_format is None:
            inputs.decode_waiting()
        else:
            filled = {name: getattr(layer, name).data for name in inputs.blank_names}
            with with_layer_name(loader.name):
                loader.set_own_weight(self._decode_filled(inputs, inputs.filled_format, filled))
        loader.prepare()
        loader.show_prepared()
        loader.placeholders.clear()  # they hold the caller's copy of the weights


class LayerInputs:
    """The parameters through which a caller fills one layer, and what has come through their `weight_loader`s."""

    def __init__(self, loader: LinearLoader, fmt: Format) -> None:
        self.has_whole_tensors = False  # whether any has arrived
        self.filled_format: Format | None = None  # of the parameters that may be filled in place, if there are any
        self.blank_names: list[str] = []
        self.source_dtypes: dict[str, torch.dtype] = {}  # of the tensors that were loaded in place, before any cast
        self._loader = loader
        self._format = fmt
        self._waiting: dict[ShardId, dict[str, Tensor]] = {}

    def accept_whole_tensors(self) -> None:
        """Give the layer an empty parameter for each of the format's tensors, and one for a dense weight."""
        dense = StoredTensor("weight", self._loader.dtype, output_axis=0)
        for stored in (dense, *self._format.stored_tensors()):
            if "." not in stored.name:  # which no parameter's name may have
                self._add(stored, torch.empty(0, dtype=stored.usual_dtype), self._receive_whole)

    def add_blanks(self, fmt: Format, blanks: dict[str, Tensor], takes_whole_tensors: bool) -> None:
        """Give the layer parameters that may be filled in place. They are on the GPU if there is one."""
        device = torch.get_default_device()
        if device.type == "cpu" and torch.cuda.is_available():
            device = torch.device("cuda")
        if not takes_whole_tensors:  # a strict `load_state_dict` would miss it
            del self._loader.layer.weight
            self._loader.placeholders.clear()
        receive = self._receive_whole if takes_whole_tensors else self._load_in_place
        for stored in fmt.stored_tensors():
            if stored.name in blanks:
                self._add(stored, blanks[stored.name].to(device), receive)
                self.blank_names.append(stored.name)
        self.filled_format = fmt

    def decode_waiting(self) -> None:
        """Decode the modules that still wait. Some formats have tensors that may be absent."""
        for shard in list(self._waiting):
            self._decode(shard)

    def _add(self, stored: StoredTensor, data: Tensor, receive: Callable[..., None]) -> None:
        """Register a parameter whose `weight_loader` calls `receive` with the tensor's name first."""
        parameter = self._loader.add_placeholder(stored.name, partial(receive, stored.name), data)
        if stored.output_axis is not None:  # a caller's own loader may slice by these
            parameter.output_dim = stored.output_axis
            parameter.input_dim = 1 - stored.output_axis

    def _receive_whole(self, name: str, param: Tensor, loaded_weight: Tensor, loaded_shard_id: ShardId = None) -> None:
        """Keep one of a whole module's tensors, and pass the module on once it is complete."""
        self._refuse_if_prepared()
        self.has_whole_tensors = True
        self._loader.device = param.device
        if self._format.is_dense(name, loaded_weight.dtype):
            self._loader.receive(loaded_weight, loaded_shard_id)
            return
        tensors = self._waiting.setdefault(loaded_shard_id, {})
        tensors[name] = loaded_weight.detach().to("cpu", copy=True)  # some callers reuse their buffers
        if self._format.is_complete(tensors):
            self._decode(loaded_shard_id)

    def _load_in_place(self, name: str, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the caller's own loader, which may cast. The dtype is noted first: it tells BitBLAS's order of codes."""
        self._refuse_if_prepared()
        self.source_dtypes[name] = loaded_weight.dtype
        self._loader.vllm_loader(param, loaded_weight, *args, **kwargs)

    def _decode(self, shard: ShardId) -> None:
        """Decode a module's whole tensors, and give the weight to the layer's loader."""
        tensors = {name: tensor.to(self._loader.device) for name, tensor in self._waiting.pop(shard).items()}
        module = self._loader.module_name(shard)
        with with_layer_name(module):
            weight = self._format.decode(tensors, module)
        self._loader.receive(weight, shard)

    def _refuse_if_prepared(self) -> None:
        if self._loader.parts:
            raise RuntimeError(f"{self._loader.name} is already repacked for its kernel, and cannot be filled again")


def is_unfilled(tensor: Tensor) -> bool:
    """Return whether a parameter still starts with the pattern that it was created with, which no real tensor has."""
    return _writable_view(tensor).flatten()[: len(_UNFILLED_MARK)].tolist() == _UNFILLED_MARK[: tensor.numel()]


def _mark_unfilled(tensor: Tensor) -> None:
    """Overwrite a tensor with zeros that start with the pattern of `is_unfilled`."""
    mark = _UNFILLED_MARK[: tensor.numel()]
    _writable_view(tensor).zero_().view(-1)[: len(mark)] = torch.tensor(mark, device="cpu")


def _writable_view(tensor: Tensor) -> Tensor:
    """Return a view whose dtype holds the pattern exactly. FP8 would round it."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor
