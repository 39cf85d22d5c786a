"""Our model loader: vLLM's own for each load format, with a few steps added for the models that quantplug serves."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from vllm.config import LoadConfig, VllmConfig
from vllm.model_executor.model_loader import (
    BaseModelLoader,
    DefaultModelLoader,
    DummyModelLoader,
    get_model_loader_cls,
    register_model_loader,
)
from vllm.transformers_utils.config import get_safetensors_params_metadata

from quantplug import formats
from quantplug.checkpoint.config import parse_json, pop_quantization_config
from quantplug.checkpoint.reader import DTYPES, Checkpoint
from quantplug.checkpoint.targets import Targets
from quantplug.errors import CheckpointError, OptionError
from quantplug.serving import internals
from quantplug.serving.config import QuantplugConfig
from quantplug.serving.drafter import is_our_method, quantize_draft_heads, scheme_for_draft_layers
from quantplug.serving.files import config_reader
from quantplug.serving.fusion import Fusion, set_up_fusion
from quantplug.serving.fusion.modules import FirstPass
from quantplug.serving.fusion.routers import speed_up_routers
from quantplug.serving.handover import checking_scales
from quantplug.serving.model import ModelLoading, loading_of
from quantplug.serving.options import Options, refuse_unsupported_flags
from quantplug.serving.state import ModelState

_OWNING_FORMATS = ("auto", "hf", "safetensors", "mistral", "pt", "npcache", "dummy")  # each tensor has its own memory
_STREAMING_FORMATS = ("fastsafetensors", "instanttensor", "runai_streamer")  # these may reuse their buffers


class QuantplugLoader(BaseModelLoader):
    """Goes before one of vLLM's loaders as a mixin. It changes nothing for a model that quantplug does not serve."""

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        """Build the model under a `ModelState` of its own, and put `ModelLoading` in front of its `load_weights`."""
        build = partial(super().create_model, vllm_config, model_config, prefix)
        _claim_dense_drafter(vllm_config, model_config)
        config = _config_of(vllm_config, model_config)
        if config is None:
            # The class of a drafter that is not ours may still build layers with the target's config. They stay dense.
            with ModelState(format=None, recipe=None, targets=Targets()).building():
                return build()
        state = self._new_state(config, vllm_config, model_config, prefix)
        fusion = set_up_fusion(vllm_config.compilation_config, state.options.fuse)
        with state.building():
            model = build()
        if fusion is Fusion.IN_MODULES:
            FirstPass(model).attach()
        if fusion is not Fusion.NOWHERE:
            speed_up_routers(model, is_compiled=fusion is Fusion.IN_GRAPH)
        checks_dense_tensors = self.load_config.model_loader_extra_config.get("enable_weights_track") is not False
        ModelLoading(model, state, model_config, checks_dense_tensors).attach()
        if vllm_config.speculative_config is not None:
            internals.call_after_drafter_loads(quantize_draft_heads)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        """Load the model from its files, or with random weights under `--load-format dummy`."""
        loading = loading_of(model)
        if loading is None:
            with checking_scales(model, model_config):
                super().load_weights(model, model_config)
            return
        internals.skip_loaders_own_check(self)
        loading.expect_checkpoint(reuses_buffers=self.load_config.load_format in _STREAMING_FORMATS)
        super().load_weights(model, model_config)
        if isinstance(self, DummyModelLoader):
            loading.fill_with_dummies()
        if not loading.is_loaded:
            loading.end_first_load()

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Return the checkpoint's tensors. For a reload, first read its config and headers, before anything changes."""
        loading = loading_of(model)
        if loading is not None and loading.is_loaded:
            self._switch_checkpoint(loading, model_config)
            loading.expect_checkpoint(reuses_buffers=self.load_config.load_format in _STREAMING_FORMATS)
        return super().get_all_weights(model_config, model)

    def _new_state(self, config: QuantplugConfig, vllm_config: Any, model_config: Any, prefix: str) -> ModelState:
        """Return the state for a model that is about to be built: its options, and the index of its checkpoint.

        It refuses options and flags that cannot apply.
        """
        state = ModelState.of_config(config)
        refuse_unsupported_flags(vllm_config)
        overrides = model_config.hf_overrides
        if state.format and isinstance(overrides, dict) and "quantization_config_dict_json" in overrides:
            raise OptionError(
                f"quantization_config_dict_json is for dense models, but {model_config.model} is quantized; "
                "use the option 'recipe' in --additional-config"
            )
        state.vllm_config = vllm_config
        state.prefix = prefix
        state.is_drafter = model_config.runner_type == "draft"
        state.options = Options.parse(vllm_config.additional_config)
        if state.is_drafter:  # its head loads as it is stored, since vLLM may replace it by the target's
            state.draft_scheme = scheme_for_draft_layers(vllm_config)
            state.options = replace(state.options, head=None)
            state.targets = replace(state.targets, head=False)
        state.index.read(self._tensor_dtypes(model_config), state.format)
        return state

    def _switch_checkpoint(self, loading: ModelLoading, model_config: Any) -> None:
        """Index the files of a reload. From another path, read their config too: it says what zero-points mean."""
        state = loading.state
        fmt = state.format
        if model_config.model != loading.source:
            fmt = _read_format(model_config.model, model_config.revision)
            if type(fmt) is not type(state.format):
                raise CheckpointError(
                    f"{model_config.model} is in another format than {loading.source}; restart the engine on it"
                )
        if dtypes := self._tensor_dtypes(model_config):
            state.index.read(dtypes, fmt)
        state.format = fmt
        loading.source = model_config.model

    def _tensor_dtypes(self, model_config: Any) -> dict[str, torch.dtype]:
        """Return the dtype of each tensor that will be loaded, by key. It is empty if there are no headers to read."""
        if isinstance(self, DefaultModelLoader):
            files = internals.weight_files(self, model_config)
            return Checkpoint(file for file in files if file.suffix == ".safetensors").dtypes
        try:
            headers = get_safetensors_params_metadata(model_config.model, revision=model_config.revision)
        except (OSError, ValueError, MemoryError, SafetensorError) as error:
            raise CheckpointError(f"cannot read the safetensors headers of {model_config.model}: {error!r}") from error
        return {key: DTYPES.get(header.get("dtype"), torch.uint8) for key, header in headers.items()}


def register_loaders() -> None:
    """Put `QuantplugLoader` before the loader of each load format that brings a checkpoint's own tensors.

    A quantization config cannot choose the load format, so this has to be done before any model is known.
    """
    for load_format in (*_OWNING_FORMATS, *_STREAMING_FORMATS):
        stock = get_model_loader_cls(LoadConfig(load_format=load_format))
        if not issubclass(stock, QuantplugLoader):
            with internals.quiet_loader_registry():
                register_model_loader(load_format)(type(stock.__name__, (QuantplugLoader, stock), {}))


def _claim_dense_drafter(vllm_config: Any, model_config: Any) -> None:
    """Make quantplug the method of a drafter that has none, if its layers are to be quantized."""
    if model_config.runner_type != "draft" or model_config.quantization or not scheme_for_draft_layers(vllm_config):
        return
    model_config.quantization = QuantplugConfig.get_name()  # EAGLE's classes make their config from this
    if vllm_config.model_config is model_config:  # a separate draft model has a `vllm_config` of its own
        vllm_config.quant_config = VllmConfig.get_quantization_config(model_config, vllm_config.load_config)


def _config_of(vllm_config: Any, model_config: Any) -> QuantplugConfig | None:
    """Return our config for a model's checkpoint, or None if another method serves it.

    `vllm_config` holds the target's config, also while a drafter with a checkpoint of its own is built.
    """
    if model_config.model == vllm_config.model_config.model:
        config = vllm_config.quant_config
        return config if isinstance(config, QuantplugConfig) else None
    if is_our_method(model_config.quantization):
        return VllmConfig.get_quantization_config(model_config, vllm_config.load_config)
    return None


def _read_format(model: str, revision: str | None) -> formats.Format | None:
    """Return the format of the checkpoint at a path or on the hub, or None if it is dense."""
    read = config_reader(model, revision)
    content = parse_json(read("config.json") or b"{}", f"config.json of {model}")
    stored_config = pop_quantization_config(content, read)
    return formats.format_of(stored_config) if stored_config else None
