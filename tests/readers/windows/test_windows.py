"""Which windows exist, and what they hold."""

import multiprocessing
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epireel
from epireel.readers.store import Store
from support.commands import python
from support.recordings import OLD, number_of, tag_of

REACT = f"react/motherboard/{OLD}/episode_000"


IMAGE = {"image": ["camera_top", "view_middle", "image_left"]}


def test_default_keys_are_what_the_episodes_share(store):
    windows = store.select(source=["karma", "react"]).windows(4)
    assert (
        not {"state", "state_valid"} & set(windows[0])
        and "timestamp_ns" in windows[0]
        and list(windows[0]) == windows.keys()
    )
    assert "left out" in repr(windows) and "state," in repr(windows).partition("left out")[2]
    assert "4 episodes, such as" in repr(store.windows(80))
    named = store.select(source="karma").windows(2, keys=["action", "task", "is_robot"])[-1]
    assert set(named) == {"action", "action_valid", "task", "is_robot", "episode", "frame_start"}
    assert (named["task"], named["is_robot"]) == ("fold the towel", True)


def test_a_column_wins_over_a_catalog_field_of_its_name(tmp_path):
    names = ["fps", "stamp", "frames", "task", "span", "frame_start"]
    with epireel.writer(tmp_path / "store", progress=False) as writer:
        writer.add("lab/a", fps=30, columns={name: np.arange(4) + 10 * n for n, name in enumerate(names)})
    store = epireel.open(tmp_path / "store")
    sample = store.windows(2, keys=names[:-1])[1]
    assert [sample[name].tolist() for name in names[:-1]] == [[2, 3], [12, 13], [22, 23], [32, 33], [42, 43]]
    with pytest.warns(UserWarning, match="frame_start"):
        sample = store.windows(2)[1]
    assert (sample["fps"].tolist(), sample["frame_start"]) == ([2, 3], 2)
    assert store.windows(2, keys={"other": "frame_start"})[1]["other"].tolist() == [52, 53]


def test_results_are_the_callers_own(store):
    windows = store.select(source="karma").windows(4, step=1)
    expected = [{key: np.copy(value) for key, value in windows[number].items()} for number in range(3)]
    store[0]["state"][:] = 0
    for sample, wanted in zip(windows, expected, strict=False):
        np.testing.assert_equal(sample, wanted)
        sample["state"][:] = sample["camera_top"][:] = 0


def _numbers(windows, number):
    return number_of(windows[number]["view_left"])


def test_windows_pickle_and_are_safe_across_threads_and_fork(store):
    windows = store.select(episodes=REACT).windows(3, mode="window", skip_bad=False, step=1)
    picks = np.random.default_rng(0).integers(len(windows), size=40).tolist()
    expected = [[pick, pick + 1, pick + 2] for pick in picks]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda pick: _numbers(windows, pick), picks)) == expected
    with multiprocessing.get_context("fork").Pool(2) as processes:
        assert processes.starmap(_numbers, [(windows, pick) for pick in picks]) == expected
    assert number_of(pickle.loads(pickle.dumps(store))[REACT]["tactile_left"][0]) == 15


def test_opencv_is_never_called_on_a_thread_that_ends(store_path):
    """Such a thread takes OpenCV's lock as it exits, and a child that is forked just then hangs."""
    code = """
import sys, threading, cv2, epireel
callers = set()
for name in ("imdecode", "merge", "transform"):
    def spy(*arguments, real=getattr(cv2, name), name=name, **options):
        callers.add((name, threading.current_thread()))
        return real(*arguments, **options)
    setattr(cv2, name, spy)
def read():
    for episode in (store := epireel.open(sys.argv[1])):
        for fast in (False, True):
            store.select(episodes=episode.id).windows(2, fast_color=fast)[0]
(thread := threading.Thread(target=read)).start()
thread.join()
print(*sorted({f"{name}:{thread.is_alive()}" for name, thread in callers}))
"""
    assert python(code, store_path).split() == ["imdecode:True", "merge:True", "transform:True"]


def test_random_access_to_long_gops_warns_once(store):
    windows = store.select(episodes=REACT).windows(1, keys=["view_left"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [windows[number]["frame_start"] for number in range(60)] == list(range(60)) and not caught
        for number in range(len(windows) - 1, 0, -9):
            windows[number]
    assert len(caught) == 1 and "shuffled()" in str(caught[0].message) and "seek" in str(caught[0].message)


@pytest.mark.pins
def test_fast_colour_is_within_one_level_and_size_scales(store):
    react = store.select(source="react")
    exact, fast = (react.windows(8, fast_color=choice)[3]["view_left"].astype(int) for choice in (False, True))
    assert np.abs(exact - fast).max() <= 1
    full, small = (react.windows(8, size=size)[3] for size in (None, (24, 32)))
    assert number_of(small["view_left"]) == number_of(full["view_left"]) and small["view_left"].shape == (8, 24, 32, 3)
    assert np.array_equal(small["depth_left"], full["depth_left"][:, 1::2, 1::2])


@pytest.mark.pins
def test_all_three_sources_in_one_shape(store):
    keys = IMAGE | {
        "touch": "tactile_left",
        "state": "state",
        "state_valid": "state_valid",
        "action": "action",
        "source": "source",
    }
    windows = store.windows(
        2, step=30, keys=keys, optional=["touch", "action"], pad_to={"state": 128, "action": 128}, size=(24, 32)
    )
    for sample in windows:
        source, start = sample["source"], sample["frame_start"]
        assert number_of(sample["image"]) == [start, start + 1] and tag_of(sample["image"][0]) == (source == "react")
        assert sample["touch_present"] == (source == "react") == sample["touch"].any() == (not sample["action_present"])
        width = 128 if source == "ph2d" else 14
        assert sample["state_mask"].sum() == sample["state_valid"][0].sum() == width and sample["action"].shape == (
            2,
            128,
        )
        assert np.array_equal(sample["state"][:, :width], store[sample["episode"]]["state"][start : start + 2])
    assert {sample["source"] for sample in windows} == {"karma", "react", "ph2d"}


@pytest.mark.pins
def test_offsets_give_past_pictures_and_future_actions(store):
    offsets = {"camera_top": [-2, 0], "action": range(16)}
    windows = store[1:2].windows(1, keys=["camera_top", "action"], offsets=offsets)
    first, last = windows[1], windows[50]
    assert number_of(first["camera_top"]) == [0, 1] and first["camera_top_is_pad"].tolist() == [True, False]
    assert last["action_is_pad"].tolist() == [False] * 10 + [True] * 6 and last["action_valid"].shape == (16,)
    assert np.array_equal(last["action"], store[1]["action"][np.minimum(np.arange(50, 66), 59)])
    assert (
        store[1:2].windows(1, keys=["action"], offsets={"action": range(16)}, valid_actions=True)[0]["frame_start"] == 5
    )


def intervals(most):
    return st.lists(
        st.tuples(st.integers(0, 59), st.integers(1, most)).map(lambda p: (p[0], min(60, sum(p)))), max_size=4
    )


ANY_WINDOWS = given(
    drawn=st.lists(
        st.tuples(intervals(40), intervals(6), intervals(9), intervals(12), intervals(3)), min_size=1, max_size=2
    ),
    shape=st.tuples(st.integers(1, 5), st.integers(1, 7), st.integers(1, 9)),
    mode=st.sampled_from(["segment", "window"]),
    flags=st.tuples(st.booleans(), st.booleans(), st.sampled_from([None, "train", "test"])),
    offsets=st.none() | st.lists(st.integers(-12, 12), min_size=1, max_size=4),
)


@pytest.mark.parametrize("examples", [60, pytest.param(300, marks=pytest.mark.heavy)])
def test_the_index_and_offsets_match_a_plain_loop(store_path, examples):
    settings(max_examples=examples)(ANY_WINDOWS(assert_like_a_plain_loop))(store_path)


def assert_like_a_plain_loop(store_path, drawn, shape, mode, flags, offsets):
    (length, stride, step), (skip_bad, valid_actions, part), real = shape, flags, epireel.open(store_path)
    rows, expected = [], []
    for number, (segments, bad, invalid, test, guard) in enumerate(drawn):
        held = [(*pair, "test") for pair in test] + [(*pair, "guard") for pair in guard]
        changes = {
            "segments": segments,
            "bad_intervals": [(*pair, "x") for pair in bad],
            "no_action": invalid,
            "held_out": held,
        }
        rows.append(real.catalog.slice(number, 1).to_pylist()[0] | changes | {"frames": 60})
        bad, invalid, test, guard = (
            {row for pair in each for row in range(*pair)} for each in (bad, invalid, test, guard)
        )
        withheld = {None: set(), "train": test | guard, "test": set(range(60)) - test}[part]
        for low, high in segments if mode == "segment" else [(0, 60)]:
            for start in range(low, high - (length - 1) * stride, step):
                own = [start + k * stride for k in range(length)]
                asked = [start + offset for offset in offsets] if offsets else own
                taken = [min(max(row, low), high - 1) for row in asked]
                if (skip_bad and bad & set(own)) or withheld & set(range(min(own + asked), max(own + asked) + 1)):
                    continue
                if valid_actions and invalid & set(taken):
                    continue
                for place in range(len(taken)):
                    while skip_bad and taken[place] in bad:
                        taken[place] += 1 if taken[place] < start else -1
                expected.append((rows[-1]["id"], start, taken, [a != b for a, b in zip(asked, taken, strict=True)]))
    store = Store(real.opened, pa.Table.from_pylist(rows, real.catalog.schema), part)
    keys = ["camera_top", "action"]
    windows = store.windows(
        *shape, mode, skip_bad, keys, offsets=offsets and dict.fromkeys(keys, offsets), valid_actions=valid_actions
    )
    found = [
        (s["episode"], s["frame_start"], number_of(s["camera_top"]), list(s.get("action_is_pad", [False] * length)))
        for s in windows
    ]
    assert found == expected and len(windows) == len(expected)
