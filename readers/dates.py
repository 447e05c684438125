"""Dates as people type them."""

import re
from datetime import date, datetime, timedelta

from epireel.schema.errors import UsageError

_DAYS_AGO = {"today": 0, "yesterday": 1}
_LONGEST = 60


def parse_date(text: str) -> str:
    """As the catalog has it, 2026-06-02; or its beginning, for a month or a year."""
    from dateutil.parser import parse

    text = text.strip()
    if text.lower() in _DAYS_AGO:
        return str(date.today() - timedelta(_DAYS_AGO[text.lower()]))
    wrong = UsageError(f"{text[:_LONGEST]!r} is not a date. Write it as 2026-06-02.")
    if len(text) > _LONGEST or not re.search(r"\d{4}", text):
        raise wrong
    spaced = re.sub(r"^(\d{4})[._]?(\d\d)$", r"\1-\2", text).replace("_", "-")
    # A year in front is followed by the month, and whoever writes dots begins with the day.
    orders = [False] if re.match(r"\d{4}", text) else [True] if re.match(r"\d+\.", text) else [False, True]
    readings = set()
    for is_day_first in orders:
        try:
            one, other = (
                parse(spaced, default=default, dayfirst=is_day_first, ignoretz=True)
                for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
            )
        except (ValueError, OverflowError):
            raise wrong from None
        if one.year != other.year:
            raise wrong
        readings.add(str(one.date())[: 10 if one == other else 7 if one.month == other.month else 4])
    if len(readings) > 1:
        raise UsageError(f"{text!r} may be {' or '.join(sorted(readings))}. Write the one that you mean.")
    return readings.pop()
