"""Makes the GPU tables of the README and the manual from docs/figures.json.

    python benchmarks/publish.py [RELEASE_CHECK_FILE]

It fills all between `<!-- NAME -->` and `<!-- end -->`. Given a release check's file, it first copies the headline
figures from there into figures.json.
"""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

import figures
from figures import Entry
from report import markdown

Entries = dict[str, Entry]
Cells = dict[str, dict[str, str]]  # by row and column

PAGES = [figures.ROOT / "README.md", *sorted(figures.FILE.parent.glob("*.md"))]
ONE_REQUEST = "Tokens/s, batch 1"
FEW_REQUESTS = "16 requests, tokens/s"
LONG_ANSWERS = "64 long answers, tokens/s"
WEIGHTS = "Loaded weights, GiB"
HEADLINE_ROWS = {  # the title, and the columns for one request and for many
    "hybrid": ("Qwen3.5-27B, with its MTP drafter", ONE_REQUEST, FEW_REQUESTS),
    "mixture": ("Qwen3-30B-A3B, a mixture of experts", ONE_REQUEST, FEW_REQUESTS),
    "long-answers": ("Llama-3.1-8B, long answers", ONE_REQUEST, LONG_ANSWERS),
}
HEADLINE_LEGEND = (
    "Each cell gives quantplug's tokens/s, those of the best stock setup measured, and their ratio, on random weights. "
    "quantplug has 4-bit weights, FP8 activations and an int8 head. Many requests are 16 of 1024 tokens in and 256 "
    "out, or for long answers 64 with 2048 out. There quantplug has its 4-bit KV cache, and stock vLLM an FP8 one."
)
COLUMNS = {  # that the manual shows of an entry's table
    "serving": ("Chat load, tokens/s", "A 4096-token prompt, ms", ONE_REQUEST, WEIGHTS),
    "hybrid": (ONE_REQUEST, FEW_REQUESTS, WEIGHTS),
    "mixture": (ONE_REQUEST, FEW_REQUESTS, WEIGHTS),
    "long-answers": (ONE_REQUEST, LONG_ANSWERS, "Tokens in a GiB of cache"),
    "decode": ("Decode tokens/s", "Model, GB"),
    "options": ("Perplexity", "KL divergence"),
}
DIGITS = {"options": 3}  # times vary between runs, and so get only two
SPEEDUP = "**speed over the best peer**"
SPEEDUPS = {  # an entry's batch sizes, and for each row a part of its table's caption and its row there
    "gemms": (
        ("1", "32", "256", "4096"),
        {
            "4 bits, FP8 activations": ("W4A8", SPEEDUP),
            "FP8 by row": ("FP8, back to back", SPEEDUP),
            "FP8 by block": ("fp8-block", SPEEDUP),
            "W8A8 in int8": ("W8A8", SPEEDUP),
            "NVFP4": ("nvfp4", SPEEDUP),
            "MXFP4": ("mxfp4", SPEEDUP),
            "MXFP4, FP8 activations": ("mxfp4", "**the same, with FP8 activations**"),
        },
    ),
    "experts": (
        ("1", "16", "256", "4096"),
        {
            "gpt-oss-20b, MXFP4": ("gpt-oss-20b", SPEEDUP),
            "Qwen3-30B-A3B, FP8 by block": ("Qwen3-30B-A3B,", SPEEDUP),
        },
    ),
}


def cells(table: list[str]) -> Cells:
    """Return the text of a Markdown table's cells."""
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table if line.startswith("|"))
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def rounded(figure: str | float, digits: int = 2) -> str:
    """Return a figure with so many significant digits. An empty cell stays empty."""
    if figure == "":
        return ""
    text = f"{float(str(figure).strip('*')):.{digits - 1}e}"
    decimals = max(digits - 1 - int(text.partition("e")[2]), 0)
    return f"{float(text):.{decimals}f}"


def distinct(texts: Iterable[str]) -> list[str]:
    """Return the texts that are not empty, each once."""
    return list(dict.fromkeys(filter(None, texts)))


def machine(entry: Entry) -> str:
    """Return a sentence with an entry's hardware and all its versions."""
    return f"{entry['hardware']}: {', '.join(f'{name} {version}' for name, version in entry['versions'].items())}."


def origin(entry: Entry) -> str:
    """Return the GPU and the releases that an entry is from."""
    versions = entry["versions"]
    return f"{entry['hardware'].partition(',')[0]}, with quantplug {versions['quantplug']} and vLLM {versions['vllm']}"


def absences(entries: Iterable[Entry]) -> list[str]:
    """Return a sentence for each side that is missing from these entries."""
    return distinct(f"{name} could not run." for entry in entries for name in entry.get("absent", ()))


def source(entry: Entry) -> str:
    """Return the line under a table: its command, where it ran, and which sides could not."""
    return " ".join([f"`{entry['command']}`, on an {origin(entry)}.", *absences([entry])])


def best_stock(sides: Cells, column: str) -> tuple[str, str]:
    """Return the best stock side's name and figure in a column of tokens/s."""
    stock = {name: row[column] for name, row in sides.items() if name.startswith("Stock") and row.get(column)}
    if not stock:
        raise SystemExit(f"No stock side has a figure for {column!r}.")
    best = max(stock, key=lambda name: float(stock[name]))
    return best.removeprefix("Stock "), stock[best]


def comparison(sides: Cells, column: str) -> str:
    """Return the cell that compares quantplug's side with the best stock side."""
    own = next((row.get(column) for name, row in sides.items() if name.startswith("quantplug")), None)
    if not own:
        raise SystemExit(f"quantplug has no figure for {column!r}.")
    name, stock = best_stock(sides, column)
    return f"{rounded(own)} against {rounded(stock)} ({name}): **{rounded(float(own) / float(stock))}**"


def headline(entries: Entries) -> list[str]:
    """Return the paragraphs of the README's table, from a release check's figures."""
    rows = []
    for name, (title, *columns) in HEADLINE_ROWS.items():
        sides = cells(entries[name]["tables"][0])
        rows.append([title, *(comparison(sides, column) for column in columns)])
    own = [entries[name] for name in HEADLINE_ROWS]
    places = " and an ".join(distinct(map(origin, own)))
    legend = " ".join([HEADLINE_LEGEND, f"They ran on an {places}.", *absences(own)])
    return [markdown(["Shape", "One request", "Many requests"], rows), legend]


def excerpt(entries: Entries, name: str) -> list[str]:
    """Return the paragraphs that show the chosen columns of an entry's table."""
    entry = entries[name]
    table = entry["tables"][0]
    rows = [
        [title, *(rounded(row.get(column, ""), DIGITS.get(name, 2)) for column in COLUMNS[name])]
        for title, row in cells(table).items()
    ]
    header = [table[0].split("|")[1].strip(), *COLUMNS[name]]
    return [markdown(header, rows), source(entry)]


def speedups(entries: Entries, name: str) -> list[str]:
    """Return the paragraphs of a table that gathers the speed over the best peer from several others."""
    batches, places = SPEEDUPS[name]
    rows = []
    for title, (caption, row) in places.items():
        (table,) = (table for table in entries[name]["tables"] if caption in table[0])
        ratios = cells(table)[row]
        rows.append([title, *(rounded(ratios[batch]) for batch in batches)])
    return [markdown(["Tokens", *batches], rows), source(entries[name])]


def paragraphs(entries: Entries, name: str) -> list[str]:
    """Return what belongs in the block of that name."""
    if name == "headline":
        return headline(entries)
    if name == "headline-sides":
        return [paragraph for each in HEADLINE_ROWS for paragraph in excerpt(entries, each)]
    if name == "machines":
        return ["\n".join(f"- {line}" for line in distinct(map(machine, entries.values())))]
    return speedups(entries, name) if name in SPEEDUPS else excerpt(entries, name)


def filled(page: str, entries: Entries) -> str:
    """Return the page with each of its blocks made anew."""

    def fill(match: re.Match[str]) -> str:
        return "\n\n".join([match[1], *paragraphs(entries, match[2]), "<!-- end -->"])

    return re.sub(r"^(<!-- ([\w-]+) -->)\n(?:(?!<!--).)*<!-- end -->", fill, page, flags=re.DOTALL | re.MULTILINE)


def headline_entries(file: Path) -> Entries:
    """Return the headline's entries from a release check's file. All must be from one GPU and one state of the code."""
    steps = figures.read(file)
    if missing := [name for name in HEADLINE_ROWS if not steps.get(name, {}).get("tables")]:
        raise SystemExit(f"{file} has no figures for {', '.join(missing)}.")
    if not all(figures.is_same_setting(steps[name], steps["hybrid"]) for name in HEADLINE_ROWS):
        raise SystemExit(f"The figures in {file} are from different GPUs, versions or code.")
    kept = ("command", *figures.SETTING, "commit", "tables", "absent")
    return {name: {key: steps[name][key] for key in kept if key in steps[name]} for name in HEADLINE_ROWS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release_check_file", nargs="?", type=Path)
    file = parser.parse_args().release_check_file
    new = headline_entries(file) if file else {}
    entries = figures.read(figures.FILE) | new
    texts = {page: filled(page.read_text(), entries) for page in PAGES}  # first, since a figure may be missing
    for name, entry in new.items():
        figures.record(figures.FILE, name, entry)
    for page, text in texts.items():
        page.write_text(text)
    if new and new["hybrid"]["code"] != figures.digest(figures.CODE):
        print("Note that these figures are from other code than this copy has.")


if __name__ == "__main__":
    main()
