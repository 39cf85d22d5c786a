"""Checks and times quantplug's kernels on the four GEMMs of one transformer layer, beside the installed peers.

    python benchmarks/gemm.py [--suite SUITE ...] [--json FILE]

All contenders get the same weight, in bfloat16 and by default at 4 bits in symmetric groups of 128. Each is checked
against the reference, and replays a CUDA graph over enough copies of the weight to keep the L2 cold. They take turns,
and the median of 9 counts. "Floor" is a kernel that only reads the same bytes: a yardstick, not a bound. "Path of other
GPUs" is the `cuda` kernel, forced. The tile rule was fitted on Llama-3.1-8B's shapes, and `models` tries others.
"""

import argparse
import json
import multiprocessing
import operator
import statistics
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import contenders
import torch
from contenders import DTYPE, FLOAT_PEERS, FP8_PEERS, INT8_PEERS, PEERS, W4A8_PEERS, dtype_of
from report import OURS_A8, PEER_NAMES, gemm_tables

from quantplug import QuantWeight, Scheme, ZeroPoint, quantize
from quantplug.kernels import base
from quantplug.packing import pack
from quantplug.scheme import ActivationQuant
from quantplug.tools.timing import Replay, cold_copy_count

MODELS = {  # rows and columns of qkv, o, gate_up and down
    "Llama-3.1-8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Qwen2.5-7B": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
    "Llama-3.2-1B": [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)],
    "Llama-70B, a quarter": [(2560, 8192), (8192, 2048), (14336, 8192), (8192, 7168)],
}
MAIN_MODEL, *OTHER_MODELS = MODELS
BATCHES = (1, 16, 32, 64, 128, 256, 1024, 4096)
BETWEEN = (2, 8, 24, 48, 100, 500)
TOLERANCE = 4e-3
A8_TOLERANCES = {"FP8": 3e-2, "fp8-block": 3e-2, "W4A8": base.TOLERANCE_8BIT}  # what rounding to 8 bits costs
INT8_BITS = {"W8A8": 8, "W2A8, as BitNet": 2}
A8_TOLERANCES |= dict.fromkeys(INT8_BITS, 1.5e-2)
ROUNDS = 9


@dataclass(frozen=True)
class Case:
    model: str
    bits: int | str  # or the name of a comparison of its own
    batches: tuple[int, ...]
    thorough: bool = False  # adds our variants, cuBLAS, and the timing between ordinary kernels


SUITES = {
    "main": [Case(MAIN_MODEL, 4, tuple(sorted(BATCHES + BETWEEN)), thorough=True)],
    "widths": [Case(MAIN_MODEL, bits, BATCHES) for bits in (1, 2, 3, 5, 6, 7, 8)],
    "models": [Case(model, 4, BATCHES[:6]) for model in OTHER_MODELS],
    "fp8": [Case(MAIN_MODEL, "FP8", (1, 8, 16, 32, 64, 100, 128, 160, 256, 500, 1024, 4096), thorough=True)],
    "invariance": [Case(MAIN_MODEL, "4 bits in any batch", (1, 16, 64, 256, 1024, 4096))],
    "floats": [Case(MAIN_MODEL, name, BATCHES) for name in (*FLOAT_PEERS, "4 bits in groups of 64")],
    "int8": [Case(MAIN_MODEL, name, BATCHES) for name in INT8_BITS],
    "w4a8": [Case(MAIN_MODEL, "W4A8", (1, 32, 48, 56, 64, 100, 128, 256, 500, 1024, 4096))],
}


def symmetric_weight(dense, bits) -> QuantWeight:
    weight = quantize(dense, f"int{bits}-g128" + "-sym" * (bits > 1))  # no recipe makes symmetric 1-bit weights
    return QuantWeight(
        Scheme(bits, 128, ZeroPoint.SYMMETRIC), weight.in_features, weight.codes, weight.scales.to(DTYPE)
    )


def along_axis_0(dense, bits=4, group=64) -> QuantWeight:
    """As HQQ groups it: the rows that share a scale lie `rows / group` apart."""
    period, columns = len(dense) // group, dense.shape[1]
    groups = quantize(dense.view(group, -1).T, f"int{bits}-hqq")
    codes = pack(groups.unpack_codes().T.reshape(dense.shape), bits)
    tables = (table.view(period, columns) for table in (groups.scales, groups.zeros))
    row_group = torch.arange(len(dense), dtype=torch.int32, device=dense.device) % period
    return QuantWeight(Scheme(bits, 1, ZeroPoint.FLOAT), columns, codes, *tables, row_group)


def entrants(case, dense):
    """Name -> contender, and the weight that it gets."""
    if case.bits == "FP8":
        field = {"quantplug": contenders.ours, "floor": contenders.read_floor, **FP8_PEERS}
        field |= {"quantplug, always quantizing": contenders.ours_always_quantizing, "cuBLAS bf16": contenders.cublas}
        weight = quantize(dense, "fp8")
        return {name: (contender, weight) for name, contender in field.items()}
    if case.bits in FLOAT_PEERS:
        field = {"quantplug": contenders.ours, **FLOAT_PEERS[case.bits], "cuBLAS bf16": contenders.cublas}
        if case.bits == "mxfp4":  # stock Humming rounds its activations, unasked
            field = {"quantplug": contenders.ours, OURS_A8: partial(contenders.ours, activations="fp8")} | field
        weight = quantize(dense, case.bits)
        return {name: (contender, weight) for name, contender in field.items()}
    if case.bits in INT8_BITS:
        plain = quantize(dense, f"int{INT8_BITS[case.bits]}-sym")
        weight = replace(plain, scheme=replace(plain.scheme, activations=ActivationQuant(int8=True)))
        field = {"quantplug": (contenders.ours, weight), "16-bit activations": (contenders.ours, plain)}
        field |= {name: (peer, plain) for name, peer in INT8_PEERS.items()}
        return field | {"cuBLAS bf16": (contenders.cublas, plain)}
    if case.bits == "4 bits in groups of 64":
        field = {recipe: (contenders.ours, quantize(dense, recipe)) for recipe in ("int4-g64", "nf4", "int4-g64-hqq")}
        field["HQQ's axis 0, group 64"] = contenders.ours, along_axis_0(dense)
        return field | {"cuBLAS bf16": (contenders.cublas, field["int4-g64"][1])}
    if isinstance(case.bits, str):
        field = {"quantplug": contenders.ours, "batch-invariant": contenders.ours_batch_invariant}
        if case.bits == "W4A8":
            field = {"quantplug": partial(contenders.ours, activations="fp8"), "16-bit activations": contenders.ours}
            field |= W4A8_PEERS
        field["cuBLAS bf16"] = contenders.cublas
        weight = symmetric_weight(dense, 4)
        return {name: (contender, weight) for name, contender in field.items()}
    weight = symmetric_weight(dense, case.bits)
    field = {"quantplug": (contenders.ours, weight), "floor": (contenders.read_floor, weight)}
    field |= {name: (peer, weight) for name, peer in PEERS.items()}
    if case.thorough:
        whole = replace(quantize(dense, f"int{case.bits}-g128"), scales=weight.scales)
        fractions = (whole.zeros + torch.rand_like(weight.scales) - 0.5).to(DTYPE)
        fractional = replace(whole, scheme=replace(whole.scheme, zero_point=ZeroPoint.FLOAT), zeros=fractions)
        shuffled = replace(weight, column_group=weight.column_groups()[torch.randperm(weight.in_features)])
        field |= {
            "integer zero-points": (contenders.ours, whole),
            "float zero-points": (contenders.ours, fractional),
            "act-order": (contenders.ours, shuffled),
            "HQQ's axis 0, group 64": (contenders.ours, along_axis_0(dense, case.bits)),
            "path of other GPUs": (partial(contenders.ours, kernel="cuda"), weight),
            "cuBLAS bf16": (contenders.cublas, weight),
        }
    return field


def random_dense(shape):
    return torch.randn(shape, dtype=DTYPE, device="cuda") * 0.02


def after_a_kernel(layer, x):
    return layer(x * 1.5)


def measure(case, shape):
    """Yields one record a contender, batch size and setting."""
    layers, references = {}, {}
    for name, (contender, weight) in entrants(case, random_dense(shape)).items():
        if make := contender(weight):
            stored_bytes = weight.codes.nbytes * (16 // weight.scheme.bits if contender is contenders.cublas else 1)
            layers[name] = [make() for _ in range(cold_copy_count(stored_bytes))]
            references[name] = weight
    for tokens in case.batches:
        x, errors = torch.randn(tokens, shape[1], dtype=DTYPE, device="cuda"), {}
        running = {name: copies for name, copies in layers.items() if name != "floor" or tokens == 1}
        inputs = {name: x.to(dtype_of(name)) for name in running}
        for name in running.keys() - {"floor"}:
            expected = x.float() @ references[name].dequantize(torch.float32).T
            errors[name] = ((running[name][-1](inputs[name]) - expected).norm() / expected.norm()).item()
            # A peer may round its partial sums; the limit for it only proves that it got the right weight.
            limit = A8_TOLERANCES.get(case.bits, TOLERANCE * (5 if name in PEER_NAMES else 1))
            if name == OURS_A8 or name in W4A8_PEERS or name.startswith("stock"):  # DeepGEMM rounds weights again
                limit = base.TOLERANCE_8BIT * (1.5 if name in PEER_NAMES else 1)
            if not errors[name] <= limit:
                raise SystemExit(f"{name} is wrong by {errors[name]:.2g} at {tokens} tokens, {case.bits} bits, {shape}")
        for chained in (False, True) if case.thorough and tokens <= 256 else (False,):
            call = after_a_kernel if chained else operator.call
            replays = {
                name: Replay([partial(call, layer, inputs[name]) for layer in copies], tokens)
                for name, copies in running.items()
            }
            for name, microseconds in take_turns(replays, repeats=3 if tokens <= 64 else 1).items():
                where = {"model": case.model, "bits": case.bits, "shape": shape, "tokens": tokens, "chained": chained}
                yield where | {"name": name, "us": round(microseconds, 2), "error": round(errors.get(name, 0), 5)}
        torch.cuda.empty_cache()


def take_turns(replays, repeats):
    """Large batches reach the power limit, so turns are short, and each round starts with another contender."""
    names, times = list(replays), {name: [] for name in replays}
    for turn in range(ROUNDS):
        first = turn * len(names) // ROUNDS
        for name in names[first:] + names[:first]:
            times[name].append(replays[name].microseconds(repeats))
    return {name: statistics.median(values) for name, values in times.items()}


def compile_ahead(job):
    """Fills the disk caches. Humming and BitBLAS take seconds a kernel."""
    case, shape, name = job
    if name not in (field := entrants(case, random_dense(shape))):
        return
    contender, weight = field[name]
    if make := contender(weight):
        layer = make()
        for tokens in case.batches:
            layer(torch.zeros(tokens, shape[1], dtype=dtype_of(name), device="cuda"))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["main"])
    parser.add_argument("--json", type=Path, help="also write every timing here")
    parser.add_argument("--jobs", type=int, default=min(multiprocessing.cpu_count(), 16), help="compiling processes")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")

    problems = [(case, shape) for suite in options.suite for case in SUITES[suite] for shape in MODELS[case.model]]
    slow_to_build = [
        name for name in ("quantplug", *PEER_NAMES) if any(part in name for part in ("quantplug", "humming", "BitBLAS"))
    ]
    if options.jobs > 1:
        with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
            pool.map(compile_ahead, [(*problem, name) for name in slow_to_build for problem in problems], chunksize=1)

    torch.manual_seed(0)
    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "records": []}
    for problem in problems:
        results["records"] += measure(*problem)
        if options.json:
            options.json.write_text(json.dumps(results))
    print(gemm_tables(results))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
