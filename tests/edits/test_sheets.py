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
from epireel.edits.sheets import SheetImport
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
    assert "2 of 3" in command("label", small, "--from", path)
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
        ("id,task\nlab/a,x\nlab/bb,y\n", "line 3: 'lab/bb'"),
        ("id,task\nlab/a,x\n\nlab/a,y\n", "line 4: the task of lab/a is 'y' here, but 'x' in line 2"),
        ("id,task\nlab/a,pick, place\n", "no name"),
        ('id,task\nlab/a,"pick\nlab/b,place\n', "never closed"),
        ("id,excluded\nlab/a,maybe\n", "'maybe'"),
        ("id;score\nlab/a;1,234\n", "score 1,234"),
        ("id,score\nlab/a,#DIV/0!\n", "score is #DIV/0!"),
        ("id,task,Task\nlab/a,x,y\n", "task twice"),
        ("name,task\nlab/a,x\n", "no header"),
        ("id,task\n", "no rows"),
        ("id,task\n,(text)\nlab/a,x\n", "line 2: it has no id"),
        ("id,a=b\nlab/a,1\n", "'a=b'"),
        ("id,text\nlab/a,reach\n", "start and stop"),
        ("id,task,bad,reason\nlab/a,x,,\nlab/b,y,30:50,blur\n", "40 rows"),
        ("PK\x03\x04\0\0", "not text"),
    ],
)
def test_a_sheet_with_errors_changes_nothing(small, tmp_path, text, cause):
    (path := tmp_path / "labels.csv").write_text(text)
    before = files_of(small)
    assert cause in command("label", small, "--from", path, status=2)
    assert files_of(small) == before


def test_a_huge_sheet_is_refused_unread(small, tmp_path):
    with open(path := tmp_path / "labels.csv", "wb") as file:
        file.truncate(1 << 36)
    assert "limit" in command("label", small, "--from", path, status=2)


@pytest.mark.pins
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
    assert "0 of 3" in command("label", small, "--from", path) and files_of(small) == before
    path.write_text(text.replace("success", "").replace("'=HYPERLINK", "'=LINK"))
    assert "1 empty cell" in command("label", small, "--from", path)
    assert column(small, "task") == ['=LINK("x")', *tasks[1:]] and column(small, "outcome")[0] == "success"


def test_an_old_sheet_does_not_revert_later_edits(small, tmp_path):
    text = command("info", small, "--csv")
    epireel.label(small, episodes="lab/[ab]", outcome="discard", exclude=True)
    (path := tmp_path / "labels.csv").write_text(text.replace("failure", "success").replace("false", "FALSE"))
    said = command("label", small, "--from", path)
    assert "3 cells that nobody changed" in said and "lab/b: conflict over outcome: 'discard'" in said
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
    pieces = [b"lab/a", b"id", *(bytes([each]) for each in b",;\"\n\r\t1:s \xff\0'=")]
    store, path = epireel.open(small), tmp_path / "labels.csv"

    @settings(max_examples=150)
    @given(st.sampled_from([b"", b"id,n,span,text\nlab/a,", b"id;excluded\n"]), st.lists(st.sampled_from(pieces)))
    def read(header, rest):
        path.write_bytes(header + b"".join(rest))
        try:
            assert SheetImport(path, store).requests.keys() <= {"lab/a"}
        except epireel.UsageError as error:
            assert str(path) in str(error)

    read()


def imported(store, path, text):
    path.write_text(text, encoding="utf-8")
    return command("label", store, "--from", path)


def without_digests(text):
    return "\n".join(line.rpartition(",")[0] for line in text.splitlines())


def as_of_1_1(text):
    return "\n".join(line.partition(".r")[0] for line in text.splitlines())


@pytest.mark.parametrize("saved", [str, without_digests, as_of_1_1])
def test_reformatted_cells_are_not_edits_even_after_the_store_has_changed(small, tmp_path, saved):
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
    epireel.label(small, fields={"day": "2026-06-02"})
    epireel.label(small, episodes="lab/c", fields={"day": "2026-06-25"})
    said = imported(small, tmp_path / "a.csv", "id,day\nlab/a,6/2/2026\nlab/b,2/6/2026\nlab/c,6/25/2026\n")
    assert column(small, "day") == ["2026-06-02", "2/6/2026", "2026-06-25"] and "line 3: day was '2026-06-02'" in said


@pytest.mark.parametrize("saved", [str, without_digests, as_of_1_1])
def test_an_edited_cell_is_imported_once(small, tmp_path, saved):
    text, path = saved(command("info", small, "--csv")).replace("success", "partial"), tmp_path / "a.csv"
    imported(small, path, text), epireel.label(small, undo=True)
    assert "1 of 3" in imported(small, path, text)
    for outcome in ("discard", "success"):
        epireel.label(small, episodes="lab/a", outcome=outcome)
        assert "line 2: outcome is 'partial', and stays" in imported(small, path, text)
        assert column(small, "outcome")[0] == outcome
    imported(small, path, command("info", small, "--csv").replace("success", "partial"))
    assert column(small, "outcome")[0] == "partial"


def test_a_store_that_was_opened_earlier_does_not_import_a_cell_again(small, tmp_path):
    (path := tmp_path / "a.csv").write_text("id,outcome,bad,reason\nlab/a,partial,1:3,blur\n")
    store = epireel.open(small)
    assert epireel.label(store, from_csv=path) == ["lab/a"]
    epireel.label(store, episodes="lab/a", outcome="discard", unmark=":")
    assert not epireel.label(store, from_csv=path)
    assert (column(small, "outcome")[0], bad_rows(small)) == ("discard", [])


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
    with pytest.raises(epireel.UsageError, match="task"):
        epireel.label(small, task="\u200b")
