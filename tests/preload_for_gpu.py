"""As preload.py, for a machine with a GPU. Nothing here may start CUDA, which does not survive a fork."""

import gc
import os
import sys
from importlib import import_module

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

gc.freeze()
gc.unfreeze = lambda: None  # an engine's shutdown would walk all that is imported, twice
gc.set_threshold(100_000)
gc.enable()
