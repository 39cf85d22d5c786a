"""The modules that hold one matrix. They subclass torch's own, which is how PEFT and others recognise a layer."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from quantplug.layers.base import PackedModule
from quantplug.layers.lazy import LazyWeight
from quantplug.layers.parts import Part, Weight, apply_parts, prepare_parts
from quantplug.weight import QuantWeight


class _Matrix(PackedModule):
    """One or more parts, stacked by rows."""

    def __init__(self, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None) -> None:
        super().__init__(weights, dtype, kernel)
        self._shape = sum(part.out_features for part in self.parts), weights[0].shape[1]

    def all_weights(self) -> list[Weight]:
        return [part.restore(self) for part in self.parts]

    def weights(self) -> list[Weight]:
        """The parts in canonical form, whatever layout their kernels hold them in."""
        return self.all_weights()

    def dequantize(self) -> Tensor:
        """The dense matrix, in the dtype of the activations."""
        return torch.cat([part.dequantize(self) for part in self.parts])

    @property
    def weight(self) -> Tensor:
        """Read-only. Asking for its shape, dtype or device unpacks nothing."""
        if torch.compiler.is_compiling():
            return self.dequantize()  # dropped from the graph unless its values are used
        return LazyWeight(torch.empty(self._shape, dtype=self.dtype, device="meta"), self.device, self.dequantize)

    def _weight_shapes(self) -> dict[str, tuple[int, int]]:
        return {f"{i}." if i else "": (part.out_features, self._shape[1]) for i, part in enumerate(self.parts)}


class QuantLinear(_Matrix, nn.Linear):  # type: ignore[override]
    """`x @ weight.T + bias`, where the weight is one or more parts, stacked by rows, that stay packed."""

    def __init__(
        self, weights: Sequence[Weight], bias: Tensor | None, dtype: torch.dtype, kernel: str | None = None
    ) -> None:
        super().__init__(weights, dtype, kernel)
        self.out_features, self.in_features = self._shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"the bias has shape {list(bias.shape)}, but the layer has {self.out_features} outputs")
        own_bias = None if bias is None else bias.detach().to(self.device, dtype, copy=True)
        self.register_parameter("bias", None if own_bias is None else nn.Parameter(own_bias, requires_grad=False))

    @classmethod
    def from_weight(
        cls,
        weight: QuantWeight,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        kernel: str | None = None,
        *,
        activations: str | None = None,
    ) -> Self:
        """`dtype` is that of the activations. By default it is the scales', and the device is the weight's.

        With `activations="fp8"`, batches are quantized to FP8 where that is faster.
        """
        weight = weight.with_activations(activations)
        return cls([weight.to(device or weight.device)], bias, dtype or weight.dtype, kernel)

    def forward(self, x: Tensor) -> Tensor:
        # The bias is a parameter, and tools for training may have widened it.
        bias = None if self.bias is None else self.bias.to(self.dtype)
        return self._like_input(apply_parts(self, self.parts, self._autocast(x), bias), x)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, bias={self.bias is not None}{self._served()}"

    def _prepare(
        self, host: nn.Module, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None
    ) -> tuple[Part, ...]:
        return prepare_parts(host, weights, dtype, kernel)


class QuantEmbedding(_Matrix, nn.Embedding):  # type: ignore[override]
    """Unpacks only the rows that it is asked for."""

    def __init__(
        self, weight: QuantWeight, dtype: torch.dtype, kernel: str | None = None, padding_idx: int | None = None
    ) -> None:
        super().__init__([weight], dtype, kernel)
        self.num_embeddings, self.embedding_dim = self._shape
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, None, 2.0
        self.scale_grad_by_freq = self.sparse = False

    @classmethod
    def from_weight(
        cls,
        weight: QuantWeight,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        kernel: str | None = None,
    ) -> Self:
        """`weight` is `[vocabulary, hidden]`. The defaults are those of `QuantLinear.from_weight`."""
        return cls(weight.to(device or weight.device), dtype or weight.dtype, kernel)

    def forward(self, ids: Tensor) -> Tensor:
        return self.parts[0].lookup(self, ids)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}{self._served()}"

    def _prepare(
        self, host: nn.Module, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None
    ) -> tuple[Part, ...]:
        return prepare_parts(host, weights, dtype, kernel, for_lookups=True)
