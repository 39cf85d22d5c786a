"""Run a model with one block on the device at a time. The model's tensors are neither moved nor changed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from queue import SimpleQueue
from threading import Thread, current_thread
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from quantplug.errors import OptionError


class StopForward(BaseException):
    """A signal that ends a forward pass early. It is no `Exception`, so that the model does not catch it."""


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the model's blocks, which are the members of its outermost `nn.ModuleList`s, each once."""
    blocks: list[nn.Module] = []
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            blocks.append(child)
        else:
            blocks += find_blocks(child)
    return list(dict.fromkeys(blocks))


def modules_outside(model: nn.Module, parts: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the model's modules that are in none of the `parts`."""
    inside = {module for part in parts for module in part.modules()}
    return [module for module in model.modules() if module not in inside]


def copy_to(tensor: Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a copy of the tensor on the device, cast to `dtype` if it is a float other than float32.

    float32 is kept because rotary frequencies need it. The cast follows the transfer, which is then smaller.
    """
    keeps_dtype = not tensor.is_floating_point() or tensor.dtype == torch.float32
    return tensor.detach().to(device).to(tensor.dtype if keeps_dtype else dtype, copy=True)


@contextmanager
def substitute_tensors(modules: Iterable[nn.Module], substitute: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace each parameter and buffer of these modules, not of their children, with `substitute(it)` for a while."""
    substitute = cache(substitute)  # Tied tensors get one substitute.
    with ExitStack() as stack:
        for module in modules:
            parameters = {
                name: nn.Parameter(substitute(parameter), requires_grad=False)
                for name, parameter in module._parameters.items()
                if parameter is not None
            }
            buffers = {name: substitute(buffer) for name, buffer in module._buffers.items() if buffer is not None}
            if parameters:
                stack.enter_context(patch.dict(module._parameters, parameters))
            if buffers:
                stack.enter_context(patch.dict(module._buffers, buffers))
        yield


@contextmanager
def intercept_calls(modules: Iterable[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Send each call of these modules to `handler(module, original_forward, *arguments, **options)` for a while."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(patch.object(module, "forward", partial(handler, module, module.forward)))
        yield


def first_tensor(values: Any) -> Tensor:
    """Return the first tensor among a module's arguments or results, which is the hidden states."""
    if isinstance(values, Tensor):
        return values
    if isinstance(values, Mapping):
        values = values.values()
    return next(value for value in values if isinstance(value, Tensor))


class PausedPass(Thread):
    """The model's forward pass over one batch, which waits at each block for the caller to supply the block's result.

    That way the model's code makes the masks, and passes on whatever its blocks share. The thread serves only as a
    coroutine: it never runs beside another, and does none of the blocks' work.
    """

    # These describe the call at which the pass is waiting. The block is None once the pass has ended.
    block: nn.Module | None
    arguments: Sequence[Any]
    options: Mapping[str, Any]

    def __init__(self, model: nn.Module, ids: Tensor) -> None:
        super().__init__(daemon=True)
        self._model = model
        self._ids = ids
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()

    @property
    def hidden_states(self) -> Tensor:
        """Return the input of the block at which the pass is waiting."""
        return first_tensor([*self.arguments, *self.options.values()])

    def call_block(self) -> Any:
        """Run the waiting block in the caller's thread, and return its result. The pass does not move on.

        The block gets a copy of the hidden states, since some blocks add to them in place.
        """
        assert self.block is not None
        hidden = self.hidden_states
        arguments = [value.clone() if value is hidden else value for value in self.arguments]
        options = {key: value.clone() if value is hidden else value for key, value in self.options.items()}
        return self.block(*arguments, **options)

    def resume(self, result: Any) -> None:
        """Hand the pass the waiting block's result, and let it run to the next block."""
        self._results.put(result)
        self.wait()

    def wait(self) -> None:
        """Wait until the pass reaches a block or ends, and raise any error that it met."""
        call = self._calls.get()
        if isinstance(call, Exception):
            raise call
        self.block, self.arguments, self.options = call

    def cancel(self) -> None:
        """End the pass and its thread."""
        self._results.put(StopForward)
        self.join()

    def run(self) -> None:
        """Run the model. This is the body of the thread."""
        try:
            with torch.no_grad():
                self._model(input_ids=self._ids, use_cache=False)
        except StopForward:
            pass
        except Exception as error:
            self._calls.put(error)
        self._calls.put((None, (), {}))

    @staticmethod
    def pause(block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Handle a block's call: wait for its result in a pass's thread, and really run it in any other thread."""
        thread = current_thread()
        if not isinstance(thread, PausedPass):
            return forward(*arguments, **options)
        thread._calls.put((block, arguments, options))
        result = thread._results.get()
        if result is StopForward:
            raise StopForward
        return result


@contextmanager
def paused_passes(model: Any, batches: Sequence[Tensor], device: torch.device) -> Iterator[list[PausedPass]]:
    """Start a pass for each batch, and yield them all waiting at the first block.

    The passes end before the head, which therefore never comes to the device.
    """

    def stop(*_: Any, **__: Any) -> None:
        raise StopForward

    blocks = find_blocks(model)
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    to_device = partial(copy_to, device=device)
    torch.cuda.empty_cache()  # Otherwise the hidden states would pin the large segments of earlier work.
    with ExitStack() as stack:
        stack.enter_context(substitute_tensors(modules_outside(model, [*blocks, head, embedding]), to_device))
        stack.enter_context(intercept_calls(blocks, PausedPass.pause))
        stack.enter_context(intercept_calls([head], stop))
        passes = [PausedPass(model, ids.to(device)) for ids in batches]
        # The embedding leaves the device again, because it may take gigabytes and the blocks do not need it.
        with substitute_tensors(embedding.modules(), to_device):
            for paused in passes:
                paused.start()
                stack.callback(paused.cancel)
                paused.wait()
        yield passes


def next_block(passes: Sequence[PausedPass]) -> nn.Module | None:
    """Return the block at which all the passes are waiting, or None if they have ended.

    Raise if they wait at different blocks.
    """
    if len({paused.block for paused in passes}) > 1:
        raise OptionError("the order of this model's blocks depends on its input, so it cannot be calibrated")
    return passes[0].block
