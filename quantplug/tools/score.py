"""Measure how well models predict a text, and how far they are from a reference, with one model loaded at a time.

The reference runs first, and its states go to a scratch file. Only its head stays in memory, to turn them into logits
again beside each other model's. A text whose states exceed `_SCRATCH_BYTES` is scored in several such rounds.
"""

import gc
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from quantplug.errors import OptionError, as_checkpoint_error
from quantplug.hf.logits import Readout
from quantplug.packing import row_chunks, working_values
from quantplug.progress import track

_SCRATCH_BYTES = 4 << 30
_MAX_LOSS = 700  # `math.exp` overflows a little above this.


class Window(NamedTuple):
    """The tokens that a model sees at once, and those that its last positions are to predict."""

    inputs: Tensor
    targets: Tensor


@dataclass(frozen=True)
class Score:
    """One model's result. The fields after the perplexity compare it with the reference, and are None without one.

    Each `_error` is a standard error, and is None if there is only one window.
    """

    perplexity: float
    perplexity_error: float | None
    kl_divergence: float | None = None  # This is in nats a token.
    kl_divergence_error: float | None = None
    same_top_token: float | None = None  # This is the share of positions where both models favour the same token.
    same_top_token_error: float | None = None


class _Sums(NamedTuple):
    """The sums over one window's positions."""

    loss: float
    divergence: float
    same_top_token: float


def windows_of(ids: Tensor, context: int, prefix: Sequence[int] = ()) -> list[Window]:
    """Cut tokens into windows of `context` tokens, so that each is predicted once.

    Each window starts with `prefix`, such as BOS. Without one it starts with the last token of the window before, and
    the very first token is not predicted.
    """
    lead = torch.tensor(prefix, dtype=ids.dtype)
    step = context - max(len(prefix), 1)
    windows = []
    for start in range(0 if prefix else 1, len(ids), step):
        targets = ids[start : start + step]
        inputs = torch.cat([lead, targets[:-1]]) if prefix else ids[start - 1 : start - 1 + len(targets)]
        windows.append(Window(inputs, targets))
    return windows


@torch.no_grad()
def score(
    loaders: Mapping[str, Callable[[], Any]], reference: str | None, windows: Sequence[Window]
) -> dict[str, Score]:
    """Return each model's score on the windows. `reference` names one of the models, or is None.

    A loader returns its model, and is called once a round.
    """
    sums: dict[str, list[_Sums]] = {name: [] for name in loaders}
    others = [name for name in loaders if name != reference]
    done = 0
    while done < len(windows):
        remaining = windows[done:]
        with tempfile.TemporaryFile() as scratch:
            record = None
            if reference is not None:
                record = _Record(scratch) if others else None
                sums[reference] += _run_reference(loaders[reference](), reference, remaining, record)
                remaining = windows[done : len(sums[reference])]
            for name in others:
                _free_memory()
                sums[name] += _run_model(loaders[name](), name, remaining, record)
        del record
        _free_memory()
        done += len(remaining)
    counts = torch.tensor([len(window.targets) for window in windows], dtype=torch.float64)
    return {name: _score_of(rows, counts, reference is not None) for name, rows in sums.items()}


def mean_and_error(sums: Tensor, counts: Tensor) -> tuple[float, float | None]:
    """Return the mean over all tokens and its standard error, from each window's sum and number of tokens.

    The tokens of one window are correlated, so the error treats each window as one observation.
    """
    mean = sums.sum() / counts.sum()
    if len(counts) < 2:
        return mean.item(), None
    squares = (sums - mean * counts).square().sum() * len(counts) / (len(counts) - 1)
    return mean.item(), (squares.sqrt() / counts.sum()).item()


class _Record:
    """The reference's states for one round of windows, in a file, and the readout that turns them into logits."""

    readout: Readout

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._layouts: list[tuple[torch.Size, torch.dtype, torch.device]] = []

    @property
    def is_full(self) -> bool:
        """Return whether the round must end."""
        return self._file.tell() >= _SCRATCH_BYTES

    def append(self, states: Tensor) -> None:
        """Store the next window's states."""
        self._layouts.append((states.shape, states.dtype, states.device))
        try:
            self._file.write(states.contiguous().view(torch.uint8).cpu().numpy().data)
            self._file.flush()
        except OSError as error:
            place = f"for a scratch file in {tempfile.gettempdir()}; set TMPDIR to a folder with more room"
            raise OSError(error.errno, f"{error.strerror} {place}") from error

    def __iter__(self) -> Iterator[Tensor]:
        self._file.seek(0)
        for shape, dtype, device in self._layouts:
            content = bytearray(self._file.read(shape.numel() * dtype.itemsize))
            yield torch.frombuffer(content, dtype=dtype).view(shape).to(device)


def _run_reference(model: Any, name: str, windows: Sequence[Window], record: _Record | None) -> list[_Sums]:
    """Score the reference and record its states, on as many of the windows as the record has room for."""
    readout = _readout(model, windows[0])
    if record is not None:
        record.readout = readout
    sums = []
    for window in track(windows, f"Scoring {name}"):
        states = _states(model, readout, window)
        loss = _window_sums(readout, states, window.targets).loss
        sums.append(_Sums(loss, 0.0, len(window.targets)))
        if record is not None:
            record.append(states)
            if record.is_full:
                break
    return sums


def _run_model(model: Any, name: str, windows: Sequence[Window], record: _Record | None) -> list[_Sums]:
    """Score a model on the windows, and compare it with the record of the reference if there is one."""
    readout = _readout(model, windows[0])
    if record is not None and record.readout.vocabulary != readout.vocabulary:
        raise OptionError(f"the reference has {record.readout.vocabulary} tokens, but {name} has {readout.vocabulary}")
    recorded = iter(record or ())
    sums = []
    for window in track(windows, f"Scoring {name}"):
        reference = None if record is None else (record.readout, next(recorded))
        sums.append(_window_sums(readout, _states(model, readout, window), window.targets, reference))
    return sums


def _running(model: Any) -> AbstractContextManager[None]:
    return as_checkpoint_error(f"this {type(model).__name__} does not run")


def _readout(model: Any, window: Window) -> Readout:
    with _running(model):
        return Readout.of(model, window.inputs[None].to(model.device))


def _states(model: Any, readout: Readout, window: Window) -> Tensor:
    """Return the states from which the model predicts the window's targets."""
    with _running(model):
        return readout.states(model, window.inputs[None].to(model.device))[-len(window.targets) :]


def _window_sums(
    readout: Readout, states: Tensor, targets: Tensor, reference: tuple[Readout, Tensor] | None = None
) -> _Sums:
    """Return one window's sums. `reference` has that model's readout and states."""
    targets = targets.to(states.device)
    sums = torch.zeros(3, dtype=torch.float64, device=states.device)
    for chunk in readout.chunks(states):
        logits = readout.logits(states[chunk])
        reference_logits = None if reference is None else reference[0].logits(reference[1][chunk])
        for rows in row_chunks(len(logits), readout.vocabulary, values=working_values(states.device)):
            logprobs = logits[rows].log_softmax(-1)
            sums[0] -= logprobs.gather(-1, targets[chunk][rows, None]).sum()
            if reference_logits is not None:
                reference_logprobs = reference_logits[rows].log_softmax(-1)
                sums[1] += (reference_logprobs.exp() * (reference_logprobs - logprobs)).sum()
                sums[2] += (reference_logprobs.argmax(-1) == logprobs.argmax(-1)).sum()
    return _Sums(*sums.tolist())


def _score_of(sums: Sequence[_Sums], counts: Tensor, has_reference: bool) -> Score:
    """Return the score that a model's sums over all the windows give."""
    losses, divergences, agreements = torch.tensor(sums, dtype=torch.float64).T
    loss, loss_error = mean_and_error(losses, counts)
    perplexity = math.exp(min(loss, _MAX_LOSS))
    perplexity_error = None if loss_error is None else perplexity * loss_error
    if not has_reference:
        return Score(perplexity, perplexity_error)
    return Score(
        perplexity, perplexity_error, *mean_and_error(divergences, counts), *mean_and_error(agreements, counts)
    )


def _free_memory() -> None:
    """Free the last model before the next is loaded. Its modules refer to each other, so it needs a collection."""
    gc.collect()
    torch.cuda.empty_cache()
