"""The read-only tensor that a quantized module returns as its `weight`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class LazyWeight(Tensor):
    """A tensor with a shape, a dtype and a device, whose values are unpacked only when an operation reads them.

    A write would reach only a temporary copy, so it is refused. Views stay lazy, so that they refuse it too.
    """

    unpack: Callable[[], Tensor]

    def __new__(cls, meta: Tensor, device: torch.device, unpack: Callable[[], Tensor]) -> "LazyWeight":
        """Create a tensor on `device` with the shape, strides and dtype of `meta`. `unpack` returns its values."""
        lazy: Any = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        lazy.unpack = unpack
        return lazy

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Refuse an operation that writes to a lazy weight, defer a view, and run any other on unpacked values."""
        kwargs = kwargs or {}
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(argument.name) for argument in func._schema.arguments if argument.is_write]
        if any(isinstance(leaf, cls) for leaf in tree_leaves(written)):
            _refuse_write()

        def run() -> Any:
            unpacked_args, unpacked_kwargs = tree_map_only(cls, lambda lazy: lazy.unpack(), (args, kwargs))
            return func(*unpacked_args, **unpacked_kwargs)

        def run_and_select(index: int) -> Tensor:
            return run()[index]

        may_copy = func._schema.name in ("aten::to", "aten::contiguous")
        if not func.is_view or may_copy:
            return run()
        # Taking the view of a meta tensor gives its shape and strides, with nothing unpacked.
        source = args[0]
        meta = torch.empty(0, dtype=source.dtype, device="meta")
        meta.set_(meta.untyped_storage(), source.storage_offset(), source.shape, source.stride())
        views = func(meta, *args[1:], **kwargs)
        if isinstance(views, Tensor):
            return cls(views, source.device, run)
        return [cls(view, source.device, partial(run_and_select, index)) for index, view in enumerate(views)]

    @property
    def data(self) -> Tensor:
        """Return the lazy tensor itself, so that a write through `.data` is refused too."""
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        _refuse_write()

    def tolist(self) -> Any:
        return self.unpack().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.unpack().numpy(force=force)
        values.flags.writeable = False
        return values

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyWeight({list(self.shape)}, {self.dtype}, {self.device})"


def unpacked(tensor: Tensor) -> Tensor:
    """Return the values of a lazy tensor as a plain one, and any other tensor as it is."""
    return tensor.unpack() if isinstance(tensor, LazyWeight) else tensor


def _refuse_write() -> NoReturn:
    raise RuntimeError("a quantized weight cannot be changed in place; call quantplug.dequantize_model first")
