"""What a kernel is, and what it leaves behind once it has prepared a weight."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from quantplug import settings
from quantplug.hadamard import factors
from quantplug.rotation import Rotation
from quantplug.scheme import E8M0, FLOAT_DTYPES, FP8, FP8_MAX, Scheme
from quantplug.weight import QuantWeight

TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 4e-3}  # the most relative error of a kernel that is right
FP8_TOLERANCE = 4e-2  # with FP8 activations: rounding them costs 2.6e-2, and rounding integer weights as much

# Of a gated MLP, in the order by which csrc/activations.cuh numbers them.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
CLAMPED_GATE = "swigluoai"  # gpt-oss's, which also changes the up projection
GATES = (*ACTIVATIONS, CLAMPED_GATE)
CLAMP_LIMIT, CLAMP_ALPHA = 7.0, 1.702

ROTATION_SCALES = "rotation_scales"  # among the tensors of a `Prepared`: `[1 or experts, in]`, with like rows

_DTYPES = {str(dtype): dtype for dtype in (*FLOAT_DTYPES, FP8, E8M0, torch.float64, torch.uint8)}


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
    quantizes_from: int | None = None  # the fewest tokens that are quantized; in a stack, once an expert
    experts: int | None = None  # for a stack; the features are those of one expert
    tuned_for: tuple[int, ...] = ()  # batch sizes, where a library tunes as it builds
    interleaved: bool = False  # as `packing.interleave` leaves the codes
    batch_invariant: bool = False  # a row of `x` gives the same bits in any batch
    rotation: int = 0  # as in `Scheme`. The ops see to it: a kernel's own `scheme` and `in_features` come after it
    margins: tuple[int, int] = (0, 0)  # as in `Rotation`

    @property
    def input_width(self) -> int:
        return self.in_features - sum(self.margins)

    def quantizes(self, tokens: int) -> bool:
        return self.quantizes_from is not None and tokens >= self.quantizes_from

    def serialize(self) -> str:
        return json.dumps(asdict(self), default=str)

    @cached_property
    def text(self) -> str:
        """A key for caches: it hashes far sooner than the fields do."""
        return self.serialize()

    @staticmethod
    @cache
    def parse(text: str) -> "Spec":
        fields = json.loads(text)
        fields |= {name: _DTYPES[value] for name, value in fields.items() if name.endswith("_dtype") and value}
        fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        return Spec(**fields | {"scheme": Scheme.from_stored(fields["scheme"])})


@dataclass(frozen=True, eq=False)
class Prepared:
    """A weight in one kernel's own layout. The first tensor is `qweight`: the codes, as flat bytes."""

    spec: Spec
    tensors: Mapping[str, Tensor]

    @property
    def rotation(self) -> Rotation | None:
        spec = self.spec
        return Rotation(spec.rotation, self.tensors[ROTATION_SCALES][0], spec.margins) if spec.rotation else None


@dataclass(frozen=True, eq=False)
class Norm:
    """`rms_norm(x + residual) * (weight + offset)`. If there is a residual, `sums` receives the sum."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0
    residual: Tensor | None = None
    sums: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        total = x.float() if self.residual is None else x.float() + self.residual
        if self.residual is not None and self.sums is not None:
            self.sums.copy_(total)
        return functional.rms_norm(total, x.shape[1:], self.weight.float() + self.offset, self.epsilon).to(x.dtype)


@dataclass(frozen=True, eq=False)
class Gate:
    """`activation(x) * up`."""

    up: Tensor
    activation: str

    def __call__(self, x: Tensor) -> Tensor:
        return gated(x.float(), self.up.float(), self.activation).to(x.dtype)


@dataclass(frozen=True, eq=False)
class Rotated:
    """`rotation(first(x))`."""

    rotation: Rotation
    first: Norm | Gate | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.rotation(self.first(x) if self.first else x)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation` is one of GATES."""
    if activation == CLAMPED_GATE:
        return clamped_swiglu(gate, up, CLAMP_LIMIT, CLAMP_ALPHA, 1.0)
    return ACTIVATIONS[activation](gate) * up


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float, beta: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)


Prologue = Norm | Gate | Rotated  # what makes a matmul's input from `x`
Shortcut = Callable[[Tensor, list[Tensor], Tensor | None], Tensor]  # takes `x`, a weight's tensors and the bias


class Kernel(ABC):
    name: str
    device_type: str | None = None  # if it runs on no other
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

    def matmul_after(self, prologue: Prologue, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        """`matmul` of `prologue(x)`, for a kernel that can do the two faster together."""
        return self.matmul(prologue(x), prepared, bias)

    def prepare_rotation(self, prepared: Prepared) -> None:
        """Makes the rotation of a matrix or a stack safe inside a graph capture, as `prepare` does the rest."""
        factors(prepared.spec.rotation, prepared.tensors[ROTATION_SCALES].device)

    def shortcut(self, x: Tensor, prepared: Prepared) -> Shortcut | None:
        """A matmul that spares the host, for arguments that are like these in all but their values and addresses.

        `x` is contiguous and not empty, and has any leading dimensions.
        """
        return None

    def lookup(self, ids: Tensor, prepared: Prepared) -> Tensor:
        """`[tokens]` row numbers -> contiguous `[tokens, in]`. There is at least one."""
        return self.restore(prepared).take_rows(ids).dequantize(prepared.spec.activation_dtype)

    def dequantize(self, prepared: Prepared) -> Tensor:
        """A new `[out, in]` tensor in the dtype of the activations."""
        return self.restore(prepared).dequantize(prepared.spec.activation_dtype)

    def rejects_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> str | None:
        """As `rejects`, for like weights. A kernel that takes them has the three methods below."""
        return "it has no grouped matmul"

    def prepare_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> Prepared:
        raise NotImplementedError

    def restore_expert(self, prepared: Prepared, expert: int) -> QuantWeight:
        raise NotImplementedError

    def grouped_matmul(self, x: Tensor, prepared: Prepared, expert_ids: Tensor) -> Tensor:
        """`[tokens, in]` and `[tokens, slots]` -> `[tokens, slots, out]`. An id that names no expert gives zeros."""
        raise NotImplementedError

    def fused_experts(
        self,
        x: Tensor,
        stacks: Sequence[Prepared],
        expert_ids: Tensor,
        weights: Tensor | None,
        activation: str,
        biases: Sequence[Tensor] = (),
    ) -> Tensor | None:
        """`kernels.experts`, if this kernel has a faster way than by `grouped_matmul`. It includes any rotation."""
        return None

    def _prepared(
        self,
        weight: QuantWeight,
        dtype: torch.dtype,
        tensors: Mapping[str, Tensor],
        granule: int | None = None,
        quantizes_from: int | None = None,
        experts: int | None = None,
    ) -> Prepared:
        if weight.scheme.activations is None or (weight.scheme.int8_activations and not quantizes_from):
            quantizes_from = None
        elif settings.always_quantizes_activations() or (quantizes_from and settings.is_batch_invariant()):
            quantizes_from = 1
        dtypes = dtype, weight.scales.dtype, None if weight.zeros is None else weight.zeros.dtype
        rows, columns = weight.shape
        spec = Spec(self.name, weight.scheme, rows, columns, tuple(tensors), *dtypes, granule, quantizes_from, experts)
        return Prepared(replace(spec, batch_invariant=settings.is_batch_invariant()), tensors)


def rounded_to_fp8(x: Tensor, spec: Spec) -> Tensor:
    """float32 `x`, as FBGEMM's quantizer leaves it. For devices with no FP8 units."""
    peaks = x.abs().amax(-1, keepdim=True).float().clamp(max=spec.scheme.activation_limit or math.inf)
    scales = (peaks / FP8_MAX).clamp(min=1 / (FP8_MAX * 512))
    return (x * scales.reciprocal()).clamp(-FP8_MAX, FP8_MAX).to(FP8).float() * scales
