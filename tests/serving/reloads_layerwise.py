"""Importing this puts the process's engine into vLLM's layerwise reload mode, which LoRA and offloading also choose."""

import os

os.environ["VLLM_RELOAD_MODE"] = "layerwise"
