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
    """A module whose weight is one matrix, made of one or more parts that are stacked by rows."""

    def __init__(self, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None) -> None:
        super().__init__(weights, dtype, kernel)
        self._shape = sum(part.out_features for part in self.parts), weights[0].shape[1]

    def all_weights(self) -> list[Weight]:
        """Return the parts from top to bottom, in canonical form."""
        return [part.restore(self) for part in self.parts]

    def dequantize(self) -> Tensor:
        """Return the dense matrix, in the dtype of the activations."""
        return torch.cat([part.dequantize(self) for part in self.parts])

    @property
    def weight(self) -> Tensor:
        """Return the dense matrix as a read-only tensor. Asking for its shape, dtype or device unpacks nothing."""
        if torch.compiler.is_compiling():
            return self.dequantize()  # The compiler drops this from the graph unless the values are used.
        return LazyWeight(torch.empty(self._shape, dtype=self.dtype, device="meta"), self.device, self.dequantize)

    def _weight_shapes(self) -> dict[str, tuple[int, int]]:
        shapes = {}
        for index, part in enumerate(self.parts):
            prefix = f"{index}." if index else ""
            shapes[prefix] = (part.out_features, self._shape[1])
        return shapes


class QuantLinear(_Matrix, nn.Linear):  # type: ignore[override]
    """A linear layer whose weight stays packed. The weight is one or more parts, stacked by rows."""

    def __init__(
        self, weights: Sequence[Weight], bias: Tensor | None, dtype: torch.dtype, kernel: str | None = None
    ) -> None:
        super().__init__(weights, dtype, kernel)
        self.out_features, self.in_features = self._shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"the bias has shape {list(bias.shape)}, but the layer has {self.out_features} outputs")
        parameter = None
        if bias is not None:
            parameter = nn.Parameter(bias.detach().to(self.device, dtype, copy=True), requires_grad=False)
        self.register_parameter("bias", parameter)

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
        """Build the layer from one quantized weight.

        `dtype` is the dtype of the activations, and defaults to `weight.dtype`. `device` defaults to the weight's.
        With `activations="fp8"`, batches are quantized to FP8 where that is faster.
        """
        weight = weight.with_activations(activations)
        return cls([weight.to(device or weight.device)], bias, dtype or weight.dtype, kernel)

    def forward(self, x: Tensor) -> Tensor:
        """Return `x @ weight.T + bias`."""
        # The bias is a parameter, so a training tool may have upcast it.
        bias = None if self.bias is None else self.bias.to(self.dtype)
        return self._like_input(apply_parts(self, self.parts, self._autocast(x), bias), x)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, bias={self.bias is not None}{self._kernels_repr()}"

    def _prepare(
        self, host: nn.Module, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None
    ) -> tuple[Part, ...]:
        return prepare_parts(host, weights, dtype, kernel)


class QuantEmbedding(_Matrix, nn.Embedding):  # type: ignore[override]
    """An embedding whose table stays packed. A lookup unpacks only the rows that it needs."""

    def __init__(
        self, weight: QuantWeight, dtype: torch.dtype, kernel: str | None = None, padding_idx: int | None = None
    ) -> None:
        super().__init__([weight], dtype, kernel)
        self.num_embeddings, self.embedding_dim = self._shape
        self.padding_idx = padding_idx
        # nn.Embedding's constructor is skipped, so its other attributes get their defaults here.
        self.max_norm = None
        self.norm_type = 2.0
        self.scale_grad_by_freq = False
        self.sparse = False

    @classmethod
    def from_weight(
        cls,
        weight: QuantWeight,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        kernel: str | None = None,
    ) -> Self:
        """Build the table from a `[vocabulary, hidden]` weight. The defaults are as in `QuantLinear.from_weight`."""
        return cls(weight.to(device or weight.device), dtype or weight.dtype, kernel)

    def forward(self, ids: Tensor) -> Tensor:
        """Return the dequantized row for each id."""
        return self.parts[0].lookup(self, ids)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}{self._kernels_repr()}"

    def _prepare(
        self, host: nn.Module, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None
    ) -> tuple[Part, ...]:
        return prepare_parts(host, weights, dtype, kernel, for_lookups=True)
