"""The CUDA kernels that multiply by quantized weights."""

from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
