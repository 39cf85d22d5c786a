"""Read text for calibration and `eval`, as a stream: from a file, a folder or a dataset on the hub."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantplug.errors import OptionError
from quantplug.hf.corpus.files import PlainText, read_file
from quantplug.hf.corpus.records import BadRecord, record_text
from quantplug.hf.corpus.source import TextSource

logger = logging.getLogger(__name__)

HUB_CHARACTERS = 16_000_000  # Unless more text is asked for, a dataset on the hub is read only this far.

_SEPARATOR = "\n\n"
# Reading stops with an error once the bad records number this many, plus 100 for each good one.
_MAX_BAD_RECORDS = 10_000


def read_text(source: str | Path, tokenizer: Any, hub_characters: float = HUB_CHARACTERS) -> Generator[str, None, None]:
    """Yield a source's text in pieces, with a blank line between records and between files.

    Chats go through the tokenizer's template. Bad records are left out, and a warning counts them. A dataset on the
    hub ends after about `hub_characters`. Raise OptionError if the source cannot be read, or has no good record.
    """
    parsed = TextSource.parse(source)
    tally = _Tally(parsed.name)
    characters = 0
    try:
        for piece in _pieces(parsed, tokenizer, tally):
            if parsed.is_on_hub and characters >= hub_characters:
                logger.warning("Only the first %d characters of %s are read", characters, parsed.name)
                return
            characters += len(piece)
            yield piece
    finally:  # The caller may stop early.
        if tally.good and tally.bad:
            logger.warning("%s", tally)


def check_text_source(source: str | Path) -> None:
    """Raise OptionError unless the source exists and starts with text. This is quick, and needs no model."""
    parsed = TextSource.parse(source)
    if Path(parsed.name).is_fifo():  # What is read from a pipe would be gone.
        return
    with closing(_pieces(parsed, None, _Tally(parsed.name))) as pieces:
        if next(pieces, None) is None:
            raise OptionError(f"{parsed.name} holds no text")


@dataclass
class _Tally:
    """The count of a source's good and bad records."""

    name: str
    good: int = 0
    bad: int = 0
    first_fault: str = ""

    def __str__(self) -> str:
        return f"Left out {self.bad} of the {self.good + self.bad} records read from {self.name}. {self.first_fault}"

    def count_bad(self, place: str, fault: BadRecord) -> None:
        """Count a bad record, and raise if there is no point in reading on."""
        self.bad += 1
        self.first_fault = self.first_fault or f"In {place} {fault}"
        if self.bad >= _MAX_BAD_RECORDS + 100 * self.good:
            raise self.refusal()

    def refusal(self) -> OptionError:
        """Return the error for a source that has next to no good records."""
        return OptionError(
            f"{self.name} gives no text in {self.bad} of {self.good + self.bad} records. {self.first_fault}"
        )


def _pieces(source: TextSource, tokenizer: Any, tally: _Tally) -> Generator[str, None, None]:
    """Yield the text of all the source's files, with the separators."""
    separator = ""
    for file in source.files():
        for text, starts_anew in _texts(file, source.column, tokenizer, tally):
            yield separator + text if starts_anew else text
            separator = _SEPARATOR
    if tally.bad and not separator:
        raise tally.refusal()


def _texts(file: str, column: str | None, tokenizer: Any, tally: _Tally) -> Iterator[tuple[str, bool]]:
    """Yield each text of a file, and whether it starts a record or the file, as opposed to continuing plain text."""
    for place, record in read_file(file, column):
        if isinstance(record, PlainText):
            tally.good += record.is_first
            yield record.text, record.is_first
            continue
        try:
            text = record_text(record, column, tokenizer)
        except BadRecord as fault:
            tally.count_bad(place, fault)
            continue
        tally.good += 1
        yield text, True
