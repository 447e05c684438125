"""New rates and cuts against slow, plain loops, with jitter, gaps and bad rows."""

import math
import statistics
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epireel.converters.api import EpisodeSpec, Span
from epireel.converters.mapping.episode import EpisodeMapper, catalog_row
from epireel.converters.mapping.parsing import parse_mapping
from epireel.converters.writing.draft import make_draft
from epireel.schema import columns
from support.mapped import SECOND

ROUNDING_NS = 2000
START = 1_780_000_000 * SECOND


def mapped(rule, **spec):
    """Each cut's columns, and the reasons of each row, without a store."""
    draft = make_draft(EpisodeSpec(**spec), "lab/a", {"source": "lab", "source_folder": "", "recording": "lab/a"})
    mapping, cuts = parse_mapping(rule), []
    for made in EpisodeMapper(
        mapping, mapping.rules[0], "lab/a", draft, None, catalog_row(draft, "lab/a", {})
    ).episodes():
        table, found = made.draft.table, made.draft.description.findings
        cut = {name: columns.to_numpy(table[name], key.shape, key.dtype) for name, key in made.draft.keys.items()}
        cuts.append(cut | {"why": [{s.reason for s in found if s.start <= row < s.stop} for row in range(len(table))]})
    return cuts


@st.composite
def recordings(draw):
    """Times that jitter by a fifth of their step, with a few gaps; values; and some runs of bad rows."""
    random, count = np.random.default_rng(draw(st.integers(0, 10**6))), draw(st.integers(12, 60))
    step = draw(st.sampled_from([SECOND // 50, SECOND // 30, SECOND // 10]))
    steps = step * (1 + draw(st.sampled_from([0, 0.2])) * random.uniform(-1, 1, count - 1))
    for place in draw(st.sets(st.integers(2, count - 4), max_size=2)):
        steps[place] *= draw(st.sampled_from([2, 5, 12]))
    starts = draw(st.sets(st.integers(0, count - 1), max_size=2))
    bad = [(start, min(start + draw(st.integers(1, 4)), count)) for start in sorted(starts)]
    times = [START + int(each) for each in np.cumsum([0, *steps])]
    return times, random.uniform(-1, 1, (count, 2)).astype(np.float32), bad


def grid(first, last, fps):
    times = [first]
    while (time := first + round(len(times) * SECOND / fps)) <= last + ROUNDING_NS:
        times.append(time)
    return times


def around(times, time):
    before = max(number for number, each in enumerate(times) if each <= time + ROUNDING_NS)
    return before, before if time - times[before] <= ROUNDING_NS else min(before + 1, len(times) - 1)


def plain_value(times, values, time, method):
    before, after = around(times, time)
    share = (time - times[before]) / (times[after] - times[before]) if after > before else 0
    if method == "linear":
        return values[before] + share * (values[after].astype(float) - values[before])
    return values[
        after
        if method == "nearest" and 2 * (time - times[before]) > times[after] - times[before] + ROUNDING_NS
        else before
    ]


@settings(max_examples=120)
@given(recordings(), st.sampled_from([7, 10, 15, 29.97, 60]), st.sampled_from(["linear", "hold", "nearest"]))
def test_a_new_rate_gives_what_a_plain_loop_gives(recording, fps, method):
    times, values, bad = recording
    findings = [Span(*pair, "blur") for pair in bad]
    rule = {"fps": fps, "state": [{"from": "state", "resample": method}]}
    (made,) = mapped(rule, timestamps_ns=np.array(times), state=values, action=values, findings=findings)
    rows, longest = grid(times[0], times[-1], fps), 2.5 * statistics.median_low(b - a for a, b in pairwise(times))
    assert made["timestamp_ns"].tolist() == rows
    pairs, blurred = [around(times, time) for time in rows], set()
    for start, stop in bad:
        earlier = [row for row, (before, _) in enumerate(pairs) if before < stop]
        blurred |= {row for row in earlier if pairs[row][1] >= start} or {earlier[-1]}
    for row, (time, (before, after)) in enumerate(zip(rows, pairs, strict=True)):
        is_gap = times[after] - times[before] > longest
        assert made["why"][row] == {why for why, holds in {"blur": row in blurred, "gap": is_gap}.items() if holds}
        assert made["state_valid"][row].all() == made["action_valid"][row] == (not is_gap)
        if not made["why"][row]:
            assert made["state"][row] == pytest.approx(plain_value(times, values, time, method), abs=1e-6)
            assert made["action"][row].tolist() == values[before].tolist()
        else:  # nothing is invented there
            assert made["state"][row].tolist() in values[[before, after]].tolist() or row in blurred


@settings(max_examples=60)
@given(recordings(), st.sampled_from([7, 10, 15, 60]))
def test_deltas_are_split_by_time_and_none_is_lost(recording, fps):
    times, values, _ = recording
    rule = {"fps": fps, "action": [{"from": "action", "resample": "sum"}]}
    (made,) = mapped(rule, timestamps_ns=np.array(times), action=values)
    usual, rows = round(statistics.median_low(b - a for a, b in pairwise(times))), grid(times[0], times[-1], fps)
    ends = [b if b - a <= 2.5 * usual else a + usual for a, b in pairwise([*times, times[-1] + usual])]
    end = times[0] + round(len(rows) * SECOND / fps)
    edges = [*rows, max(end, ends[-1]) if usual < SECOND / fps else end]
    for row, (start, stop) in enumerate(pairwise(edges)):
        shares = [max(0, min(stop, b) - max(start, a)) / (b - a) for a, b in zip(times, ends, strict=True)]
        if any(
            a + ROUNDING_NS < stop and b > start + ROUNDING_NS for a, b in zip(ends, times[1:], strict=False) if b > a
        ):
            assert not made["action_valid"][row]  # part of its period is in a gap
        elif made["action_valid"][row]:
            assert made["action"][row] == pytest.approx(np.array(shares) @ values, abs=1e-3)
    if ends[:-1] == times[1:] and usual < SECOND / fps:
        assert made["action"].sum(axis=0) == pytest.approx(values.sum(axis=0), abs=1e-4)


@settings(max_examples=80)
@given(recordings(), st.sampled_from(["gap", "while"]), st.sampled_from([None, 12]), st.integers(0, 99))
def test_cuts_have_the_rows_that_a_plain_loop_gives(recording, kind, fps, seed):
    times, values, bad = recording
    flags, gap = np.random.default_rng(seed).random(len(times)) < 0.85, 3.3 * np.median(np.diff(times))
    flags[3] = True
    if kind == "gap":
        expected = [[0]]
        for row in range(1, len(times)):
            expected += [[]] if times[row] - times[row - 1] > gap + ROUNDING_NS else []
            expected[-1].append(row)
    else:
        expected = [list(rows) for is_on, rows in groupby(range(len(times)), flags.__getitem__) if is_on]
    rule = {"cut": {"gap": gap / SECOND} if kind == "gap" else {"while": "on"}, "fps": fps}
    findings = [Span(*pair, "blur") for pair in bad]
    cuts = mapped(rule, timestamps_ns=np.array(times), state=values, columns={"on": flags}, findings=findings)
    assert len(cuts) == len(expected)
    for cut, rows in zip(cuts, expected, strict=True):
        own, is_bad = [times[row] for row in rows], [any(a <= row < b for a, b in bad) for row in rows]
        assert cut["timestamp_ns"].tolist() == (grid(own[0], own[-1], fps) if fps else own)
        assert any("blur" in why for why in cut["why"]) == any(is_bad)
        if not fps:
            assert cut["state"].tolist() == values[rows].tolist() and [bool(why) for why in cut["why"]] == is_bad
        for time, state, why in zip(cut["timestamp_ns"].tolist(), cut["state"], cut["why"], strict=True):
            assert why or state == pytest.approx(plain_value(own, values[rows], time, "linear"), abs=1e-6)


@pytest.mark.parametrize(
    ("part", "turn", "low"),
    [
        ({}, 2 * math.pi, -math.pi),
        ({}, 360, 0),
        ({"resample": "angle"}, 2 * math.pi, 0),
        ({"resample": "angle", "unit": "deg"}, 360, -180),
    ],
)
def test_an_angle_goes_the_short_way_across_its_seam(part, turn, low):
    def angle(seconds):
        return (turn * (0.013 + 0.4 * seconds) - low) % turn + low

    (made,) = mapped({"fps": 70, "state": [{"from": "state"} | part]}, fps=10, state=angle(np.arange(40) / 10)[:, None])
    assert made["state"][:, 0] == pytest.approx(angle(np.arange(274) / 70), abs=1e-5 * turn)


@pytest.mark.parametrize("part", [{}, {"resample": "slerp"}])
def test_a_quaternion_turns_evenly_and_keeps_its_length_where_its_sign_flips(part):
    def rotation(seconds):
        return np.stack([0 * seconds, 0.6 * np.sin(seconds), 0.8 * np.sin(seconds), np.cos(seconds)], axis=1)

    given = rotation(np.arange(10) / 5) * np.where(np.arange(10) % 3, 1, -1)[:, None]
    (made,) = mapped({"fps": 35, "state": [{"from": "state"} | part]}, fps=5, state=given)
    assert np.abs((made["state"] * rotation(np.arange(64) / 35)).sum(axis=1)) == pytest.approx(1, abs=1e-6)
    assert np.linalg.norm(made["state"], axis=1) == pytest.approx(1, abs=1e-6)


def test_a_signal_is_read_at_its_own_rate_and_a_row_without_a_near_message_is_bad():
    seconds = np.array([each / 200 for each in range(-4, 400) if not 100 < each < 160])
    joints = pa.table({"timestamp_ns": START + np.rint(seconds * SECOND).astype(int), "q": np.sin(40 * seconds)})
    times = START + np.arange(20) * SECOND // 10
    (made,) = mapped(
        {"fps": 25, "state": "joints/q"}, timestamps_ns=times, columns={"x": times % 7}, signals={"joints": joints}
    )
    lacking = [row for row in range(48) if 0.5 < row / 25 < 0.8]
    assert [row for row, why in enumerate(made["why"]) if why] == lacking and made["why"][15] == {"state_gap"}
    assert np.delete(made["state"][:, 0], lacking) == pytest.approx(
        np.delete(np.sin(40 * np.arange(48) / 25), lacking), abs=1e-6
    )


def test_a_value_that_is_not_finite_spreads_to_no_good_row():
    state = np.arange(12.0)[:, None] * [1, 2]
    state[5, 1] = np.nan
    (made,) = mapped({"fps": 20, "state": [{"from": "state", "take": [1]}]}, fps=10, state=state)
    assert [row for row, why in enumerate(made["why"]) if why] == [9, 10, 11]
    (made,) = mapped({"fps": 20, "state": [{"from": "state", "take": [0]}]}, fps=10, state=state)
    assert not any(made["why"]) and made["state"][:, 0].tolist() == [row / 2 for row in range(23)]


def test_a_position_beside_a_quaternion_is_not_taken_for_a_part_of_it():
    angle = np.pi + 0.1 * (np.arange(60) / 30 - 0.95)
    turned = np.stack([np.sin(angle / 2), 0 * angle, 0 * angle, np.cos(angle / 2)], axis=1)
    state = np.hstack([np.full((60, 1), 0.1), turned * np.sign(turned[:, 3:])])
    (made,) = mapped({"fps": 20}, fps=30, state=state)
    assert made["state"][:, 0] == pytest.approx(0.1)
    assert np.linalg.norm(made["state"][:, 1:], axis=1) == pytest.approx(1, abs=1e-6)


def test_an_angle_wraps_even_if_it_mostly_rests():
    yaw = np.append(np.full(50, 3.0), 3 + 0.02 * np.arange(1, 41))
    (made,) = mapped({"fps": 25}, fps=30, state=((yaw + np.pi) % (2 * np.pi) - np.pi)[:, None])
    assert made["state"][:, 0] % (2 * np.pi) == pytest.approx(np.interp(np.arange(75) * 1.2, range(90), yaw), abs=1e-5)


def test_a_signal_that_is_sent_on_a_change_does_not_turn_steps_into_ramps():
    rows, changes, grip = np.arange(300) * SECOND // 30, np.array([0, 3, 6, 9]) * SECOND, np.array([1.0, 0, 1, 0])
    state, signals = grip[np.arange(300) // 90, None], {"events": {"timestamp_ns": changes, "grip": grip}}
    (made,) = mapped({"fps": 10}, timestamps_ns=rows, state=state, signals=signals)
    assert made["state"].tolist() == state[::3].tolist() and not any(made["why"])


def test_an_element_that_moves_only_in_bad_rows_keeps_its_values():
    times = np.arange(400) * SECOND // 200
    joints = {"timestamp_ns": times, "q": np.sin(times / SECOND), "grip": 1.0 * (np.arange(400) // 100 != 2)}
    state = np.stack([joints["q"], joints["grip"]], axis=1)[::10]
    spec = {"timestamps_ns": times[::10], "state": state, "signals": {"arm": joints}}
    (made,) = mapped({"fps": 10}, findings=[Span(19, 31, "hand")], **spec)
    assert made["state"][:, 1].tolist() == state[::2, 1].tolist()


def test_rewards_and_flags_of_one_row_outlast_a_lower_rate():
    own = {"reward": np.zeros(20), "done": np.arange(20) == 19, "step": np.arange(20)}
    own["reward"][[4, 5, 12]] = 1, -3, 2
    (made,) = mapped({"fps": 10}, fps=30, columns=own)
    assert made["reward"].tolist() == [0, -3, 0, 0, 2, 0, 0] and made["done"].tolist() == [False] * 6 + [True]
    assert made["step"].tolist() == list(range(0, 20, 3))
