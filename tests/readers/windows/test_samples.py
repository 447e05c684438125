"""Offsets in seconds, signals and filters on rows, against plain loops over what was written."""

import pickle
import statistics
import warnings
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epireel
from support.recordings import START, arm_message, number_of
from support.timed import EPISODES, ROWS, intervals, row_at, rows_in, with_intervals

MS = 1_000_000


@pytest.mark.heavy
@settings(max_examples=120)
@given(
    drawn=st.dictionaries(
        st.sampled_from(list(EPISODES)),
        st.tuples(intervals(40), intervals(5), intervals(25), intervals(3)),
        min_size=1,
        max_size=2,
    ),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4)),
    mode=st.sampled_from(["segment", "window"]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.sampled_from([None, "train", "test"])),
    offsets=st.lists(st.integers(-40, 40).map(lambda n: n * 11 * MS), min_size=1, max_size=4),
    span=st.none() | st.tuples(st.integers(-200, 50), st.integers(1, 200)).map(lambda p: (p[0] * MS, sum(p) * MS)),
)
def test_windows_match_a_plain_loop(timed_path, drawn, shape, mode, flags, offsets, span):
    (length, stride, step), (skip_bad, valid_actions, filters, part), expected = shape, flags, []
    for name, (segments, bad, test, guard) in sorted(drawn.items()):
        written, bad, test, guard = EPISODES[name], rows_in(bad), rows_in(test), rows_in(guard)
        times, messages = written["timestamps_ns"].tolist(), written["signals"]["joints"]
        withheld = {None: set(), "train": test | guard, "test": set(range(ROWS)) - test}[part]
        period = round(statistics.median(b - a for a, b in pairwise(times) if b > a))
        has_signal = "back" not in "".join(drawn)  # where a clock steps back, a message has no one row
        owners = [max([0, *(r for r in range(ROWS) if times[r] <= time)]) for time in messages["timestamp_ns"]]
        for low, high in segments if mode == "segment" else [(0, ROWS)]:
            for start in range(low, high - (length - 1) * stride, step):
                own = [start + k * stride for k in range(length)]
                asked, far = zip(*(row_at(times, start, offset) for offset in offsets), strict=True)
                if (skip_bad and bad & set(own)) or withheld & set(range(min(*own, *asked), max(*own, *asked) + 1)):
                    continue
                taken = [min(max(row, low), high - 1) for row in asked]
                for place in range(len(taken)):
                    while skip_bad and taken[place] in bad:
                        taken[place] += 1 if taken[place] < start else -1
                if valid_actions and np.isnan(written["action"][taken]).any():
                    continue
                if filters and not written["columns"]["force"][start] > 0.4:
                    continue
                lasts = times[own[-1] + 1] - times[own[-1]] if own[-1] + 1 < ROWS else period
                first, stop = span or (0, times[own[-1]] - times[start] + (lasts if lasts <= 1.5 * period else period))
                inside = [
                    (time - times[start], number, owners[number])
                    for number, time in enumerate(messages["timestamp_ns"].tolist())
                    if first <= time - times[start] < stop and low <= owners[number] < high
                ]
                served = sorted(each for each in inside if not (skip_bad and each[2] in bad))
                sample = {
                    "action": written["action"][taken],
                    "action_is_pad": [a or b != c for a, b, c in zip(far, asked, taken, strict=True)],
                    "action_seconds": np.float32([(times[row] - times[start]) / 1e9 for row in taken]),
                    "action_valid": ~np.isnan(written["action"][taken]).any(axis=1),
                    "state": written["state"][own],
                    "episode": name,
                    "frame_start": start,
                }
                # A window whose span meets withheld time between two messages may be left out too.
                moments = [times[start] + first, times[start] + stop - 1]
                met = [max([0, *(r for r in range(ROWS) if times[r] <= moment)]) for moment in moments]
                may_go = has_signal and withheld & set(range(met[0], met[1] + 1))
                if not (has_signal and withheld & {each[2] for each in inside}):
                    expected.append((sample, served, taken, may_go))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The episodes' rates differ")
        windows = with_intervals(timed_path, drawn, part).windows(
            *shape,
            mode,
            skip_bad,
            ["action", "state"],
            seconds={"action": np.array(offsets) / 1e9},
            signals={"joints": np.array(span) / 1e9 if span else ...} if has_signal else None,
            where=pc.field("force") > 0.4 if filters else None,
            valid_actions=valid_actions,
        )
    found, spec, most = list(windows), windows.spec, 1
    places = {(sample["episode"], sample["frame_start"]) for sample in found}
    if any(may_go for *_, may_go in expected):
        expected = [each for each in expected if not each[3] or (each[0]["episode"], each[0]["frame_start"]) in places]
        if len(found) != len(expected):  # the same start in two segments that overlap
            assert places == {(each[0]["episode"], each[0]["frame_start"]) for each in expected}
            return
    assert len(windows) == len(found) == len(expected) and len(spec.rows_of(spec.outputs[0])) == len(offsets)
    for number, (ours, (sample, served, taken, _)) in enumerate(zip(found, expected, strict=True)):
        assert list(ours) == windows.keys()
        np.testing.assert_equal(windows[number], ours)
        np.testing.assert_equal({key: ours[key] for key in sample}, sample)
        assert all(spec.reach[0] <= row - sample["frame_start"] <= spec.reach[1] for row in taken)
        if has_signal:
            most, padding = max(most, len(served)), [0] * (len(ours["joints_mask"]) - len(served))
            assert ours["joints_mask"].tolist() == [1] * len(served) + padding
            assert ours["joints.number"].tolist() == [each[1] for each in served] + padding
            assert ours["joints.position"].tolist() == [[each[1], -each[1]] for each in served] + [[0, 0]] * len(
                padding
            )
            assert np.array_equal(ours["joints_seconds"], np.float32([each[0] / 1e9 for each in served] + padding))
    assert not has_signal or {len(sample["joints_mask"]) for sample in found} <= {most}


@pytest.mark.pins
def test_seconds_mean_the_same_at_every_rate(timed):
    windows = timed.windows(1, keys=["frame_index"], seconds={"frame_index": np.arange(-2, 5) / 30})
    rows = {sample["episode"]: (sample["frame_index"] - 4).tolist() for sample in windows if sample["frame_start"] == 4}
    assert rows["lab/30"] == [-2, -1, 0, 1, 2, 3, 4] and rows["lab/15"] == [-1, -1, 0, 0, 1, 1, 2]
    assert rows["lab/declared_30_true_10"] == [-1, 0, 0, 0, 1, 1, 1]


def test_shuffled_gives_the_pictures_and_signals_of_indexing(store):
    seconds, signals = {"camera_top": [-1.0, -0.1, 0], "action": np.arange(50) / 50}, {"left_joint_state": ...}
    windows = store[:2].windows(1, step=3, keys=list(seconds), seconds=seconds, signals=signals)
    mixed = {(sample["episode"], sample["frame_start"]): sample for sample in windows.shuffled()}
    assert len(mixed) == len(windows)
    for sample in (pickle.loads(pickle.dumps(windows))[number] for number in range(0, len(windows), 7)):
        np.testing.assert_equal(mixed[sample["episode"], sample["frame_start"]], sample)
    assert number_of(mixed[store[0].id, 60]["camera_top"]) == [30, 57, 60]
    assert windows.spec.reach == (-30, 29)


@pytest.mark.pins
def test_karmas_joints_come_at_their_own_rate_beside_other_sources(store):
    windows = store.windows(6, keys=[], signals={"left_joint_state": ...}, optional="left_joint_state")
    sample, sent = windows[3], np.arange(-0.02, 10.02, 0.005)
    numbers = np.flatnonzero((sent >= 18 / 29.6) & (sent < 24 / 29.6))
    assert sample["left_joint_state_mask"].sum() == len(numbers) == 41 and sample["left_joint_state_present"]
    for column in ("joint_pos", "joint_vel", "gripper_pos"):
        values = [arm_message("left", number)[column] for number in numbers]
        assert np.array_equal(sample[f"left_joint_state.{column}"][:41], np.float32(values))
    np.testing.assert_allclose(sample["left_joint_state_seconds"][:41], sent[numbers] - 18 / 29.6, atol=1e-6)
    other = windows[-1]
    assert not other["left_joint_state_present"] and not other["left_joint_state_mask"].any()
    assert [np.shape(value) for value in other.values()] == [np.shape(value) for value in sample.values()]
    assert "left_joint_state.joint_pos" in windows._repr_html_()


def test_columns_of_a_signal_that_differ_are_promoted_or_named(tmp_path):
    times = {"timestamp_ns": np.arange(4) * 10**8}
    signals = [
        times | {"force": [0, 0, 0, 0], "wide": np.zeros((4, 2)), "text": list("abcd"), "sent_time": np.full(4, START)},
        times | {"force": [0.5, None, 1, 2], "wide": np.zeros((4, 3)), "sent_time": np.full(4, START + 0.001)},
        pa.table({"timestamp_ns": pa.array([], pa.int64()), "force": pa.array([], pa.null())}),
    ]
    with epireel.writer(tmp_path, progress=False) as writer:
        for number, signal in enumerate(signals):
            writer.add(f"lab/{number}", fps=5, state=np.zeros(2), signals={"touch": signal})
    windows = epireel.open(tmp_path).windows(2, keys=[], signals="touch")
    np.testing.assert_equal([each["touch.force"] for each in windows], [[0] * 4, [0.5, np.nan, 1, 2], [0] * 4])
    assert windows[0]["touch.force"].dtype == np.float32 and windows[1]["touch.sent_time"][0] == START + 0.001
    assert "share them: touch.wide, touch.text" in repr(windows) and not windows[2]["touch_mask"].any()


@pytest.mark.pins
def test_windows_in_contact(store):
    windows = store.select(source="react").windows(4, keys=["tactile_left"], where=pc.field("tactile_left_area") > 250)
    assert [number_of(sample["tactile_left"])[0] for sample in windows] == list(range(253, 297, 4))
    assert len(store.windows(4, keys=[], where=pc.field("frame_index") < 0).shuffled()) == 0
    assert len(store[:0].windows(4, signals="any", seconds={}, where=pc.field("any") < 0)) == 0


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({"length": 2}, True),
        ({"length": 1, "offsets": {"action": [0, 1]}}, True),
        ({"length": 2, "seconds": {"action": [0, 0.1]}}, True),
        ({"length": 2, "keys": [], "signals": "joints"}, True),
        ({"length": 1, "offsets": {"action": [0]}, "signals": "joints"}, False),
        ({"length": 1, "step": 4, "seconds": {"action": [0, 0.1]}}, False),
        ({"length": 2, "keys": ["action", "task"], "seconds": {"action": [0, 0.1]}}, False),
        ({"length": 2, "where": pc.field("episode") == "lab/30"}, False),
    ],
)
def test_mixing_rates_by_row_counts_warns_once(timed, options, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(timed.select(episodes=["lab/15", "lab/30"]).windows(**options).shuffled())
        timed.select(episodes=["lab/29.6", "lab/30"]).windows(16)
    assert [("15 Hz in 'lab/15' to 30 Hz" in str(each.message), each.filename) for each in caught] == [
        (True, __file__)
    ] * warns


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seconds": np.arange(2)}, "mapping"),
        ({"seconds": {"acton": [0]}}, "Did you mean 'action'"),
        *(
            ({"seconds": {"action": wrong}}, "list of seconds")
            for wrong in (0.1, [], ["0.1"], [[0, 1], [2]], [np.nan], [1e9], [10**400], [1j])
        ),
        ({"seconds": {"action": [0]}, "offsets": {"action": [0]}}, "both"),
        ({"keys": ["task"], "seconds": {"task": [0]}}, "catalog field"),
        ({"keys": {"state": "state", "state_seconds": "force"}, "seconds": {"state": [0]}}, "Rename"),
        ({"keys": {"joints_mask": "force"}, "signals": "joints"}, "Rename"),
        ({"signals": {"joint": ...}}, "Did you mean 'joints'"),
        ({"signals": "joint", "optional": "joint"}, "No chosen episode has the signal"),
        *(({"signals": {"joints": wrong}}, "own span") for wrong in (None, 0.1, (0, 0), (0.2, 0.1), (0, 1, 2))),
        ({"signals": ...}, "mapping"),
        ({"where": "force > 1"}, "pyarrow expression"),
        ({"where": pc.field("forse") > 1}, "table of lab/15.*forse.*force"),
        ({"where": pc.field("force")}, "does not fit"),
        ({"where": pc.field("state") > 1}, "does not fit"),
    ],
)
def test_wrong_requests_say_what_is_right(timed, options, words):
    with pytest.raises(epireel.UsageError, match=words):
        timed.windows(1, **options)


def test_a_signal_without_times_is_refused(store):
    with pytest.raises(epireel.UsageError, match="timestamp_ns"):
        store[-2:-1].windows(1, signals="tactile_before_shift")


def test_samples_own_every_array(timed):
    options = {"seconds": {"action": [0, 0.1]}, "pad_to": {"state": 5}, "signals": "joints"}
    windows = timed[:1].windows(1, **options)
    samples = [*list(windows)[:2], windows[0], windows[0]]
    arrays = [value for sample in samples for value in sample.values() if isinstance(value, np.ndarray)]
    assert len({id(each) for each in arrays}) == len(arrays) and all(each.flags.owndata for each in arrays)
