"""Leaves a checkpoint to stock vLLM on a GPU where that has tensor-core kernels for it, and quantplug has none."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from quantplug import settings
from quantplug.checkpoint.config import with_side_file
from quantplug.errors import CheckpointError
from quantplug.formats import CheckpointConfig, format_of
from quantplug.formats.fp8 import W4afp8Format
from quantplug.formats.mxfp4 import Mxfp4Format
from quantplug.formats.scaled import MXFP8
from quantplug.logs import log_once, warn_once
from quantplug.scheme import FLOAT_SCHEMES, MXFP4, NVFP4, Scheme
from quantplug.serving import internals
from quantplug.serving.claim import REFUSALS, describe_refusal
from quantplug.serving.files import config_reader

logger = logging.getLogger(__name__)

_OURS = "quantplug"
_HOW_TO_KEEP = """To keep it with quantplug, add --additional-config '{"quantplug": {}}'"""
_ADA = (8, 9)
_BLACKWELL = (10, 0)
_BLOCK_FP8 = FLOAT_SCHEMES["fp8-block"]
_NAMES = {NVFP4: "NVFP4", MXFP4: "MXFP4", MXFP8: "MXFP8", _BLOCK_FP8: "FP8 by block"}


def stock_advantage(config: CheckpointConfig, capability: tuple[int, int]) -> str | None:
    """Return the names of a checkpoint's schemes for which only stock vLLM has tensor-core kernels, or None.

    Weight-only layers do not count: stock vLLM multiplies them in 16 bits, as we do. The exception is the experts of
    `mxfp4` files, for which it has FlashInfer's kernels on compute capability 10.x.
    """
    if config.method == W4afp8Format.name:  # Stock vLLM's kernel for these experts needs Hopper.
        return None
    if config.method == Mxfp4Format.name and capability[0] == _BLACKWELL[0]:
        return _NAMES[MXFP4]
    names = [_NAMES[scheme] for scheme in _stock_schemes(capability) if scheme in config.matched_activations]
    return " and ".join(names) or None


def hand_over(engine_args: Any, model_config: Any) -> Any:
    """Return the `ModelConfig` that the engine would have with no --quantization flag, if stock vLLM is to serve.

    Otherwise return `model_config`. The whole checkpoint goes one way, so that no layer meets the other's loader.
    """
    if engine_args.quantization != _OURS:
        return model_config
    capability = device_capability()
    if capability is None or not _stock_schemes(capability):
        return model_config
    read = config_reader(model_config.model, model_config.revision)
    stored_config = with_side_file(model_config.model_arch_config.quantization_config, read)
    schemes = stored_config and stock_advantage(format_of(stored_config).config, capability)
    if not schemes:
        return model_config
    if option := _own_option(engine_args):
        return _keep(model_config, f"{option} is set")
    stock_args = copy.copy(engine_args)
    stock_args.quantization = None
    try:
        stock_model_config = stock_args.create_model_config()
        if stock_model_config.quantization in (None, _OURS):
            return _keep(model_config, "stock vLLM cannot read it")
        VllmConfig.get_quantization_config(stock_model_config, stock_args.create_load_config())  # checks the dtype too
    except REFUSALS as error:
        return _keep(model_config, describe_refusal(error))
    warn_once(
        logger,
        f"quantplug hands this checkpoint over to stock vLLM's {stock_model_config.quantization}, which has "
        f"tensor-core kernels for {schemes} on this GPU. {_HOW_TO_KEEP}",
    )
    stock_model_config.quantplug_handed_over = True
    return stock_model_config


@contextmanager
def checking_scales(model: Any, model_config: Any) -> Iterator[None]:
    """Refuse a handed-over checkpoint if its load, in this block, leaves a layer without weight scales.

    Stock vLLM goes by the config, where quantplug goes by the tensors. If the config fails to list a dense layer,
    stock vLLM takes that weight for codes, and serves noise.
    """
    if not getattr(model_config, "quantplug_handed_over", False):
        yield
        return
    load_weights = model.load_weights

    def load_and_check(*args: Any, **kwargs: Any) -> set[str] | None:
        loaded = load_weights(*args, **kwargs)
        if loaded is None:
            logger.warning("vLLM's %s does not say what it loaded, so no scales are checked", type(model).__name__)
            return None
        others = {name for name, _ in model.named_parameters() if "weight_scale" not in name}
        try:
            internals.check_all_loaded(model, {*loaded, *others}, linear_layers_too=True)
        except ValueError as error:
            raise CheckpointError(
                f"{model_config.model} has no scales for layers that stock vLLM takes to be quantized. "
                f"{_HOW_TO_KEEP}. {error!s:.1000}"
            ) from error
        return loaded

    model.load_weights = load_and_check
    try:
        yield
    finally:
        model.load_weights = load_weights


def warn_if_stock_is_faster(config: CheckpointConfig) -> None:
    """Warn once if quantplug is to serve a checkpoint whose schemes have better kernels in stock vLLM."""
    capability = device_capability()
    if schemes := capability and stock_advantage(config, capability):
        warn_once(
            logger,
            f"Stock vLLM has faster kernels for {schemes} on this GPU. quantplug serves this checkpoint without them, "
            "so long prompts and large batches may be several times slower",
        )


def device_capability() -> tuple[int, int] | None:
    """Return the compute capability of the first NVIDIA GPU, or None. vLLM finds it without starting CUDA."""
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    return (capability.major, capability.minor) if capability else None


def _stock_schemes(capability: tuple[int, int]) -> list[Scheme]:
    """Return the schemes that stock vLLM can multiply in their own code on such a GPU, and quantplug cannot."""
    if capability >= _BLACKWELL:
        return list(_NAMES)
    return [_BLOCK_FP8] if capability == _ADA else []


def _own_option(engine_args: Any) -> str | None:
    """Return the name of a setting that only quantplug would honour, if the user has made one."""
    additional = engine_args.additional_config
    overrides = engine_args.hf_overrides
    is_set = {
        f"{_OURS!r} in --additional-config": isinstance(additional, dict) and _OURS in additional,
        "QUANTPLUG_KERNEL": settings.forced_kernel() is not None,
        "QUANTPLUG_FP8_ACTIVATIONS": settings.always_quantizes_activations(),
        "quantization_config_dict_json": isinstance(overrides, dict) and "quantization_config_dict_json" in overrides,
    }
    return next(filter(is_set.get, is_set), None)


def _keep(model_config: Any, reason: str) -> Any:
    """Log why the checkpoint stays with quantplug, and return `model_config`."""
    log_once(logger, logging.INFO, f"quantplug keeps this checkpoint, since {reason}")
    return model_config
