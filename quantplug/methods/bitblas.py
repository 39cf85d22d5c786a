"""`--quantization bitblas`, with the class interface that vLLM 0.15 had for it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from quantplug import formats
from quantplug.errors import CheckpointError, blaming
from quantplug.formats.base import warn_once
from quantplug.formats.bitblas import BitBLASFormat
from quantplug.formats.config import PER_CHANNEL
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.linear import QuantplugLinearMethod, drop_placeholders, receiver
from quantplug.packing import ceil_div
from quantplug.parts import Weight

_UNFILLED_MARK = list(b"not filled yet")


class BitBLASConfig(QuantplugConfig):
    """Serves BitBLAS files, GPTQ files, and dense models, which it quantizes as these arguments say."""

    def __init__(
        self,
        weight_bits: int = 4,
        group_size: int | None = 64,
        desc_act: bool | None = False,
        is_sym: bool | None = False,
        quant_method: str | None = "gptq",
        lm_head_quantized: bool = False,
        *,
        zeros_mode: str | None = None,
        interleaved: bool | None = None,
    ) -> None:
        super().__init__(
            {
                "checkpoint_format": "bitblas",
                "quant_method": quant_method,
                "bits": weight_bits,
                "group_size": PER_CHANNEL if group_size is None else group_size,
                "desc_act": desc_act,
                "sym": bool(is_sym),
                "lm_head": lm_head_quantized,
                "zeros_mode": zeros_mode,
                "interleaved": interleaved,
            }
        )

    def _adopt(self, stored_config: Mapping[str, Any]) -> None:
        super()._adopt(stored_config)
        config, default = self.format.config, self.format.config.default
        self.weight_bits = self.nbits = default.bits
        self.group_size = default.group_size or PER_CHANNEL
        self.desc_act = bool(default.act_order) and self.group_size != PER_CHANNEL
        self.is_sym = bool(default.symmetric)
        self.quant_method = config.method
        self.lm_head_quantized = config.quantized_head
        self.zeros_mode = config.zeros_mode or "quantized"
        self.storage_dtype, self.storage_torch_dtype = "int8", torch.int8
        self.pack_factor = Fraction(8, default.bits) if 8 % default.bits else 8 // default.bits

    def __repr__(self) -> str:
        names = ("weight_bits", "group_size", "desc_act", "is_sym", "quant_method")
        return f"BitBLASConfig({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    @classmethod
    def get_name(cls) -> str:
        return "bitblas"

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        layout = formats.claimed_layout(hf_quant_cfg)
        asked = layout is not None and user_quant == cls.get_name()
        # Stock vLLM would take a BitBLAS file for the method that its config names.
        misread = layout == "bitblas" and user_quant in (None, "gptq", "auto_gptq", "awq", "auto_awq")
        return cls.get_name() if asked or misread else None

    def linear_method(self) -> "BitBLASLinearMethod":
        return BitBLASLinearMethod(self)

    def format_for(self, names: Collection[str]) -> formats.Format:
        # Code written for vLLM 0.15 gives BitBLAS tensors whatever layout its config names.
        return self.format if self.in_engine or "qzeros" in names else BitBLASFormat(self.format.config)


class BitBLASLinearMethod(QuantplugLinearMethod):
    """Outside an engine, `qweight`, `scales` and `zeros` have BitBLAS's shapes and may be filled in place."""

    quant_config: BitBLASConfig

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        sizes = input_size_per_partition, output_partition_sizes, input_size, output_size
        super().create_weights(layer, *sizes, params_dtype, **extra_weight_attrs)
        if not self.quant_config.in_engine:
            self._create_fillable_weights(layer, sum(output_partition_sizes), input_size_per_partition, params_dtype)

    def _create_fillable_weights(self, layer: Any, rows: int, columns: int, dtype: torch.dtype) -> None:
        config, device = self.quant_config, torch.get_default_device()
        if device.type == "cpu" and torch.cuda.is_available():
            device = torch.device("cuda")
        groups = config.format.config.default.scheme.group_count(columns)
        zero_shape, zero_dtype = (groups, ceil_div(rows * config.weight_bits, 8)), torch.int8
        if config.zeros_mode != "quantized":
            zero_shape, zero_dtype = (rows, groups), dtype
        data = {
            "qweight": _unfilled((rows, ceil_div(columns * config.weight_bits, 8)), torch.int8, device),
            "scales": _unfilled((rows, groups), dtype, device),
            "zeros": _unfilled(zero_shape, zero_dtype, device),
        }
        layer.quantplug_scale_dtype, is_vllm_layer = None, isinstance(layer, LinearBase | ParallelLMHead)
        if not is_vllm_layer:  # nothing else can arrive, and a strict load_state_dict would miss the others
            drop_placeholders(layer)
        for stored in BitBLASFormat(config.format.config).stored_tensors():
            if stored.name in data:
                loader = receiver(layer, stored.name) if is_vllm_layer else _in_place_loader(layer, stored.name)
                self._register(layer, stored, data[stored.name], loader)

    def _loaded_parts(self, layer: Any, device: torch.device) -> list[Weight]:
        config = self.quant_config
        if config.in_engine or layer.quantplug_loader.has_received:
            return super()._loaded_parts(layer, device)
        tensors = {name: getattr(layer, name).data for name in ("qweight", "scales", "zeros")}
        # vLLM 0.15 never read a symmetric layer's `zeros`, so callers may leave it unfilled, or clear it.
        if config.is_sym and (_is_unfilled(tensors["zeros"]) or not tensors["zeros"].any()):
            del tensors["zeros"]
        stored = replace(config.format.config, rules=())
        if stored.interleaved is None:
            stored = replace(stored, interleaved=_was_written_in_float16(layer, config.weight_bits))
        with blaming(layer.quantplug_loader.prefix):
            if unfilled := [name for name, tensor in tensors.items() if _is_unfilled(tensor)]:
                raise CheckpointError(f"fill {' and '.join(unfilled)} before the first use")
            return [BitBLASFormat(stored).decode(tensors)]


def _unfilled(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Starts with a pattern that no real tensor has, so that one that was never filled can be refused."""
    tensor = torch.zeros(shape, dtype=dtype, device=device)
    mark = _UNFILLED_MARK[: tensor.numel()]
    tensor.view(-1)[: len(mark)] = torch.tensor(mark, dtype=dtype, device=device)
    return tensor


def _is_unfilled(tensor: Tensor) -> bool:
    return tensor.flatten()[: len(_UNFILLED_MARK)].tolist() == _UNFILLED_MARK[: tensor.numel()]


def _in_place_loader(layer: Any, name: str) -> Callable[..., None]:
    """The caller's own loader, which casts the scales: their dtype is noted first, as it tells the codes' order."""
    own_loader = layer.quantplug_loader.vllm_loader

    def weight_loader(param: Tensor, loaded_weight: Tensor, *arguments: Any, **options: Any) -> None:
        if name == "scales":
            layer.quantplug_scale_dtype = loaded_weight.dtype
        own_loader(param, loaded_weight, *arguments, **options)

    return weight_loader


def _was_written_in_float16(layer: Any, bits: int) -> bool:
    if layer.quantplug_scale_dtype is None and layer.scales.dtype == torch.bfloat16 and bits < 8:
        warn_once(
            "Taking codes filled in beside bfloat16 scales as not interleaved, as vLLM 0.15 did. "
            "If they come from a float16 file, as most do, pass interleaved=True to BitBLASConfig."
        )
    return bool((layer.quantplug_scale_dtype or layer.scales.dtype) != torch.bfloat16)
