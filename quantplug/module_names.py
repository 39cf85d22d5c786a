"""What checkpoints call the parts of a model."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings)$")
HEAD = re.compile(r"(^|\.)lm_head$")
MTP = re.compile(r"mtp|nextn")  # in the names of multi-token prediction's tensors, and of its config's keys
ROUTERS = (".gate", ".router", ".shared_expert_gate")  # beside a layer's experts
# Of sparse attention: these choose and compress the tokens to attend to. vLLM's classes build them dense.
TOKEN_SELECTOR = re.compile(r"\.(indexer\.(wk|weights_proj)$|compressor\.)")
LATENT_UP_PROJECTION = ".kv_b_proj"  # of multi-head latent attention (MLA)
GROUPED_OUTPUT_PROJECTION = ".wo_a"  # of DeepSeek V4: a matrix for each group of heads

GATE, UP, DOWN, GATE_UP = "gate_proj", "up_proj", "down_proj", "gate_up_proj"
# Each name of an expert's projection, with the usual name for it. The last two are Granite's.
PROJECTIONS = {name: name for name in (GATE, UP, DOWN, GATE_UP)}
PROJECTIONS |= {"w1": GATE, "w3": UP, "w2": DOWN, "w13": GATE_UP, "input_linear": GATE_UP, "output_linear": DOWN}
EXPERT_PROJECTIONS = (GATE, UP, DOWN), ("w1", "w3", "w2")  # of a gated expert that is a module
EXPERT_MATRIX = re.compile(rf"(?P<layer>.+)\.(?P<expert>[0-9]{{1,9}})\.(?P<projection>{'|'.join(PROJECTIONS)})")
FUSED_WEIGHTS = (GATE_UP, DOWN)  # where two tensors hold all experts of a layer
EXPERT_BIASES = tuple(f"{weight}_bias" for weight in FUSED_WEIGHTS)

# The scales of a KV cache in FP8. Older files call them the scales of outputs, and Mistral's of fake quantizers.
_OLD_CACHE_SCALES = {f".{name}_proj.output_scale": f".{name}_scale" for name in "qkv"}
_MISTRAL_CACHE_SCALE = "_fake_quantizer.qscale_act"
CACHE_SCALES = (*(f".{name}_scale" for name in ("q", "k", "v", "kv", "prob")), *_OLD_CACHE_SCALES, _MISTRAL_CACHE_SCALE)

_SYNONYMS = _OLD_CACHE_SCALES | {".qscale_weight": ".weight_scale", ".qscale_act": ".input_scale"}
_FUSED_PART = re.compile(
    r"(?<=\.)((?P<experts>experts)\.\d+\.\w+|(?P<qkv>[qkv]_proj)|(?P<gate_up>(gate|up)_proj|w[13])"
    r"|(?P<qkv_a>q_a_proj|kv_a_proj_with_mqa)|(?P<qkvz>in_proj_(qkv|z))|(?P<ba>in_proj_[ba]))$"
)


def canonical_key(key: str) -> str:
    """Return a tensor's key with the usual name for its scale, where older files or Mistral's have another."""
    if key.endswith(_MISTRAL_CACHE_SCALE):  # vLLM's classes for Mistral's layout know it
        return key
    for synonym, usual in _SYNONYMS.items():
        if key.endswith(synonym):
            return key.removesuffix(synonym) + usual
    return key


def fused_name(module: str) -> str:
    """Return a name that is the same for all modules that vLLM joins into one layer."""
    return _FUSED_PART.sub(lambda part: next(name for name, text in part.groupdict().items() if text), module)


def unfused_projections(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names of an expert's projections, with gate and up in the place of one that holds both."""
    return tuple(each for name in names for each in ((GATE, UP) if PROJECTIONS[name] == GATE_UP else (name,)))


def experts_module(layer: str) -> str:
    """Return the name under which a layer's experts are numbered. Stacks may lie one level up, as `moe.up_proj`."""
    return layer if layer.rpartition(".")[2] == "experts" else f"{layer}.experts"


def has_parts(module: str, parts: str) -> bool:
    """Return whether `parts`, such as `mlp` or `layers.0`, is a run of whole parts of the module's name.

    `parts` may be a glob, such as `layers.[0-3]` or `layers.*.down_proj`, in which `*` also stands for several parts.
    """
    return fnmatchcase(f".{module}.", f"*.{parts}.*")
