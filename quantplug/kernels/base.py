"""What a kernel is, and what it leaves behind once it has prepared a weight."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache

import torch
from torch import Tensor

from quantplug.weight import FLOAT_DTYPES, QuantWeight, Scheme

_DTYPES = {str(dtype): dtype for dtype in (*FLOAT_DTYPES, torch.float64, torch.uint8)}


@dataclass(frozen=True)
class Spec:
    """All of a prepared weight but its tensors. It crosses the custom op as a string."""

    kernel: str
    scheme: Scheme
    out_features: int
    in_features: int
    tensor_names: tuple[str, ...]
    activation_dtype: torch.dtype
    scale_dtype: torch.dtype
    zero_dtype: torch.dtype | None
    granule: int | None = None  # columns that share a stored scale, where a kernel regroups them

    def serialize(self) -> str:
        return json.dumps(asdict(self), default=str)

    @staticmethod
    @cache
    def parse(text: str) -> "Spec":
        fields = json.loads(text)
        fields |= {name: _DTYPES[value] for name, value in fields.items() if name.endswith("_dtype") and value}
        fields |= {"scheme": Scheme(**fields["scheme"]), "tensor_names": tuple(fields["tensor_names"])}
        return Spec(**fields)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A weight in one kernel's own layout. The first tensor is `qweight`: the codes, as flat bytes."""

    spec: Spec
    tensors: Mapping[str, Tensor]


class Kernel(ABC):
    name: str
    looks_up = False  # whether `lookup` unpacks only the rows it is asked for

    @abstractmethod
    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        """Why it cannot serve this weight, on the weight's device, with activations of `dtype`."""

    @abstractmethod
    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        """Also does all compiling, so that `matmul` is safe inside a graph capture. May raise KernelError."""

    @abstractmethod
    def restore(self, prepared: Prepared) -> QuantWeight:
        """The inverse of `prepare`, with no loss."""

    @abstractmethod
    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        """`[tokens, in]` with any strides -> contiguous `[tokens, out]`. There is at least one token."""

    def lookup(self, ids: Tensor, prepared: Prepared) -> Tensor:
        """`[tokens]` row numbers -> contiguous `[tokens, in]`. There is at least one."""
        return self.restore(prepared).take_rows(ids).dequantize(prepared.spec.activation_dtype)

    def _prepared(
        self, weight: QuantWeight, dtype: torch.dtype, tensors: Mapping[str, Tensor], granule: int | None = None
    ) -> Prepared:
        zero_dtype = None if weight.zeros is None else weight.zeros.dtype
        spec = Spec(
            self.name, weight.scheme, *weight.shape, tuple(tensors), dtype, weight.scales.dtype, zero_dtype, granule
        )
        return Prepared(spec, tensors)
