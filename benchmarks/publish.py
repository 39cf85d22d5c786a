"""Makes the GPU tables of the README and the manual, and the chart, from docs/figures.json.

    python benchmarks/publish.py

It fills all between `<!-- NAME -->` and `<!-- end -->`. `<!-- NAME 0 -->` takes only that entry's first table.
"""

import argparse
import json
import re

from figures import COMMANDS, FILE
from report import PEER_NAMES, markdown

PAGES = [FILE.parent.parent / "README.md", *sorted(FILE.parent.glob("*.md"))]
HEADLINE_ROWS = ("quantplug, 4 bits, both options", "quantplug, 4 bits", "quantplug, FP8 weights")
HEADLINE_COLUMNS = ("Chat load, tokens/s", "A 4096-token prompt, ms", "Tokens/s, batch 1", "Tokens/s, batch 64")


def cells(table):
    """Row -> column -> text."""
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table if line.startswith("|"))
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def source(entry):
    versions = ", ".join(f"{name} {version}" for name, version in entry["versions"].items())
    absent = "".join(f" {name} could not run." for name in entry.get("absent", ()))
    return f"{entry['hardware']}; {versions}; commit {entry['commit']}.{absent}"


def headline(entry):
    sides = cells(entry["tables"][0])

    def best_stock(column):
        stock = (name for name in sides if name.startswith("Stock"))
        best = (min if column.endswith("ms") else max)(stock, key=lambda name: float(sides[name][column]))
        return f"{sides[best][column]} ({best.removeprefix('Stock ')})"

    rows = [[name, *(sides[name][column] for column in HEADLINE_COLUMNS)] for name in HEADLINE_ROWS]
    rows.append(["The best stock setup measured", *map(best_stock, HEADLINE_COLUMNS)])
    return [markdown(["", *HEADLINE_COLUMNS], rows), source(entry)]


def paragraphs(figures, name, index):
    if name == "headline":
        return headline(figures["serving"])
    if not (entry := figures.get(name)):
        return [f"`python benchmarks/{COMMANDS[name]}` has no figures yet."]
    tables = [entry["tables"][int(index)]] if index else entry["tables"]
    return [
        f"`{entry['command']}`: {source(entry)}",
        *("\n".join(table).replace(":\n", ":\n\n", 1) for table in tables),
    ]


def filled(page, figures):
    def fill(match):
        return "\n\n".join([match[1], *paragraphs(figures, match[2], match[3]), "<!-- end -->"])

    return re.sub(
        r"^(<!-- ([\w-]+) ?(\d?) -->)\n(?:(?!<!--).)*<!-- end -->", fill, page, flags=re.DOTALL | re.MULTILINE
    )


def draw_chart(entry, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    rows = cells(entry["tables"][0])
    dense = {tokens: float(text) for tokens, text in rows["cuBLAS bf16"].items()}
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fixed"}
    pyplot.rcParams |= {"axes.spines.top": False, "axes.spines.right": False}
    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    for name in filter(rows.get, ("quantplug", *PEER_NAMES)):
        speeds = [dense[tokens] / float(text) for tokens, text in rows[name].items()]
        width = 3 if name == "quantplug" else 1.3
        axes.plot(list(map(int, dense)), speeds, marker="o", markersize=4, linewidth=width, label=name)
    floor = dense["1"] / float(rows["floor"]["1"])
    axes.axhline(1, color="grey", linestyle="--", linewidth=1, label="cuBLAS bf16")
    axes.axhline(floor, color="grey", linestyle=":", linewidth=1, label="only reading the weights")
    axes.set_xscale("log", base=2)
    ticks = [4**power for power in range(7)]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set(xlabel="Tokens in the batch", ylabel="Speed over cuBLAS bf16", ylim=(0, None))
    axes.set_title(f"One Llama-3.1-8B layer, 4-bit weights, {entry['hardware'].partition(',')[0]}")
    axes.legend(loc="upper right", bbox_to_anchor=(1, 0.94), frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    measured = json.loads(FILE.read_text())
    for each in PAGES:
        each.write_text(filled(each.read_text(), measured))
    draw_chart(measured["gemm"], FILE.with_name("speed.svg"))
