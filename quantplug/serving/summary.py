"""The tables in the log that tell how each layer is served."""

import re
from collections import defaultdict
from collections.abc import Mapping

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from quantplug.kernels import Spec
from quantplug.serving.layer import loader_of

_LAYER_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


def layer_table(model: nn.Module) -> str:
    """Return the table of a loaded model's schemes and kernels."""
    kinds = LinearBase | VocabParallelEmbedding | RoutedExperts
    cells = {name: _scheme_and_kernel(layer) for name, layer in model.named_modules() if isinstance(layer, kinds)}
    return table_by_layer(("Scheme", "Kernel"), cells)


def table_by_layer(headings: tuple[str, ...], cells: Mapping[str, tuple[str, ...]]) -> str:
    """Lay out each named layer's cells as a table. Layers that differ only in their number share a row."""
    numbers: defaultdict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for name, own_cells in cells.items():
        pattern = _LAYER_NUMBER.sub("*", name, count=1)
        numbers[pattern, own_cells] += map(int, _LAYER_NUMBER.findall(name)[:1])
    rows = [("Layers", *headings)]
    for (pattern, own_cells), found in sorted(numbers.items()):
        rows.append((pattern.replace("*", _as_ranges(found)), *own_cells))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _scheme_and_kernel(layer: nn.Module) -> tuple[str, str]:
    """Return a layer's two cells. A fused layer whose parts differ lists them all."""
    loader = loader_of(layer)
    if loader is None or not loader.parts:
        return "dense", "vLLM's"
    kernels = dict.fromkeys(Spec.parse(part.spec).kernel if part.spec else "torch" for part in loader.parts)
    return " | ".join(part.description for part in loader.parts), " | ".join(kernels)


def _as_ranges(numbers: list[int]) -> str:
    """Write numbers briefly: 0, 1, 2 and 5 become "{0-2,5}"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(numbers) > 1 else text
