"""`quantplug doctor`."""

import platform
from dataclasses import asdict

import torch
import typer

from quantplug import settings
from quantplug.cli.options import Device, Json, torch_device
from quantplug.cli.output import print_table, size_text, to_json
from quantplug.kernels import KERNELS, requested_kernel
from quantplug.progress import track
from quantplug.tools.doctor import Trial, installed_versions, run_trials
from quantplug.tools.engine_check import EngineReport, check_engine


def doctor(device: Device = None, json: Json = False) -> None:
    """Show versions and the GPU, serve a tiny model in vLLM, and test each kernel. Exits with 1 on a fault."""
    requested_kernel()  # the trials name their kernels, so they would pass with a setting that fails every load
    target = torch_device(device)
    dtype = torch.float16 if target.type == "cuda" else torch.bfloat16
    versions = installed_versions()
    report = check_engine() if versions["vllm"] else EngineReport(True, "vLLM is not installed")
    machine = {
        "System": platform.platform(),
        "Device": _describe(target),
        "Settings": settings.as_shell_prefix().strip() or "the defaults",
        "Cache": str(settings.cache_folder()),
        "Plugin": report.plugin,
        "Engine": report.engine,
    }
    torch.manual_seed(0)
    trials = [trial for kernel in track(list(KERNELS), "Testing") for trial in run_trials(kernel, target, dtype)]
    healthy = report.is_healthy and not any(trial.failed for trial in trials)
    if json:
        facts = {name.lower(): fact for name, fact in machine.items()}
        print(to_json({"versions": versions, **facts, "trials": list(map(asdict, trials)), "healthy": healthy}))
    else:
        for name, fact in (versions | machine).items():
            print(f"{name}: {fact or 'none'}")
        print()
        print_table(("Kernel", "Sample", f"Result in {dtype}"), _rows(trials))
        print("\nNo fault found." if healthy else "\nThere is a fault. Put all of this output in a bug report.")
    raise typer.Exit(not healthy)


def _describe(device: torch.device) -> str:
    """Return a line that names the device and, for a GPU, its size."""
    if device.type != "cuda":
        return f"{device}{'' if torch.cuda.is_available() else ' (torch finds no CUDA GPU)'}"
    gpu = torch.cuda.get_device_properties(device)
    return (
        f"{device} of {torch.cuda.device_count()}, {gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
        f"{gpu.multi_processor_count} SMs, {size_text(gpu.total_memory)}"
    )


def _rows(trials: list[Trial]) -> list[tuple[str, str, str]]:
    """Return the table's rows. A kernel's samples with the same outcome share a row."""
    samples: dict[tuple[str, str], list[str]] = {}
    for trial in trials:
        result = trial.result.upper() if trial.failed else trial.result
        outcome = f"{result}: {trial.reason or f'relative error {trial.error:.1e}'}"
        samples.setdefault((trial.kernel, outcome), []).append(trial.sample)
    return [(kernel, ", ".join(names), outcome) for (kernel, outcome), names in samples.items()]
