"""The part of a `LinearMethod` that all schemes share."""

import hashlib
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method

from quantplug.formats import StoredTensor
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.loader import LayerLoader, ShardId
from quantplug.parts import Weight, apply_parts, install_parts


class QuantplugLinearMethod(LinearMethodBase):
    """Keeps its state on the layer, so one instance may serve many."""

    def __init_subclass__(cls) -> None:
        register_weight_loader_v2_supported_method(cls)  # vLLM goes by the name of the class

    def __init__(self, quant_config: QuantplugConfig) -> None:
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
        """Registers an empty parameter for each tensor that may come. Its loader hands the tensor on whole."""
        layer.quantplug_loader = LayerLoader(
            self.quant_config,
            getattr(layer, "prefix", "") or type(layer).__name__,
            list(output_partition_sizes),
            input_size_per_partition,
            input_size,
            params_dtype,
            extra_weight_attrs.get("weight_loader", copy_into),
        )
        layer.quantplug_parts = None
        for stored in (*self.quant_config.format.stored_tensors(), StoredTensor("weight", params_dtype, 0)):
            self._register(layer, stored, torch.empty(0, dtype=stored.usual_dtype), receiver(layer, stored.name))

    def _register(self, layer: Any, stored: StoredTensor, data: Tensor, weight_loader: Callable[..., None]) -> None:
        parameter: Any = nn.Parameter(data, requires_grad=False)
        parameter.weight_loader, parameter.quantplug_placeholder = weight_loader, True
        # Some models reorder a tensor's rows before they load it, and go by these.
        if stored.output_axis is not None:
            parameter.output_dim, parameter.input_dim = stored.output_axis, 1 - stored.output_axis
        if stored.packed_axis is not None:
            word_bits = 8 * stored.usual_dtype.itemsize
            parameter.packed_dim = stored.packed_axis
            parameter.packed_factor = Fraction(word_bits, self.quant_config.format.config.default.bits)
        layer.register_parameter(stored.name, parameter)

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.quantplug_parts is None:
            self._prepare(layer, layer.qweight.device)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if layer.quantplug_parts is None:
            self._prepare(layer, x.device)
        return apply_parts(layer, layer.quantplug_parts, x, bias)

    def _loaded_parts(self, layer: Any, device: torch.device) -> list[Weight]:
        loader: LayerLoader = layer.quantplug_loader
        engine = get_current_vllm_config_or_none()
        if engine and engine.load_config.load_format == "dummy" and not loader.has_received:
            return loader.dummy_parts(device)
        return loader.finish(layer, device)

    def _prepare(self, layer: Any, device: torch.device) -> None:
        weights = [weight.to(device) for weight in self._loaded_parts(layer, device)]
        staged = nn.Module()  # so that a failure leaves the layer as it was
        parts = install_parts(staged, weights, layer.quantplug_loader.dtype)
        drop_placeholders(layer)
        for name, parameter in staged.named_parameters():
            parameter.weight_loader = _refuse_reload  # type: ignore[attr-defined]
            layer.register_parameter(name, parameter)
        layer.quantplug_parts, layer.quantplug_loader = parts, None
        _add_to_compile_cache_key(repr((parts, [parameter.shape for parameter in staged.parameters()])))


def receiver(layer: Any, name: str) -> Callable[..., None]:
    def weight_loader(param: Tensor, loaded_weight: Tensor, loaded_shard_id: ShardId = None) -> None:
        if layer.quantplug_loader is None:
            _refuse_reload()
        layer.quantplug_loader.receive(layer, name, loaded_weight, loaded_shard_id, param.device)

    return weight_loader


def drop_placeholders(layer: nn.Module) -> None:
    for name, parameter in list(layer.named_parameters(recurse=False)):
        if hasattr(parameter, "quantplug_placeholder"):
            delattr(layer, name)


def copy_into(param: Tensor, loaded_weight: Tensor) -> None:
    param.data.copy_(loaded_weight)


def _refuse_reload(*_: Any, **__: Any) -> None:
    raise NotImplementedError("quantplug cannot load new weights into a layer that is already prepared")


def _add_to_compile_cache_key(description: str) -> None:
    """A compiled graph has each layer's scheme and kernel built in, and vLLM's own key knows of neither."""
    engine = get_current_vllm_config_or_none()
    if engine and isinstance(extra := engine.additional_config, dict):
        extra["quantplug"] = hashlib.sha256((extra.get("quantplug", "") + description).encode()).hexdigest()
