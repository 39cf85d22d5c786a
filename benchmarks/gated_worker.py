"""The vLLM worker of tokens.py. It loads, and later takes its KV cache, only when told: several share the GPU."""

import os
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile
from vllm.v1.worker.gpu_worker import Worker


def wait_for(signal):
    gate = Path(os.environ["BENCHMARK_GATE"])
    (gate / f"awaits-{signal}").touch()
    while not (gate / signal).exists():
        time.sleep(0.1)


class GatedWorker(Worker):
    def init_device(self):
        wait_for("load")
        super().init_device()

    def initialize_from_config(self, kv_cache_config):
        torch.cuda.empty_cache()
        wait_for("go")
        super().initialize_from_config(kv_cache_config)

    def start_trace(self):
        self.trace = profile(activities=[ProfilerActivity.CUDA])
        self.trace.start()

    def stop_trace(self):
        """Return each kernel's name, start, end and launch, in the order of their ends. Times are in microseconds."""
        self.trace.stop()
        events = self.trace.profiler.kineto_results.events()
        kernels = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
        kernels.sort(key=lambda kernel: kernel.end_ns())
        zero = kernels[0].start_ns()
        return [
            [kernel.name(), (kernel.start_ns() - zero) / 1e3, (kernel.end_ns() - zero) / 1e3, kernel.correlation_id()]
            for kernel in kernels
        ]
