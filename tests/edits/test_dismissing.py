"""A doubtful pairing is the only finding of a converter that a user can dismiss."""

from functools import partial
from unittest import mock

import numpy as np
import pytest

import epireel
from epireel.converters import api
from epireel.pages.viewer.editing import Label, LiveStore, Seen, save
from epireel.pages.viewer.pages import Pages
from epireel.schema.layout import record_key
from support.commands import command, converted
from support.edits import ROWS, add, column

DOUBT = "doubtful_pairing:front"
FINDINGS = [api.Span(10, 20, DOUBT), api.Span(30, 32, "overload")]


@pytest.fixture
def doubted(tmp_path):
    with mock.patch("epireel.converters.pipeline.writer.EpisodeSpec", partial(api.EpisodeSpec, findings=FINDINGS)):
        add(path := tmp_path / "store", "lab/a")
    return path


def bad(path):
    """The table, the catalog and windows must agree on it."""
    store = epireel.open(path)
    rows = np.flatnonzero(store[0]["bad"]).tolist()
    served = [int(window["state"][0, 0]) for window in store.windows(1, keys=["state"])]
    assert sorted([*rows, *served]) == list(range(ROWS)) and column(path, "bad_frames") == [len(rows)]
    return rows


@pytest.mark.parametrize(
    ("change", "left"),
    [
        ({"dismiss": "doubtful_pairing"}, []),
        ({"dismiss": f"{DOUBT}@12:"}, [10, 11]),
        ({"unmark": "0:18"}, [18, 19]),
        ({"unmark": ":", "reason": "doubtful_pairing"}, []),
    ],
)
def test_a_doubt_is_dismissed_and_that_is_undone(doubted, change, left):
    findings = epireel.open(doubted)[0].metadata["findings"]
    assert epireel.label(doubted, **change) == ["lab/a"] and bad(doubted) == [*left, 30, 31]
    record = epireel.open(doubted)[0].metadata
    assert record["findings"] == findings and record["requires"] == ["dismissed_findings"]
    epireel.label(doubted, undo=True)
    assert bad(doubted) == [*range(10, 20), 30, 31] and not epireel.open(doubted)[0].metadata["requires"]


def test_other_findings_stay(doubted):
    assert "only doubtful_pairing" in command("label", doubted, "--episodes", "*", "--dismiss", "overload", status=2)
    assert "no mark in 25:" in command("label", doubted, "--episodes", "*", "--unmark", "25:", status=2)


def test_doubts_and_dismissals_move_with_their_stream_and_between_stores(doubted, tmp_path):
    converted(doubted, copy := tmp_path / "copy")
    epireel.shift(doubted, "front", 3)
    assert bad(doubted) == [*range(7, 17), 30, 31, 37, 38, 39]
    epireel.label(doubted, dismiss="doubtful_pairing@7:9")  # frames 10 and 11
    epireel.label(copy, dismiss=f"{DOUBT}@18:20")
    epireel.convert(copy, doubted)
    converted(doubted, later := tmp_path / "later")
    assert bad(doubted) == bad(later) == [*range(9, 15), 30, 31, 37, 38, 39]
    command("verify", later)
    epireel.shift(later, "front", total=0)
    assert bad(later) == [*range(12, 18), 30, 31]


def test_the_viewer_lists_a_doubt_until_it_is_dismissed(doubted):
    live, page = LiveStore(doubted), record_key("lab/a")
    line = b'data-start="10" data-stop="20"'
    assert line in Pages(False, None).episode(live.current(), page)
    save(live, page, Label(Seen.of(epireel.open(doubted)[0]), dismiss=[f"{DOUBT}@10:20"]))
    assert line not in Pages(False, None).episode(live.current(), page) and bad(doubted) == [30, 31]
