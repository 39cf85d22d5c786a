"""Which of our files stock vLLM opens. tests/serving/test_stock_loading.py holds its own methods to these rules."""

from collections import defaultdict
from dataclasses import replace

from quantplug.checkpoint.rotary import ROTARY_FAULT, ROTARY_LAYERS, stock_misorders_rows
from quantplug.errors import CheckpointError
from quantplug.formats.compressed_tensors_config import W4A8
from quantplug.hf.contents import Contents
from quantplug.module_names import DOWN, EMBEDDING, EXPERT_MATRIX, TOKEN_SELECTOR, fused_name
from quantplug.scheme import Code, Scheme, ZeroPoint
from quantplug.weight import QuantWeight

_GROUP_SIZES = (32, 64, 128)
_FP8_BLOCK = (128, 128)
# dev/readers.py found these. Stock vLLM fails on them, mostly because it has other names for layers than the files.
_FAILING_TYPES = {
    "gptq": "bloom falcon_h1 glm4 gpt_oss granitemoehybrid longcat_flash mamba2 minicpm3 minimax_m2 zaya",
    "compressed-tensors": "bloom zaya",
}


def opens_in_stock_vllm(contents: Contents, format: str) -> bool:
    """Return whether vLLM serves the contents in this format on Hopper, if it has the model's class at all.

    Raise CheckpointError if the format cannot hold them, or if vLLM would load them with no error and wrong values.
    """
    outlines = contents.outlines(format)
    for name, outline in outlines.items():
        if fault := _misreading(contents.model_type, format, name, outline):
            raise CheckpointError(f"{name}: {fault}; skip the layer, or choose another format than {format}")
    if contents.model_type in _FAILING_TYPES.get(format, "").split() or any(map(TOKEN_SELECTOR.search, outlines)):
        return False
    if not (_fused_layers_agree(outlines, contents.dense_names()) and all(map(_is_regular, outlines.values()))):
        return False
    if format == "compressed-tensors":
        return all(_takes_compressed(name, each, contents.has_fp8_inputs(each)) for name, each in outlines.items())
    if contents.scales:
        return False
    if format == "gptq":
        # Its rules for single layers go by vLLM's names for them, which may differ from the file's.
        schemes = {outline.scheme for outline in outlines.values()}
        is_uniform = len(schemes) == 1 and not contents.dense_experts()
        return is_uniform and _takes_gptq(schemes.pop()) and not any(map(EMBEDDING.search, outlines))
    return format == "mxfp4" and contents.model_type == "gpt_oss"


def _misreading(model_type: str, format: str, name: str, weight: QuantWeight) -> str | None:
    """Return how stock vLLM would misread one matrix, if it would."""
    if name.endswith(ROTARY_LAYERS) and stock_misorders_rows(model_type, format, weight.scheme):
        return ROTARY_FAULT
    if format != "compressed-tensors":
        return None
    if model_type == "gpt_oss" and EXPERT_MATRIX.fullmatch(name):
        return "stock vLLM would not alternate the rows of these experts, as gpt-oss needs"
    if weight.zeros is not None and fused_name(name) != name and weight.out_features * weight.scheme.bits % 32:
        return f"its {weight.out_features} zero-points fill no whole words, so stock vLLM would misplace them"
    return None


def _fused_layers_agree(outlines: dict[str, QuantWeight], dense_names: list[str]) -> bool:
    """Return whether each set of layers that vLLM fuses has one scheme, or is all dense."""
    schemes: defaultdict[str, set[Scheme | None]] = defaultdict(set)
    for name in (*outlines, *dense_names):
        schemes[fused_name(name)].add(outlines[name].scheme if name in outlines else None)
    return all(len(found) == 1 for found in schemes.values())


def _is_regular(weight: QuantWeight) -> bool:
    """Return whether a weight has no act-order, no rotation, and no short last group."""
    has_whole_groups = weight.in_features % (weight.scheme.group_size or 1) == 0
    return has_whole_groups and weight.column_group is None and not weight.scheme.rotation


def _takes_gptq(scheme: Scheme) -> bool:
    is_plain = scheme == Scheme(scheme.bits, scheme.group_size, ZeroPoint.SYMMETRIC)
    return is_plain and scheme.bits in (4, 8) and scheme.group_size in (None, *_GROUP_SIZES)


def _takes_compressed(name: str, weight: QuantWeight, has_fp8_inputs: bool) -> bool:
    """Return whether vLLM's compressed-tensors method has a kernel for one matrix."""
    scheme = weight.scheme
    is_expert = bool(EXPERT_MATRIX.fullmatch(name))
    if EMBEDDING.search(name) and not (scheme.code is Code.INTEGER and scheme.symmetric):
        return False
    if scheme.fp8:
        is_by_block = (scheme.block_rows, scheme.group_size) == _FP8_BLOCK
        ends_its_layer = fused_name(name) == name or name.endswith((DOWN, "kv_a_proj_with_mqa"))
        has_whole_blocks = ends_its_layer or weight.out_features % scheme.block_rows == 0
        return (is_by_block or not scheme.group_size) and has_whole_blocks and (has_fp8_inputs or not is_expert)
    if scheme.code is not Code.INTEGER:
        return scheme.code is Code.E2M1
    if scheme.activations and replace(scheme, activations=None) == W4A8:
        return not any(size % (256 if is_expert else 128) for size in weight.shape)
    if scheme.zero_point is ZeroPoint.FLOAT or scheme.bits == 1 or scheme.int8_input:
        return False
    if is_expert:
        return scheme.group_size in _GROUP_SIZES and (scheme.symmetric or scheme.bits != 8)
    return scheme.group_size in (None, *_GROUP_SIZES)
