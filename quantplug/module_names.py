"""What checkpoints call the parts of a model."""

import re

EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings)$")
HEAD = re.compile(r"(^|\.)lm_head$")
ROUTERS = (".gate", ".router", ".shared_expert_gate")  # beside a layer's experts

EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")  # of an expert that is a module
FUSED_WEIGHTS = ("gate_up_proj", "down_proj")  # where two tensors hold all experts of a layer
EXPERT_BIASES = tuple(f"{weight}_bias" for weight in FUSED_WEIGHTS)
# For a KV cache in FP8. Older files call them the scales of outputs.
OLD_CACHE_SCALES = {f".{name}_proj.output_scale": f".{name}_scale" for name in "qkv"}
CACHE_SCALES = (*(f".{name}_scale" for name in ("q", "k", "v", "kv", "prob")), *OLD_CACHE_SCALES)

_FUSED_PART = re.compile(r"(?<=\.)((?P<experts>experts)\.\d+\.\w+|(?P<qkv>[qkv]_proj)|(?P<gate_up>(gate|up)_proj))$")


def fused_name(module: str) -> str:
    """The same for all modules that vLLM joins into one layer."""
    return _FUSED_PART.sub(lambda part: next(name for name, text in part.groupdict().items() if text), module)


def has_parts(module: str, parts: str) -> bool:
    """Whether `parts`, such as `mlp` or `layers.0`, is a run of whole parts of the name."""
    return f".{parts}." in f".{module}."
