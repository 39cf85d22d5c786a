"""What the 4-bit KV cache cannot serve. Each is refused by name at start-up."""

from typing import Any

import torch
import vllm
from packaging.version import Version
from vllm.platforms import current_platform

from quantplug.errors import OptionError
from quantplug.kernels.attention import HEAD_SIZES, MAX_QUERIES, PAGE_TOKENS
from quantplug.serving.attention import internals

CACHE_DTYPE = "quantplug_int4"
DRAFT_ADVICE = """For a drafter, add "kv_cache_dtype": "auto" to --speculative-config"""


def refusal(what: str, advice: str = "") -> OptionError:
    """Return the error for something that the cache cannot serve."""
    return OptionError(f"--kv-cache-dtype {CACHE_DTYPE} does not support {what}" + (advice and f". {advice}"))


def check_engine(vllm_config: Any) -> None:
    """Raise an OptionError if the model, the platform or another flag rules the cache out."""
    if Version(vllm.__version__).release < (0, 36):
        raise refusal(f"vLLM {vllm.__version__}", "It needs 0.36")
    model = vllm_config.model_config
    cache = vllm_config.cache_config
    parallel = vllm_config.parallel_config
    is_gpu = current_platform.is_cuda()
    step_tokens = internals.longest_decode(vllm_config)
    prompt_tokens = internals.longest_prompt(vllm_config)
    _refuse_any(
        {
            f"the platform {current_platform.device_name}": not is_gpu and not current_platform.is_cpu(),
            "float32 on a GPU": is_gpu and model.dtype == torch.float32,
            "multi-head latent attention (MLA)": model.use_mla,
            "encoder-decoder models": model.is_encoder_decoder,
            "diffusion models": model.is_diffusion,
            # Pages mean something only with the statistics of the engine that wrote them.
            "KV connectors or KV offloading": vllm_config.kv_transfer_config is not None,
            "--kv-cache-dtype-skip-layers": bool(cache.kv_cache_dtype_skip_layers),
            "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
            f"a --block-size that is no multiple of {PAGE_TOKENS}": cache.block_size % PAGE_TOKENS != 0,
            "decode context parallelism": parallel.decode_context_parallel_size > 1,
            "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
            "microbatches (--enable-dbo)": parallel.use_ubatching,
            "elastic expert parallelism": parallel.enable_elastic_ep,
            f"speculation with more than {MAX_QUERIES} tokens a step": step_tokens > MAX_QUERIES,
            f"limits that allow no prompt of {MAX_QUERIES + 1} tokens": prompt_tokens <= MAX_QUERIES,
        }
    )


def check_layer(needs: Any) -> None:
    """Raise an OptionError if the cache cannot serve a layer, which vLLM describes by an `AttentionSelectorConfig`."""
    if needs.use_non_causal:
        raise refusal("attention that is not causal", DRAFT_ADVICE)
    if needs.use_mm_prefix:
        raise refusal("images whose tokens attend in both directions", "For text alone, add --language-model-only")
    if needs.head_size not in HEAD_SIZES:
        raise refusal(f"heads of size {needs.head_size}", f"It takes {', '.join(map(str, HEAD_SIZES))}")
    is_old_gpu = current_platform.is_cuda() and not current_platform.has_device_capability(80)
    _refuse_any(
        {
            "GPUs below compute capability 8.0": is_old_gpu,
            "multi-head latent attention (MLA)": needs.use_mla,
            "sparse attention": needs.use_sparse,
            f"{needs.attn_type} attention": needs.attn_type != "decoder",
            "reference sliding windows (R-SWA)": needs.use_rswa,
            "VLLM_BATCH_INVARIANT": needs.use_batch_invariant,
            "adaptive verification": needs.use_adaptive_verification,
        }
    )


def _refuse_any(cases: dict[str, bool]) -> None:
    for what, applies in cases.items():
        if applies:
            raise refusal(what)
