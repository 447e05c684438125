"""CSV files as spreadsheets save and open them."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import charset_normalizer

from epireel.common.text import byte_size, plain_text
from epireel.schema import limits
from epireel.schema.errors import UsageError

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 50
# A spreadsheet would run such a cell. A quote in front keeps it text, so one that is there already gets another.
_FORMULA = r"'*(\s*[=+\-@]|[\t\r])"


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    rows: list[tuple[int, list[str]]]
    """Each with the number of its line."""
    separator: str
    encoding: str
    saved_at: int
    """In Unix nanoseconds."""


def read_sheet(path: str | os.PathLike[str], first_names: Collection[str]) -> Sheet:
    """The header is the first row that has one of these names, and another beside it."""
    try:
        with open(path, "rb") as file:
            data, saved_at = file.read(limits.CSV_BYTES + 1), os.fstat(file.fileno()).st_mtime_ns
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > limits.CSV_BYTES:
        raise UsageError(f"{path} is over the limit of {byte_size(limits.CSV_BYTES)} for a CSV file.")
    decoded = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1e9).best()
    if decoded is None or "\0" in (text := str(decoded).lstrip("\ufeff")):
        raise UsageError(f"{path} is not text. Save the sheet as CSV UTF-8.")
    for separator in _SEPARATORS:
        for line, cells in islice(_rows(path, text, separator, is_strict=False), _MOST_TITLE_ROWS):
            header = [plain_name(cell) for cell in cells]
            if set(header) & set(first_names) and len(list(filter(None, header))) > 1:
                rows = _rows(path, text, separator, is_strict=True, after=line)
                return Sheet(cells, list(rows), separator, decoded.encoding, saved_at)
    raise UsageError(f"{path} has no header with a column {' or '.join(first_names)} and another beside it.")


def plain_name(cell: str) -> str:
    return re.sub(r"[\s_]+", "_", plain_text(cell).strip().lower())


def plain_number(name: str, cell: str, separator: str) -> str:
    """With a point for decimals and nothing between thousands, if it is a number."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise UsageError(f"the comma in the {name} {cell} may mark decimals or thousands. Write it without one.")
    if grouped := re.fullmatch(r"(-?[1-9]\d{0,2}([,. '])\d{3}(?:\2\d{3})*)(?!\2)[.,](\d+)", text):
        return f"{grouped[1].replace(grouped[2], '')}.{grouped[3]}"
    return text.replace(",", ".") if separator != "," and re.fullmatch(r"-?\d+,\d+", text) else text


def _rows(path: object, text: str, separator: str, is_strict: bool, after: int = 0) -> Iterator[tuple[int, list[str]]]:
    lines = islice(io.StringIO(text, newline=""), after, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip() if plain_text(cell).strip() else "" for cell in cells]
            if any(cells):
                yield after + reader.line_num, [re.sub(f"^'(?={_FORMULA})", "", cell) for cell in cells]
    except csv.Error as error:
        if is_strict:
            raise UsageError(f"{path}, line {after + reader.line_num}: {error}. Is a quote left open?") from None
    # The strict reader refuses a space after a closing quote, so only the end of the file is held against it.
    if is_strict and _ends_in_a_quote(text, separator):
        raise UsageError(f"{path} has a quote that is never closed, so its last rows would be read as one cell.")


def _ends_in_a_quote(text: str, separator: str) -> bool:
    *_, last = csv.reader(io.StringIO(text + "\nend", newline=""), delimiter=separator, skipinitialspace=True)
    return last != ["end"]


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    csv.writer(file := io.StringIO(), lineterminator="\r\n").writerows(map(_cell, row) for row in rows)
    return file.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return "'" + value if isinstance(value, str) and re.match(_FORMULA, value) else value
