"""Which compressed-tensors files stock vLLM and transformers open."""

from dataclasses import replace

from quantplug.errors import CheckpointError
from quantplug.formats.compressed_tensors_config import W4A8
from quantplug.formats.readers import STOCK_GROUP_SIZES, FileOutline, TransformersOutline, has_regular_groups
from quantplug.module_names import DOWN, EMBEDDING, EXPERT_MATRIX, fused_name
from quantplug.scheme import MXFP4, Code, Scheme
from quantplug.weight import QuantWeight

_FP8_BLOCK = (128, 128)
_FAILING_IN_STOCK_VLLM = ("bloom", "zaya")
_TAKING_EMBEDDINGS = ("llama", "qwen3_moe")  # Most of stock vLLM's classes build theirs dense.
# In transformers, these classes read a layer's `weight` as they are built, which a packed layer lacks.
_NEEDING_WEIGHTS = ("falcon", "gpt_bigcode", "mamba2", "modernbert-decoder")


def opens_in_stock_vllm(file: FileOutline) -> bool:
    """Return whether stock vLLM has a kernel for each weight. Raise if it would misread one."""
    for name, weight in file.weights.items():
        if file.model_type == "gpt_oss" and EXPERT_MATRIX.fullmatch(name):
            raise CheckpointError(f"{name}: stock vLLM would not alternate the rows of these experts, as gpt-oss needs")
        if weight.zeros is not None and fused_name(name) != name and weight.out_features * weight.scheme.bits % 32:
            raise CheckpointError(
                f"{name}: its {weight.out_features} zero-points fill no whole words, so stock vLLM would misplace them"
            )
    if file.model_type in _FAILING_IN_STOCK_VLLM or not file.fits_stock_layers:
        return False
    if file.has_embedding and (file.is_tied or file.model_type not in _TAKING_EMBEDDINGS):
        return False
    return all(_has_stock_kernel(name, weight, file) for name, weight in file.weights.items())


def _has_stock_kernel(name: str, weight: QuantWeight, file: FileOutline) -> bool:
    scheme = weight.scheme
    is_expert = bool(EXPERT_MATRIX.fullmatch(name))
    if EMBEDDING.search(name) and not (scheme.code is Code.INTEGER and scheme.symmetric):
        return False
    if scheme.fp8:
        is_by_block = (scheme.block_rows, scheme.group_size) == _FP8_BLOCK
        ends_its_layer = fused_name(name) == name or name.endswith((DOWN, "kv_a_proj_with_mqa"))
        has_whole_blocks = ends_its_layer or weight.out_features % scheme.block_rows == 0
        has_fp8_inputs = bool(scheme.activations) or scheme in file.matched_activations
        return (is_by_block or not scheme.group_size) and has_whole_blocks and (has_fp8_inputs or not is_expert)
    if scheme.code is Code.E2M1:
        return True
    if scheme.activations and replace(scheme, activations=None) == W4A8:
        return not any(size % (256 if is_expert else 128) for size in weight.shape)
    if is_expert:
        return scheme.group_size in STOCK_GROUP_SIZES and (scheme.symmetric or scheme.bits != 8)
    return scheme.group_size in (None, *STOCK_GROUP_SIZES)


def transformers_reader(model: TransformersOutline) -> str | None:
    """Return the words that say how transformers opens the file, or None if it does not."""
    file = model.file
    if file.has_static_scales or not all(map(has_regular_groups, file.weights.values())):
        return None
    # It takes all experts that it joins to be quantized, and alike.
    is_alike = len(model.expert_schemes) <= 1 and not model.joins_dense_experts
    if not (model.joins_experts and is_alike and all(map(_needs_only_scales, model.expert_schemes))):
        return None
    # Only unpacking reads zero-points and embeddings, and gives FP4 in the model's dtype.
    is_simple = all(scheme.symmetric and scheme.code is not Code.E2M1 for scheme in model.layer_schemes)
    if is_simple and not file.has_embedding and file.model_type not in _NEEDING_WEIGHTS:
        return "transformers with compressed-tensors"
    # Unpacking takes all layers to be alike, and fails on zero-points that fit in one word.
    if any(each.zeros is not None and each.out_features * each.scheme.bits <= 32 for each in file.weights.values()):
        return None
    is_uniform = len({*model.layer_schemes, *model.expert_schemes}) == 1
    return "transformers with CompressedTensorsConfig(dequantize=True)" if is_uniform else None


def _needs_only_scales(scheme: Scheme | None) -> bool:
    """Return whether experts are quantized with no zero-points and no global scale, which transformers would drop."""
    if scheme is None:
        return False
    return scheme.symmetric and (scheme.code is not Code.E2M1 or scheme.group_size == MXFP4.group_size)
