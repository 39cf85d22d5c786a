"""Importing this makes an engine on the CPU fuse modules into the torch kernel, as one on a GPU does into ours."""

from local_server import HAS_GPU

from quantplug.kernels import KERNELS
from quantplug.serving.fusion import steps
from tests.support import run_step_with_a_copy

if not HAS_GPU:
    steps.FUSING_KERNELS = ("torch",)
    KERNELS["torch"].run_step = run_step_with_a_copy
