"""Imports the slowest libraries before children.py forks, on a GPU. CUDA must not start: it cannot survive a fork."""

import gc
import os
import sys
from importlib import import_module

from tests.collector import freeze_imports

gc.disable()
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
sys.modules["torchao"] = None  # transformers would import it, and that starts CUDA

MODULES = [
    "tests.engines",
    "transformers.models.auto.tokenization_auto",
    "quantplug.cli",
    "transformers.models.llama.modeling_llama",
    "vllm.entrypoints.llm",
    "vllm.entrypoints.openai.api_server",
    "vllm.v1.worker.gpu_worker",
]
for name in MODULES:
    import_module(name)

freeze_imports()
