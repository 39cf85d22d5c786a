"""vLLM's own models and layers, in this process and with no engine."""

import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from synthetic import LLAMA

import quantplug

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "WARNING"}


@contextmanager
def configured(folder, **arguments):
    """Yields the `VllmConfig` of these engine arguments, and makes it the current one."""
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config

    config = EngineArgs(str(folder), skip_tokenizer_init=True, enforce_eager=True, **arguments).create_engine_config()
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, backend="gloo")
            distributed.initialize_model_parallel()
        yield config


def stock_linear(weight, backend):
    """As `vllm serve --linear-backend` would run the weight, from a compressed-tensors file."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm.utils.torch_utils import set_default_torch_dtype

    (tensors, stated), (rows, columns) = quantplug.encode(weight, "compressed-tensors"), weight.shape

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA.config() | {"quantization_config": stated}))
        with configured(folder, kernel_config={"linear_backend": backend}) as config:
            pass

    def make():
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            with weight.device:
                layer = RowParallelLinear(columns, rows, False, quant_config=config.quant_config, return_bias=False)
            for name, parameter in layer.named_parameters():
                stored = tensors[name]
                parameter.data.copy_(stored.view(parameter.dtype) if stored.itemsize == 1 else stored)
            layer.quant_method.process_weights_after_loading(layer)
        return layer

    return make
