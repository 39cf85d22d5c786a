"""quantplug as a quantizer of transformers: what `from_pretrained` and `save_pretrained` call."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantplug import formats
from quantplug.checkpoint.config import files_of, side_files, with_side_file
from quantplug.checkpoint.reader import Checkpoint
from quantplug.checkpoint.targets import Targets
from quantplug.errors import CheckpointError
from quantplug.hf.encoding import encode_model
from quantplug.hf.placeholders import PlaceholderLayers
from quantplug.hf.replace import choose_modules, dequantize_modules, quantize_modules
from quantplug.layers import PackedModule
from quantplug.quantizers import Recipe

OWN_METHOD = "quantplug"


class StoredConfig(QuantizationConfigMixin):
    """A `quantization_config` just as it is. The formats are what read it."""

    def __init__(self, /, **fields: Any) -> None:
        self.__dict__.update(fields)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *_: Any, **__: Any) -> "StoredConfig":
        """Under the name by which transformers finds its reader. Of one method's own name, it demands its own class."""
        name = (fmt := formats.recognized_format(config_dict)) and fmt.transformers_name
        return cls(**config_dict | ({"quant_method": name} if name else {}))


class Quantizer(HfQuantizer):
    """`load_model` reaches it under `OWN_METHOD`, with a config that holds its arguments."""

    quantization_config: Any
    pre_quantized: bool
    format: str | None = None  # to save in; None leaves it to the schemes
    _placeholders: PlaceholderLayers | None = None

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        raw, self._dtype = self.quantization_config.to_dict(), model.dtype
        raw["quant_method"] = getattr(raw["quant_method"], "value", raw["quant_method"])
        self._device, self._kernel, activations = None, None, None
        if raw["quant_method"] == OWN_METHOD and "stored" in raw:  # or it is a file in our own format
            self._device, self._kernel, activations = raw["device"], raw["kernel"], raw["activations"]
            checkpoint_files, raw = raw["shards"], raw["stored"]
        elif self.pre_quantized:
            raw = _completed(raw, model, checkpoint_files)
        elif (named := formats.recognized_format(raw)) and named.needs_calibration:
            raise CheckpointError("from_pretrained does no calibration here; use quantize_model(calibration='self')")
        fmt = formats.format_of(raw)
        self.format, self._config = fmt.name if fmt.is_written() and not fmt.config.rotated else None, fmt.config
        self.quantization_config = StoredConfig(**raw | {"quant_method": raw.get("quant_method", fmt.config.method)})
        if self.pre_quantized:
            self._placeholders = PlaceholderLayers(model, Checkpoint(map(Path, checkpoint_files)), fmt, activations)
        self.pre_quantized = False  # what is left for transformers to load is dense, and is to be cast as usual

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if len(set(getattr(model, "hf_device_map", {}).values()) | {"disk"}) > 2 or hasattr(model, "_hf_hook"):
            raise CheckpointError("quantplug loads a model onto one device; name one in device_map")
        placeholders, self._placeholders = self._placeholders, None
        if placeholders:
            placeholders.fill(model, self._dtype, self._device, self._kernel)
        else:
            quantize_modules(model, self._recipes(model), None, None)
        _keep_own_forwards(model)
        del self._config  # or a pickle of the model would hold the format's own classes
        # By these, transformers would refuse `half()` and `to()`, or import the format's own library.
        model.is_quantized, model.quantization_method = False, OWN_METHOD
        return model

    def _recipes(self, model: Any) -> dict[str, Recipe]:
        chosen = choose_modules(model, Targets.of_config(self._config))
        settings = {name: own for name in chosen if (own := self._config.settings_for(name))}
        if any(own.down_columns for own in settings.values()):
            raise CheckpointError("quantplug reads groups that run down the columns, but quantizes along axis 1 only")
        return {name: Recipe(own.scheme) for name, own in settings.items()}

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        if not any(isinstance(module, PackedModule) for module in model.modules()):
            detach_quantizer(model)
            return None, {}
        tensors, config = encode_model(model, self.format)
        model.config.quantization_config = self.quantization_config = StoredConfig(**config)
        return tensors, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_modules(model)
        detach_quantizer(model)
        return model.to(dtype or model.dtype)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def attach_quantizer(model: Any) -> None:
    """Without one, `save_pretrained` would write a state dict that no loader knows."""
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        model.hf_quantizer = Quantizer(StoredConfig(quant_method=OWN_METHOD))
    _keep_own_forwards(model)


def detach_quantizer(model: Any) -> None:
    if isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        del model.hf_quantizer
        model.__dict__.pop("quantization_method", None)
        model.config.__dict__.pop("quantization_config", None)


def _keep_own_forwards(model: Any) -> None:
    """A kernel from the hub that replaces a module's `forward` reads its layers' weights, rather than call them."""
    replaceable = (module for module in model.modules() if hasattr(type(module), "kernel_layer_name"))
    if model.use_kernels and any(isinstance(part, PackedModule) for each in replaceable for part in each.modules()):
        model.use_kernels = False


def _completed(raw: dict[str, Any], model: Any, checkpoint_files: list[str] | None) -> dict[str, Any]:
    if not checkpoint_files or not str(checkpoint_files[0]).endswith(".safetensors"):
        raise CheckpointError("quantplug reads a quantized checkpoint only from safetensors files")
    folder = Path(checkpoint_files[0]).parent
    if folder.parent.name == "snapshots" and not Path(model.name_or_path).is_dir():  # transformers fetches no such file
        with suppress(OSError, ValueError):
            cache = folder.parents[2]
            snapshot_download(model.name_or_path, revision=folder.name, cache_dir=cache, allow_patterns=side_files())
    return with_side_file(raw, files_of(folder)) or raw


TABLES = (AUTO_QUANTIZER_MAPPING, Quantizer), (AUTO_QUANTIZATION_CONFIG_MAPPING, StoredConfig)
for _table, _ours in TABLES:
    _table[OWN_METHOD] = _ours
