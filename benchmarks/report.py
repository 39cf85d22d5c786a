"""Turns the JSON of gemm.py into Markdown tables and a chart.

python benchmarks/report.py FILE [--chart docs/speed.svg]
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

PEER_NAMES = (
    *("humming", "humming, PDL", "machete", "marlin", "BitBLAS"),
    *("humming W4A8", "CUTLASS W4A8", "vLLM's CUTLASS", "torch._scaled_mm", "FBGEMM"),
    *(f"stock {backend}" for backend in ("humming", "marlin", "deep_gemm", "cutlass", "triton")),
)


def layer_times(results):
    """(model, bits, chained) -> name -> tokens -> microseconds, summed over the layer's GEMMs."""
    times = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    for record in results["records"]:
        times[record["model"], record["bits"], record["chained"]][record["name"]][record["tokens"]] += record["us"]
    return times


def speedups(times):
    peers = [times[name] for name in PEER_NAMES if name in times]
    own = times["quantplug"] if peers else {}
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
        width = bits if isinstance(bits, str) else f"{bits} bits"
        sections.append(f"{model}, {width}, {'after ordinary kernels' if chained else 'back to back'}:")
        sections.append(markdown(["Tokens", *batches], rows))
    if brief:
        columns = list(dict.fromkeys(column for cells in brief.values() for column in cells))
        rows = [[name, *(cells.get(column, "") for column in columns)] for name, cells in brief.items()]
        sections.append("Back to back, with the speed over the best peer:")
        sections.append(markdown(["Tokens", *columns], rows))
    return "\n\n".join(sections)


def draw_chart(results, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    (model, bits, _), times = next(iter(layer_times(results).items()))
    dense = times["cuBLAS bf16"]
    pyplot.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "fixed",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    for name in ("quantplug", *PEER_NAMES):
        if name in times:
            speeds = [dense[tokens] / us for tokens, us in times[name].items()]
            axes.plot(
                list(times[name]),
                speeds,
                marker="o",
                markersize=4,
                linewidth=3 if name == "quantplug" else 1.3,
                label=name,
            )
    axes.axhline(1, color="grey", linestyle="--", linewidth=1, label="cuBLAS bf16")
    axes.axhline(
        dense[1] / times["floor"][1], color="grey", linestyle=":", linewidth=1, label="only reading the weights"
    )
    axes.set_xscale("log", base=2)
    ticks = [4**power for power in range(7)]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set(xlabel="Tokens in the batch", ylabel="Speed over cuBLAS bf16", ylim=(0, None))
    axes.set_title(f"One {model} layer, {bits}-bit weights, {results['gpu']}")
    axes.legend(loc="upper right", bbox_to_anchor=(1, 0.94), frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--chart", type=Path, help="needs the main suite")
    options = parser.parse_args()
    measured = json.loads(options.file.read_text())
    print(gemm_tables(measured))
    if options.chart:
        draw_chart(measured, options.chart)
