"""Fusion for a model that vLLM does not compile.

1. The model's first forward pass, which is vLLM's warm-up, shows which modules' results go straight to our layers.
2. steps.py runs each such module on samples. If it computes one of our prologues, `FusedStep` becomes its `forward`.
3. `FusedStep` still returns the module's true result, so routers and adapters can read it too. If the GEMM needs a
   quantized, rotated or reordered copy, the same launch writes that, and the layer finds it on the result.
"""

import copy
import logging
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from vllm.model_executor.layers.linear import LinearBase

from quantplug import kernels
from quantplug.kernels.base import PendingMatmul
from quantplug.kernels.prologues import Norm
from quantplug.serving.fusion.steps import Arguments, Form, GateForm, form_of_gate, form_of_norm, gains_by_fusion
from quantplug.serving.layer import LayerLoader, layer_loaders
from quantplug.serving.summary import table_by_layer

logger = logging.getLogger(__name__)

_NOT_FUSED = "not fused"
_LAYOUT_QUERIES = (
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_contiguous),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
)


class _Layout(NamedTuple):
    """All of a matrix that the choice of a step depends on. That is neither its values nor its number of rows."""

    width: int
    dtype: torch.dtype
    device: torch.device


@dataclass
class _Call:
    """A call of a module in the first forward pass, and what became of its result."""

    layouts: tuple[_Layout | None, ...]  # of its arguments
    consumer: LayerLoader[Any] | None = None  # our layer, if that was the first to use the result
    is_used: bool = False


class _WatchedResult(Tensor):
    """A module's result in the first forward pass. It tells its `call` when more than its layout is used."""

    call: _Call

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _LAYOUT_QUERIES:
            for argument in tree_leaves((args, kwargs)):
                if isinstance(argument, cls):
                    argument.call.is_used = True
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


class _Copy(NamedTuple):
    """The GEMM's own copy of a step's result. The result holds it as `quantplug_copy`, and so keeps it alive."""

    consumer: LayerLoader[Any]
    version: int  # of the result, when the copy was made
    matmul: PendingMatmul


class FusedStep:
    """Stands in for the `forward` of a norm or a gate. Calls of another kind than was checked still go to that."""

    def __init__(self, module: nn.Module, form: Form, call: _Call, consumer: LayerLoader[Any]) -> None:
        self._module = module
        self._own_forward = module.forward
        self._form = form
        self._layouts = call.layouts
        self._consumer = consumer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or _layouts_of(args) != self._layouts:
            return self._own_forward(*args, **kwargs)
        step, x = self._form.step(self._module, args)
        (part,) = self._consumer.parts
        assert part.spec
        result, pending = kernels.run_step(step, x, part.tensors(self._consumer.layer), part.spec)
        if pending:
            vars(result)["quantplug_copy"] = _Copy(self._consumer, result._version, pending)
        return (result, step.residual_out) if isinstance(step, Norm) and step.residual is not None else result


def note_consumer(loader: LayerLoader[Any], x: Tensor) -> None:
    """Record that a layer has received `x`, if that is a watched result which nothing has used yet."""
    if isinstance(x, _WatchedResult) and not x.call.is_used:
        x.call.is_used = True
        x.call.consumer = loader


def pending_matmul(loader: LayerLoader[Any], x: Tensor) -> PendingMatmul | None:
    """Return a layer's matmul on the GEMM's own copy of `x`, if a step made one and `x` has not changed since."""
    made: _Copy | None = vars(x).get("quantplug_copy")
    return made.matmul if made and made.consumer is loader and made.version == x._version else None


class FirstPass:
    """Watches a model's next forward pass, and then fuses the steps that it found, and logs them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._calls: defaultdict[nn.Module, list[_Call]] = defaultdict(list)
        self._watching = ExitStack()

    def attach(self) -> None:
        """Have the model call us before and after its next forward pass."""
        self._watching.enter_context(self._model.register_forward_pre_hook(self._begin))
        self._watching.enter_context(self._model.register_forward_hook(self._end))

    def _begin(self, *_: Any) -> None:
        """Hook each module that may be a step. A drafter can share modules, so the hooks last for this pass only."""
        # vLLM compiles some helper functions in any case, and inductor cannot take a `_WatchedResult`.
        self._watching.enter_context(torch.compiler.set_stance("force_eager"))
        for module in filter(_may_be_step, self._model.modules()):
            self._watching.enter_context(module.register_forward_hook(self._watch, with_kwargs=True))

    def _watch(self, module: nn.Module, args: Arguments, kwargs: Any, results: Any) -> Any:
        """Put a `_WatchedResult` in the place of a module's result, if the call has the shapes of a step."""
        if kwargs or not _has_shapes_of_step(module, args, results):
            return None
        is_pair = isinstance(results, tuple)
        watched = (results[0] if is_pair else results).as_subclass(_WatchedResult)
        watched.call = _Call(_layouts_of(args) or ())
        self._calls[module].append(watched.call)
        return (watched, results[1]) if is_pair else watched

    def _end(self, *_: Any) -> None:
        """Remove all hooks, fuse each module whose results all went straight to our layers, and log the outcome."""
        self._watching.close()
        outcomes = {loader: _NOT_FUSED for loader in layer_loaders(self._model) if _has_prologue(loader)}
        for module, calls in self._calls.items():
            if all(call.consumer for call in calls):
                for call in calls:
                    if call.consumer and call.consumer in outcomes:
                        outcomes[call.consumer] = self._fuse(module, call, call.consumer)
        fused = sum(not outcome.startswith(_NOT_FUSED) for outcome in outcomes.values())
        table = table_by_layer(("Step before",), {loader.name: (outcome,) for loader, outcome in outcomes.items()})
        logger.info("Fused %d norms and gated activations into %d matmuls:\n%s", fused, len(outcomes), table)

    def _fuse(self, module: nn.Module, call: _Call, consumer: LayerLoader[Any]) -> str:
        """Replace a module's `forward` if it computes one of our prologues. Return the outcome, for the log."""
        name = type(module).__name__
        if isinstance(module.forward, FusedStep):
            return f"{_NOT_FUSED}: its {name} is fused into another layer"
        try:
            form = _form_of(module, call)
        except Exception as error:  # The module is any model's own code, and it works unfused.
            return f"{_NOT_FUSED}: its {name} fails on our sample with {error!r:.100}"
        if form is None:
            return f"{_NOT_FUSED}: our kernel does not compute its {name}"
        own = _unshare(self._model, module, consumer.layer) if isinstance(form, GateForm) else module
        own.forward = FusedStep(own, form, call, consumer)
        return str(form)


def _unshare(model: nn.Module, gate: nn.Module, layer: nn.Module) -> nn.Module:
    """Give the module that holds both a gate and a layer its own copy of the gate, and return that copy.

    vLLM hands one instance of an activation to all of Gemma's layers and its drafter's, but a `FusedStep` serves a
    single layer.
    """
    own = copy.copy(gate)
    for parent in model.modules():
        for name, child in parent.named_children():
            if child is gate and layer in parent.modules():
                setattr(parent, name, own)
                return own
    return gate


def _may_be_step(module: nn.Module) -> bool:
    """Return whether a module holds no more than a norm does: no submodule, no buffer, and at most one vector."""
    dimensions = [parameter.dim() for parameter in module.parameters()]
    return dimensions in ([], [1]) and not [*module.children(), *module.buffers()]


def _has_shapes_of_step(module: nn.Module, arguments: Arguments, results: Any) -> bool:
    """Return whether a call took and gave matrices as a gate does, or, if the module has a weight, as a norm does."""
    given = _layouts_of(arguments)
    made = _layouts_of(results if isinstance(results, tuple) else [results])
    if not given or not made or not given[0]:
        return False
    x = given[0]
    weight = next(module.parameters(), None)
    if weight is None:
        return len(given) == 1 and x.width % 2 == 0 and made == (_Layout(x.width // 2, x.dtype, x.device),)
    is_norm = (given, made) in [((x,), (x,)), ((x, None), (x,)), ((x, x), (x, x))]
    return is_norm and _Layout(len(weight), weight.dtype, weight.device) == x


def _layouts_of(values: Arguments) -> tuple[_Layout | None, ...] | None:
    """Return the layout of each value, or None unless each is either None or a contiguous, aligned matrix."""
    layouts: list[_Layout | None] = []
    for value in values:
        if value is None:
            layouts.append(None)
        elif isinstance(value, Tensor) and value.dim() == 2 and value.is_contiguous() and value.data_ptr() % 16 == 0:
            layouts.append(_Layout(value.shape[1], value.dtype, value.device))
        else:
            return None
    return tuple(layouts)


def _has_prologue(loader: LayerLoader[Any]) -> bool:
    """Return whether a layer is a single matmul that takes its input as it comes, on a kernel with a prologue."""
    if not isinstance(loader.layer, LinearBase) or len(loader.parts) != 1:
        return False
    (part,) = loader.parts
    return part.spec is not None and not part.int8_input and gains_by_fusion(kernels.Spec.parse(part.spec))


def _form_of(module: nn.Module, call: _Call) -> Form | None:
    """Return how a module computes one of our prologues when it is called as in `call`, or None."""
    x = call.layouts[0]
    assert x
    if next(module.parameters(), None) is None:
        return form_of_gate(module, x.width // 2, x.dtype, x.device)
    return form_of_norm(module, len(call.layouts), has_residual=call.layouts == (x, x))
