"""--where, and dates as people type them."""

import datetime
import json

import pytest

import epireel
from support.commands import command
from support.recordings import NEW, OLD


def chosen(path, *conditions):
    facts = json.loads(command("info", path, "--json", *(f"--where={each}" for each in conditions)))
    return [episode["id"] for episode in facts["episodes"]]


@pytest.mark.parametrize(
    ("conditions", "holds"),
    [
        (["source!=karma", "source!=ph*"], lambda row: row["source"] == "react"),
        (["frames > 60"], lambda row: row["frames"] > 60),
        (["frames>=60", "frames<200"], lambda row: 60 <= row["frames"] < 200),
        (["frames=60.0"], lambda row: row["frames"] == 60),
        (["outcome!=success"], lambda row: row["outcome"] != "success"),
        (["date>2026-06-02"], lambda row: row["date"] == NEW),
        (["date<=June 2026"], lambda row: row["date"] in (OLD, "2026-06-02")),
        (["date=none"], lambda row: row["date"] is None),
        *(
            ([f"date={text}"], lambda row: row["date"] == "2026-06-02")
            for text in ("20260602", "2026/6/2", "2.6.2026", "2 June 2026", "Jun 2, 2026", "2026-06", "2026_06_02")
        ),
    ],
)
@pytest.mark.pins
def test_conditions(store, store_path, conditions, holds):
    expected = [row["id"] for row in store.catalog.to_pylist() if holds(row)]
    assert 0 < len(expected) < len(store) and chosen(store_path, *conditions) == expected


@pytest.mark.parametrize(
    ("conditions", "cause"),
    [
        (["source=karma", "date=20260603"], "matches date=20260603. Values of date include: 2026-0"),
        (["source=karma", f"date={NEW}"], "2 for source=karma, 1 for date="),
        (["date=02/06/2026"], "may be 2026-02-06 or 2026-06-02"),
        (["date>soon"], "is not a date"),
        (["date=2026-13-40"], "is not a date"),
        (["frames>many"], "holds numbers"),
        (["task>9"], "holds text"),
        (["frames"], "COLUMN=GLOB"),
    ],
)
def test_the_right_condition_is_blamed(store_path, conditions, cause):
    assert cause in command("info", store_path, *(f"--where={each}" for each in conditions), status=2)


def test_select_takes_dates_too(store):
    assert len(store.select(date="20260602")) == len(store.select(date=datetime.date(2026, 6, 2))) == 2
    with pytest.warns(UserWarning, match="may be"):
        assert not len(store.select(date="02/06/2026"))


def test_a_value_may_hold_signs(small):
    epireel.label(small, episodes="lab/b", task="=a<b")
    assert chosen(small, "task==a<b") == ["lab/b"]
