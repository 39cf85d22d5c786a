"""A quantized weight that passes for a dense one, so that a model's class loads it as it would load that.

Classes permute, split and join a weight before they hand it to a layer. A `TrackedWeight` follows such moves by the
stored row and column of each element. Any other operation unpacks it, and so does a copy into a dense parameter.
"""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from quantplug.errors import CheckpointError
from quantplug.layers.parts import Weight
from quantplug.logs import warn_once
from quantplug.weight import QuantWeight, concat_rows

logger = logging.getLogger(__name__)

aten = torch.ops.aten
_COPIES = (aten.clone, aten._to_copy, aten.detach, aten.alias, aten._pin_memory)
_RESHAPES = (aten.view, aten._unsafe_view)
_MOVES = (
    *(aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze, aten.expand, aten.flip, aten.roll),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind, aten.index, aten.index_select),
    *(aten.cat, aten.stack, aten.repeat),
)


@dataclass(frozen=True, eq=False)
class Stored:
    """A module of the checkpoint. It is decoded only if a layer of this rank asks for it."""

    name: str
    shape: tuple[int, int]
    decode: Callable[[torch.device], QuantWeight]


class TrackedWeight(Tensor):
    """Its `modules` stack by rows. `rows` and `columns` have its own shape, and mostly take no memory."""

    modules: tuple[Stored, ...]
    rows: Tensor
    columns: Tensor

    def __new__(cls, modules: tuple[Stored, ...], rows: Tensor, columns: Tensor, dtype: torch.dtype) -> "TrackedWeight":
        tracked: Any = Tensor._make_wrapper_subclass(cls, rows.shape, dtype=dtype, device=rows.device)
        tracked.modules, tracked.rows, tracked.columns = modules, rows, columns
        return tracked

    @classmethod
    def of(cls, module: Stored, dtype: torch.dtype) -> "TrackedWeight":
        rows, columns = (torch.arange(size, dtype=torch.int32, device="cpu") for size in module.shape)
        return cls((module,), rows[:, None].expand(module.shape), columns.expand(module.shape), dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TrackedWeight({self.modules[0].name}, {list(self.shape)})"

    def resolve(self, device: torch.device) -> Weight:
        """Still quantized, if whole rows and a run of columns of like modules make it up."""
        weights = [module.decode(device) for module in self.modules]
        if self._is_grid() and _is_run(self.columns[0]) and all(map(weights[0].is_like, weights[1:])):
            whole, rows, first = concat_rows(weights), self.rows[:, 0], int(self.columns[0, 0])
            own = whole if len(rows) == whole.out_features and _is_run(rows) else whole.take_rows(rows.to(device))
            return own.slice_columns(first, first + self.shape[1])
        return self._unpacked(weights)

    def _is_grid(self) -> bool:
        """Whether each of its rows is from one stored row, and each column from one stored column."""
        return self.dim() == 2 and self.numel() > 0 and _is_constant(self.rows, 1) and _is_constant(self.columns, 0)

    def _unpacked(self, weights: Sequence[QuantWeight]) -> Tensor:
        name = re.sub(r"\.\d+(?=\.)", ".*", self.modules[0].name)
        warn_once(logger, f"{name} is stored quantized, but vLLM needs it dense; unpacking it")
        dense = torch.cat([weight.dequantize(self.dtype) for weight in weights])
        rows, columns = (self.rows[:, :1], self.columns[:1]) if self._is_grid() else (self.rows, self.columns)
        return dense[rows.to(dense.device), columns.to(dense.device)]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, op = kwargs or {}, func.overloadpacket
        if (composed := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves that to us
            return composed
        subjects = tree_leaves(args[0])
        if all(isinstance(subject, cls) for subject in subjects):
            first = subjects[0]
            if func._schema.is_mutable or op is aten.as_strided:
                raise CheckpointError(f"{first.modules[0].name}: vLLM's class changes it in place, so it must be dense")
            if op in _COPIES and (dtype := kwargs.get("dtype") or first.dtype).is_floating_point and dtype.itemsize > 1:
                return cls(first.modules, first.rows, first.columns, dtype)
            is_move = op in _MOVES or (op in _RESHAPES and not isinstance(args[1], torch.dtype))
            if is_move and len({module.shape[1] for subject in subjects for module in subject.modules}) == 1:
                return cls._moved(aten.reshape.default if op in _RESHAPES else func, subjects, args, kwargs)
        plain = (leaf.device for leaf in tree_leaves(args) if isinstance(leaf, Tensor) and not isinstance(leaf, cls))
        device = next(plain, torch.device("cpu"))

        def unpacked(tracked: TrackedWeight) -> Tensor:
            if device.type == "meta":  # a reload only counts the elements
                return torch.empty(tracked.shape, dtype=tracked.dtype, device=device)
            return tracked._unpacked([module.decode(device) for module in tracked.modules])

        dense_args, dense_kwargs = tree_map_only(cls, unpacked, (args, kwargs))
        return func(*dense_args, **dense_kwargs)

    @classmethod
    def _moved(cls, func: Any, subjects: Sequence["TrackedWeight"], args: Any, kwargs: Any) -> Any:
        sources = list(dict.fromkeys(subject.modules for subject in subjects))
        heights = (sum(module.shape[0] for module in modules) for modules in sources)
        starts, modules = dict(zip(sources, accumulate(heights, initial=0), strict=False)), sum(sources, ())

        def rows_of(tracked: TrackedWeight) -> Tensor:
            return tracked.rows + start if (start := starts[tracked.modules]) else tracked.rows

        rest = tree_map_only(Tensor, Tensor.cpu, args[1:])
        rows, columns = (
            func(tree_map_only(cls, indices, args[0]), *rest, **kwargs) for indices in (rows_of, lambda t: t.columns)
        )
        return tree_map(lambda left, right: cls(modules, left, right, subjects[0].dtype), rows, columns)


def _is_constant(indices: Tensor, axis: int) -> bool:
    return indices.stride(axis) == 0 or bool((indices == indices.narrow(axis, 0, 1)).all())


def _is_run(indices: Tensor) -> bool:
    return bool((indices.diff() == 1).all())
