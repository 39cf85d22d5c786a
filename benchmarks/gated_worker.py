"""The vLLM worker of tokens.py. It loads, and later takes its KV cache, only when told: several share the GPU."""

import torch
from gates import wait_for
from torch.profiler import ProfilerActivity, profile
from vllm.v1.worker.gpu_worker import Worker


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
