"""The benchmarks' results as Markdown tables."""

from collections import defaultdict

PEER_NAMES = (
    *("humming", "humming, PDL", "machete", "marlin", "BitBLAS"),
    *("humming W4A8", "CUTLASS W4A8", "vLLM's CUTLASS", "torch._scaled_mm", "FBGEMM"),
    *(f"stock {backend}" for backend in ("humming", "marlin", "deep_gemm", "cutlass", "triton")),
)
OURS_A8 = "quantplug, FP8 activations"


def layer_times(results):
    """(model, bits, chained) -> name -> tokens -> microseconds, summed over the layer's GEMMs."""
    times = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    for record in results["records"]:
        times[record["model"], record["bits"], record["chained"]][record["name"]][record["tokens"]] += record["us"]
    return times


def speedups(times, ours="quantplug"):
    peers = [times[name] for name in PEER_NAMES if name in times]
    own = times.get(ours, {}) if peers else {}
    return {tokens: min(peer[tokens] for peer in peers) / us for tokens, us in own.items()}


def markdown(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def gemm_tables(results):
    """A full table for each case that ran beside cuBLAS, and one row for each other case."""
    sections, brief = [f"{results['gpu']}, torch {results['torch']}. Microseconds a layer."], {}
    for (model, bits, chained), times in layer_times(results).items():
        batches, ratios = list(next(iter(times.values()))), speedups(times)
        if "cuBLAS bf16" not in times:
            cells = {
                m: f"{us:.1f}" + (f" (**{ratios[m]:.2f}**)" if ratios else "") for m, us in times["quantplug"].items()
            }
            brief[f"{model}, {bits}-bit"] = {"Floor": f"{times['floor'][1]:.1f}"} | cells
            continue
        rows = [[name, *(f"{us[m]:.1f}" if m in us else "" for m in batches)] for name, us in times.items()]
        if ratios:
            rows.append(["**speed over the best peer**", *(f"**{ratio:.2f}**" for ratio in ratios.values())])
        if with_a8 := speedups(times, OURS_A8):
            rows.append(["**the same, with FP8 activations**", *(f"**{ratio:.2f}**" for ratio in with_a8.values())])
        width = bits if isinstance(bits, str) else f"{bits} bits"
        sections.append(f"{model}, {width}, {'after ordinary kernels' if chained else 'back to back'}:")
        sections.append(markdown(["Tokens", *batches], rows))
    if brief:
        columns = list(dict.fromkeys(column for cells in brief.values() for column in cells))
        rows = [[name, *(cells.get(column, "") for column in columns)] for name, cells in brief.items()]
        sections.append("Back to back, with the speed over the best peer:")
        sections.append(markdown(["Tokens", *columns], rows))
    return "\n\n".join(sections)
