"""The table in the log that says which layers got which scheme and kernel."""

import logging
import re
from collections.abc import Sequence
from itertools import groupby

from quantplug.kernels import Spec
from quantplug.layers.parts import Part

logger = logging.getLogger(__name__)

_FIRST_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


class Summary:
    """Logs itself when the last layer that it expects is prepared."""

    def __init__(self) -> None:
        self._expected: set[str] = set()
        self._served: dict[str, tuple[str, str]] = {}

    def expect(self, layer: str) -> None:
        self._expected.add(layer)

    def forget(self, layer: str) -> None:
        self._expected.discard(layer)

    def add_dense(self, layer: str) -> None:
        self._served[layer] = "dense", "vLLM's"

    def add(self, layer: str, parts: Sequence[Part]) -> None:
        kernels = dict.fromkeys(Spec.parse(part.spec).kernel if part.spec else "torch" for part in parts)
        self._served[layer] = " | ".join(part.description for part in parts), " | ".join(kernels)
        self.forget(layer)
        if not self._expected:
            logger.info("Layers, as quantplug serves them:\n%s", self.table())
            self._served.clear()

    def table(self) -> str:
        numbers: dict[tuple[str, str, str], list[int]] = {}
        for layer, (scheme, kernel) in self._served.items():
            found = numbers.setdefault((_FIRST_NUMBER.sub("*", layer, count=1), scheme, kernel), [])
            found += map(int, _FIRST_NUMBER.findall(layer)[:1])
        rows: list[tuple[str, ...]] = [("Layers", "Scheme", "Kernel")]
        rows += [(name.replace("*", _ranges(found)), *rest) for (name, *rest), found in sorted(numbers.items())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _ranges(numbers: list[int]) -> str:
    """0, 1, 2, 5 -> "{0-2,5}"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0]))
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(numbers) > 1 else text
