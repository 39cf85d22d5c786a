"""Importing this makes an engine on the CPU compile its model as one on a GPU does, with vLLM's own passes and ours."""

import torch
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.platforms.cpu import CpuPlatform

from quantplug.serving import internals
from quantplug.serving.fusion import steps
from tests.serving import compiles_afresh  # noqa: F401

torch.compiler.set_stance("default")
steps.FUSING_KERNELS = ("torch",)

_update_config = CpuPlatform.check_and_update_config
_all_reduce_in_place = CpuCommunicator.all_reduce
_configure_passes = PostGradPassManager.configure


def update_config(vllm_config):
    _update_config(vllm_config)
    compilation = vllm_config.compilation_config
    compilation.mode = CompilationMode.VLLM_COMPILE
    compilation.backend = "inductor"
    compilation.ir_enable_torch_wrap = True
    compilation.compile_sizes = []
    compilation.splitting_ops = []  # one graph, so that like layers are not compiled, and counted, only once


class CountNormsAfterAllReduce(InductorPass):
    def __call__(self, graph):
        norms = [node for node in graph.nodes if getattr(node.target, "_name", None) in internals.NORM_OPS]
        count = sum("all_reduce" in str(norm.all_input_nodes[0].target) for norm in norms)
        print(f"vLLM's own passes see {count} norms after an all-reduce", flush=True)


def configure_passes(self, config):
    _configure_passes(self, config)
    self.add(CountNormsAfterAllReduce())


CpuPlatform.check_and_update_config = staticmethod(update_config)
CpuPlatform.use_custom_op_collectives = lambda *_: True
# As on a GPU, the result is a new tensor. torch refuses an op that returns its input, if the variable CI is set.
CpuCommunicator.all_reduce = lambda self, x: _all_reduce_in_place(self, x.clone())
PostGradPassManager.configure = configure_passes
FixFunctionalizationPass.__call__ = lambda self, graph: None  # it names CUDA ops, and runs after our pass
