"""Which other programs open a checkpoint, and so which format it gets unless the user names one."""

from collections.abc import Mapping, Sequence

from quantplug import formats
from quantplug.hf.contents import Contents
from quantplug.module_names import EMBEDDING, fused_name
from quantplug.weight import QuantWeight


def formats_to_try(contents: Contents) -> list[str]:
    """Return the formats that may hold the contents, the best first."""
    outlines = [each for layer in contents.layers for each in layer.outlines if isinstance(each, QuantWeight)]
    embeddings = [layer.outlines[0] for layer in contents.layers if EMBEDDING.search(layer.stored.name)]
    by_token = any(isinstance(each, QuantWeight) and each.row_group is None for each in embeddings)
    usual = formats.usual_format({outline.scheme for outline in outlines}, by_token)
    first = ["mxfp4"] if all(layer.biases for layer in contents.layers) else []
    return list(dict.fromkeys([*first, usual, "quantplug"]))


def readers_of(contents: Contents, fmt: formats.Format) -> list[str]:
    """Return the programs that open the contents in this format, without quantplug."""
    outlines = contents.outlines(fmt.name)
    schemes = {name: outline.description for name, outline in outlines.items()}
    return fmt.other_readers(outlines.values(), _fused_layers_agree(schemes, contents.dense_names()))


def _fused_layers_agree(schemes: Mapping[str, str], dense_names: Sequence[str]) -> bool:
    """Return whether each set of layers that vLLM fuses has one scheme, or is all dense."""
    schemes_by_group: dict[str, set[str | None]] = {}
    for name in (*schemes, *dense_names):
        schemes_by_group.setdefault(fused_name(name), set()).add(schemes.get(name))
    return all(len(found) == 1 for found in schemes_by_group.values())
