"""Telling a cell that a spreadsheet reformatted from one that a person edited."""
# ruff: noqa: RUF001

import pytest

from epireel.edits.cells import is_reformatted

FORMATS = [
    # A value, what spreadsheets make of it, and what a person might change it to.
    (
        "2026-06-02",
        "6/2/2026|02.06.26|2026/6/2|2-Jun-26|2026年6月2日|2026. 6. 2.|46175|2026-06-02 00:00:00|2 Haziran 2026"
        "|Tuesday, June 2, 2026|martes, 2 de junio de 2026|2. 6. 2026|02.06.2026 г.|٠٢/٠٦/٢٠٢٦",
        "6/3/2026|2026-02-06|6/2/2025|2026-06-02 redo|2-Jul-26|June 2026|6/2/2026 14:00|2026",
    ),
    (
        "2026-06-02T14:30:15",
        "6/2/2026 14:30|6/2/26 2:30:15 PM|2.6.2026 14.30|46175.6043402778|2026-06-02 오후 2:30",
        "6/2/2026 14:31|6/2/2026 2:30 AM|6/3/2026 14:30|2026-06-02T14:30:16",
    ),
    ("14:30", "14:30:00|0,604166667|2:30:00 PM|2:30 p. m.", "14:35|2:30|14:30:10|14:30 late"),
    ("1:02.5", "01:02.5|00:01:02,50", "1:02.7|1:03.5"),
    ("3-4", "4-Mar|03. Apr|3/4/2026|3月4日|04-mars", "4-3|3-5|34|5-Mar|3 cups"),
    ("MARCH1", "1-Mar|Mar-01|01. Mrz|3/1/2026", "MARCH2|MARCH12|APRIL1"),
    ("1.2.3", "01.02.2003", "1.2.4|2.1.3|3.2.1"),
    ("007", "7|7.00", "8|70|007b"),
    ("1.10", "1.1|1,1|01. Okt", "1.11|1.2|110"),
    ("12E3", "12000|1.20E+04", "12E4"),
    (
        1234567890123456789,
        "1.23457E+18|1,23E+18|1234567890123450000|1.2345678901234568e+18",
        "1234567890123456780|1234567890123456788|1.24E+18",
    ),
    (0.123456789012, "0.123456789|0,12|12.35%", "0.13|0.1|0.123456788"),
    (1.5e-5, "1.50E-05|0,000015", "2e-05|1e-05"),
    (0.75, "75%|75,00 %", "0.8|75|-0.75"),
    ("50%", "50.00%|0.5", "50|51%"),
    (1250, "1,250|1.250,00|1 250|$1,250.00", "125|1.25|1251"),
    (True, "TRUE|WAHR|VERO|ИСТИНА|1", "FALSCH|0"),
    ("false", "FALSE|FAUX", "TRUE|no"),
    ("pick 杯子", "pick ??", "Pick 杯子|pick ?"),
]


@pytest.mark.parametrize(("value", "reformatted", "edited"), FORMATS, ids=range(len(FORMATS)))
def test_a_reformatted_cell_is_told_from_an_edit(value, reformatted, edited):
    assert [cell for cell in f"{reformatted}|{edited}".split("|") if is_reformatted(cell, value)] == reformatted.split(
        "|"
    )
