__version__ = "0.3.0"

TESTED_VLLM = ("0.35", "0.36")  # oldest first. The `vllm` extra in pyproject.toml names the same range
