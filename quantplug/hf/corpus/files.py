"""Stream the records of one file, which may be compressed or on the hub.

`datasets` opens the file, and fsspec decompresses it. The JSON and CSV loaders of `datasets` are not used: they fix
each column's type from the first rows, refuse a file for one bad record, and hold a whole JSON array in memory.
"""

import csv
import io
import json
import logging
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import IO, Any

from quantplug.errors import OptionError
from quantplug.hf.corpus.records import BadRecord, has_text_column, is_message

logger = logging.getLogger(__name__)

Records = Iterator[tuple[str, Any]]  # Each record comes after its place, such as "line 3".

_CHUNK_CHARACTERS = 1 << 16
_BATCH_ROWS = 256
_PARQUET_BUFFER_BYTES = 1 << 20
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 10  # A spreadsheet may have a few lines above its header.
_MARKDOWN_FENCE = "```"
_MAX_CELL_CHARACTERS = 1 << 28
_BETWEEN_VALUES = re.compile(r"[\s,]*")
# These describe a dataset, and are no part of it.
_METADATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)


class Kind(Enum):
    """The kinds of file."""

    TEXT = auto()
    JSON = auto()
    CSV = auto()
    PARQUET = auto()
    ARROW = auto()
    ARCHIVE = auto()


_KINDS = {
    **dict.fromkeys(["txt", "text", "md", "rst"], Kind.TEXT),
    **dict.fromkeys(["json", "jsonl", "ndjson", "jl", "jsonlines"], Kind.JSON),
    **dict.fromkeys(["csv", "tsv"], Kind.CSV),
    **dict.fromkeys(["parquet", "pq"], Kind.PARQUET),
    "arrow": Kind.ARROW,
    "zip": Kind.ARCHIVE,
}


@dataclass(frozen=True)
class PlainText:
    """A piece of a file that has no records."""

    text: str
    is_first: bool


def kind_of(name: str) -> Kind | None:
    """Return the kind that the last known suffix stands for, so that `a.jsonl.gz` and `a.jsonl.1` are JSON."""
    suffixes = Path(name).name.lower().split(".")[1:]
    return next((_KINDS[suffix] for suffix in reversed(suffixes) if suffix in _KINDS), None)


def data_files(container: str, names: Iterable[str]) -> list[str]:
    """Return the sorted names of the data files in a folder or an archive, and warn of files of unknown kinds."""
    visible = [name for name in sorted(names) if not _is_hidden_or_metadata(PurePath(name))]
    known = [name for name in visible if kind_of(name)]
    unknown = [name for name in visible if not kind_of(name)]
    if not known:
        raise OptionError(f"{container} holds no text, JSON, CSV, parquet or arrow file")
    if unknown:
        logger.warning("Left out %d files of unknown kinds in %s, such as %s", len(unknown), container, unknown[0])
    return known


def _is_hidden_or_metadata(path: PurePath) -> bool:
    return any(part.startswith(".") for part in path.parts) or bool(_METADATA.fullmatch(path.name))


def read_file(file: str, column: str | None) -> Records:
    """Yield a file's records or its `PlainText`, with their places. A record that does not parse is a `BadRecord`.

    `column` is the one that the user named, if any. Raise OptionError if the file as a whole cannot be read.
    """
    from datasets.utils.file_utils import xopen

    try:
        with xopen(file, "rb") as stream:
            yield from _stream_records(stream, Path(file).name, column)
    except OptionError:
        raise
    except UnicodeError as error:
        raise OptionError(
            f"{file} is not UTF-8; save it as UTF-8 text, JSON or CSV, or as parquet ({error!s:.200})"
        ) from error
    except Exception as error:  # Each decompressor, parser and HTTP client has errors of its own.
        raise OptionError(f"cannot read {file}: {error!s:.300}") from error


def _stream_records(stream: IO[bytes], name: str, column: str | None) -> Records:
    """Yield the records of an open file, which its name may mark as an archive or as compressed."""
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    kind = kind_of(name)
    if kind is Kind.ARCHIVE:
        archive = zipfile.ZipFile(stream)
        for member in data_files(name, (entry.filename for entry in archive.infolist() if not entry.is_dir())):
            yield from _stream_records(archive.open(member), member, column)
        return
    decompressed = compr[infer_compression(name)](stream, mode="rb")
    for place, record in _records(decompressed, kind, column):
        yield f"{name}, {place}", record


def _records(stream: IO[bytes], kind: Kind | None, column: str | None) -> Records:
    """Return the records of a file's content. JSON lines are recognized under any name."""
    if kind in (Kind.PARQUET, Kind.ARROW):
        return _table_records(stream, kind)
    file = io.TextIOWrapper(stream, encoding="utf-8-sig")
    head = _read_chunk(file)
    if kind is Kind.CSV:
        return _csv_records(_lines(head, file), column)
    if kind is Kind.JSON or has_text_column(_parse_line(head.lstrip().partition("\n")[0]), column):
        return _json_records(head, file, column)
    if column is not None:
        raise ValueError(f"it is plain text, so it has no column {column!r}")
    return _plain_text(head, file)


def _read_chunk(file: IO[str], characters: int = _CHUNK_CHARACTERS) -> str:
    """Return the file's next characters, and raise if they are not text."""
    chunk = file.read(characters)
    if "\0" in chunk:
        raise UnicodeError("it holds zero bytes")
    return chunk


def _lines(head: str, file: IO[str]) -> Iterator[str]:
    """Return all the lines of a file, of which `head` has been read already."""
    return chain(io.StringIO(head + file.readline()), file)


def _plain_text(head: str, file: IO[str]) -> Records:
    piece = PlainText(head, is_first=True)
    while piece.text:
        yield "its text", piece
        piece = PlainText(_read_chunk(file), is_first=False)


def _table_records(stream: IO[bytes], kind: Kind) -> Records:
    """Yield the rows of a parquet or arrow file."""
    import pyarrow.ipc
    import pyarrow.parquet
    from datasets import Features

    if kind is Kind.PARQUET:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        schema = table.schema_arrow
        batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
    else:
        batches = pyarrow.ipc.open_stream(stream)
        schema = batches.schema
    # `datasets` stores values of mixed types as JSON. Images and sounds stay encoded.
    encoded = [field.name for field in schema if "json" in str(field.type)]
    features = Features.from_arrow_schema(schema) if encoded else None
    rows = chain.from_iterable(batch.to_pylist() for batch in batches)
    for number, row in enumerate(rows, 1):
        if features:
            row |= features.decode_example({name: row[name] for name in encoded})
        yield f"row {number}", row


def _csv_records(lines: Iterator[str], column: str | None) -> Records:
    """Yield the rows below the header, with each cell as a string."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    start = list(islice(lines, _MAX_TITLE_LINES))
    if not start:
        return
    header_index, delimiter = _find_header(start, column)
    header = _cells(start[header_index], delimiter)
    is_spaced = f"{delimiter} " in start[header_index]  # Otherwise, a cell's leading spaces belong to its text.
    is_fenced = start[0].startswith(_MARKDOWN_FENCE)  # The table was copied from a chat or a README.
    body = chain(start[header_index + 1 :], lines)
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        place = f"line {header_index + rows.line_num + 2}"
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield place, BadRecord(f"is not CSV: {error}")
            continue
        if is_fenced and row == [_MARKDOWN_FENCE]:
            continue
        if len(header) == 1:  # With one column, writers need not quote a delimiter.
            row = [delimiter.join(row)]
        if any(row[len(header) :]):
            yield place, BadRecord(f"has {len(row)} cells, but the header has {len(header)}")
        elif any(row) and row != header:  # Files that were joined repeat their header.
            yield place, dict(zip(header, row, strict=False))


def _find_header(lines: list[str], column: str | None) -> tuple[int, str]:
    """Return the index and the delimiter of the first line that names a column of text, or else of the first line."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if has_text_column(dict.fromkeys(_cells(line, delimiter)), column):
                return index, delimiter
    return 0, max(_DELIMITERS, key=lines[0].count)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _json_records(head: str, file: IO[str], column: str | None) -> Records:
    """Yield the records of JSON lines, of a JSON array, or of a lone object that holds an array of records."""
    if _is_json_lines(head):
        lines = enumerate(_lines(head, file), 1)
        records = ((f"line {number}", _parse_line(line)) for number, line in lines if line.strip())
    else:
        records = ((f"record {number}", value) for number, value in enumerate(_json_values(head, file), 1))
    start = list(islice(records, 2))
    if len(start) == 1 and (wrapped := _wrapped_records(start[0][1], column)):
        start = [(f"record {number}", value) for number, value in enumerate(wrapped, 1)]
    yield from chain(start, records)


def _is_json_lines(head: str) -> bool:
    """Return whether a JSON file that starts so has one record a line. If such a record is a list, it is a chat."""
    first, _, rest = head.strip().partition("\n")
    if first.startswith("["):
        return bool(rest) and isinstance(_parse_line(first), list)
    return not (rest and first.rstrip().endswith(("{", "[", ",")))


def _parse_line(line: str) -> Any:
    """Return a line's JSON value, or a BadRecord."""
    try:
        return json.loads(line.removeprefix("\ufeff"))  # Files that were joined keep their byte-order marks.
    except (ValueError, RecursionError) as error:
        return BadRecord(f"is not JSON: {error}")


def _wrapped_records(value: Any, column: str | None) -> list[Any]:
    """Return the records in an object such as `{"data": [...]}`, or an empty list if the value is no such thing."""
    if not isinstance(value, dict) or has_text_column(value, column):
        return []
    lists = [item for item in value.values() if isinstance(item, list) and item and not is_message(item[0])]
    return lists[0] if len(lists) == 1 else []


def _json_values(head: str, file: IO[str]) -> Iterator[Any]:
    """Yield the values in a file, and an array's items in place of the array, without reading far ahead.

    An array of messages stays whole, because it is one chat. ijson would refuse a file for one lone surrogate or NaN.
    """
    decoder = json.JSONDecoder()
    buffer = head
    position = 0
    earlier_lines = 0
    in_array = False
    messages: list[Any] = []
    while True:
        position = _BETWEEN_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
        if buffer.startswith("]" if in_array else "[", position):
            in_array = not in_array
            position += 1
            if messages:
                yield messages
                messages = []
            continue
        try:
            value, position = decoder.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            may_be_cut = buffer.find("\n", error.pos) < 0
            more = _read_chunk(file, max(len(buffer) - position, _CHUNK_CHARACTERS)) if may_be_cut else ""
            if not more and position == len(buffer) and not in_array:
                return
            if not more:
                raise ValueError(f"line {earlier_lines + error.lineno} is not JSON: {error.msg}") from error
            earlier_lines += buffer.count("\n", 0, position)
            buffer = buffer[position:] + more
            position = 0
            continue
        if in_array and is_message(value):
            messages.append(value)
        else:
            yield value
