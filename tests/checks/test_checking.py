"""Running a check: the mask's three parts, the cache, the terminal, and where findings are shown."""

import json
import os
import shlex
import shutil
from collections import Counter
from textwrap import dedent

import numpy as np
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.checks import cache, kinds
from support.commands import command, converted, files_of, python
from support.recordings import OLD, react_task
from support.rig import camera, wandering, write
from support.shared import REPOSITORY

FAULTY, SOUND = "lab/it's [dark]", "lab/sound"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    state = wandering(1, 150, is_steady=True)
    idle = state[np.arange(-30, 120).clip(0)]
    dark = camera(idle)
    dark[60:80], dark[110:120] = 0, 255
    episodes = {
        FAULTY: {"state": idle, "streams": {"front": dark}},
        SOUND: {"state": state, "streams": {"front": camera(state)}},
    }
    return write(tmp_path_factory.mktemp("written") / "store", episodes)


@pytest.fixture
def path(written, tmp_path):
    return shutil.copytree(written, tmp_path / "a store")


def check(path, *flags, status=0):
    return command("check", path, "--workers", 1, *flags, status=status)


def as_json(path, *flags, status=0):
    """Progress comes before it, on stderr."""
    return json.loads(check(path, "--json", *flags, status=status).splitlines()[-1])


def mask(path):
    row = epireel.open(path).select(episodes=FAULTY).catalog.to_pylist()[0]
    spans = sorted((each["start"], each["stop"], each["reason"]) for each in row["bad_intervals"])
    bad = pq.read_table(path / row["table"])["bad"].to_pylist()
    assert bad == [any(start <= n < stop for start, stop, _ in spans) for n in range(150)]
    return spans


BOTH = [(60, 80, "black:front"), (110, 120, "blown_out:front")]


@pytest.mark.pins
def test_read_only_writes_nothing_and_it_says_what_to_do(path):
    before, said = files_of(path), check(path, "--read-only", status=1)
    assert files_of(path) == before and said.index("INVALID black") < said.index("INVALID blown_out") < said.index(
        "Note idle"
    )
    assert f"{FAULTY} rows 60:80, front" in said
    found = json.loads(check(path, "--json", status=1))
    assert (
        found["findings"][1].items()
        >= {"episode": FAULTY, "check": "black", "key": "front", "start": 60, "stop": 80}.items()
    )
    assert found["lags"][0].keys() >= {"key", "against", "group", "episodes", "frames", "interval", "why"}
    for line in [line for line in said.splitlines() if "--dismiss" in line]:
        assert "Changed 1 of 1" in command(*shlex.split(line.partition(": ")[2])[1:])
    assert "INVALID" not in check(path)


def test_it_says_what_could_not_run_and_gives_units(path):
    write(path, {f"lab/film {n}": {"streams": {"front": camera(wandering(n, 30))}} for n in range(2)})
    summary = epireel.check(path, workers=1)
    counts = Counter()
    for row in summary.not_run.to_pylist():
        counts[row["check"], row["key"]] += row["episodes"]
    assert (counts["jump", "state"], counts["jump", "action"], counts["stuck", None]) == (2, 4, 4)
    assert (counts["frozen", "front"], counts["black", "front"], counts["black", None]) == (2, 0, 0)
    found = json.loads(check(path, "--json", status=1))
    assert found["not_run"] == summary.not_run.to_pylist()
    assert {(row["check"], row["unit"]) for row in found["findings"]} >= {
        ("black", "levels of 255"),
        ("idle", "seconds"),
    }
    assert "0 levels of 255 against a limit of 12" in str(summary)
    said = check(path, "--episodes", "lab/film*")
    assert "Some checks could not run" in said and "In 2 episodes, there is no state and no action: not_finite" in said


def test_the_checks_replace_only_their_own_marks(path):
    epireel.label(path, episodes=FAULTY, bad=(70, 90), reason="hand")
    assert as_json(path, "--mark")["marked"] == [FAULTY]
    assert mask(path) == sorted([*BOTH, (70, 90, "hand")]) and epireel.open(path)[FAULTY].segments == [
        (0, 60),
        (90, 110),
        (120, 150),
    ]
    before = files_of(path)
    again = as_json(path, "--mark")
    assert [row["check"] for row in again["findings"] if row["masked"]] == ["black", "blown_out"]
    assert again["marked"] == [] and files_of(path) == before
    check(path, "--trim-idle")
    check(path, "--mark", "--limit", "black=0", "--limit", "frozen=9")
    assert mask(path) == [(0, 31, "idle"), (70, 90, "hand"), BOTH[1]]
    command("verify", path)


def test_a_dismissal_is_for_good(path):
    check(path, "--mark")
    assert epireel.open(path)[FAULTY].metadata["requires"][-1] == "check_marks"
    epireel.label(path, episodes=FAULTY, unmark=(0, 65))
    check(path, "--mark")
    assert mask(path) == [(65, 80, "black:front"), BOTH[1]]
    epireel.label(path, dismiss=["black", "blown_out:front"])
    assert not mask(path) and epireel.check(path, mark=True).findings["check"].to_pylist() == ["idle"]
    assert "check_marks" not in epireel.open(path)[FAULTY].metadata["requires"]
    for wrong, words in (("blak", "Did you mean 'black'"), ("black:frnt", "Did you mean 'front'")):
        assert words in command("label", path, "--episodes", "*", "--dismiss", wrong, status=2)


def test_marks_and_dismissals_move_with_their_stream_and_go_into_copies(path, tmp_path):
    check(path, "--mark")
    epireel.label(path, episodes=FAULTY, unmark=(110, 120))
    epireel.shift(path, "front", 5)
    moved = [(55, 75, "black:front"), (145, 150, "shift_padding")]
    assert mask(path) == moved and not epireel.check(path, mark=True, workers=1).marked
    converted(path, copy := tmp_path / "copy", profile="seek")
    assert mask(copy) == moved and not epireel.open(copy)[FAULTY].metadata["labels"]["marks"]
    epireel.shift(copy, "front", total=0)
    assert mask(copy) == BOTH[:1]


def test_a_sources_own_segments_follow_and_marks_outlive_another_profile(tmp_path):
    react_task(tmp_path / "in", {f"{OLD}/episode_000": (90, {})})
    (table,) = tmp_path.glob("in/**/*.parquet")
    rows = pq.read_table(table)
    times = rows["timestamp"].to_numpy() + (np.arange(90) >= 40)
    pq.write_table(rows.set_column(rows.column_names.index("timestamp"), "timestamp", [times]), table)
    limits = ["--workers", 1, "--out", store := tmp_path / "store"]
    assert "Marked as bad: gap (1)" in command("convert", tmp_path / "in", *limits, "--check")
    assert epireel.open(store)[0].segments == [(0, 39), (41, 75)]
    command("convert", tmp_path / "in", *limits, "--profile", "raw", "--overwrite")
    assert epireel.open(store)[0].segments == [(0, 39), (41, 75)]
    assert "marks were of its earlier content" in command(
        "convert", tmp_path / "in", *limits, "--tactile-latency", 0, "--overwrite"
    )
    assert epireel.open(store)[0].segments == [(0, 90)]


def test_a_second_run_decodes_only_what_changed(path, monkeypatch):
    first = epireel.check(path, workers=2)
    epireel.label(path, outcome="success")
    write(path, {"lab/new": {"streams": {"front": camera(wandering(3, 30))}}})
    assert "3 episodes checked, 1 of them decoded now" in check(path, status=1)
    assert "0 of them decoded" in check(path, "--limit", "black=3", status=1)
    for file in cache.folder().iterdir():
        file.write_bytes(file.read_bytes()[:50])
    again = epireel.check(path, episodes=[FAULTY, SOUND], workers=1)
    assert "2 of them decoded" in str(again) and again.findings.equals(first.findings) and again.lags.equals(first.lags)
    monkeypatch.setattr(cache, "folder", lambda: path / "README.md" / "cache")
    with pytest.warns(UserWarning, match="cache cannot be written"):
        assert epireel.check(path, episodes=[FAULTY, SOUND], workers=1).findings.equals(first.findings)


@pytest.mark.heavy
def test_the_guide_adds_a_check_and_an_edited_rule_gets_no_cached_result(path, tmp_path):
    package = shutil.copytree(REPOSITORY / "epireel", tmp_path / "copy/epireel") / "checks"
    _, row, _, rule, _ = map(dedent, kinds.__doc__.split("\n\n")[1:])
    edit = {"kinds.py": ("CHECKS = {", f"CHECKS = {{{row}"), "values.py": ("RULES = (", f"{rule}\nRULES = (too_fast, ")}
    for name, (old, new) in edit.items():
        (package / name).write_text((package / name).read_text().replace(old, new))
    code = "import epireel, sys; print(*epireel.check(sys.argv[1], workers=1).findings['check'].to_pylist())"
    options = {"cwd": tmp_path / "copy", "env": os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}}
    assert "too_fast" not in python(code, path, **options)
    # Within a second, Python takes a file of the same size for unchanged, and runs its old bytecode.
    (package / "values.py").write_text((package / "values.py").read_text().replace("speed > 0.5", "speed > 0"))
    assert "too_fast" in python(code, path, **options)


def test_a_damaged_episode_fails_alone_and_keeps_its_marks(path):
    check(path, "--mark")
    shutil.rmtree(cache.folder())
    (path / epireel.open(path)[FAULTY].metadata["arrays"] / "front" / "c.0.0.0.0").unlink()
    failed = as_json(path, "--mark", status=1)["failed"]
    assert list(failed) == [FAULTY] and "c.0.0.0.0" in failed[FAULTY] and mask(path) == BOTH
    assert "c.0.0.0.0" in check(path, status=1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--limit", "blak=3"], "Did you mean 'black'"),
        (["--limit", "black=1,5"], "NAME=NUMBER"),
        (["--limit", "black=nan"], "at least 0"),
        (["--by", "colour"], "colour"),
    ],
)
def test_a_wrong_call_is_named(path, flags, words):
    assert words in check(path, *flags, status=2)


@pytest.mark.heavy
def test_the_report_shows_findings_and_curves(path, tmp_path):
    check(path, status=1)
    command("report", path, "--out", tmp_path / "report")
    (page,) = (tmp_path / "report" / "episodes").glob("*dark*.html")
    assert 'title="found black:front"' in page.read_text() and 'title="note idle"' in page.read_text()
    assert (
        "front against state" in (overview := (tmp_path / "report" / "index.html").read_text())
        and "<polyline" in overview
    )


@pytest.mark.heavy
def test_a_plot_shows_findings(path):
    check(path, status=1)
    lanes = [label.get_text() for label in epireel.open(path)[FAULTY].plot().axes[0].get_yticklabels()]
    assert lanes == ["segments", "found black:front", "found blown_out:front", "note idle"]


def test_statistics_and_exports_warn_of_what_quantiles_would_blow_up(tmp_path):
    state = np.c_[wandering(0, 300), np.ones(300), np.arange(300) == 7]
    path = write(tmp_path / "store", {"lab/one": {"state": state, "action": state[:, :5], "task": "wave"}})
    with pytest.warns(UserWarning, match=r"would blow up state\[5\]"):
        epireel.open(path).stats("state")
    epireel.open(path).stats("action")
    said = command("export", path, "--lerobot", tmp_path / "out")
    assert "would blow up observation.state[5]" in said and "up action" not in said
