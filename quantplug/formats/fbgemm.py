"""FBGEMM FP8 files, as transformers writes them: E4M3 weights with one scale a row."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format, StoredTensor, require, require_present, skip_list
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings
from quantplug.formats.floats import decode_fp8
from quantplug.formats.readers import TransformersOutline, is_llama4
from quantplug.module_names import FUSED_WEIGHTS
from quantplug.scheme import DEFAULT_ACTIVATION_LIMIT, FLOAT_DTYPES, FP8, Scheme
from quantplug.weight import QuantWeight


class FbgemmFp8Format(Format):
    """Reads and writes FP8 linear layers, and Llama 4's fused experts."""

    name = "fbgemm_fp8"
    marker_name = "weight_scale"
    fuses_experts = True
    unused_names = ("input_scale", "input_scale_ub")
    default_recipe = "fp8"
    stock_vllm_fault = "stock vLLM has deprecated it"

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        limit = config.limit("activation_scale_ub") or DEFAULT_ACTIVATION_LIMIT
        settings = LayerSettings(Scheme.of_fp8(None if config.flag("weight_only") else limit))
        skipped = config.names("modules_to_not_convert") or ()
        has_head = bool(config.flag("lm_head"))
        return cls(CheckpointConfig(cls.name, cls.name, settings, skipped=skipped, quantized_head=has_head))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return StoredTensor("weight", FP8, output_axis=0), StoredTensor("weight_scale", torch.float32, output_axis=0)

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        weight = require_present(tensors, "weight")
        if weight.dtype != FP8 or weight.dim() != 2 or not weight.numel():
            raise CheckpointError(
                f"'weight' is {weight.dtype} {list(weight.shape)}; beside a scale it must be 2-D {FP8}"
            )
        scales = require(tensors, "weight_scale", FLOAT_DTYPES, None)
        if scales.shape not in ((len(weight), 1), (len(weight),)):
            raise CheckpointError(
                f"'weight_scale' is {list(scales.shape)}, which contradicts one scale for each of {len(weight)} rows"
            )
        return decode_fp8(tensors, "weight_scale", self.config.default.scheme)

    def transpose(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Flatten the scales too. Llama 4's are always by output, but its two tensors have them on different axes."""
        transposed = super().transpose(tensors)
        if "weight_scale" in transposed:
            transposed["weight_scale"] = transposed["weight_scale"].squeeze()
        return transposed

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        if not self.holds(weight.scheme, is_embedding=False) or weight.scales.shape[1] > 1:
            raise CheckpointError(f"an FBGEMM FP8 file cannot hold {weight.scheme}; quantize with the recipe fp8")
        scales = weight.with_scales_by_row().scales.float().contiguous()
        return {"weight": weight.codes.contiguous().view(FP8), "weight_scale": scales}

    def encode_experts(self, gate_up: Iterable[QuantWeight], down: Iterable[QuantWeight]) -> dict[str, Tensor]:
        tensors = {}
        for name, experts in zip(FUSED_WEIGHTS, (gate_up, down), strict=True):
            encoded = [self.encode(expert) for expert in experts]
            tensors[name] = torch.stack([each["weight"].T for each in encoded]).contiguous()
            tensors[f"{name}_scale"] = torch.stack([each["weight_scale"] for each in encoded])
        return tensors | {"gate_up_proj_scale": tensors["gate_up_proj_scale"].mT.contiguous()}

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        return scheme == Scheme.of_fp8(scheme.activation_limit)

    @classmethod
    def transformers_reader(cls, model: TransformersOutline) -> str | None:
        drops_scales = model.file.has_embedding or (model.expert_schemes and not is_llama4(model.file.model_type))
        return None if drops_scales else "transformers with FBGEMM"

    @classmethod
    def might_mislead_transformers(cls, model: TransformersOutline) -> bool:
        return True

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        limit, *others = {weight.scheme.activation_limit for weight in weights.values()}
        if others:
            raise CheckpointError("an FBGEMM FP8 file has one activation limit, but these layers have several")
        return describe_fp8(limit, skip_list(weights, dense))


def describe_fp8(activation_limit: float | None, skipped: Iterable[str]) -> dict[str, Any]:
    """Return an FBGEMM FP8 config. With a limit of None, it says that the activations are not quantized."""
    config: dict[str, Any] = {
        "quant_method": FbgemmFp8Format.name,
        "activation_scale_ub": DEFAULT_ACTIVATION_LIMIT if activation_limit is None else activation_limit,
        "modules_to_not_convert": list(skipped),
    }
    if activation_limit is None:
        config["weight_only"] = True  # our own key, for the recipe `fp8-weight-only`
    return config
