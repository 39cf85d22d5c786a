"""Writes a checkpoint's files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from quantplug.formats.files import INDEX_FILE, SIDE_FILES


class ShardWriter:
    """Holds tensors until they fill a shard."""

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._held: dict[str, Tensor] = {}
        self._written: list[list[str]] = []
        self._held_bytes = self.total_bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """They go into one shard, since some readers need a layer's tensors together."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._held_bytes + size > self._shard_bytes:
            self._flush()
        self._held |= {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        self._held_bytes += size
        self.total_bytes += size

    def finish(self) -> None:
        self._flush()
        count = len(self._written)
        homes: dict[str, str] = {}
        for number, keys in enumerate(self._written):
            name = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            (self._folder / str(number)).rename(self._folder / name)
            homes |= dict.fromkeys(keys, name)
        if count > 1:
            _write_json(self._folder / INDEX_FILE, {"metadata": {"total_size": self.total_bytes}, "weight_map": homes})

    def _flush(self) -> None:
        if not self._held:
            return
        try:
            save_file(self._held, self._folder / str(len(self._written)), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write a shard: {error}") from error
        self._written.append(list(self._held))
        self._held, self._held_bytes = {}, 0


def write_configs(folder: Path, model_config: Mapping[str, Any], quantization_config: Mapping[str, Any]) -> None:
    if quantization_config["quant_method"] == "gptq":
        _write_json(folder / SIDE_FILES[0], quantization_config)
    _write_json(folder / "config.json", {**model_config, "quantization_config": quantization_config})


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
