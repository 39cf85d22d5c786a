"""The base of our configs. It tracks the checkpoint's format and its quantized modules, for the layers' loaders."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors import SafetensorError
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from quantplug import formats, kernels, settings
from quantplug.checkpoint.config import parse_json, pop_quantization_config, with_side_file
from quantplug.checkpoint.index import CheckpointIndex
from quantplug.checkpoint.reader import DTYPES, Checkpoint, shard_paths
from quantplug.checkpoint.targets import Role
from quantplug.errors import CheckpointError
from quantplug.layers.parts import Weight
from quantplug.logs import log_once, warn_once
from quantplug.methods.options import Options
from quantplug.methods.summary import Summary
from quantplug.quantizers import Recipe, quantize
from quantplug.scheme import Scheme, ZeroPoint
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)


class CheckpointQuantConfig(QuantizationConfig):
    formats_served: ClassVar[tuple[type[formats.Format], ...]] = (formats.Format,)

    def __init__(self, stored_config: Mapping[str, Any]) -> None:
        super().__init__()
        self.index, self.summary = CheckpointIndex(), Summary()
        self.in_engine, self.options = False, Options()
        self.reloads = 0  # grows whenever a layer begins one
        self.source: str | None = None  # the checkpoint that `format` and `index` describe
        self._read_config(stored_config)
        scheme = self.format.config.default.scheme
        # What a dense weight is quantized to as it loads. None leaves it dense.
        self.recipe: Scheme | None = scheme if scheme.symmetric else replace(scheme, zero_point=ZeroPoint.FLOAT)

    def _read_config(self, stored_config: Mapping[str, Any]) -> None:
        self.format = formats.format_of(stored_config)
        config, default = self.format.config, self.format.config.default
        if not isinstance(self.format, self.formats_served):
            raise CheckpointError(f"{self.get_name()} does not serve {config.layout} checkpoints; quantplug serves all")
        self.stored_config = dict(stored_config)
        self.weight_bits, self.group_size = default.scheme.bits, default.scheme.group_size or -1
        self.desc_act = bool(default.act_order and default.scheme.group_size)
        self.is_sym, self.lm_head_quantized = default.declares_symmetry, config.quantized_head
        self.kv_cache_scheme = {"strategy": "tensor"} if config.fp8_cache else None  # vLLM's attention asks for it

    def check_dense_model(self, model_name: str) -> None:
        """Raises if this method cannot quantize a model as it loads."""

    def recipe_for(self, module: str) -> Scheme | None:
        """For a dense weight."""
        return self.recipe and (self.options.recipe or self.recipe) if self.format.scheme_for(module) else None

    def as_asked(self, weight: Weight, module: str, role: Role, dtype: torch.dtype, device: torch.device) -> Weight:
        """The weight as it is to be served: quantized if it is dense, and with what the options change."""
        if not isinstance(weight, QuantWeight):
            recipe = (role is Role.HEAD and self.options.head) or self.recipe_for(module)
            if recipe:
                weight = quantize(
                    weight.to(device), recipe if role is Role.LINEAR else Recipe(recipe).for_vocabulary().scheme
                )
        elif role is Role.LINEAR and (recipe := self.options.recipe):
            if replace(weight.scheme, activations=recipe.activations) == recipe:
                weight = replace(weight, scheme=recipe)
            else:
                warn_once(logger, f"Quantizing {weight.scheme} layers again, to {recipe}: the two errors add up")
                weight = quantize(weight.to(device).dequantize(dtype), recipe)
        if isinstance(weight, QuantWeight) and role is Role.LINEAR:
            return weight.with_activations(self.options.activations)
        return weight

    def format_for(self, names: Collection[str]) -> formats.Format:
        """The format of a layer that arrived as these tensors."""
        return self.format

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        # With any name here, vLLM refuses a model that lacks the file. maybe_update_config reads it instead.
        return []

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()  # the default drops g_idx, which turns an act-order model into noise

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        kernels.requested_kernel()  # a wrong setting should fail before any weight loads
        settings.always_quantizes_activations()
        self.in_engine, self.source = True, model_name
        embedded = self.stored_config if self.recipe is None else None
        stored_config = with_side_file(embedded, lambda file: get_hf_file_bytes(file, model_name, revision))
        if stored_config is None:
            self.check_dense_model(model_name)
            logger.info("%s is dense: quantizing its linear layers while they load", model_name)
            return
        self._read_config(stored_config)
        self.recipe = None
        for note in self.format.config.notes:
            log_once(logger, logging.INFO, note)
        if Path(model_name).is_dir() and not any(Path(model_name).glob("*.safetensors")):
            return  # dummy or streamed weights need none. vLLM's own loader reports that there are none
        self.index.read(_tensor_dtypes(model_name, revision), self.format)

    def follow(self, model_name: str) -> None:
        """Switches to another checkpoint, for a reload. Like shapes can differ in what their zero-points mean."""
        if self.source in (None, model_name):
            return
        read = partial(get_hf_file_bytes, model=model_name, revision=None)
        content = parse_json(read("config.json") or b"{}", f"config.json of {model_name}")
        stored_config = pop_quantization_config(content, read)
        old, new = None if self.recipe else self.format, formats.format_of(stored_config) if stored_config else None
        if type(old) is not type(new):
            raise CheckpointError(f"{model_name} is in another format than {self.source}; restart the engine on it")
        if stored_config and new:
            self.index.read(_tensor_dtypes(model_name, None), new)
            self._read_config(stored_config)
        self.source = model_name

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.index.rename(hf_to_vllm_mapper.apply_dict)

    def unfused_names(self, prefix: str) -> list[str]:
        """The modules that vLLM joins into the layer `prefix`."""
        parent, dot, leaf = prefix.rpartition(".")
        if self.index.is_quantized(prefix) is not None:
            return [prefix]
        return [parent + dot + name for name in self.packed_modules_mapping.get(leaf, [leaf])]

    def unnamed_layer(self, layer: torch.nn.Module) -> str:
        """Some models give their embedding or their head no prefix."""
        if isinstance(layer, ParallelLMHead):
            return "lm_head"
        return (isinstance(layer, VocabParallelEmbedding) and self.index.quantized_embedding()) or type(layer).__name__


def _tensor_dtypes(model: str, revision: str | None) -> dict[str, torch.dtype]:
    """Empty where there are no headers to read, as with dummy weights. vLLM knows which hub a name is on."""
    if Path(model).is_dir():
        return Checkpoint(shard_paths(Path(model))).dtypes
    try:
        headers = get_safetensors_params_metadata(model, revision=revision)
    except (OSError, ValueError, MemoryError, SafetensorError) as error:
        raise CheckpointError(f"cannot read the safetensors headers of {model}: {error!r}") from error
    return {key: DTYPES.get(header.get("dtype"), torch.uint8) for key, header in headers.items()}
