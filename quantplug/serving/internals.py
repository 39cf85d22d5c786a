"""Every name of vLLM's that quantplug needs and that is no public hook, each with the reason.

Elsewhere we use only the documented ways to add a method, a loader or a pass, and the public attributes of layers.
A new release of vLLM is most likely to break this file. tests/serving/test_internals.py has a test for each entry.
The 4-bit KV cache has its own such file, attention/internals.py.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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
_choosing_method: ContextVar[Any] = ContextVar("the ModelConfig that is choosing its method", default=None)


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


def call_after_drafter_loads(hook: Callable[[Any, nn.Module, nn.Module], None]) -> None:
    """Have vLLM call `hook(vllm_config, target, drafter)` once a drafter has the layers that it shares with the target.

    vLLM hands those over after the model loader has returned. It measures the weights' memory only after this hook.
    """
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    load = DraftModelSpeculator.load_model
    if hasattr(load, "__wrapped__"):
        return

    @wraps(load)
    def load_and_call(self: Any, target_model: nn.Module) -> None:
        load(self, target_model)
        hook(self.vllm_config, target_model, self.model)

    DraftModelSpeculator.load_model = load_and_call


def call_after_target_reloads(drafter: nn.Module, hook: Callable[[], None]) -> None:
    """Have vLLM call `hook` after each reload of the target and each weight transfer into it.

    It calls a method of this name on the drafter. A shared layer's own hook would also run when only the drafter has
    been reloaded, and after a level-2 sleep the layer then holds no weights yet.
    """
    earlier = getattr(drafter, "refresh_derived_weights", lambda: None)

    def call_both() -> None:
        earlier()
        hook()

    drafter.refresh_derived_weights = call_both  # type: ignore[assignment]


def wrap_head_projection(logits_processor: Any, project: Callable[..., torch.Tensor]) -> None:
    """Make one `LogitsProcessor` get its logits from `project(stock_projection, head, hidden_states, bias)`.

    The head's own method will not do, since the target may call the same head. Logits, local argmax and top-k all
    go through this name.
    """
    logits_processor._apply_head = partial(project, logits_processor._apply_head)


def is_softmax_router(router: Any) -> bool:
    """Return whether a mixture's router keeps the largest values of a softmax, with no bias, groups or scaling."""
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

    return type(router) is FusedTopKRouter and router.scoring_func == "softmax"


def replace_top_k(router: Any, choose: Callable[..., tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Make a router get its weights and expert ids from `choose(logits, is_padding)`.

    The router still records its choices for whoever asks. A monolithic method, which is the public way to get the
    logits, would lose that and LoRA.
    """
    from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

    def compute_routing(_hidden_states: torch.Tensor, logits: torch.Tensor, *_: Any, **__: Any) -> Any:
        return choose(logits, get_moe_padding_mask(len(logits)))

    router._compute_routing = compute_routing


def low_latency_gemm() -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    """Return vLLM's kernel for `x @ weight.T` on a few tokens in bfloat16, or None if it cannot run here."""
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16
    from vllm.platforms import current_platform

    has_gpu = current_platform.is_device_capability(90) or current_platform.is_device_capability_family(100)
    if not (current_platform.is_cuda() and has_gpu and ll_bf16.is_available()):
        return None
    return partial(ll_bf16.ll_bf16_gemm, output_dtype=torch.bfloat16)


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


def track_method_choice() -> None:
    """Make `model_config_choosing_method` work.

    vLLM shows `override_quantization_method` a checkpoint's config, but neither its location nor its revision.
    """
    from vllm.config import ModelConfig

    choose = ModelConfig._verify_quantization
    if hasattr(choose, "__wrapped__"):
        return

    @wraps(choose)
    def choose_tracked(self: Any) -> None:
        token = _choosing_method.set(self)
        try:
            choose(self)
        finally:
            _choosing_method.reset(token)

    ModelConfig._verify_quantization = choose_tracked


def model_config_choosing_method() -> Any:
    """Return the `ModelConfig` that is asking which method claims its checkpoint, or None if none is asking."""
    return _choosing_method.get()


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
