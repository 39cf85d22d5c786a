"""Which other programs open a checkpoint, and so which format it gets unless the user names one."""

from quantplug import formats
from quantplug.errors import CheckpointError
from quantplug.hf.contents import Contents
from quantplug.hf.readers.stock_vllm import opens_in_stock_vllm
from quantplug.module_names import EMBEDDING
from quantplug.weight import QuantWeight

_STOCK_FORMATS = ("mxfp4", "gptq", "compressed-tensors")  # Where several would do, the first is the best known.


def formats_to_try(contents: Contents) -> list[str]:
    """Return the formats that may hold the contents, the best first. The best are those that stock vLLM opens."""
    outlines = [each for layer in contents.layers for each in layer.outlines if isinstance(each, QuantWeight)]
    embeddings = [layer.outlines[0] for layer in contents.layers if EMBEDDING.search(layer.stored.name)]
    by_token = any(isinstance(each, QuantWeight) and each.row_group is None for each in embeddings)
    usual = formats.usual_format({outline.scheme for outline in outlines}, by_token)
    for_stock = [format for format in _STOCK_FORMATS if _serves_stock_vllm(contents, format)]
    keeping_scales = ["compressed-tensors"] if contents.scales else []
    return list(dict.fromkeys([*keeping_scales, *for_stock, usual, "quantplug"]))


def _serves_stock_vllm(contents: Contents, format: str) -> bool:
    try:
        return opens_in_stock_vllm(contents, format)
    except CheckpointError:  # The format cannot hold a layer, or not safely.
        return False
