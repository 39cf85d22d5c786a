"""Every name of vLLM's that quantplug needs and that is no public hook, each with the reason.

Elsewhere we use only the documented ways to add a method, a loader or a pass, and the public attributes of layers.
A new release of vLLM is most likely to break this file. tests/serving/test_internals.py has a test for each entry.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_cls
from vllm.model_executor.offloader import get_offloader

NORM_OPS = ("vllm_ir::rms_norm", "vllm_ir::fused_add_rms_norm")
"""The norms in a compiled graph. vLLM's IR is the only place where a norm is still one node."""

_OFFLOADED = "_vllm_is_uva_offloaded"


def weight_files(loader: Any, model_config: Any) -> list[Path]:
    """Return the files that a `DefaultModelLoader` will read, after downloading them if need be.

    The choice depends on the load format, on Mistral's second copy and on the model's class. A copy of those rules
    would drift, and we would then index other files than vLLM loads.
    """
    model_class = get_model_cls(model_config)
    _, files, *_ = loader._prepare_weights(
        model_name_or_path=model_config.model,
        subfolder=None,
        revision=model_config.revision,
        fall_back_to_pt=getattr(model_class, "fall_back_to_pt_during_load", True),
        allow_patterns_overrides=getattr(model_class, "allow_patterns_overrides", None),
    )
    return sorted(map(Path, files))


def check_all_loaded(model: nn.Module, loaded: set[str], linear_layers_too: bool) -> None:
    """Raise a ValueError that names the model's parameters that are not in `loaded`.

    vLLM runs this check for dense models only, and only in its default loader. It uses no state of that loader.
    It knows a shared parameter, such as a router's, under one name only, so it is given all of them.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled = {id(parameters[name]) for name in loaded if name in parameters}
    aliases = {name for name, parameter in parameters.items() if id(parameter) in filled}
    DefaultModelLoader.track_weights_loading(None, model, loaded | aliases, quantized=linear_layers_too)


def skip_loaders_own_check(loader: Any) -> None:
    """Keep a loader from running `check_all_loaded` itself, after the load: it would report our packed tensors."""
    loader.enable_weights_track = False


def exempt_from_layerwise_reload(layer: nn.Module) -> None:
    """Make vLLM's layerwise reload leave the layer alone, so that it sees the same calls in both reload modes.

    That mode takes a layer for complete once enough elements were copied into its parameters. Ours take no copies.
    """
    layer._skip_layerwise_reload = True  # type: ignore[assignment]


def refuse_load_plans(layer: nn.Module) -> None:
    """Make vLLM refuse a weight transfer that would write into the layer's parameters without calling our loader.

    Call it after the model is built: gpt-oss's constructor takes the flag for vLLM's own online quantization.
    """
    layer.quantizes_on_load = True  # type: ignore[assignment]


def call_after_every_load(layer: nn.Module, hook: Callable[[], None]) -> None:
    """Have vLLM call `hook` at the end of the first load, and of every reload and weight transfer.

    It calls a method of this name on each module that has one. The quantization method's hook of the same name is
    skipped by the layerwise reload.
    """
    layer.process_weights_after_loading = hook  # type: ignore[assignment]


def is_offloaded(parameter: torch.Tensor) -> bool:
    """Return whether `--cpu-offload-gb` has moved the parameter to the host."""
    return hasattr(parameter, _OFFLOADED)


def offload(module: nn.Module, prefix: str) -> int | None:
    """Move a module's parameters to the host while `--cpu-offload-gb` has room.

    Returns the bytes that are offloaded in all if this call used up the room, and otherwise None. vLLM offloads a
    layer as it is built, when ours hold only empty placeholders. Its public call takes whole decoder layers.
    """
    offloader = get_offloader()
    before = offloader.cpu_offload_bytes
    offloader._maybe_offload_to_cpu(module, f"{prefix}.")
    is_used_up = before < offloader.cpu_offload_max_bytes <= offloader.cpu_offload_bytes
    return offloader.cpu_offload_bytes if is_used_up else None


def undeprecate(method: str) -> None:
    """Let vLLM start the quantization method of this name, which our class has taken over, with no further flag."""
    from vllm.model_executor.layers.quantization import DEPRECATED_QUANTIZATION_METHODS

    if method in DEPRECATED_QUANTIZATION_METHODS:
        DEPRECATED_QUANTIZATION_METHODS.remove(method)


def survive_unknown_algorithms(method_of: Callable[[Any], str | None]) -> None:
    """Let a config reach the quantization methods if `method_of` names its method, though vLLM would refuse it first.

    vLLM names the method of a bare hf_quant_config.json from a table, which lacks algorithms that it serves elsewhere,
    and raises before any method is asked.
    """
    from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

    normalize = ModelArchConfigConvertorBase._normalize_quantization_config
    if hasattr(normalize, "__wrapped__"):
        return

    @wraps(normalize)
    def normalize_or_name(self: Any, config: Any) -> Any:
        try:
            return normalize(self, config)
        except ValueError:
            method = method_of(config.quantization_config)
            if method is None:
                raise
            config.quantization_config["quant_method"] = method
            return config.quantization_config

    ModelArchConfigConvertorBase._normalize_quantization_config = normalize_or_name


def revise_model_configs(revise: Callable[[Any, Any], Any]) -> None:
    """Replace each `ModelConfig` that an engine's arguments make by `revise(engine_args, model_config)`.

    vLLM's hook for choosing a method, `override_quantization_method`, is not shown `additional_config`. By the time
    a config or a loader sees that, much has been derived from the method's name.
    """
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_model_config
    if hasattr(create, "__wrapped__"):
        return

    @wraps(create)
    def create_and_revise(self: Any) -> Any:
        return revise(self, create(self))

    EngineArgs.create_model_config = create_and_revise


def marlin_group_sizes() -> list[int]:
    """Return the group sizes that stock vLLM's GPTQ kernels take. It checks them only once it builds a layer."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils import MARLIN_SUPPORTED_GROUP_SIZES

    return MARLIN_SUPPORTED_GROUP_SIZES


@contextmanager
def quiet_loader_registry() -> Iterator[None]:
    """Silence the two lines that vLLM logs for each load format that is registered again, in every process."""
    logger = logging.getLogger("vllm.model_executor.model_loader")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


# The 4-bit KV cache needs all that follows. Only `watch_engines` runs for users who did not ask for that cache.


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
    """For each engine with this `--kv-cache-dtype`, call `check(vllm_config)` early, and `install(worker)` in each worker.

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

    def report_if_awake(*_: Any, **__: Any) -> None:
        if not asleep:
            ready(bool(worker.model_runner.req_states.req_id_to_index))

    def wake_up(_: None, tags: list[str] | None = None) -> None:
        asleep.difference_update(set(asleep) if tags is None else tags)
        report_if_awake()

    _after(worker, "sleep", lambda *_, **__: drop(("weights", "kv_cache")))
    _after(worker, "discard", lambda _, tags: drop(tags))
    _after(worker, "set_kv_cache_reclaimable", lambda _, reclaimable: emptied() if reclaimable else None)
    _after(worker.model_runner, "on_target_weights_replaced", lambda _: replaced())
    _after(worker, "wake_up", wake_up)
    _after(worker, "reload_weights", report_if_awake)
    _after(worker, "finish_weight_update", report_if_awake)


def longest_prompt(vllm_config: Any) -> int:
    """Return the most tokens that `run_prompt` takes: a step's, less those that the scheduler keeps for a drafter."""
    speculation = vllm_config.speculative_config
    drafts = 0 if speculation is None else speculation.max_num_new_slots_for_drafting
    return vllm_config.scheduler_config.max_num_batched_tokens - drafts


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
