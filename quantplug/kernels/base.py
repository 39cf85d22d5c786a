"""The interface that every kernel implements, and the prepared weight that a kernel returns."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from quantplug import settings
from quantplug.hadamard import factors
from quantplug.kernels.prologues import Prologue, Step
from quantplug.rotation import Rotation
from quantplug.scheme import E8M0, FLOAT_DTYPES, FP8, Scheme
from quantplug.weight import QuantWeight

# The largest relative error that a correct kernel may have, by the dtype of the activations.
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 4e-3}
# The same with FP8 or int8 activations. Rounding them to FP8 costs 2.6e-2, and rounding integer weights as much again.
TOLERANCE_8BIT = 4e-2

# The name of a rotation's scales in `Prepared.tensors`. They are `[1 or experts, in]`, and all rows are equal.
ROTATION_SCALES = "rotation_scales"

# A launch that is bound ahead and checks nothing. It takes `x`, the prepared tensors in order, and the bias.
FastPath = Callable[[Tensor, list[Tensor], Tensor | None], Tensor]
# A matmul that has its input, but is not launched yet. Calling it with the bias does that.
PendingMatmul = Callable[[Tensor | None], Tensor]

_DTYPES = {str(dtype): dtype for dtype in (*FLOAT_DTYPES, FP8, E8M0, torch.float64, torch.uint8)}


@dataclass(frozen=True)
class Spec:
    """Everything about a prepared weight except its tensors. The custom ops take it as a JSON string."""

    kernel: str
    scheme: Scheme
    out_features: int
    in_features: int
    tensor_names: tuple[str, ...]
    activation_dtype: torch.dtype
    scale_dtype: torch.dtype
    zero_dtype: torch.dtype | None
    granule: int | None = None  # the columns that share a stored scale, if the kernel regroups them
    quantizes_from: int | None = None  # the smallest batch that is quantized to 8 bits; for experts, in routed tokens
    experts: int | None = None  # the number of experts in a stack, whose features above are those of one expert
    tuned_for: tuple[int, ...] = ()  # the batch sizes that the BitBLAS library tuned its operators for
    interleaved: bool = False  # whether the codes are in the order of `packing.interleave`
    batch_invariant: bool = False  # whether a row of `x` gives the same bits in any batch
    # The order of the input's Hadamard rotation, or 0. `scheme` and `in_features` describe the weight after it.
    rotation: int = 0
    margins: tuple[int, int] = (0, 0)  # the zero columns that the rotation adds on each side of the input

    @property
    def input_width(self) -> int:
        """Return the number of columns in the caller's input, before a rotation pads it."""
        return self.in_features - sum(self.margins)

    def quantizes(self, tokens: int) -> bool:
        """Return whether a batch of this many tokens is quantized to 8 bits before the matmul."""
        return self.quantizes_from is not None and tokens >= self.quantizes_from

    def serialize(self) -> str:
        """Return the spec as JSON."""
        return json.dumps(asdict(self), default=str)

    @cached_property
    def text(self) -> str:
        """Return the JSON, computed once. As a cache key, it hashes much faster than the fields do."""
        return self.serialize()

    @staticmethod
    @cache
    def parse(text: str) -> "Spec":
        """Return the spec that `serialize` wrote as `text`."""
        fields = json.loads(text)
        fields |= {name: _DTYPES[value] for name, value in fields.items() if name.endswith("_dtype") and value}
        fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        fields["scheme"] = Scheme.from_stored(fields["scheme"])
        return Spec(**fields)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A weight, or a stack of experts, in one kernel's layout. The first tensor is `qweight`, the codes as bytes."""

    spec: Spec
    tensors: Mapping[str, Tensor]

    @property
    def rotation(self) -> Rotation | None:
        """Return the rotation that the input must pass before the matmul, if there is one."""
        spec = self.spec
        return Rotation(spec.rotation, self.tensors[ROTATION_SCALES][0], spec.margins) if spec.rotation else None


class Kernel(ABC):
    """One way to multiply by a quantized weight. A single instance serves every layer."""

    name: str
    device_type: str | None = None  # the only type of device that it runs on, or None for any
    supports_lookup = False  # whether `lookup` unpacks only the requested rows, so that it suits an embedding

    @abstractmethod
    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        """Return why the kernel cannot serve the weight on its device with activations of `dtype`, or None."""

    @abstractmethod
    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        """Convert the weight to the kernel's layout, or raise KernelError.

        It also compiles all that `matmul` needs, so that `matmul` is safe inside a CUDA graph capture. The fused
        norms and gates of `matmul_after` are compiled later, on their first call.
        """

    @abstractmethod
    def restore(self, prepared: Prepared) -> QuantWeight:
        """Return the weight that `prepare` was given, with no loss."""

    @abstractmethod
    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        """Return `x @ weight.T + bias` as a contiguous `[tokens, out]`.

        `x` is `[tokens, in]`, with any strides and at least one token.
        """

    def matmul_after(self, prologue: Prologue, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        """Return the `matmul` of `prologue(x)`. A kernel overrides this if it can do the two faster together."""
        return self.matmul(prologue(x), prepared, bias)

    def run_step(self, step: Step, x: Tensor, prepared: Prepared) -> tuple[Tensor, PendingMatmul | None]:
        """Return `step(x)`, and the rest of its matmul if the same launch could make the GEMM's own input.

        That input is a copy: quantized, rotated or reordered. With it, `step(x)` is a tensor whose `_version` counts
        changes, also in inference mode.
        """
        return step(x), None

    def prepare_rotation(self, prepared: Prepared) -> None:
        """Build all that the rotation of a weight or a stack needs, so that it is safe inside a graph capture."""
        factors(prepared.spec.rotation, prepared.tensors[ROTATION_SCALES].device)

    def fast_path(self, x: Tensor, prepared: Prepared) -> FastPath | None:
        """Return a pre-bound launch that skips the Python checks, or None if the kernel has none.

        It is called only with arguments that differ from these in nothing but their values and addresses.
        `x` is contiguous and not empty, and may have any leading dimensions.
        """
        return None

    def lookup(self, ids: Tensor, prepared: Prepared) -> Tensor:
        """Return the dequantized rows `ids` as a contiguous `[tokens, in]`. There is at least one id."""
        return self.restore(prepared).take_rows(ids).dequantize(prepared.spec.activation_dtype)

    def dequantize(self, prepared: Prepared) -> Tensor:
        """Return the dense weight as a new `[out, in]` tensor, in the dtype of the activations."""
        return self.restore(prepared).dequantize(prepared.spec.activation_dtype)

    def rejects_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> str | None:
        """Return why the kernel cannot serve these experts, which share a scheme and a shape, or None.

        A kernel that accepts experts must implement `prepare_stack`, `restore_expert` and `grouped_matmul`.
        """
        return "it has no grouped matmul"

    def prepare_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> Prepared:
        """Convert one projection of all experts to the kernel's layout, and compile as `prepare` does."""
        raise NotImplementedError

    def restore_expert(self, prepared: Prepared, expert: int) -> QuantWeight:
        """Return one of the weights that `prepare_stack` was given."""
        raise NotImplementedError

    def grouped_matmul(self, x: Tensor, prepared: Prepared, expert_ids: Tensor) -> Tensor:
        """Multiply each token by the expert in each of its top-k slots, and return `[tokens, slots, out]`.

        `x` is `[tokens, in]` and `expert_ids` is `[tokens, slots]`. An id that names no expert gives zeros.
        """
        raise NotImplementedError

    def fused_experts(
        self,
        x: Tensor,
        stacks: Sequence[Prepared],
        expert_ids: Tensor,
        routing_weights: Tensor | None,
        gate_activation: str,
        biases: Sequence[Tensor] = (),
    ) -> Tensor | None:
        """Compute `kernels.experts`, rotations included, or return None to leave that to `grouped_matmul`."""
        return None

    def _make_prepared(
        self,
        weight: QuantWeight,
        dtype: torch.dtype,
        tensors: Mapping[str, Tensor],
        granule: int | None = None,
        quantizes_from: int | None = None,
        experts: int | None = None,
    ) -> Prepared:
        """Bundle `tensors` with their spec. The scheme and the settings may override `quantizes_from`."""
        scheme = weight.scheme
        if scheme.activations is None or (scheme.int8_activations and not quantizes_from):
            quantizes_from = None
        elif settings.always_quantizes_activations() or (quantizes_from and settings.is_batch_invariant()):
            quantizes_from = 1
        rows, columns = weight.shape
        spec = Spec(
            kernel=self.name,
            scheme=scheme,
            out_features=rows,
            in_features=columns,
            tensor_names=tuple(tensors),
            activation_dtype=dtype,
            scale_dtype=weight.scales.dtype,
            zero_dtype=None if weight.zeros is None else weight.zeros.dtype,
            granule=granule,
            quantizes_from=quantizes_from,
            experts=experts,
            batch_invariant=settings.is_batch_invariant(),
        )
        return Prepared(spec, tensors)
