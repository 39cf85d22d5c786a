"""Runs a model with one block on the device at a time. The model's own tensors are neither moved nor changed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from queue import SimpleQueue
from threading import Thread, current_thread
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError


class Stop(BaseException):
    """Ends a forward pass early. It is no `Exception`, so that the model cannot catch it."""


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules."""
    found: list[nn.Module] = []
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        found += [child] if is_block else find_blocks(child)
    return list(dict.fromkeys(found))


def outside(model: nn.Module, parts: Iterable[nn.Module]) -> list[nn.Module]:
    inside = {module for part in parts for module in part.modules()}
    return [module for module in model.modules() if module not in inside]


def copy_to(tensor: Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """float32 is kept, since rotary frequencies need it. The cast follows the transfer, which is then smaller."""
    keeps_dtype = not tensor.is_floating_point() or tensor.dtype == torch.float32
    return tensor.detach().to(device).to(tensor.dtype if keeps_dtype else dtype, copy=True)


@contextmanager
def substituting(modules: Iterable[nn.Module], substitute: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Meanwhile, these modules hold a substitute for each of their own parameters and buffers."""
    substitute = cache(substitute)  # tied ones stay one
    with ExitStack() as stack:
        for module in modules:
            if parameters := {name: p for name, p in module._parameters.items() if p is not None}:
                new = {name: nn.Parameter(substitute(p), requires_grad=False) for name, p in parameters.items()}
                stack.enter_context(patch.dict(module._parameters, new))
            if buffers := {name: substitute(b) for name, b in module._buffers.items() if b is not None}:
                stack.enter_context(patch.dict(module._buffers, buffers))
        yield


@contextmanager
def intercepting(modules: Iterable[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, a call of one of them goes to `handler(module, its forward, *arguments, **options)`."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(patch.object(module, "forward", partial(handler, module, module.forward)))
        yield


def first_tensor(values: Any) -> Tensor:
    """The hidden states, among the arguments or the results of a module."""
    values = values.values() if isinstance(values, Mapping) else [values] if isinstance(values, Tensor) else values
    return next(value for value in values if isinstance(value, Tensor))


class PausedPass(Thread):
    """The model's forward pass over one batch, which waits at each block for the caller to supply its result.

    So the model's own code makes the masks and passes on whatever its blocks share. The thread is only a coroutine:
    it never runs beside another, and does none of the blocks' work.
    """

    block: nn.Module | None  # None once the pass has ended
    arguments: Sequence[Any]
    options: Mapping[str, Any]

    def __init__(self, model: nn.Module, ids: Tensor) -> None:
        super().__init__(daemon=True)
        self._model, self._ids = model, ids
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()

    @property
    def hidden_states(self) -> Tensor:
        return first_tensor([*self.arguments, *self.options.values()])

    def call_block(self) -> Any:
        """On a copy of the hidden states, since some blocks add to them in place."""
        assert self.block is not None
        hidden = self.hidden_states
        arguments = [each.clone() if each is hidden else each for each in self.arguments]
        return self.block(*arguments, **{key: v.clone() if v is hidden else v for key, v in self.options.items()})

    def resume(self, result: Any) -> None:
        self._results.put(result)
        self.wait()

    def wait(self) -> None:
        if isinstance(call := self._calls.get(), Exception):
            raise call
        self.block, self.arguments, self.options = call

    def cancel(self) -> None:
        self._results.put(Stop)
        self.join()

    def run(self) -> None:
        try:
            with torch.no_grad():
                self._model(input_ids=self._ids, use_cache=False)
        except Stop:
            pass
        except Exception as error:
            self._calls.put(error)
        self._calls.put((None, (), {}))

    @staticmethod
    def pause(block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        if not isinstance(thread := current_thread(), PausedPass):
            return forward(*arguments, **options)
        thread._calls.put((block, arguments, options))
        if (result := thread._results.get()) is Stop:
            raise Stop
        return result


@contextmanager
def paused_passes(model: Any, batches: Sequence[Tensor], device: torch.device) -> Iterator[list[PausedPass]]:
    """Each waits at the first block. They end before the head, which never comes to the device."""

    def stop(*_: Any, **__: Any) -> None:
        raise Stop

    blocks, head, embedding = find_blocks(model), model.get_output_embeddings(), model.get_input_embeddings()
    load = partial(copy_to, device=device)
    torch.cuda.empty_cache()  # or the hidden states would pin the large segments of earlier work
    with ExitStack() as stack:
        stack.enter_context(substituting(outside(model, [*blocks, head, embedding]), load))
        stack.enter_context(intercepting(blocks, PausedPass.pause))
        stack.enter_context(intercepting([head], stop))
        passes = [PausedPass(model, ids.to(device)) for ids in batches]
        with substituting(embedding.modules(), load):  # it may take gigabytes, and the blocks do not need it
            for each in passes:
                each.start()
                stack.callback(each.cancel)
                each.wait()
        yield passes


def next_block(passes: Sequence[PausedPass]) -> nn.Module | None:
    if len({each.block for each in passes}) > 1:
        raise CheckpointError("the order of this model's blocks depends on its input, so it cannot be calibrated")
    return passes[0].block
