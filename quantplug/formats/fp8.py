"""Native FP8 files, as DeepSeek, Qwen and transformers write them, and the two formats that share their config.

The weights are E4M3, with scales by block or by tensor. The experts may have 4 bits.
"""

from collections.abc import Container
from typing import Self

import torch

from quantplug.formats.base import StoredTensor
from quantplug.formats.config import FINER_ACTIVATIONS, CheckpointConfig, Keys, LayerSettings, Rule, unused_activations
from quantplug.formats.floats import fp8_scheme
from quantplug.formats.patterns import Pattern
from quantplug.formats.scaled import MXFP8, USUAL_BLOCK, ScaledFormat
from quantplug.scheme import MXFP4, NVFP4, ActivationQuant, Scheme, ZeroPoint

_BLOCK = "weight_block_size"
_SHORT_SCALE = "scale"  # DeepSeek V4's name. Other models have dense parameters of that name
_EXPERT_DTYPE_KEYS = ("store_dtype", "expert_dtype", "routed_experts_quant_method")
_MXFP4_NAMES = ("fp4", "mxfp4")


class Fp8Format(ScaledFormat):
    """Reads the layers of checkpoints whose `quant_method` is `fp8`."""

    name = transformers_name = "fp8"
    marker_name = "weight_scale_inv"
    other_markers = ("weight_scale",)
    side_files = ("quantization_config.json",)

    @classmethod
    def layout_of(cls, config: Keys) -> str | None:
        """Accept `deepseek_v4_fp8` too, because vLLM renames the method to that."""
        return cls.name if config.text("quant_method", "method") in (cls.name, "deepseek_v4_fp8") else None

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        block = config.sizes(_BLOCK)
        # With no block size, vLLM expects scales by tensor, and transformers by block.
        others = [] if block else [fp8_scheme(USUAL_BLOCK, activations=False)]
        # DeepSeek V4 has its `expert_dtype` outside this config, so there the tensors alone tell of MXFP4.
        others.append(MXFP4)
        scheme = fp8_scheme(block, activations=block is None)
        return cls(_checkpoint_config(cls.name, config, scheme, _fp4_experts(config), others))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return *super().stored_tensors(), StoredTensor(_SHORT_SCALE, torch.float32, output_axis=None)

    def has_marker(self, names: Container[str], prefix: str = "") -> bool:
        """Count `scale` as a marker too, but only beside a `weight`."""
        has_short_scale = prefix + _SHORT_SCALE in names and f"{prefix}weight" in names
        return has_short_scale or super().has_marker(names, prefix)


class Mxfp8Format(ScaledFormat):
    """Reads MiniMax's `mxfp8` files: E4M3 weights with a power of two for each 32 columns."""

    name = transformers_name = "mxfp8"

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        block = config.sizes(_BLOCK)
        scheme = fp8_scheme(block, activations=False) if block else MXFP8
        return cls(_checkpoint_config(cls.name, config, scheme, _fp4_experts(config), []))


class W4afp8Format(ScaledFormat):
    """Reads `w4afp8` files: experts in signed 4-bit integers with FP8 activations, and all else in FP8 by block."""

    name = transformers_name = "w4afp8"

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        scheme = fp8_scheme(config.sizes(_BLOCK) or USUAL_BLOCK, activations=False)
        group_size = config.positive("group_size") or 128
        experts = Scheme(4, group_size, ZeroPoint.SYMMETRIC, activations=ActivationQuant())
        return cls(_checkpoint_config(cls.name, config, scheme, experts, []))


def _fp4_experts(config: Keys) -> Scheme | None:
    """Return the FP4 scheme that a config gives the experts, or None. Refuse any other scheme of their own."""
    dtypes = {config.choice(key, ("fp8", *_MXFP4_NAMES)) for key in _EXPERT_DTYPE_KEYS}
    if config.choice("moe_quant_algo", ["nvfp4"]):
        config.choice("moe_quant_format", ["nvfp4-pack-quantized"])
        config.choice("group_size", [str(NVFP4.group_size)])
        return NVFP4
    return MXFP4 if dtypes.intersection(_MXFP4_NAMES) else None


def _checkpoint_config(
    method: str, config: Keys, scheme: Scheme, experts: Scheme | None, others: list[Scheme]
) -> CheckpointConfig:
    """Return the config of a file in `scheme`, whose `experts` may differ, and whose tensors may show `others`."""
    config.choice("fmt", ["e4m3", "float8_e4m3fn"])
    config.choice("scale_fmt", ["float", "ue8m0"])
    config.choice("activation_scheme", ["dynamic", "static"])
    rules = (Rule(Pattern(r".*\.experts\b", "quant_method"), LayerSettings(experts)),) if experts else ()
    notes = [] if scheme.activations else [FINER_ACTIVATIONS]
    matched = [] if scheme.activations else [scheme]
    if experts == NVFP4:
        notes.append(unused_activations("FP4"))
        matched.append(NVFP4)
    return CheckpointConfig(
        method,
        method,
        LayerSettings(scheme),
        rules,
        skipped=config.names("ignored_layers") or config.names("modules_to_not_convert") or (),
        notes=tuple(notes),
        other_schemes=(experts, *others) if experts else tuple(others),
        matched_activations=tuple(matched),
    )
