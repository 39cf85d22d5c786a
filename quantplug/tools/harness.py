"""Run lm-evaluation-harness on a model that quantplug has loaded. The harness's own loader misreads or refuses many."""

import json
import sys
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch

from quantplug.checkpoint.hub import ModelFiles
from quantplug.errors import OptionError
from quantplug.hf.configs import ModelConfigs
from quantplug.hf.text import required_tokenizer
from quantplug.tools.loading import load_by_recipe

_BACKEND = "quantplug"
# The harness would ignore these `--model_args` for a model that is loaded already.
_LOADING_ARGUMENTS = {"dtype", "revision", "subfolder", "peft", "delta", "gguf_file", "parallelize"}


def run_harness(files: ModelFiles, dtype: torch.dtype | None, device: torch.device, arguments: Sequence[str]) -> None:
    """Run the harness's command line, with `arguments` such as `--tasks`, on the model."""
    if any(argument.partition("=")[0] in ("--model", "-M") for argument in arguments):
        raise OptionError("quantplug loads the model, so leave out the harness's --model")
    try:
        from lm_eval.__main__ import cli_evaluate
        from lm_eval.api.registry import register_model
        from lm_eval.models.huggingface import HFLM
    except ModuleNotFoundError as error:
        raise OptionError(f'{error}; install lm-evaluation-harness with `pip install "lm-eval[hf]"`') from error

    @register_model(_BACKEND)
    class LoadedModel(HFLM):
        """The harness's backend for transformers, on our model. The harness builds it once it has found the tasks."""

        def __init__(self, pretrained: str, **options: Any) -> None:
            if pretrained != str(files.name):
                raise OptionError("quantplug loads the model, so --model_args cannot set pretrained")
            if ignored := sorted(_LOADING_ARGUMENTS & options.keys()):
                raise OptionError(f"quantplug loads the model, so --model_args cannot set {', '.join(ignored)}")
            config = ModelConfigs(files).causal_lm_config()
            options = {"tokenizer": required_tokenizer(files, config), "backend": "causal"} | options
            model = load_by_recipe(files, dtype, device, None)
            with patch.object(model, "tie_weights", lambda: None):  # Loading has tied what is to be tied.
                super().__init__(model, **options)

    model_arguments = json.dumps({"pretrained": str(files.name)})  # The harness names its results after this.
    ours = ["--model", _BACKEND, "--model_args", model_arguments, "--device", str(device)]
    with patch.object(sys, "argv", ["lm-eval", "run", *ours, *arguments]):
        cli_evaluate()
