"""A quantized weight that passes for a dense one, so that a model's class loads it as it would load that.

Classes permute, split and join a weight before they hand it to a layer. A `TrackedWeight` follows such moves by the
stored row and column of each element. A change in place is refused. Any other operation unpacks it, and so does a
copy into a dense parameter.
"""

import logging
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from quantplug.errors import CheckpointError
from quantplug.layers.parts import Weight
from quantplug.logs import warn_once
from quantplug.scheme import is_code_dtype
from quantplug.weight import QuantWeight, concat_rows

logger = logging.getLogger(__name__)

aten = torch.ops.aten
_COPIES = (aten.clone, aten._to_copy, aten.detach, aten.alias, aten._pin_memory)
_RESHAPES = (aten.view, aten._unsafe_view)
_AXIS_MOVES = (aten.unsqueeze, aten.unbind)  # vLLM makes these on each matrix of each expert, so they have a short cut
_MOVES = (
    *(aten.t, aten.transpose, aten.permute, aten.squeeze, aten.expand, aten.flip, aten.roll),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.index, aten.index_select),
    *(aten.cat, aten.stack, aten.repeat),
)


@dataclass(frozen=True, eq=False)
class StoredModule:
    """A module of the checkpoint. It is decoded only if a layer of this rank asks for it."""

    name: str
    shape: tuple[int, int]
    decode: Callable[[torch.device], QuantWeight]
    kind: Hashable | None = None  # its `layer_kind`, if its `tensors` can be decoded together with other modules'
    tensors: Mapping[str, Tensor] = field(default_factory=dict)


class TrackedWeight(Tensor):
    """A tensor with no data, that knows where each of its elements is stored.

    `modules` stack by rows into one matrix. `rows` and `columns` have the tensor's shape, and give each element's place
    in that matrix. They are mostly broadcast views, and so take no memory.
    """

    modules: tuple[StoredModule, ...]
    rows: Tensor
    columns: Tensor

    def __new__(
        cls, modules: tuple[StoredModule, ...], rows: Tensor, columns: Tensor, dtype: torch.dtype
    ) -> "TrackedWeight":
        tracked: Any = Tensor._make_wrapper_subclass(cls, rows.shape, dtype=dtype, device=rows.device)
        tracked.modules = modules
        tracked.rows = rows
        tracked.columns = columns
        return tracked

    @classmethod
    def of(cls, module: StoredModule, dtype: torch.dtype) -> "TrackedWeight":
        """Return the tensor that stands for a whole module, as it is stored."""
        return cls((module,), *_places(module.shape), dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TrackedWeight({self.modules[0].name}, {list(self.shape)})"

    @property
    def is_as_stored(self) -> bool:
        """Whether it is one whole module, with no element moved. This reads no indices, so a copy may not count."""
        rows, columns = _places(self.modules[0].shape)
        return len(self.modules) == 1 and self.rows.is_set_to(rows) and self.columns.is_set_to(columns)

    def resolve(self, device: torch.device) -> Weight:
        """Decode the weight. It stays quantized if it is any rows, and a run of columns, of modules that are alike."""
        weights = [module.decode(device) for module in self.modules]
        if self.is_as_stored:
            return weights[0]
        if not (self._is_grid() and _is_run(self.columns[0]) and all(map(weights[0].is_like, weights[1:]))):
            return self._unpack(weights)
        weight = concat_rows(weights)
        rows = self.rows[:, 0]
        if len(rows) != weight.out_features or not _is_run(rows):
            weight = weight.take_rows(rows.to(device))
        first_column = int(self.columns[0, 0])
        return weight.slice_columns(first_column, first_column + self.shape[1])

    def _is_grid(self) -> bool:
        """Return whether each of its rows is from one stored row, and each column from one stored column."""
        return self.dim() == 2 and self.numel() > 0 and _is_constant(self.rows, 1) and _is_constant(self.columns, 0)

    def _unpack(self, weights: Sequence[QuantWeight]) -> Tensor:
        """Return the dense tensor that it stands for, given its decoded `modules`, and warn of that."""
        name = re.sub(r"\.\d+(?=\.)", ".*", self.modules[0].name)
        warn_once(logger, f"{name} is stored quantized, but vLLM needs it dense; unpacking it")
        dense = torch.cat([weight.dequantize(self.dtype) for weight in weights])
        if self._is_grid():
            return dense[self.rows[:, :1].to(dense.device), self.columns[:1].to(dense.device)]
        return dense[self.rows.to(dense.device), self.columns.to(dense.device)]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Follow an op that only copies or moves elements. Run any other on the unpacked weight."""
        kwargs = kwargs or {}
        op = func.overloadpacket
        if op in _AXIS_MOVES:
            tracked, *axes = args
            return tracked._move_axes(func, axes, kwargs)
        composed = func.decompose(*args, **kwargs)  # inference mode leaves that to us
        if composed is not NotImplemented:
            return composed
        subjects = tree_leaves(args[0])  # several for `cat` and `stack`
        if not all(isinstance(subject, cls) for subject in subjects):
            return cls._run_unpacked(func, args, kwargs)
        first = subjects[0]
        if func._schema.is_mutable or op is aten.as_strided:
            raise CheckpointError(f"{first.modules[0].name}: vLLM's class changes it in place, so it must be dense")
        dtype = kwargs.get("dtype") or first.dtype
        if op in _COPIES and not is_code_dtype(dtype):
            return cls(first.modules, first.rows, first.columns, dtype)
        is_move = op in _MOVES or (op in _RESHAPES and not isinstance(args[1], torch.dtype))
        if is_move and len({module.shape[1] for subject in subjects for module in subject.modules}) == 1:
            return cls._move(aten.reshape.default if op in _RESHAPES else func, subjects, args, kwargs)
        return cls._run_unpacked(func, args, kwargs)

    @classmethod
    def _run_unpacked(cls, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an op with each tracked weight unpacked onto the device of the op's plain tensors."""
        plain = (leaf.device for leaf in tree_leaves(args) if isinstance(leaf, Tensor) and not isinstance(leaf, cls))
        device = next(plain, torch.device("cpu"))

        def unpack(tracked: TrackedWeight) -> Tensor:
            if device.type == "meta":  # vLLM's layerwise reload only counts the elements
                return torch.empty(tracked.shape, dtype=tracked.dtype, device=device)
            return tracked._unpack([module.decode(device) for module in tracked.modules])

        dense_args, dense_kwargs = tree_map_only(cls, unpack, (args, kwargs))
        return func(*dense_args, **dense_kwargs)

    def _move_axes(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Do what `_move` does, for an op that takes no other tensor."""
        rows = func(self.rows, *args, **kwargs)
        columns = func(self.columns, *args, **kwargs)
        if isinstance(rows, Tensor):
            return TrackedWeight(self.modules, rows, columns, self.dtype)
        return [TrackedWeight(self.modules, *pair, self.dtype) for pair in zip(rows, columns, strict=True)]

    @classmethod
    def _move(cls, func: Any, subjects: Sequence["TrackedWeight"], args: Any, kwargs: Any) -> Any:
        """Run an op that only moves elements on the `rows` and on the `columns`, and return the tracked results."""
        modules: tuple[StoredModule, ...] = ()
        first_rows = {}  # where each subject's modules start among those of the result
        for own in dict.fromkeys(subject.modules for subject in subjects):
            first_rows[own] = sum(module.shape[0] for module in modules)
            modules += own

        def rows_of(tracked: TrackedWeight) -> Tensor:
            first_row = first_rows[tracked.modules]
            return tracked.rows + first_row if first_row else tracked.rows  # adding would give a broadcast view memory

        others = tree_map_only(Tensor, Tensor.cpu, args[1:])
        rows = func(tree_map_only(cls, rows_of, args[0]), *others, **kwargs)
        columns = func(tree_map_only(cls, lambda tracked: tracked.columns, args[0]), *others, **kwargs)
        return tree_map(lambda left, right: cls(modules, left, right, subjects[0].dtype), rows, columns)


@cache
def _places(shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return the row and the column of each element of a matrix, as broadcast views."""
    rows, columns = (torch.arange(size, dtype=torch.int32, device="cpu") for size in shape)
    return rows[:, None].expand(shape), columns.expand(shape)


def _is_constant(indices: Tensor, axis: int) -> bool:
    """Return whether the indices stay the same along an axis."""
    return indices.stride(axis) == 0 or bool((indices == indices.narrow(axis, 0, 1)).all())


def _is_run(indices: Tensor) -> bool:
    """Return whether each index is one more than the one before it."""
    return bool((indices.diff() == 1).all())
