"""Gives a speculative drafter 4 bits unasked. The target checks every draft, so a drafter's errors change no output.

Dense layers are quantized as they load, like a dense model's. The head gets a quantized copy that only the drafter's
logits come from, since vLLM often shares the head itself with the target, and some classes read it as a dense tensor.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from quantplug.kernels import Spec
from quantplug.quantizers.recipes import parse_recipe
from quantplug.scheme import Scheme
from quantplug.serving import internals
from quantplug.serving.config import QuantplugConfig
from quantplug.serving.head import QuantizedCopy
from quantplug.serving.layer import loader_of
from quantplug.serving.options import Options

logger = logging.getLogger(__name__)

DRAFT_SCHEME = parse_recipe("int4-g128")  # docs/performance.md compares it with others
_METHODS = ("mtp", "eagle", "eagle3", "draft_model")  # the classes of others multiply by their layers' dense weights
_DENSE_METHODS = (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
_HEAD_NAMES = ("lm_head", "shared_head.head")


def is_our_method(quantization: str | None) -> bool:
    """Return whether a value of `--quantization` selects quantplug."""
    return quantization is not None and issubclass(get_quantization_config(quantization), QuantplugConfig)


def scheme_for_draft_layers(vllm_config: Any) -> Scheme | None:
    """Return the scheme for the dense layers of an engine's drafter, or None if they get no special one."""
    speculation = vllm_config.speculative_config
    if speculation is None:  # as under `--runner draft`
        return None
    target_method = speculation.target_model_config.quantization
    if not is_our_method(target_method) or _reason_to_keep_drafter(vllm_config):
        return None
    is_users_choice = speculation.quantization not in (None, target_method)  # vLLM fills in the target's for MTP
    return None if is_users_choice else DRAFT_SCHEME


def quantize_draft_heads(vllm_config: Any, target: nn.Module, drafter: nn.Module) -> None:
    """Make a loaded drafter compute its logits from 4-bit copies of its heads, or log why it does not."""
    if not is_our_method(vllm_config.model_config.quantization):
        return
    if reason := _reason_to_keep_drafter(vllm_config):
        logger.info("The drafter is not given 4 bits, since %s", reason)
        return
    shared = set(target.modules())
    heads = {layer for name, layer in drafter.named_modules(remove_duplicate=False) if name.endswith(_HEAD_NAMES)}
    processors = [layer for layer in drafter.modules() if isinstance(layer, LogitsProcessor) and layer not in shared]
    copies = {}
    for head in heads:
        base = getattr(head, "base_layer", head)  # LoRA wraps a head that is the embedding too
        reason = _reason_to_keep_head(vllm_config, drafter, processors) or _reason_to_keep_weight(base, head in shared)
        if reason:
            logger.info("The drafter's head gets no 4-bit copy, since %s", reason)
            continue
        copy = copies[head] = QuantizedCopy(partial(_dense_weight, base), DRAFT_SCHEME)
        copy.refresh()
        whose = "the target's head" if head in shared else "its head"
        logger.info("The drafter's logits come from a copy of %s in %s: %.1f MiB", whose, DRAFT_SCHEME, copy.mebibytes)
        if head in shared:
            internals.call_after_target_reloads(drafter, copy.refresh)
        else:
            internals.call_after_every_load(head, copy.refresh)
    for processor in processors if copies else ():
        internals.wrap_head_projection(processor, partial(_project, copies))


def _project(
    copies: dict[nn.Module, QuantizedCopy],
    stock: Callable[..., Tensor],
    head: nn.Module,
    hidden_states: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """Return a rank's logits, from the head's copy if it has one."""
    return copies[head].apply(hidden_states, bias) if head in copies else stock(head, hidden_states, bias)


def _dense_weight(head: Any) -> Tensor:
    """Return this rank's rows of a head, unpacked if we hold them quantized."""
    loader = loader_of(head)
    return loader.parts[-1].dequantize(head) if loader else head.weight.data


def _reason_to_keep_drafter(vllm_config: Any) -> str | None:
    """Return why neither the drafter's layers nor its head get 4 bits, or None if they may."""
    speculation = vllm_config.speculative_config
    if Options.parse(vllm_config.additional_config).quantize_drafter is False:
        return "the option 'quantize_drafter' is false"
    if speculation.method not in _METHODS:
        return f"its method is {speculation.method}, and none of {', '.join(_METHODS)}"
    if speculation.rejection_sample_method == "fly":
        return "the rejection_sample_method fly lets a drafter change the output"
    if speculation.prefill_context_kv_only:
        return "under prefill_context_kv_only it fills a cache for another engine"
    return None


def _reason_to_keep_head(vllm_config: Any, drafter: nn.Module, processors: list[Any]) -> str | None:
    """Return why the drafter could not use a copy of any head, or None if it could."""
    if vllm_config.speculative_config.draft_lm_head_quantization:
        return "draft_lm_head_quantization is set"
    if not processors or getattr(drafter, "masked_embedding", None) is not None:
        return f"{type(drafter).__name__} computes its logits in a way of its own"
    if any(processor.head_dtype not in (None, vllm_config.model_config.dtype) for processor in processors):
        return "head_dtype is not the model's dtype"
    return None


def _reason_to_keep_weight(head: Any, is_shared: bool) -> str | None:
    """Return why a copy of this head is of no use, or None. Of quantized heads, only the target's wide one gets one."""
    loader = loader_of(head)
    if loader is None:
        return (
            None
            if isinstance(getattr(head, "quant_method", None), _DENSE_METHODS)
            else "it is no dense layer of vLLM's"
        )
    if not loader.parts:
        return "it has no weights"
    if not is_shared:
        return "it is served as it is stored"
    spec = loader.parts[-1].spec
    is_narrow = spec is not None and Spec.parse(spec).scheme.bits <= DRAFT_SCHEME.bits
    return f"the target's is in {loader.parts[-1].description}" if is_narrow else None
