"""Importing this makes the process's engine compile every graph anew: a cached one would skip the passes."""

import os
import tempfile

_cache = tempfile.TemporaryDirectory()
os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _cache.name
