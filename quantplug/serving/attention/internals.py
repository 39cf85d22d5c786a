"""Every name of vLLM's that the 4-bit KV cache needs and that is no public hook, each with the reason.

Only `watch_engines` runs for users who did not ask for the cache. tests/serving/test_kv_cache_internals.py tests each
entry, or names the test that does.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any


def _after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Call `hook` with the result and the arguments of each call of a method. Raise if there is no such method."""
    method = getattr(owner, name)

    @wraps(method)
    def call_then_hook(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        hook(result, *args, **kwargs)
        return result

    setattr(owner, name, call_then_hook)


def watch_engines(cache_dtype: str, check: Callable[[Any], None], install: Callable[[Any], None]) -> bool:
    """For each engine with this type of cache, call `check(vllm_config)` early, and `install(worker)` in each worker.

    A worker then has its model runner, but no model yet. vLLM's own ways into it, `--worker-cls` and
    `--worker-extension-cls`, are further flags, and users may need them. Returns False if vLLM lacks these places.
    """
    try:
        from vllm.engine.arg_utils import EngineArgs
        from vllm.v1.worker.worker_base import WorkerWrapperBase
    except ImportError:
        return False
    if not hasattr(EngineArgs, "create_engine_config") or not hasattr(WorkerWrapperBase, "init_device"):
        return False

    def is_asked_for(vllm_config: Any) -> bool:
        return getattr(getattr(vllm_config, "cache_config", None), "cache_dtype", None) == cache_dtype

    def check_if_asked(vllm_config: Any, *_: Any, **__: Any) -> None:
        if is_asked_for(vllm_config):
            check(vllm_config)

    def install_if_asked(_result: None, wrapper: Any, *_: Any, **__: Any) -> None:
        if is_asked_for(getattr(wrapper, "vllm_config", None)):
            install(wrapper.worker)

    _after(EngineArgs, "create_engine_config", check_if_asked)
    _after(WorkerWrapperBase, "init_device", install_if_asked)
    return True


def choose_attention_backend(cache_dtype: str, path: str, check: Callable[[Any], None]) -> None:
    """Give the back end at `path` to each layer whose cache has this type, after `check` has seen what it needs.

    A platform chooses only among its own back ends, and the CPU's ignores `--attention-backend` too.
    """
    from vllm.platforms import current_platform

    choose = current_platform.get_attn_backend_cls

    def choose_ours_first(selected_backend: Any, attn_selector_config: Any, **options: Any) -> str:
        if attn_selector_config.kv_cache_dtype != cache_dtype:
            return choose(selected_backend, attn_selector_config=attn_selector_config, **options)
        check(attn_selector_config)
        return path

    current_platform.get_attn_backend_cls = choose_ours_first


def watch_start_up(
    worker: Any, loaded: Callable[[], None], take_memory: Callable[[int], int], warm_up: Callable[[Any], Any]
) -> None:
    """Join three stages of a worker's start, for none of which a back end has a hook.

    `loaded` runs when the model and its drafter are there. `take_memory` turns the bytes that are free for the cache
    into those that its pages get. `warm_up` runs once the pages exist, and must call vLLM's warm-up, which it is given.
    """
    available_memory = worker.determine_available_memory
    _after(worker, "load_model", lambda *_, **__: loaded())
    worker.determine_available_memory = lambda: take_memory(available_memory())
    worker.compile_or_warm_up_model = partial(warm_up, worker.compile_or_warm_up_model)


def offloaded_during_sleep(worker: Any) -> AbstractContextManager:
    """Return a context whose new tensors leave the GPU while the engine sleeps, and come back unchanged."""
    return worker._maybe_get_memory_pool_context(tag="runtime")


def watch_requests(
    worker: Any, admit: Callable[[int], None], release: Callable[[int], None], begin_step: Callable[[Any], None]
) -> None:
    """Report each request that enters or leaves the model runner, and the requests of each step, by their indices.

    A preempted request leaves, and enters again. A back end's metadata has the indices for some models only, and
    does not tell when an index has passed to another request.
    """
    runner = worker.model_runner
    states = runner.req_states
    _after(states, "add_request", lambda _, req_id, **__: admit(states.req_id_to_index[req_id]))
    _after(states, "remove_request", lambda index, *_: None if index is None else release(index))
    _after(runner, "prepare_attn", lambda _, input_batch: begin_step(input_batch.idx_mapping_np))


def watch_reloads(
    worker: Any, emptied: Callable[[], None], replaced: Callable[[], None], ready: Callable[[bool], None]
) -> None:
    """Report when the engine has dropped all that the cache held, and when the weights were replaced.

    `ready` is called when the model can run again after a reload or a sleep, with whether the runner has requests.
    """
    asleep: set[str] = set()

    def drop(tags: Any) -> None:
        asleep.update(tags)
        if "kv_cache" in tags:
            emptied()

    def report_if_awake() -> None:
        if not asleep:
            ready(bool(worker.model_runner.req_states.req_id_to_index))

    def replace_weights(*_: Any, **__: Any) -> None:
        replaced()
        report_if_awake()

    def wake_up(_: None, tags: list[str] | None = None) -> None:
        asleep.difference_update(set(asleep) if tags is None else tags)
        report_if_awake()

    _after(worker, "sleep", lambda *_, **__: drop(("weights", "kv_cache")))
    _after(worker, "discard", lambda _, tags: drop(tags))
    _after(worker, "set_kv_cache_reclaimable", lambda _, reclaimable: emptied() if reclaimable else None)
    _after(worker, "wake_up", wake_up)
    _after(worker, "reload_weights", replace_weights)
    _after(worker, "finish_weight_update", replace_weights)


def longest_decode(vllm_config: Any) -> int:
    """Return the most new tokens that a request has in a step after its prompt, in the model or in its drafter."""
    from vllm.v1.attention.backend import max_decode_query_len

    return max_decode_query_len(vllm_config)


def longest_prompt(vllm_config: Any) -> int:
    """Return the most tokens that `run_prompt` takes. The scheduler keeps some of a step's for a drafter."""
    speculation = vllm_config.speculative_config
    drafts = 0 if speculation is None else speculation.max_num_new_slots_for_drafting
    return min(vllm_config.scheduler_config.max_num_batched_tokens - drafts, vllm_config.model_config.max_model_len - 1)


def run_prompt(worker: Any, ids: list[int], skip: int) -> None:
    """Run one prompt as a real step, with `skip` added to every position but the first. The cache must be empty.

    vLLM's warm-up builds its steps in the same way. Its dummy runs would leave out Mamba's layers, and the stages of a
    pipeline would not hear from each other. All ranks must call this together.
    """
    from vllm import PoolingParams, SamplingParams
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu.warmup import _warmup_block_counter, _WarmupBlockIds

    runner = worker.model_runner
    count_blocks = _warmup_block_counter(runner)
    block_counts = [count_blocks(len(ids), group) for group in runner.kv_cache_config.kv_cache_groups]
    blocks = _WarmupBlockIds(runner)
    blocks.ensure(1, block_counts)
    if runner.is_pooling_model:
        pooling = PoolingParams(task=runner.model_config.get_pooling_task(runner.get_supported_tasks()))
        pooling.verify(runner.model_config)
        request = Request("_quantplug", ids, None, pooling)
    else:
        request = Request("_quantplug", ids, SamplingParams(temperature=0), None)

    step = SchedulerOutput.make_empty()
    step.finished_req_ids = set(runner.req_states.req_id_to_index)  # Any that are left were preempted.
    step.scheduled_new_reqs = [NewRequestData.from_request(request, blocks.alloc(block_counts), prefill_token_ids=ids)]
    step.num_scheduled_tokens = {request.request_id: len(ids)}
    step.total_num_scheduled_tokens = len(ids)
    step.num_spec_tokens_to_schedule = worker.vllm_config.num_scheduled_spec_tokens
    end = SchedulerOutput.make_empty()
    end.finished_req_ids = {request.request_id}

    with runner.eplb.suppress() if hasattr(runner, "eplb") else nullcontext():
        with _skipping_positions(runner.model_state, len(ids), skip):
            worker.execute_model(step)
        if not runner.is_pooling_model:
            worker.sample_tokens(None)
        worker.synchronize_device()  # The next step reuses buffers on the host that this one reads.
        worker.execute_model(end)
    if getattr(runner, "speculator", None) is not None:
        runner.speculator.reset_state()  # Some drafters learn from the requests that they see.


@contextmanager
def _skipping_positions(model_state: Any, tokens: int, skip: int) -> Iterator[None]:
    """Add `skip` to the positions that the model sees, but for the first, after the runner has made slots of them."""
    prepare_inputs = model_state.prepare_inputs
    moved = []

    def move(inputs: dict[str, Any], input_batch: Any, *_: Any) -> None:
        moved.append(inputs.get("positions", input_batch.positions)[..., 1:tokens].add_(skip))

    _after(model_state, "prepare_inputs", move)
    try:
        yield
    finally:
        model_state.prepare_inputs = prepare_inputs
        for positions in moved:
            positions.sub_(skip)


def flash_attention_version(head_size: int, has_sinks: bool, has_softcap: bool) -> int | None:
    """Return the version of FlashAttention that vLLM takes for such a layer on this GPU, or None if none serves it."""
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

    version = get_flash_attn_version(head_size=head_size, has_sinks=has_sinks, requires_softcap=has_softcap)
    return None if (has_sinks and version == 2) or (head_size > 256 and version != 4) else version


def flash_attention() -> Callable[..., Any]:
    """Return vLLM's FlashAttention. Its back ends read only their own paged caches, so we call what they call."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func


def triton_attention() -> Callable[..., Any]:
    """Return the attention that vLLM's Triton back end calls."""
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    return unified_attention
