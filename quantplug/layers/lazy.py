"""What a quantized module gives as its `weight`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class LazyWeight(Tensor):
    """Has a shape, a dtype and a device, but no values until an operation reads them.

    A write would reach only a passing copy, so it is refused. Views stay lazy, so that they refuse it too.
    """

    unpack: Callable[[], Tensor]

    def __new__(cls, outline: Tensor, device: torch.device, unpack: Callable[[], Tensor]) -> "LazyWeight":
        lazy: Any = Tensor._make_wrapper_subclass(
            cls, outline.shape, outline.stride(), outline.storage_offset(), dtype=outline.dtype, device=device
        )
        lazy.unpack = unpack
        return lazy

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in func._schema.arguments if each.is_write]
        if any(isinstance(leaf, cls) for leaf in tree_leaves(written)):
            _refuse_write()

        def run() -> Any:
            unpacked_args, unpacked_kwargs = tree_map_only(cls, lambda lazy: lazy.unpack(), (args, kwargs))
            return func(*unpacked_args, **unpacked_kwargs)

        if not func.is_view or func._schema.name in ("aten::to", "aten::contiguous"):  # these two may copy
            return run()
        source = args[0]
        outline = torch.empty(0, dtype=source.dtype, device="meta")
        outline.set_(outline.untyped_storage(), source.storage_offset(), source.shape, source.stride())
        views = func(outline, *args[1:], **kwargs)
        if isinstance(views, Tensor):
            return cls(views, source.device, run)
        return [cls(view, source.device, partial(lambda i: run()[i], i)) for i, view in enumerate(views)]

    @property
    def data(self) -> Tensor:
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


def _refuse_write() -> NoReturn:
    raise RuntimeError("a quantized weight cannot be changed in place; call quantplug.dequantize_model first")
