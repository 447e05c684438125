"""Stray timestamps, pauses, and times in the wrong unit."""

import numpy as np
import pytest

import epireel
from epireel.schema.times import measured_rate, stray_times, without_strays
from support.commands import command, converted
from support.lerobot_datasets import FPS, dataset
from support.recordings import NEW, age, karma_episode, number_of, react_task

ROWS, SECOND = 90, 10**9
UNIX, DAY = 1_760_000_000 * SECOND, 86400 * SECOND
EVEN = np.arange(ROWS) * SECOND // 30


def add(out, **given):
    with epireel.writer(out, progress=False) as writer:
        writer.add("lab/a", **{"state": np.arange(ROWS)} | given)
    return epireel.open(out)


@pytest.mark.parametrize("start", [UNIX, 5000 * SECOND])
@pytest.mark.parametrize(
    ("rows", "stamp"),
    [
        *((rows, 0) for rows in ([0], [1], [40], [89], [0, 1, 2, 50, 89], list(range(60)))),
        *(([row], stamp) for row in (0, 40, 89) for stamp in (2 * UNIX, 2**63 - 1, -(2**63))),
    ],
)
def test_stray_stamps_are_found_and_leave_the_rate(start, rows, stamp):
    times = start + EVEN
    times[rows] = stamp
    assert np.flatnonzero(stray_times(times)).tolist() == rows
    assert np.abs(without_strays(times) - start - EVEN).max() < 100
    assert measured_rate(without_strays(times)) == pytest.approx(30)


@pytest.mark.parametrize("rows", [[0], [40], [89], [40, 41, 42]])
def test_stamps_a_day_ahead_are_stray(rows):
    times = UNIX + EVEN
    times[rows] += DAY
    assert np.flatnonzero(stray_times(times)).tolist() == rows


@pytest.mark.parametrize(
    ("row", "seconds"), [(45, 5), (45, 3 * 86400), (2, 86400), (1, 30), (89, 3600), (45, -60), (80, -3600)]
)
@pytest.mark.parametrize("start", [0, UNIX])
def test_a_pause_or_a_step_back_is_not_stray_and_leaves_the_rate(start, row, seconds):
    times = start + EVEN
    times[row:] += seconds * SECOND
    assert not stray_times(times).any() and measured_rate(times) == pytest.approx(30)


def test_windows_go_round_a_stray_row_and_keep_the_signals(tmp_path):
    times = UNIX + EVEN
    times[[0, 40]], times[70] = 0, 2 * UNIX
    store = add(tmp_path, timestamps_ns=times, signals={"imu": {"timestamp_ns": UNIX + EVEN + 10**6, "n": range(ROWS)}})
    assert store.catalog["fps"].to_pylist() == pytest.approx([30])
    assert np.flatnonzero(store[0]["bad"]).tolist() == [0, 40, 70] and np.array_equal(store[0]["timestamp_ns"], times)
    windows = store.windows(1, keys=["state"], seconds={"state": [0.1]}, signals="imu")
    good = sorted(set(range(ROWS)) - {0, 40, 70})
    assert [each["imu.n"][each["imu_mask"]].tolist() for each in windows] == [[row] for row in good]
    across = store.windows(1, mode="window", skip_bad=False, keys=["state"], seconds={"state": [0.1]})[37]
    assert across["state"].item() == 40 and across["state_seconds"].item() == pytest.approx(0.1)


@pytest.mark.parametrize("fps", [None, 30])
@pytest.mark.parametrize("start", [0, UNIX])
@pytest.mark.parametrize("unit", [10**3, 10**6, 10**9])
def test_another_unit_is_refused_even_with_a_pause(tmp_path, unit, start, fps):
    times = start + EVEN + (np.arange(ROWS) > 50) * 60 * SECOND
    with pytest.raises(epireel.SourceError, match="must be nanoseconds"):
        add(tmp_path, timestamps_ns=times // unit, fps=fps)
    signal = {"timestamp_ns": (start + EVEN) // unit}
    with pytest.raises(epireel.SourceError, match="signal imu must be nanoseconds"):
        add(tmp_path, timestamps_ns=None if fps else start + EVEN, fps=fps, signals={"imu": signal})


@pytest.mark.parametrize("rate", [1, 2, 4])
@pytest.mark.parametrize("unit", [10**3, 10**6])
def test_slow_rows_in_another_unit_of_unix_time_are_refused(tmp_path, unit, rate):
    with pytest.raises(epireel.SourceError, match="must be nanoseconds"):
        add(tmp_path, timestamps_ns=(UNIX + np.arange(ROWS) * SECOND // rate) // unit)


@pytest.mark.parametrize("fps", [3e7, 2e-8])
def test_an_absurd_rate_is_refused(tmp_path, fps):
    with pytest.raises(epireel.SourceError, match="rows a second"):
        add(tmp_path, fps=fps)


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        ({"timestamps_ns": UNIX + np.arange(ROWS) * 250_000}, 4000),
        ({"timestamps_ns": 20 * DAY + EVEN}, 30),  # a clock that began at boot
        ({"timestamps_ns": 20 * DAY + np.arange(ROWS) * 10**6, "fps": 1000}, 1000),
        ({"timestamps_ns": 1760 * SECOND + np.arange(ROWS) * 10**6}, 1000),
        ({"timestamps_ns": np.arange(ROWS) * 125_000, "fps": 8000}, 8000),
        ({"timestamps_ns": np.arange(ROWS) * 600 * SECOND}, 1 / 600),
        ({"timestamps_ns": np.arange(ROWS) // 30 * SECOND + np.arange(ROWS), "fps": 30}, 30),
        ({"fps": 30, "signals": {"sound": {"timestamp_ns": np.arange(144_000) * SECOND // 48_000}}}, 30),
        ({"fps": 30, "signals": {"tap": {"timestamp_ns": SECOND + np.arange(50) * 50_000}}}, 30),
        ({"fps": 30, "signals": {"button": {"timestamp_ns": [0]}}}, 30),
    ],
)
def test_fast_slow_and_bursty_clocks_are_taken(tmp_path, given, rate):
    (row,) = add(tmp_path, **given).catalog.to_pylist()
    assert row["fps"] == pytest.approx(rate) and row["bad_frames"] == 0


def _karma(root, change):
    folder = karma_episode(root)
    path = next(folder.glob("camera_top*.npy"))
    np.save(path, change(np.load(path)))
    age(folder)
    return "camera_top", 30


def _react(root, change):
    times = change(1.76e9 + np.arange(60) / 30)
    react_task(root, {f"{NEW}/episode_000": (60, {})}, columns={"timestamp": times})
    return "view_left", 30


def _lerobot(root, change):
    times = change(1.76e9 + np.arange(60) / FPS)
    features = {"timestamp": {"dtype": "float64", "shape": [1]}}
    dataset(root / "set", lengths=(60,), rows=lambda *_: {"timestamp": times}, features=features)
    return "top", FPS


@pytest.mark.heavy
@pytest.mark.parametrize("source", [_karma, _react, _lerobot])
@pytest.mark.parametrize("strays", [{0: 0}, {59: 4e9}, {0: 4e9, 30: 0, 59: 0}])
def test_a_stray_stamp_costs_its_row_in_every_source(tmp_path, source, strays):
    def change(times):
        times[list(strays)] = list(strays.values())
        return times

    stream, fps = source(tmp_path / "in", change)
    store = converted(tmp_path / "in", path := tmp_path / "store")
    (episode,) = store
    assert store.catalog["fps"].to_pylist() == pytest.approx([fps], rel=0.05)
    assert np.flatnonzero(episode["bad"]).tolist() == list(strays)
    served = [number_of(sample[stream])[0] for sample in store.windows(1, keys=[stream])]
    assert served == sorted(set(range(60)) - set(strays))
    findings = epireel.check(store, workers=1, progress=False).findings.to_pylist()
    assert not [each for each in findings if each["key"] == "timestamp_ns" and each["spoils"] and not each["masked"]]
    command("verify", path, "--against", tmp_path / "in")
    command("export", path, "--lerobot", tmp_path / "out")
    again = converted(tmp_path / "out", tmp_path / "again")
    has_action = episode["action_valid"] | ~episode["action_valid"].any()
    assert [n for each in again for n in number_of(each[stream][:])] == [row for row in served if has_action[row]]
