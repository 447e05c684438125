"""Labels in CSV files."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epireel
from epireel.curation.sheet import SheetOfLabels
from support.commands import command, files_of
from support.edits import bad_rows, column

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
