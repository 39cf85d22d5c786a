"""What a format needs to know of a file to tell whether stock vLLM and transformers open it, or misread it.

The formats' rules come from tests/serving/test_stock_loading.py, tests/hf/test_other_readers.py and dev/readers.py.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from quantplug.module_names import EMBEDDING, TOKEN_SELECTOR, fused_name
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight

_POOLING_HEAD = re.compile(r"(^|\.)(pooler|score|classifier)(\.|$)")
STOCK_GROUP_SIZES = (32, 64, 128)
# Stock vLLM reorders the rows of these layers of Llama 4 as it loads them, but only in some of their tensors.
ROTARY_LAYERS = (".q_proj", ".k_proj")
ROTARY_FAULT = "stock vLLM would reorder only some of the tensors of Llama 4's quantized q_proj and k_proj"


@dataclass(frozen=True)
class FileOutline:
    """A file that is about to be written. Its weights need not have their values."""

    model_type: str  # empty if transformers does not have the model
    weights: Mapping[str, QuantWeight]
    dense: Sequence[str]
    is_tied: bool  # the head is the embedding's matrix
    has_quantized_drafter: bool  # some weights are not the model's own, such as those of MTP layers
    has_static_scales: bool
    matched_activations: Collection[Scheme]  # see `CheckpointConfig`

    @property
    def has_embedding(self) -> bool:
        """Return whether the embedding is quantized."""
        return any(EMBEDDING.search(name) or name.endswith(".embeddings") for name in self.weights)

    @property
    def fits_stock_layers(self) -> bool:
        """Return whether the file meets what all of stock vLLM's methods need.

        The layers that it fuses must be alike, those that it builds dense must be dense, and all groups regular.
        """
        schemes: defaultdict[str, set[Scheme | None]] = defaultdict(set)
        for name in (*self.weights, *self.dense):
            schemes[fused_name(name)].add(self.weights[name].scheme if name in self.weights else None)
        if any(len(found) > 1 for found in schemes.values()):
            return False
        if any(TOKEN_SELECTOR.search(name) or _POOLING_HEAD.search(name) for name in self.weights):
            return False
        return all(map(has_regular_groups, self.weights.values()))


@dataclass(frozen=True)
class TransformersOutline:
    """A file as transformers' classes for the model meet it. Parts that they lack, such as MTP layers, do not count."""

    file: FileOutline
    layer_schemes: Collection[Scheme]  # of all but the experts
    expert_schemes: Collection[Scheme | None]  # None stands for a dense matrix among quantized ones
    joins_experts: bool  # they know how to join the quantized experts, if those have a module each
    joins_dense_experts: bool  # there are dense experts with a module each, which they join


def has_regular_groups(weight: QuantWeight) -> bool:
    """Return whether a weight has no act-order, and no short last group unless it has blocks."""
    scheme = weight.scheme
    is_whole = scheme.block_rows > 1 or weight.in_features % (scheme.group_size or 1) == 0
    return is_whole and weight.column_group is None


def is_llama4(model_type: str) -> bool:
    """Return whether a model type is that of Llama 4, or of its text part."""
    return model_type.startswith("llama4")
