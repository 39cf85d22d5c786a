"""Shares one GPU among the engines of tokens.py. As many as fit load together, and each is timed alone."""

import gc
import multiprocessing
import shutil
import time
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from loads import GIB, engine_options, needed_bytes
from shapes import Shape, write_checkpoint
from sides import Side
from timed_engine import measure


def sides_that_fit(sides: dict[str, Side], model: Shape, load: str, work: Path) -> dict[str, Side]:
    """Return the sides for which the GPU and the disk have room, and say what each of the others lacks."""
    fitting = {}
    for name, side in sides.items():
        all_files = {each.files for each in (*fitting.values(), side)}
        disk_bytes = 1.03 * sum(model.checkpoint_bytes(files.bits) for files in all_files)  # with an MTP layer
        needs = {
            "GPU memory": (needed_bytes([side], model, load), torch.cuda.mem_get_info()[0]),
            "disk in TMPDIR": (disk_bytes, shutil.disk_usage(work).free),
        }
        lacks = [
            f"about {needed / GIB:.0f} GiB of {what}, where {free / GIB:.0f} are free"
            for what, (needed, free) in needs.items()
            if needed > free
        ]
        if lacks:
            print(f"{side.title} does not fit: it needs {', and '.join(lacks)}.")
        else:
            fitting[name] = side
    return fitting


def groups_that_fit(sides: dict[str, Side], model: Shape, load: str) -> list[list[str]]:
    """Return the sides' names, in groups that can load together."""
    if load == "crowded":  # an engine that measures its own memory must load alone, after the files are written
        return [[], *([name] for name in sides)]
    free = torch.cuda.mem_get_info()[0]
    groups = []
    for name, side in sides.items():
        for group in groups:
            if needed_bytes([*(sides[each] for each in group), side], model, load) <= free:
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def free_memory() -> None:
    """Give the engines the GPU memory that this process no longer uses."""
    gc.collect()
    torch.cuda.empty_cache()


def write_files(sides: dict[str, Side], model: Shape, work: Path) -> None:
    """Write each checkpoint that the sides need, and tell each side's engine as soon as its own is there."""
    for name, side in sides.items():
        folder = work / "models" / side.files.format
        if not folder.exists():
            folder.mkdir(parents=True)
            write_checkpoint(folder, model, side.files.recipes, side.files.format)
            free_memory()
            print(f"Wrote the {side.files.format} files.", flush=True)
        (work / name / "files").touch()


def take_turns(engines: dict[str, BaseProcess], group: list[str], work: Path) -> Iterator[tuple[str, int]]:
    """Have a group's engines load at once and then run in turn, and yield each one's name and exit status."""
    for name in group:
        (work / name / "load").touch()
    for name, engine in engines.items():  # nothing may be busy beside a timing
        while engine.is_alive() and not (work / name / ("awaits-go" if name in group else "awaits-load")).exists():
            time.sleep(0.2)
    for name in group:
        (work / name / "go").touch()
        engines[name].join()
        yield name, engines[name].exitcode


def kill(engine: BaseProcess) -> None:
    """End an engine's process, and those that it started."""
    from vllm.utils.system_utils import kill_process_tree

    kill_process_tree(engine.pid)
    engine.join()


def run_sides(sides: dict[str, Side], model: Shape, load: str, work: Path, logs: Path) -> Iterator[tuple[str, int]]:
    """Run each side's engine, and yield its name and exit status. They all import while the files are written."""
    groups = groups_that_fit(sides, model, load)
    engines = {}
    for name, side in sides.items():
        gate = work / name
        gate.mkdir()
        if name in groups[0]:
            (gate / "load").touch()
        folder = work / "models" / side.files.format
        arguments = side, model, load, engine_options(side, model, load), folder, gate, logs / f"{name}.log"
        engines[name] = multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
        engines[name].start()
    try:
        write_files(sides, model, work)
        for group in groups:
            yield from take_turns(engines, group, work)
    finally:  # after an error here, they would wait for ever
        for engine in filter(BaseProcess.is_alive, engines.values()):
            kill(engine)
