"""Puts quantplug in the place of transformers' own quantizers, and takes it out again."""

from typing import Any

from quantplug.formats import FORMATS

_displaced: list[tuple[dict[str, Any], str, Any]] = []


def register() -> None:
    """From now on, `from_pretrained` loads GPTQ, BitBLAS, HQQ and FBGEMM FP8 checkpoints through quantplug."""
    from quantplug.hf.quantizer import TABLES

    if _displaced:
        return
    for table, ours in TABLES:  # directly, since `register_quantizer` refuses a name that is taken
        for method in FORMATS:
            _displaced.append((table, method, table.get(method)))
            table[method] = ours


def unregister() -> None:
    """Undoes `register`. Models that are loaded keep working."""
    while _displaced:
        table, method, theirs = _displaced.pop()
        if theirs is None:
            del table[method]
        else:
            table[method] = theirs
