"""Reads the config files of a model that vLLM serves."""

from functools import partial
from pathlib import Path

from vllm import envs
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from quantplug.checkpoint.config import ReadFile, files_of
from quantplug.checkpoint.hub import ModelFiles, read_hub_file


def config_reader(model: str, revision: str | None) -> ReadFile:
    """Return a function that reads a model's config files, and raises if the hub fails to say whether one exists.

    vLLM's own function takes an HTTP error for an absent file, which would change how the weights are decoded.
    """
    if Path(model).exists():
        return files_of(Path(model))
    if envs.VLLM_USE_MODELSCOPE:  # The name is not one on the hub.
        return partial(get_hf_file_bytes, model=model, revision=revision)
    return partial(read_hub_file, ModelFiles(model, revision))
