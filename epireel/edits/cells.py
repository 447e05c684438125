"""CSV files and their cells, as spreadsheets save and open them. Nothing here knows about labels or stores.

A spreadsheet reformats cells that nobody touched: 2026-06-02 becomes 6/2/2026, 007 becomes 7, and true becomes WAHR.
Its locale is not known, so a cell cannot be parsed and then compared. `is_reformatted` asks instead whether any way to
read the cell gives the known value. The formats are those that spreadsheets are known to use, and were not tested with
Excel itself.
"""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import islice, product
from typing import NamedTuple

import charset_normalizer

from epireel.common.text import byte_size, plain_text
from epireel.schema import limits
from epireel.schema.catalog import as_text
from epireel.schema.errors import UsageError
from epireel.schema.record import Value

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 50
# A spreadsheet would run such a cell as a formula. A quote in front prevents that, and is removed again on reading.
_FORMULA = r"'*(\s*[=+\-@]|[\t\r])"


DATE_ORDERS = ("dmy", "mdy", "ymd")

_TRUE = (
    "true wahr vrai verdadero vero verdadeiro waar sant sand sann tosi prawda pravda igaz doğru истина істина αληθες"
)
_FALSE = "false falsch faux falso onwaar falskt falsk usann epätosi fałsz nepravda hamis yanliş ложь хибність ψευδες"
# A name may be cut short, so a word matches if it is the start of one of these.
_MONTHS = (
    "january januar janvier jänner enero gennaio janeiro januari styczeń stycznia leden tammikuuta января январь",
    "february februar février febrero febbraio fevereiro februari luty lutego únor helmikuuta февраля февраль",
    "march märz mrz mars marzo março maart mrt marts marzec marca březen maaliskuuta марта",
    "april avril abril aprile kwiecień kwietnia duben huhtikuuta апреля апрель",
    "may mai mayo maggio maio mei maj maja květen toukokuuta мая май",
    "june juni juin junio giugno junho czerwiec czerwca červen kesäkuuta июня июнь",
    "july juli juillet julio luglio julho lipiec lipca červenec heinäkuuta июля июль",
    "august août agosto augustus augusti sierpień sierpnia srpen elokuuta августа",
    "september septembre septiembre settembre setembro wrzesień września září syyskuuta сентября сентябрь",
    "october oktober octobre octubre ottobre outubro październik października říjen lokakuuta октября октябрь",
    "november novembre noviembre novembro listopad listopada marraskuuta ноября ноябрь",
    "december dezember décembre diciembre dicembre dezembro grudzień grudnia prosinec joulukuuta декабря декабрь",
)
_UNITS = {"年": "y", "년": "y", "月": "m", "월": "m", "日": "d", "일": "d"}
_MORNING, _AFTERNOON = r"a\.? ?m\b\.?|上午|午前|오전", r"p\.? ?m\b\.?|下午|午後|오후"
_CLOCK = re.compile(r"t?(?<!\d)(\d{1,3}):(\d\d?)(?::(\d\d))?([.,]\d{1,9})?(?:z|\+00:00| uhr)?")
_CLOCK_WITH_POINTS = re.compile(r"(?<=\d{4} )(\d\d?)\.(\d\d)(?:\.(\d\d))?()$")
_NUMBER = re.compile(r"([-+(]?)[$€£¥]? ?([\d.,' ]*\d[.,]?)(?:e([-+]?\d{1,3}))? ?([%$€£¥]?)\)?")
_DAY_ZERO = datetime(1899, 12, 30)
_LONGEST = 60
_KEPT_DIGITS = 15
"""How many digits of a number a spreadsheet keeps."""


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    rows: list[tuple[int, list[str]]]
    """Each with its line number."""
    separator: str
    encoding: str
    saved_at: int
    """In Unix nanoseconds."""


def read_sheet(path: str | os.PathLike[str], id_names: Collection[str]) -> Sheet:
    """The header is the first row that has one of these names and at least one more. Titles above it are skipped."""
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
            if set(header) & set(id_names) and len(list(filter(None, header))) > 1:
                rows = _rows(path, text, separator, is_strict=True, after=line)
                return Sheet(cells, list(rows), separator, decoded.encoding, saved_at)
    raise UsageError(f"{path} has no header. It needs a column named {' or '.join(id_names)}, and at least one more.")


def plain_name(cell: str) -> str:
    return re.sub(r"[\s_]+", "_", plain_text(cell).strip().lower())


def plain_number(name: str, cell: str, separator: str) -> str:
    """The cell with a decimal point and without thousands separators, if it is a number."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise UsageError(f"the comma in the {name} {cell} may mark decimals or thousands. Write it without a comma.")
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
    # The strict reader refuses a space after a closing quote, so check for an open quote separately.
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


class _Number(NamedTuple):
    value: Decimal
    style: str = ""
    """E notation ("e") and percent ("%") show few digits."""


_Clock = tuple[int, int, float | None]
"""Hours, minutes and seconds."""


class _Day(NamedTuple):
    y: int | None = None
    m: int | None = None
    d: int | None = None


def is_reformatted(cell: str, value: Value, orders: Collection[str] = DATE_ORDERS) -> bool:
    """Whether a spreadsheet may have made the cell from the value. `orders` are those that its dates may have."""
    cell, text = (" ".join(plain_text(each).split()) for each in (cell, as_text(value)))
    if cell in (text, text.encode("cp1252", "replace").decode("cp1252")):
        return True
    if max(len(cell), len(text)) > _LONGEST:
        return False
    if (truth := truth_of(text)) is not None:
        return truth_of(cell) is truth or (isinstance(value, bool) and cell == str(int(truth)))
    cell, text = (unicodedata.normalize("NFKC", each).lower().replace("\N{MINUS SIGN}", "-") for each in (cell, text))
    own = _numbers(text) if isinstance(value, str) else [_Number(Decimal(text))]
    if any(_is_same_number(shown, number.value) for shown, number in product(_numbers(cell), own)):
        return True
    if not own and (days := re.fullmatch(r"(\d{5}|0(?=[.,]))([.,]\d+)?", cell)):  # a date as its serial number
        moment = _DAY_ZERO + timedelta(seconds=round(float(cell.replace(",", ".")) * 86400))
        cell = moment.strftime("%H:%M:%S" if days[1] == "0" else "%Y-%m-%d %H:%M:%S" if days[2] else "%Y-%m-%d")
    return any(_is_same_time(cell, text, order) for order in orders)


def truth_of(word: str) -> bool | None:
    """TRUE or FALSE, in a spreadsheet of any of the usual languages."""
    return next((truth for truth, words in ((True, _TRUE), (False, _FALSE)) if word.lower() in words.split()), None)


def _numbers(text: str) -> list[_Number]:
    """What the text may mean, with a decimal point or with a decimal comma."""
    if not (match := _NUMBER.fullmatch(text)):
        return []
    sign, digits, power, unit = match.groups()
    found = []
    for point, other in (".,", ",."):
        whole, _, decimals = digits.strip().partition(point)
        is_whole = re.fullmatch(rf"\d*|\d{{1,3}}([{other}' ]\d{{2,3}})*[{other}' ]\d{{3}}", whole)
        if is_whole and not re.search(r"\D", decimals):
            exponent = int(power or 0) - len(decimals) - (2 if unit == "%" else 0)
            plain = ("-" if sign in ("-", "(") else "") + re.sub(r"\D", "", whole) + decimals
            found.append(_Number(Decimal(f"{plain}e{exponent}"), "e" if power else "%" if unit == "%" else ""))
    return found


def _is_same_number(shown: _Number, value: Decimal) -> bool:
    """Equal, or rounded. A short number with fewer digits, such as 0.8 for 0.75, is more likely an edit."""
    digits, own = (len("".join(map(str, each.as_tuple().digits)).rstrip("0")) for each in (shown.value, value))
    error, last = abs(shown.value - value), Decimal(10) ** int(shown.value.as_tuple().exponent)
    if not error or (shown.style == "e" and float(shown.value) == float(value)):
        return True
    if own > _KEPT_DIGITS >= digits and error < Decimal(10) ** (value.adjusted() + 1 - _KEPT_DIGITS):
        return True
    if shown.style == "e":  # it shows three digits or more, except for trailing zeros
        last = min(last, Decimal(10) ** (value.adjusted() - 2))
    is_long = own > 4 and len(shown.value.as_tuple().digits) > 1
    return digits < own and (bool(shown.style) or is_long) and 2 * error <= last


def _is_same_time(cell: str, text: str, order: str) -> bool:
    """A date, a time of day, or both. The cell may lack the seconds, or the time."""
    (day, clock), (own_day, own_clock) = _split_clock(cell), _split_clock(text)
    if clock and not _is_same_clock(clock, own_clock or (0, 0, None)):
        return False
    if not own_day:
        return bool(clock and own_clock) and not day
    if not day:  # 30:45.1 for a time with fractions of a second
        return bool(clock and own_clock and own_clock[2])
    return any(
        _is_same_day(shown, own)
        for own in _days(own_day, order, is_typed=True)
        for shown in _days(day, order, is_typed=False, month=own.m if own.y else None)
    )


def _is_same_day(shown: _Day, own: _Day) -> bool:
    """A spreadsheet adds this year, or the first of the month, and may show a year's last two digits or none."""
    is_year = shown.y is None or own.y is None or shown.y == own.y or min(shown.y, own.y) == max(shown.y, own.y) % 100
    is_day = shown.d == own.d if own.d else shown.d in (None, 1) and shown.y is not None
    return is_year and is_day and shown.m == own.m


def _split_clock(text: str) -> tuple[str, _Clock | None]:
    if not (match := _CLOCK.search(text) or _CLOCK_WITH_POINTS.search(text)):
        return text, None
    first, second, third, fraction = match.groups()
    rest, part = f"{text[: match.start()]} {text[match.end() :]}", float((fraction or "0").replace(",", "."))
    hour, minute, seconds = int(first), int(second), int(third) + part if third else None
    if fraction and not third:
        hour, minute, seconds = -1, hour, minute + part
    for words, hours in ((_MORNING, 0), (_AFTERNOON, 12)):
        rest, found = re.subn(words, "", rest)
        hour = hour % 12 + hours if found else hour
    return rest.strip(" ,"), (hour, minute, seconds)


def _is_same_clock(shown: _Clock, own: _Clock) -> bool:
    """An hour of -1 means that no hour is given."""
    is_hour = shown[0] == -1 or shown[0] == max(own[0], 0)
    error = 0 if shown[2] is None else abs(shown[2] - (own[2] or 0))
    return is_hour and shown[1] == own[1] and error < (0.051 if (shown[2] or 0) % 1 else 1)


def _days(text: str, order: str, is_typed: bool, month: int | None = None) -> Iterator[_Day]:
    """The dates that the text may mean. A spreadsheet accepts more typed forms, such as 3-4, than it writes.

    An unknown word between a day and a year is taken as the name of `month`, in another language.
    """
    if units := re.findall(rf"(\d+) ?([{''.join(_UNITS)}])", text):
        yield _Day(**{_UNITS[unit]: int(number) for number, unit in units})
        return
    if re.search(r"[^\w ,./'-]", text):
        return
    text = re.sub(r"(?<=\d{4}) ?[^\W\d]\.$", "", text)  # "year", as one letter
    numbers, words = re.findall(r"\d+", text), re.findall(r"[^\W\d]+", text)
    named = [n for n, names in enumerate(_MONTHS, 1) for word in words if len(word) > 2 and f" {word}" in f" {names}"]
    # A long form has a weekday, and words such as "de".
    is_long = not is_typed and len(numbers) == 2 and len(numbers[1]) == 4 and len(words) <= 5
    if len(words) > 1 and not is_long:
        return
    layouts: list[str] = []
    if words:
        named = named or ([month] if month and len(numbers) == 2 and not is_typed else [])
        layouts = ["d", "y"] if len(numbers) == 1 else ["yd" if len(numbers) == 2 and len(numbers[0]) == 4 else "dy"]
    elif len(numbers) == 3 and re.search(r"[./-]", text):
        layouts = ["ymd" if len(numbers[0]) == 4 else order]
    elif is_typed and len(numbers) == 2 and text[0].isdigit():
        layouts = [order.replace("y", ""), "my", "ym"]
    for layout, name in product(layouts, named if words else [None]):
        parts = dict(zip(layout, numbers, strict=False))
        if len(layout) == len(numbers) and (is_typed or len(parts.get("y", "00")) in (2, 4)):
            day = _Day(**{"m": name} | {part: int(number) for part, number in parts.items()})
            with suppress(ValueError, OverflowError):
                date(day.y or 2000, day.m or 0, 1 if day.d is None else day.d)
                yield day
