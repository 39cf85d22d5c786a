"""Runs the norm or the gated activation before a matmul as that matmul's prologue.

One kernel then does the step, writes FP8 or act-order's permutation if the GEMM wants it, and lets the GEMM fetch its
weights meanwhile. graph.py finds the steps in a compiled model, and modules.py in one that vLLM does not compile.
routers.py speeds up the small steps that lie beside our GEMMs.
"""

import enum
import logging
from typing import Any

from vllm.config import CompilationMode, CUDAGraphMode

from quantplug.errors import OptionError
from quantplug.logs import log_once
from quantplug.serving.fusion.graph import install_pass

logger = logging.getLogger(__name__)

_NOT_FUSED = "Norms and gated activations are not fused into our matmuls"


class Fusion(enum.Enum):
    """Where a model's steps are fused."""

    NOWHERE = enum.auto()
    IN_GRAPH = enum.auto()
    IN_MODULES = enum.auto()


def set_up_fusion(compilation_config: Any, fuse: bool | None) -> Fusion:
    """Decide where to fuse, and put the pass into vLLM's compiler if it is needed.

    `fuse` is the user's option. If nothing will be fused, and the user did not ask for that, the log says why.
    """
    if fuse is False:
        return Fusion.NOWHERE
    if compilation_config.mode == CompilationMode.NONE:
        # With no graphs, a small batch waits for the host, and Python takes longer over our launch than over vLLM's.
        if fuse is None and compilation_config.cudagraph_mode == CUDAGraphMode.NONE:
            log_once(logger, logging.INFO, f"{_NOT_FUSED}, since CUDA graphs are off. The option 'fuse' turns it on")
            return Fusion.NOWHERE
        return Fusion.IN_MODULES
    if compilation_config.mode == CompilationMode.VLLM_COMPILE and compilation_config.backend == "inductor":
        install_pass(compilation_config)
        return Fusion.IN_GRAPH
    cause = "the model is compiled, but not by vLLM's own use of inductor"
    if fuse:
        raise OptionError(f"the option 'fuse' cannot apply: {cause}")
    log_once(logger, logging.INFO, f"{_NOT_FUSED}: {cause}")
    return Fusion.NOWHERE
