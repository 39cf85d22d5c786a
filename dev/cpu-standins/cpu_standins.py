"""Plain-torch stand-ins for the C++ CPU ops that vLLM's official CUDA wheel lacks. For development only.

The scheduler, the loader, tensor parallelism and the HTTP server stay vLLM's own. Logit bias, `min_tokens` and
speculative decoding do not work. Nothing happens unless CPU_STANDINS=1.
"""

import os
from contextlib import suppress
from itertools import pairwise

import torch


def _write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    keep = slot_mapping >= 0
    slots, n, size = slot_mapping[keep], len(slot_mapping), key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[:n][keep]
    value_cache[slots // size, :, slots % size] = value[:n][keep]


def _attend(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    block_table,
    alibi_slopes,
    softcap,
    s_aux,
    sliding_window,
    **_,
):
    assert causal and alibi_slopes is None and not softcap
    window = sliding_window[0] + 1 if isinstance(sliding_window, tuple) else sliding_window
    starts, size = query_start_loc.tolist(), key_cache.shape[2]
    for i, n in enumerate(seq_lens.tolist()):
        lo, hi = starts[i], starts[i + 1]
        blocks = block_table[i, : -(-n // size)].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n].float() for c in (key_cache, value_cache))
        q = query[lo:hi].transpose(0, 1)[None].float()
        mask = torch.ones(hi - lo, n, dtype=torch.bool).tril(n - (hi - lo))
        mask = mask.triu(n - (hi - lo) - window + 1) if window > 0 else mask
        if s_aux is not None:  # a sink is a key with a fixed score and no value
            k, v = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (k, v))
            scores = torch.where(mask, 0, -torch.inf).expand(len(s_aux), -1, -1)
            mask = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, hi - lo, 1)], -1)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale, enable_gqa=True)
        output[lo:hi] = out[0].transpose(0, 1)


def _rows(idx, starts):
    """(row in batch, request slot, first token, end token) of each request."""
    s = starts.tolist()
    return [(i, r, s[i], s[i + 1]) for i, r in enumerate(idx.tolist()) if r >= 0]


def gather_block_table_cpu(table, out, idx, num_blocks, padded):
    for i, r in enumerate(idx.tolist()):
        out[i, : num_blocks[r]] = table[r, : num_blocks[r]]


def compute_slot_mapping_cpu(table, slots, idx, starts, pos, size, enabled, pad):
    slots.fill_(pad)
    for _, r, lo, hi in _rows(idx, starts) if enabled else ():
        slots[lo:hi] = table[r, pos[lo:hi] // size] * size + pos[lo:hi] % size


def prepare_prefill_inputs_cpu(ids, _next, idx, starts, tokens, prefill_len, done):
    for _, r, lo, hi in _rows(idx, starts):
        if done[r] < prefill_len[r]:
            ids[lo:hi] = tokens[r, done[r] : done[r] + hi - lo]


def prepare_pos_seq_lens_cpu(idx, starts, done, pos, seq_lens):
    seq_lens.zero_()
    for i, r, lo, hi in _rows(idx, starts):
        seq_lens[i] = done[r] + hi - lo
        pos[lo:hi] = done[r] + torch.arange(hi - lo)


def combine_sampled_and_draft_tokens_cpu(ids, idx, last, starts, seq_lens, prefill_len, _drafts, _cu, num_logits, _new):
    assert num_logits == len(idx), "no speculative decoding"
    for i, r, _, hi in _rows(idx, starts):
        if seq_lens[i] > prefill_len[r]:
            ids[hi - 1] = last[r].item()
    return starts[1 : len(idx) + 1].long() - 1


def post_update_cpu(idx, done, last, counts, sampled, num_sampled, rejected, starts, tokens, total):
    if starts is None:  # the first stages of a pipeline have counted their new tokens already
        starts = torch.zeros(len(idx) + 1, dtype=torch.int32)
    for i, r, lo, hi in _rows(idx, starts):
        for token in sampled[i, : num_sampled[i]].tolist():
            last[r] = tokens[r, total[r]] = token
            total[r] += 1
            if counts is not None:
                counts[r, token] += 1
        done[r] += hi - lo - rejected[i]


def get_prompt_logprobs_token_ids_cpu(n, starts, idx, done, tokens):
    out = torch.zeros(n, dtype=torch.int64)
    for _, r, lo, hi in _rows(idx, starts):
        ids = tokens[r, done[r] + 1 : done[r] + 1 + hi - lo]
        out[lo : lo + len(ids)] = ids
    return out


def gumbel_sample_cpu(logits, idx, temperature, seeds, pos, scale, *_):
    out = logits.argmax(-1)
    for i, r in enumerate(idx.tolist()):
        if t := temperature[r].item():
            rng = torch.Generator().manual_seed((int(seeds[r]) + int(pos[i])) % 2**63)
            probs = (logits[i].float() / (t if scale else 1)).softmax(-1)
            out[i] = torch.multinomial(probs, 1, generator=rng)
    return out


def mamba_chunk_scan_fwd_cpu(out, states, x, dt, decay, b, c, skip, gate, starts, chunk_states=None, *_):
    """Run Mamba-2's recurrence over each prompt, one token at a time."""
    assert gate is None and chunk_states is None
    b, c = (each.float().repeat_interleave(x.shape[1] // each.shape[1], 1) for each in (b, c))  # by head
    for state, (lo, hi) in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(lo, hi):
            state *= (dt[t] * decay).exp()[:, None, None]
            state += (dt[t, :, None] * x[t])[..., None] * b[t, :, None]
            out[t] = (state * c[t, :, None]).sum(-1) + skip.view(len(state), -1) * x[t]


def selective_state_update_cpu(
    states, x, dt, decay, b, c, skip, gate, dt_bias, softplus, slots, new_slots, _null, out, *_
):
    """Advance Mamba-2's recurrence by one token for each request."""
    assert gate is None and softplus
    b, c = (each.float().repeat_interleave(x.shape[1] // each.shape[1], 1)[:, :, None] for each in (b, c))  # by head
    dt = torch.nn.functional.softplus(dt + dt_bias)[..., None]
    advanced = states[slots.flatten()] * (dt * decay).exp() + dt * x[..., None] * b
    states[new_slots.flatten()] = advanced
    out[:] = (advanced * c).sum(-1) + skip * x


def _update_convolution(x, states, weight, bias, activation, slots, *_):
    """Advance Mamba's convolution by one token for each request."""
    window = torch.cat([states[slots.flatten()], x[..., None]], -1)
    states[slots.flatten()] = window[..., 1:]
    y = (window * weight).sum(-1) + (0 if bias is None else bias)
    return torch.nn.functional.silu(y) if activation else y


def _topk_softmax(weights, ids, _positions, logits, renormalize, bias=None, *_):
    assert bias is None
    weights[:], ids[:] = logits.float().softmax(-1).topk(ids.shape[1])
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)


def _expert_lora(y, x, downs, ups, ids, adapters):
    """Adds to `y`, `[tokens, slots, out]`. `ids` and `adapters` are -1 where there is none."""
    tokens, slots = torch.where((ids >= 0) & (adapters[:, None] >= 0))
    which = adapters[tokens], ids[tokens, slots]
    deltas = [up[which] @ down[which] @ x[tokens, slots, :, None] for down, up in zip(downs, ups, strict=True)]
    y[tokens, slots] += torch.cat(deltas, 1)[..., 0]


def _add_lora_w13(self, y, x, downs, ups, ids, _weights, expert_map, *_, **__):
    ids, adapters = ids if expert_map is None else expert_map[ids], self.token_lora_indices[: len(x)]
    _expert_lora(y, x[:, None].expand(*ids.shape, -1), downs, ups, ids, adapters)
    return None, ids, None, adapters


def _add_lora_w2(self, y, x, downs, ups, weights, _sorted, ids, _padded, adapters, *_, **__):
    _expert_lora(y, x.view(*ids.shape, -1) * weights[..., None], downs, ups, ids, adapters)


def _all_gatherv(self, tensors, dim, sizes):
    gathered = [None] * self.world_size
    torch.distributed.all_gather_object(gathered, tensors, self.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]


def _reduce_scatterv(self, tensor, dim, sizes):
    torch.distributed.all_reduce(total := tensor.clone(), group=self.cpu_group)
    return total.split(sizes, dim)[self.rank_in_group]


def _allow_experts_with_no_gate(config_class):
    """vLLM's own CPU kernels lack them, so its config refuses them in its last check."""
    check = config_class.__post_init__

    def lenient(self):
        with suppress(*[NotImplementedError] * (not self.activation.is_gated)):
            check(self)

    config_class.__post_init__ = lenient


def platform():  # vllm.platform_plugins
    return "vllm.platforms.cpu.CpuPlatform" if os.environ.get("CPU_STANDINS") == "1" else None


def register():  # vllm.general_plugins
    if os.environ.get("CPU_STANDINS") != "1":
        return
    from vllm import _cpu_ops as ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends import cpu_attn

    # A generic CPU gets vLLM's own Triton-free model runner.
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
    CpuPlatform.simple_compile_backend = "eager"
    torch.ops._C.silu_and_mul = torch.ops._C.gelu_new = None  # looked up, never called
    torch.ops._C.causal_conv1d_update_cpu_vec = _update_convolution
    torch.ops._moe_C.topk_softmax = _topk_softmax
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = _write_cache
    ops.cpu_attention_with_kv_cache = _attend
    # vLLM's own attention needs AVX-512 for an FP8 cache, which would tie the tests to the host.
    cpu_attn._get_attn_isa = lambda *_, **__: "vec"
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda cls, dtype: True)
    PunicaWrapperCPU.add_lora_w13, PunicaWrapperCPU.add_lora_w2 = _add_lora_w13, _add_lora_w2
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
    _allow_experts_with_no_gate(FusedMoEConfig)
    for name, fn in globals().items():
        if name.endswith("_cpu"):
            setattr(ops, name, fn)
