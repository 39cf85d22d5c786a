"""What the process from which children.py forks does once, so that no child has to. It runs no tensor operation."""

import gc
import pickle
from importlib import import_module
from multiprocessing.context import ForkContext, ForkProcess

from tests.collector import freeze_imports

gc.disable()

MODULES = [
    "vllm.entrypoints.llm",
    "vllm.entrypoints.openai.api_server",
    "quantplug.methods",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.models.llama",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "quantplug.cli",
    "quantplug.hf.quantizer",
    "tests.engines",
]
for name in MODULES:
    import_module(name)
import_module("vllm.model_executor.layers.quantization").get_quantization_config("gptq")  # imports them all


class Rank(ForkProcess):
    """Forked, but it gets its config through a pickle, as a spawned rank does."""

    def run(self):
        if "vllm_config" in self._kwargs:
            self._kwargs["vllm_config"] = pickle.loads(pickle.dumps(self._kwargs["vllm_config"]))
        super().run()


class RankContext(ForkContext):
    Process = Rank


for name in ("vllm.v1.executor.multiproc_executor", "vllm.v1.engine.utils"):
    import_module(name).get_mp_context = RankContext
# vLLM inspects a model's class in a new interpreter, to keep CUDA out of this one.
import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda function: function()

freeze_imports()
