"""Recognizes models in formats that quantplug does not read, so that the refusal can say what to do instead."""

from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from quantplug import formats
from quantplug.errors import CheckpointError

_PICKLE = "PyTorch's pickle"
_OR_QUANTIZE = "or give quantplug the dense model that it was made from"
_ADVICE = {
    "GGUF": f"run it in llama.cpp, {_OR_QUANTIZE}",
    "MLX": f"run it in mlx-lm, {_OR_QUANTIZE}",
    "EXL2": f"run it in ExLlamaV2, {_OR_QUANTIZE}",
    "EXL3": f"run it in ExLlamaV3, {_OR_QUANTIZE}",
    "torchao": f"run it in transformers or stock vLLM with torchao installed, {_OR_QUANTIZE}",
    "ONNX": f"run it in ONNX Runtime, {_OR_QUANTIZE}",
    "OpenVINO": f"run it in OpenVINO, {_OR_QUANTIZE}",
    _PICKLE: "load it with transformers, and write it as safetensors with `save_pretrained`",
}
_BY_METHOD = {"exl2": "EXL2", "exl3": "EXL3", "torchao": "torchao"}
# The first match counts, since a repository may hold exports beside the weights that they were made from.
_BY_FILE = {
    "pytorch_model*.bin": _PICKLE,
    "*.gguf": "GGUF",
    "*.onnx": "ONNX",
    "openvino*.xml": "OpenVINO",
    "weights*.npz": "MLX",
}
_BY_TENSOR = {".q_invperm": "EXL2", ".trellis": "EXL3"}


def refuse_foreign_name(model: str | Path) -> None:
    """Refuse a model that is named by its weight file, or as llama.cpp names a variant: `maker/model-GGUF:Q4_K_M`."""
    if "gguf:" in str(model).lower():
        raise _refusal(model, "GGUF")
    if Path(model).is_file() or str(model).count("/") > 1:  # otherwise it may be a repository, whatever its ending
        refuse_foreign_files(model, [str(model)])


def refuse_foreign_files(model: str | Path, paths: Collection[str]) -> None:
    """Refuse a model whose files have no safetensors among them, but weights in a format that we know by name."""
    if any(path.endswith(".safetensors") for path in paths):
        return
    for pattern, name in _BY_FILE.items():
        if any(PurePosixPath(path.lower()).match(pattern) for path in paths):
            raise _refusal(model, name)


def refuse_foreign_config(model: str | Path, model_config: Mapping[str, Any]) -> None:
    """Refuse a model whose config.json shows a foreign format, unless a user has registered a reader for it."""
    stated = model_config.get("quantization_config")
    stated = stated if isinstance(stated, dict) else {}
    method = str(stated.get("quant_method") or "").lower()
    if method in _BY_METHOD and formats.recognized_format(stated) is None:
        raise _refusal(model, _BY_METHOD[method])
    # MLX repeats these settings as `quantization_config`, where they would pass for those of an early GPTQ file.
    mlx_settings = model_config.get("quantization")
    if not method and isinstance(mlx_settings, dict) and mlx_settings.keys() >= {"bits", "group_size"}:
        raise _refusal(model, "MLX")


def refuse_foreign_tensors(keys: Collection[str]) -> None:
    """Refuse a checkpoint whose tensors show a foreign format. Early writers said nothing of it in config.json."""
    for suffix, name in _BY_TENSOR.items():
        if any(key.endswith(suffix) for key in keys):
            raise _refusal("the model", name)


def _refusal(model: str | Path, name: str) -> CheckpointError:
    return CheckpointError(f"{model} is in the {name} format, which quantplug does not read; {_ADVICE[name]}")
