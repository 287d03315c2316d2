"""CSV and TSV, as spreadsheets save them and as people type them."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import NamedTuple

from modelzoo.cli.inputs.fields import Item, is_prompt_field

_DELIMITERS = "\t,;|"
#: For a single column, where a spreadsheet quotes only its own locale's delimiter. No text holds this one.
_NO_DELIMITER = "\0"
_MAX_TITLE_ROWS = 20


class _Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str
    #: No title is above it.
    is_first: bool


def is_table(text: str, suffix: str) -> bool:
    """Whatever the file's name, whether it has a header that could hardly be a prompt."""
    if (header := _header(text)) is None:
        return False
    if header.delimiter != "\t" and any(cell.startswith(" ") for cell in header.cells):  # As in prose.
        return suffix != ".txt" and header.is_first and all(len(cell.split()) == 1 for cell in header.cells)
    return header.is_first or len(header.cells) > 1


def starts_as_table(text: str) -> bool:
    """Stricter, for a text that could be one prompt about a table."""
    header = _header(text)
    return header is not None and header.is_first and len(header.cells) > 1 and is_table(text, ".txt")


def table_items(text: str, name: str) -> list[Item]:
    if not text.strip():
        return []
    if (header := _header(text)) is None:
        raise ValueError(
            f'{name} has no "prompt" column in its first row, which is {text.strip().splitlines()[0]!r:.80}. '
            "Start with the columns' names or, if each line is a prompt, call the file .txt."
        )
    columns = [cell.strip() for cell in header.cells]
    if repeated := [column for column in columns if column and columns.count(column) > 1]:
        raise ValueError(f'{name}, line {header.line} has two columns called "{repeated[0]}". Rename one.')
    # Otherwise a space is the cell's own, as it often is in a continuation.
    is_spaced = len(columns) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    items = []
    for line, cells in _rows(text, name, header.delimiter, is_spaced):
        if line <= header.line or [cell.strip("\ufeff ") for cell in cells] == columns:  # Joined files repeat it.
            continue
        if _filled(cells[len(columns) :]):
            raise ValueError(
                f"{name}, line {line} has {len(cells)} cells, but the header has {len(columns)}. "
                f"Put double quotes around a cell that holds {header.delimiter!r}."
            )
        numbered = enumerate(zip_longest(columns, cells, fillvalue=""), 1)
        record = {column or f"column {number}": cell for number, (column, cell) in numbered if column or cell.strip()}
        items.append(Item(f"{name}, line {line}", record, is_row=True))
    return items


def _header(text: str) -> _Header | None:
    """The first row with a prompt column. Only narrower rows, such as a title, may be above it."""
    found = []
    for delimiter in (_NO_DELIMITER, *_DELIMITERS):
        widest = 0
        with suppress(ValueError):  # Quotes make sense only with the right delimiter.
            for line, cells in islice(_rows(text, "", delimiter), _MAX_TITLE_ROWS):
                if _filled(cells) > widest and any(map(is_prompt_field, cells)):
                    found.append(_Header(line, cells, delimiter, not widest))
                    break
                if not cells[0].startswith("sep="):  # Excel's hint.
                    widest = max(widest, _filled(cells))
    return min(found, key=lambda header: (header.line, -len(header.cells)), default=None)


def _rows(text: str, name: str, delimiter: str, is_spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, after the line on which it starts."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            if _filled(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f"{name}, line {line} has a cell that starts with a double quote and does not end with one. "
            "Put quotes around the whole cell, and double those inside it."
        ) from None


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
