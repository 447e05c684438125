"""Labels in CSV files."""
# ruff: noqa: RUF001

import csv
import io
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epireel
from epireel.edits.cells import is_respelling
from epireel.edits.sheets import SheetOfLabels
from support.commands import command, converted, files_of
from support.edits import add, bad_rows, column

CLEAN = 'id,task,excluded,score\nlab/a,café,true,0.5\nlab/c,"a, b",false,2\n'
SAVED = {
    "clean": CLEAN.encode(),
    "Excel's UTF-8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": CLEAN.encode("cp1252"),
    "Unicode text": "id\ttask\texcluded\tscore\r\nlab/a\tcafé\tTRUE\t0.5\r\nlab/c\ta, b\tFALSE\t2\r\n".encode("utf-16"),
    "German": "sep=;\nid;task;excluded;score\nlab/a;café;WAHR;0,5\nlab/c;a, b;FALSCH;2\n".encode(),
    "typed": 'Week 23,,\n\n Episode, Task, Exclude, Score,\nlab/a, café, x, 0.5,\n,,,\nlab/c, "a, b" , , 2\n'.encode(),
    "pandas": ',id,task,excluded,score\n0,lab/a,café,True,0.5\n1,lab/c,"a, b",False,2.0\n'.encode(),
    "an old Mac": CLEAN.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_sheet_as_it_is_saved(small, tmp_path, name):
    (path := tmp_path / "labels.csv").write_bytes(SAVED[name])
    assert "Changed 2 of 3" in command("label", small, "--from", path)
    assert epireel.open(small).catalog.select(["task", "excluded", "score"]).to_pydict() == {
        "task": ["café", None, "a, b"],
        "excluded": [True, False, False],
        "score": [0.5, None, 2],
    }


def test_numbers_and_spellings_as_people_write_them(small, tmp_path):
    (path := tmp_path / "labels.csv").write_text(
        "id;a;b;c;outcome\nlab/a;1.234,25;1 234,5;n/a;done\nlab/b;1,234.25;2E+00;7;Done\nlab/c;;;10.0.0.1;\n"
    )
    said = command("label", small, "--from", path)
    assert "Did you mean 'done'?" in said and "c has been given numbers and text" in said
    assert [column(small, name)[:2] for name in "abc"] == [[1234.25] * 2, [1234.5, 2], [None, "7"]]


def test_rows_in_a_sheet_and_one_undo_for_all(small, tmp_path):
    (path := tmp_path / "labels.csv").write_text(
        "id,start,stop,text,reason,span\nlab/a,0,2,reach,,\nlab/a,38.0,,,blur,\nlab/b,,,grasp,,0.1s:0.3s\n"
    )
    assert epireel.label(small, from_csv=path) == ["lab/a", "lab/b"] and bad_rows(small) == [38, 39]
    spans = [[{"start": 0, "stop": 2, "reason": "reach"}], [{"start": 1, "stop": 3, "reason": "grasp"}], []]
    assert column(small, "spans") == spans
    assert epireel.label(small, undo=True) == ["lab/a", "lab/b"] and column(small, "spans") == [[]] * 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,task\nlab/a,x\nlab/bb,y\n", "line 3: 'lab/bb' is none of the chosen episodes. Did you mean 'lab/b'?"),
        ("id,task\nlab/a,x\n\nlab/a,y\n", "line 4: the task of lab/a is 'y' here, and 'x' in line 2"),
        ("id,task\nlab/a,pick, place\n", "under no name"),
        ('id,task\nlab/a,"pick\nlab/b,place\n', "never closed"),
        ("id,excluded\nlab/a,maybe\n", "true or false"),
        ("id;score\nlab/a;1,234\n", "decimals or thousands"),
        ("id,score\nlab/a,#DIV/0!\n", "a formula's error"),
        ("id,task,Task\nlab/a,x,y\n", "twice"),
        ("name,task\nlab/a,x\n", "no header"),
        ("id,task\n", "no rows"),
        ("id,a=b\nlab/a,1\n", "cannot be a name"),
        ("id,text\nlab/a,reach\n", "go together"),
        ("id,task,bad,reason\nlab/a,x,,\nlab/b,y,30:50,blur\n", "has 40 rows"),
        ("PK\x03\x04\0\0", "not text"),
    ],
)
def test_a_faulty_sheet_changes_nothing(small, tmp_path, text, cause):
    (path := tmp_path / "labels.csv").write_text(text)
    before = files_of(small)
    assert cause in command("label", small, "--from", path, status=2)
    assert files_of(small) == before


def test_a_huge_sheet_is_refused_unread(small, tmp_path):
    with open(path := tmp_path / "labels.csv", "wb") as file:
        file.truncate(1 << 36)
    assert "over the limit" in command("label", small, "--from", path, status=2)


def test_our_sheet_holds_no_formula_and_comes_back_unchanged(small, tmp_path):
    tasks = ['=HYPERLINK("x")', "'=kept", " @two\nlines"]
    awkward = {"reason": "1,250", "start": 1 << 62, "stop": 1e-120, "text": "n/a", "exclude": True}
    for episode, task in zip(epireel.open(small), tasks, strict=True):
        epireel.label(episode, task=task, fields={"rig": "3", "note": "-ü", "gain": -1.5, **awkward})
    (path := tmp_path / "labels.csv").write_text(text := command("info", small, "--csv"))
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["task"] for row in rows] == ["'" + task for task in tasks]
    assert (rows[0]["note"], rows[0]["gain"]) == ("'-ü", "-1.5")
    before = files_of(small)
    assert "Changed 0 of 3" in command("label", small, "--from", path) and files_of(small) == before
    path.write_text(text.replace("success", "").replace("'=HYPERLINK", "'=LINK"))
    assert "1 empty cell left a label as it is" in command("label", small, "--from", path)
    assert column(small, "task") == ['=LINK("x")', *tasks[1:]] and column(small, "outcome")[0] == "success"


def test_an_old_sheet_does_not_take_back_later_edits(small, tmp_path):
    text = command("info", small, "--csv")
    epireel.label(small, episodes="lab/[ab]", outcome="discard", exclude=True)
    (path := tmp_path / "labels.csv").write_text(text.replace("failure", "success").replace("false", "FALSE"))
    said = command("label", small, "--from", path)
    assert "3 untouched cells gave way" in said and "lab/b: conflict over outcome: 'discard'" in said
    assert column(small, "outcome") == ["discard", "success", None] and column(small, "excluded") == [True, True, False]


def edited_sheet(store, path):
    path.write_text(command("info", store, "--csv").replace("failure", "redo"))
    return path


def test_a_row_does_not_change_another_recording(small, tmp_path):
    path = edited_sheet(small, tmp_path / "labels.csv")
    add(small, "lab/d", seed=1)
    add(small, "lab/b", seed=7, overwrite=True)
    before = files_of(small)
    said = command("label", small, "--from", path, status=2)
    assert "line 3: lab/b is another recording" in said and "is now lab/d" in said and files_of(small) == before
    path.write_text(path.read_text().replace("lab/b", "lab/d"))
    assert epireel.label(small, from_csv=path) == ["lab/d"] and column(small, "outcome")[3] == "redo"


def test_a_sheet_goes_between_a_store_and_its_copy_where_only_the_pictures_move(tmp_path):
    store, copy = tmp_path / "store", tmp_path / "copy"
    frames = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    with epireel.writer(store, progress=False) as writer:
        writer.add("lab/a", fps=10, streams={"front": frames}, outcome="failure")
    converted(store, copy, resize=(16, 16), workers=1)
    assert column(store, "content_digest") != column(copy, "content_digest")
    sheets = [edited_sheet(each, each.with_suffix(".csv")) for each in (copy, store)]
    for place, sheet in zip((store, copy), sheets, strict=True):
        assert epireel.label(place, from_csv=sheet) == ["lab/a"] and column(place, "outcome") == ["redo"]


def test_any_bytes_give_labels_or_a_message(small, tmp_path):
    pieces = [
        b",",
        b";",
        b'"',
        b"\n",
        b"\r",
        b"\t",
        b"lab/a",
        b"1",
        b":",
        b"s",
        b" ",
        b"\xff",
        b"\0",
        b"'",
        b"=",
        b"id",
    ]
    catalog, path = epireel.open(small).catalog, tmp_path / "labels.csv"

    @settings(max_examples=150)
    @given(st.sampled_from([b"", b"id,n,span,text\nlab/a,", b"id;excluded\n"]), st.lists(st.sampled_from(pieces)))
    def read(header, rest):
        path.write_bytes(header + b"".join(rest))
        try:
            assert SheetOfLabels(path, catalog).requests.keys() <= {"lab/a"}
        except epireel.UsageError as error:
            assert str(path) in str(error)

    read()


SPELLINGS = [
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


@pytest.mark.parametrize(("value", "respelt", "edited"), SPELLINGS, ids=range(len(SPELLINGS)))
def test_a_respelling_is_told_from_an_edit(value, respelt, edited):
    assert [cell for cell in f"{respelt}|{edited}".split("|") if is_respelling(cell, value)] == respelt.split("|")


def imported(store, path, text):
    path.write_text(text, encoding="utf-8")
    return command("label", store, "--from", path)


def without_digests(text):
    return "\n".join(line.rpartition(",")[0] for line in text.splitlines())


def as_of_1_1(text):
    return "\n".join(line.partition(".r")[0] for line in text.splitlines())


@pytest.mark.parametrize("saved", [str, without_digests, as_of_1_1])
def test_respelt_cells_are_no_edits_even_after_the_store_has_changed(small, tmp_path, saved):
    epireel.label(small, task="3-4", outcome="true", fields={"day": "2026-06-02", "serial": "007", "ok": True})
    text = saved(command("info", small, "--csv"))
    for ours, theirs in {",3-4,true": ",4-Mar,WAHR", "2026-06-02": "02.06.2026", ",007": ",7"}.items():
        text = text.replace(ours, theirs)
    before = files_of(small)
    assert "line 2: serial is '7', and stays '007'" in imported(small, tmp_path / "a.csv", text)
    assert files_of(small) == before
    epireel.label(small, episodes="lab/a", task="later", fields={"day": "2026-07-01", "serial": None})
    said = imported(small, tmp_path / "a.csv", text.replace(",true,7", ",FALSCH,7"))
    assert "line 2: day is '02.06.2026', and stays '2026-07-01'" in said and column(small, "ok") == [False] * 3
    assert column(small, "task") == ["later", "3-4", "3-4"] and column(small, "serial") == [None, "007", "007"]


def test_other_dates_show_that_a_day_and_a_month_were_swapped(small, tmp_path):
    (
        epireel.label(small, fields={"day": "2026-06-02"}),
        epireel.label(small, episodes="lab/c", fields={"day": "2026-06-25"}),
    )
    said = imported(small, tmp_path / "a.csv", "id,day\nlab/a,6/2/2026\nlab/b,2/6/2026\nlab/c,6/25/2026\n")
    assert column(small, "day") == ["2026-06-02", "2/6/2026", "2026-06-25"] and "line 3: day was '2026-06-02'" in said


@pytest.mark.parametrize("saved", [str, without_digests, as_of_1_1])
def test_an_edited_cell_is_imported_once(small, tmp_path, saved):
    text, path = saved(command("info", small, "--csv")).replace("success", "partial"), tmp_path / "a.csv"
    imported(small, path, text), epireel.label(small, undo=True)
    assert "Changed 1 of 3" in imported(small, path, text)
    for outcome in ("discard", "success"):
        epireel.label(small, episodes="lab/a", outcome=outcome)
        assert "line 2: outcome is 'partial', and stays" in imported(small, path, text)
        assert column(small, "outcome")[0] == outcome
    imported(small, path, command("info", small, "--csv").replace("success", "partial"))
    assert column(small, "outcome")[0] == "partial"


def test_a_sheet_that_grows_brings_only_its_new_lines(small, tmp_path):
    text = "id,outcome,bad,reason,span,text\nlab/a,success,1:3,blur,0:9,reach\nlab/a,,5:6,blur,4:9,grasp\n"
    imported(small, path := tmp_path / "a.csv", text)
    epireel.label(small, episodes="lab/a", outcome="failure", unmark=(0, 2), unspan=(0, 2))
    said = imported(small, path, text + "lab/a,,7:8,blur,,\n")
    assert "line 2: the mark 1:3 (blur)" in said and column(small, "outcome")[0] == "failure"
    assert bad_rows(small) == [2, 5, 7]
    assert [tuple(span.values()) for span in column(small, "spans")[0]] == [(2, 4, "reach"), (4, 9, "grasp")]


def test_without_a_receipt_the_later_of_the_file_and_the_edit_wins(small, tmp_path):
    """As after an import by 1.1.0."""
    (path := tmp_path / "a.csv").write_text("id,outcome,bad,reason\nlab/a,partial,1:3,blur\n")
    os.utime(path, (1e9, 1e9))
    epireel.label(small, episodes="lab/a", outcome="partial", bad=(1, 3), reason="blur")
    epireel.label(small, episodes="lab/a", outcome="discard", unmark=":")
    assert not epireel.label(small, from_csv=path)
    path.touch()
    assert epireel.label(small, from_csv=path) and (column(small, "outcome")[0], bad_rows(small)) == ("partial", [1, 2])


def test_texts_that_look_alike_are_one_by_every_way_in(small, tmp_path):
    plain, odd = "café au lait", "\ufeffcafe\u0301\u00a0au\u200b \u202flait\u00a0"
    add(small, "lab/d", task=odd)
    epireel.label(small, episodes="lab/a", task=odd, bad=(0, 1), reason=odd, span=(0, 1), text=odd, fields={"n": odd})
    imported(small, tmp_path / "a.csv", f"id,task,n,start,stop,reason,text\nlab/b,{odd},{odd},0,1,{odd},{odd}\n")
    assert column(small, "task") == [plain, plain, None, plain] and column(small, "n")[:2] == [plain] * 2
    for name in ("spans", "bad_intervals"):
        assert column(small, name)[:2] == [[{"start": 0, "stop": 1, "reason": plain}]] * 2
    joined = "می\u200cخواهم 👩\u200d🔧"
    assert epireel.label(small, task=joined) and column(small, "task")[0] == joined
    with pytest.raises(epireel.UsageError, match="must be some text"):
        epireel.label(small, task="\u200b")
