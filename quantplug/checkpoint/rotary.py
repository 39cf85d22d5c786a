"""Stock vLLM reorders the rows of Llama 4's queries and keys as it loads them, but only in some of their tensors."""

from quantplug.scheme import Scheme

ROTARY_FAULT = "stock vLLM would reorder only some of the tensors of Llama 4's quantized q_proj and k_proj"
ROTARY_LAYERS = (".q_proj", ".k_proj")


def stock_misorders_rows(model_type: str, method: str, scheme: Scheme | None) -> bool:
    """Return whether stock vLLM misreads a `q_proj` or `k_proj` of this scheme, which is None for a dense one."""
    if scheme is None or not model_type.startswith("llama4"):
        return False
    has_other_tables = not scheme.symmetric or scheme.block_rows > 1
    return method == "gptq" or (method == "compressed-tensors" and has_other_tables)
