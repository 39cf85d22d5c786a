"""Plug quantplug into transformers as a quantizer, which `from_pretrained` and `save_pretrained` call."""

import logging
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.auto import (
    AUTO_QUANTIZATION_CONFIG_MAPPING,
    AUTO_QUANTIZER_MAPPING,
    register_quantization_config,
    register_quantizer,
)
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantplug import formats
from quantplug.checkpoint.config import files_of, with_side_file
from quantplug.checkpoint.hub import ModelFiles, read_hub_file
from quantplug.checkpoint.reader import Checkpoint
from quantplug.checkpoint.targets import Targets
from quantplug.errors import CheckpointError, OptionError
from quantplug.hf.encoding import encode_model
from quantplug.hf.modules import choose_modules, has_quantized_layers
from quantplug.hf.placeholders import PlaceholderLayers
from quantplug.hf.replace import dequantize_modules, quantize_modules
from quantplug.quantizers import Recipe

logger = logging.getLogger(__name__)

QUANT_METHOD = "quantplug"


@register_quantization_config(QUANT_METHOD)
class StoredConfig(QuantizationConfigMixin):
    """A `quantization_config` that keeps its fields unparsed, for our formats to read."""

    def __init__(self, /, **fields: Any) -> None:
        self.__dict__.update(fields)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *_: Any, **__: Any) -> "StoredConfig":
        """Build the config, with the `quant_method` under which `register` has put our quantizer.

        That is the format's `transformers_name` if it has one. For one method, transformers would otherwise demand
        its own config class.
        """
        fmt = formats.recognized_format(config_dict)
        if fmt and fmt.transformers_name:
            config_dict = config_dict | {"quant_method": fmt.transformers_name}
        return cls(**config_dict)


@register_quantizer(QUANT_METHOD)
class Quantizer(HfQuantizer):
    """The hooks by which transformers loads, quantizes and saves a model with our layers.

    `load_model` reaches this class under `QUANT_METHOD`, with a config that holds its arguments.
    """

    quantization_config: Any
    pre_quantized: bool
    format: str | None = None  # The model is saved in this format. None picks one that suits the schemes.
    source_format: formats.Format | None = None  # This read the quantized layers, if a checkpoint had them.
    _placeholders: PlaceholderLayers | None = None

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        """Parse the quantization config, and take the checkpoint's quantized layers out of the empty model."""
        fields = self.quantization_config.to_dict()
        # transformers' config classes hold the method as an enum.
        fields["quant_method"] = getattr(fields["quant_method"], "value", fields["quant_method"])
        self._dtype = model.dtype
        self._device = None
        self._kernel = None
        activations = None

        # A file in quantplug's format has the same method as `load_model`'s arguments, but no "stored".
        if fields["quant_method"] == QUANT_METHOD and "stored" in fields:
            self._device = fields["device"]
            self._kernel = fields["kernel"]
            activations = fields["activations"]
            checkpoint_files = fields["shards"]
            fields = fields["stored"]
        elif self.pre_quantized:
            fields = _merge_side_file(fields, model, checkpoint_files)
        else:
            requested = formats.recognized_format(fields)
            if requested and requested.needs_calibration:
                raise CheckpointError(
                    "from_pretrained does no calibration here; use quantize_model(calibration='self')"
                )

        fmt = formats.format_of(fields)
        self.format = fmt.name if fmt.is_writable() and not fmt.config.rotated else None
        self._config = fmt.config
        method = fields.get("quant_method", fmt.config.method)
        self.quantization_config = StoredConfig(**fields | {"quant_method": method})
        if self.pre_quantized:
            self.source_format = fmt
            self._placeholders = PlaceholderLayers(model, Checkpoint(map(Path, checkpoint_files)), fmt, activations)
        # The tensors that are left for transformers to load are dense, and it must cast them as usual.
        self.pre_quantized = False

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """Load the checkpoint's quantized layers, or quantize the dense model that transformers has loaded."""
        devices = set(getattr(model, "hf_device_map", {}).values()) - {"disk"}
        is_dispatched_by_accelerate = hasattr(model, "_hf_hook")
        if len(devices) > 1 or is_dispatched_by_accelerate:
            raise OptionError("quantplug loads a model onto one device; name one in device_map")
        if self._placeholders:
            self._placeholders.fill(model, self._dtype, self._device, self._kernel)
        else:
            quantize_modules(model, self._recipes(model), device=None, kernel=None)
        _disable_hub_kernels(model)
        # A pickle of the model should hold neither the checkpoint nor the format's classes.
        self._placeholders = None
        del self._config
        # Otherwise transformers would refuse `half()` and `to()`, or import the format's library.
        model.is_quantized = False
        model.quantization_method = QUANT_METHOD
        _mark_for_peft(model)
        return model

    def _recipes(self, model: Any) -> dict[str, Recipe]:
        """Return the recipe for each layer of a dense model that the quantization config selects.

        Refuse groups that run down the columns.
        """
        recipes = {}
        for name in choose_modules(model, Targets.of_config(self._config)):
            settings = self._config.settings_for(name)
            if settings is None:
                continue
            if settings.down_columns:
                raise CheckpointError(
                    "quantplug reads groups that run down the columns, but quantizes along axis 1 only"
                )
            recipes[name] = Recipe(settings.scheme)
        return recipes

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """Return the tensors for `save_pretrained`, and set the config that describes them.

        None leaves the tensors to transformers, where it saves only an adapter or the model is dense again.
        """
        if model._hf_peft_config_loaded:
            return None, {}
        if not has_quantized_layers(model):
            detach_quantizer(model)
            return None, {}
        tensors, config = encode_model(model, self.format)
        self.quantization_config = StoredConfig(**config)
        model.config.quantization_config = self.quantization_config
        return tensors, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """Make the model dense in place, for transformers' `model.dequantize()`."""
        dequantize_modules(model)
        detach_quantizer(model)
        return model.to(dtype or model.dtype)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        """Return True, since `save_pretrained` works."""
        return True

    @property
    def is_trainable(self) -> bool:
        """Return True, since gradients flow through our layers to their input."""
        return True

    @property
    def is_compileable(self) -> bool:
        """Return True, since our layers work under `torch.compile`."""
        return True


# Each pair is a table in which transformers looks up a `quant_method`, and our entry for it.
REGISTRY_ENTRIES = ((AUTO_QUANTIZER_MAPPING, Quantizer), (AUTO_QUANTIZATION_CONFIG_MAPPING, StoredConfig))


def attach_quantizer(model: Any) -> None:
    """Give the model our quantizer. Without it, `save_pretrained` would write a state dict that no loader knows."""
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        model.hf_quantizer = Quantizer(StoredConfig(quant_method=QUANT_METHOD))
    _disable_hub_kernels(model)
    _mark_for_peft(model)


def detach_quantizer(model: Any) -> None:
    """Remove our quantizer and its config from the model, if it has them."""
    if isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        del model.hf_quantizer
        model.__dict__.pop("quantization_method", None)
        _mark_for_peft(model, is_quantized=False)
        model.config.__dict__.pop("quantization_config", None)


@cache
def attach_quantizer_on_save() -> None:
    """Wrap `PreTrainedModel.save_pretrained`, once a process, to attach our quantizer to a model that has our layers.

    This serves a model of which only a part was quantized: the part cannot see the model that contains it, and
    `save_pretrained` gives a submodule no hook. Models without our layers are saved as before.
    """
    original = PreTrainedModel.save_pretrained

    @wraps(original)
    def save_pretrained(self: Any, *arguments: Any, **options: Any) -> Any:
        if has_quantized_layers(self):
            attach_quantizer(self)
        return original(self, *arguments, **options)

    PreTrainedModel.save_pretrained = save_pretrained


def _mark_for_peft(model: Any, is_quantized: bool = True) -> None:
    """Tell PEFT's `prepare_model_for_kbit_training` whether the model is quantized, and so to checkpoint gradients.

    PEFT has a fixed list of marks. This is the only one that leads neither it nor transformers to another library.
    """
    model.hqq_quantized = is_quantized


def _disable_hub_kernels(model: Any) -> None:
    """Turn off the hub's kernels if one could replace the `forward` of a module that contains our layers.

    Such a kernel reads the layers' weights instead of calling the layers.
    """
    replaceable = (module for module in model.modules() if hasattr(type(module), "kernel_layer_name"))
    if model.use_kernels and any(map(has_quantized_layers, replaceable)):
        model.use_kernels = False


def _merge_side_file(fields: dict[str, Any], model: Any, checkpoint_files: list[str] | None) -> dict[str, Any]:
    """Return the quantization config, completed by a file such as `quantize_config.json` beside the weights.

    That file may be downloaded, with a warning if that fails. Refuse a checkpoint that is not in safetensors files.
    """
    if not checkpoint_files or not str(checkpoint_files[0]).endswith(".safetensors"):
        raise CheckpointError("quantplug reads a quantized checkpoint only from safetensors files")
    folder = Path(checkpoint_files[0]).parent
    is_from_hub = folder.parent.name == "snapshots" and not Path(model.name_or_path).is_dir()

    def read_from_hub(name: str) -> bytes | None:  # transformers downloads no side file, and shows us no token.
        try:
            return read_hub_file(ModelFiles(model.name_or_path, folder.name), name, cache_dir=folder.parents[2])
        except CheckpointError as error:
            logger.warning("Going on without %s, which may change what the weights mean: %s", name, error)
            return None

    return with_side_file(fields, read_from_hub if is_from_hub else files_of(folder)) or fields
