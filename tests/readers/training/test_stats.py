"""Statistics, against plain loops."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epireel
from epireel.readers.training.statistics import of_pieces
from support.commands import converted
from support.recordings import NEW, decode, react_task
from support.timed import EPISODES, intervals, row_at, rows_in, with_intervals


def figures(values):
    quantiles = {f"q{level:02d}": np.quantile(values, level / 100, axis=0) for level in (1, 10, 50, 90, 99)}
    return {
        "count": len(values),
        **{name: getattr(values, name)(axis=0) for name in ("min", "max", "mean", "std")},
        **quantiles,
    }


def assert_figures(ours, values):
    for name, expected in figures(values.astype(np.float64)).items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-9, atol=1e-12, err_msg=name)


@pytest.mark.pins
def test_stats_pool_the_good_rows_and_valid_values(store):
    good = np.r_[0:85, 92:200, 210:285, 0:30, 34:70]
    stats = store.select(source="react").stats("state")
    assert_figures({name: values[0] for name, values in stats.items()}, good)
    karma = store.select(source="karma")
    rows = [
        row["action"]
        for episode in karma
        for row in episode.table.to_pylist()
        if row["action_valid"] and not row["bad"]
    ]
    assert_figures(karma.stats("action"), np.array(rows))
    assert len(rows) == 296 + 60 - 10


def test_an_untracked_sensor_does_not_count(tmp_path):
    pose = [[n, 0, 0, 0, 0, 0, float(n >= 5)] for n in range(20)]
    task = react_task(tmp_path, {f"{NEW}/episode_000": (20, {})}, columns={"sensor_left_pose": pose})
    stats = converted(task, tmp_path / "store").stats("state")
    assert stats["count"].tolist() == [15] * 7 + [20] * 7 and stats["min"][0] == 5


def test_stats_refuse_to_pool_spaces_and_take_by(store):
    with pytest.raises(epireel.UsageError, match='by="state_space"'):
        store.select(source=["karma", "react"]).stats("state")
    by_source = store.stats("state", by="source")
    assert {name: len(stats["mean"]) for name, stats in by_source.items()} == {"karma": 14, "ph2d": 128, "react": 14}


@pytest.mark.pins
def test_picture_stats_state_their_sample(recordings, store):
    frames = decode(recordings / "recordings_fail/20260602/episode_102000_0a1b2c3e/camera_top-images-rgb.mp4")
    stats = store[1:2].stats("camera_top", sample=6)
    assert_figures(stats, frames[5::10].reshape(-1, 3))
    assert (stats["sample"]["rows"], stats["sample"]["of"]) == (6, 60)


@settings(max_examples=60)
@given(
    drawn=st.dictionaries(
        st.sampled_from(list(EPISODES)),
        st.tuples(intervals(40), intervals(5), intervals(9), intervals(3)),
        min_size=1,
        max_size=3,
    ),
    offsets=st.lists(st.integers(-12, 12), min_size=1, max_size=4),
    flags=st.tuples(st.booleans(), st.booleans(), st.sampled_from([None, "train"])),
    pairs=st.dictionaries(st.integers(0, 2), st.integers(0, 2)),
)
def test_stats_of_chunks_match_a_plain_loop(timed_path, drawn, offsets, flags, pairs):
    (is_timed, pooled, part), found = flags, [[] for _ in offsets]
    for name, (segments, bad, test, guard) in drawn.items():
        written, bad, withheld = EPISODES[name], rows_in(bad), rows_in(test + guard if part else [])
        times = written["timestamps_ns"].tolist()
        for low, high, start in ((*edges, start) for edges in segments for start in range(*edges) if start not in bad):
            asked = [row_at(times, start, n * 22_000_000) if is_timed else (start + n, False) for n in offsets]
            if withheld & set(range(min(start, min(asked)[0]), max(start, max(asked)[0]) + 1)):
                continue
            for values, (row, is_far) in zip(found, asked, strict=True):
                if low <= row < high and row not in bad and not is_far and not np.isnan(written["action"][row]).any():
                    origin = np.float32([written["state"][start, pairs[n]] if n in pairs else 0 for n in range(3)])
                    values.append(written["action"][row] - origin)
    options = {"seconds": np.array(offsets) * 0.022} if is_timed else {"offsets": offsets}
    options |= {"relative_to": "state", "dims": pairs} if pairs else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The episodes' rates differ")
        stats = with_intervals(timed_path, drawn, part).stats("action", pooled=pooled, **options)
    assert type(pickle.loads(pickle.dumps(stats))) is dict and stats.pop("chunk")["dims"] == sorted(
        map(list, pairs.items())
    )
    for place, values in enumerate([[row for each in found for row in each]] if pooled else found):
        ours = stats if pooled else {name: each[place] for name, each in stats.items()}
        if values:
            assert_figures(ours, np.array(values))
        else:
            assert not ours["count"].any() and np.isnan([ours["min"], ours["std"], ours["q50"]]).all()


@settings(max_examples=60)
@given(st.sampled_from([32, 64]), st.data())
@pytest.mark.pins
def test_figures_from_pieces_are_those_of_the_whole(width, data):
    numbers = st.floats(-(2.0**60), 2.0**60, width=width) | st.sampled_from([np.nan, np.inf, -0.0, 1.0])
    pieces = [np.array([each], f"float{width}") for each in data.draw(st.lists(st.lists(numbers), max_size=4))]
    whole = np.float64([value for piece in pieces for value in piece[0] if np.isfinite(value)])
    ours = of_pieces(lambda: iter(pieces), ())
    assert ours["count"] == len(whole)
    for name, expected in figures(whole).items() if len(whole) else ():
        assert abs(ours[name] - expected) <= 1e-12 * np.abs(whole).max() + 1e-150, name
    assert len(whole) % 2 == 0 or ours["q50"] == np.sort(whole)[len(whole) // 2]


def test_long_chunks_take_no_more_memory_than_short_ones(tmp_path):
    with epireel.writer(tmp_path, progress=False) as writer:
        writer.add("lab/long", fps=30, state=np.arange(20_000), action=np.arange(20_000) + 0.5)
    store, peaks = epireel.open(tmp_path), []
    for length in (2, 2, 60):
        tracemalloc.start()
        stats = store.stats("action", offsets=range(length), relative_to="state", pooled=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1] and (stats["min"], stats["q50"], stats["max"]) == (0.5, 29.5, 59.5)


@pytest.mark.parametrize("dims", ["*joint*", [*range(6), *range(7, 13)], ([True] * 6 + [False]) * 2])
def test_grippers_can_stay_absolute(store, dims):
    episode, stats = store[1], store[1:2].stats("action", relative_to="state", dims=dims)
    is_joint = np.arange(14) % 7 < 6
    assert_figures(stats, (episode["action"] - episode["state"] * is_joint)[episode["action_valid"]])


def test_elements_are_paired_by_name_and_refused_where_they_do_not_fit(tmp_path):
    pose = ["x", "qx", "qw"]
    names = {"order": (["a", "b", "c"], ["next_c", "a"]), "speed": (["a", "b", "c"], ["a", "b_speed"])}
    names |= {"pose": (pose, pose), "unnamed": (None, None)}
    with epireel.writer(tmp_path, progress=False) as writer:
        for source, (state, action) in names.items():
            values = {"state": [[1, 2, 4]], "action": np.full((1, len(action or "ab")), 10)}
            writer.add(f"{source}/0", fps=30, state_names=state, action_names=action, **values)
        writer.add("idle/0", fps=30, state=[[1, 2, 4]])
        writer.add("blind/0", fps=30, action=[[1, 2, 4]])

    def mean(source, **options):
        return epireel.open(tmp_path).select(source=source).stats("action", relative_to="state", **options)["mean"]

    assert [mean("order").tolist(), mean("pose", dims="x").tolist(), mean("idle").size] == [[6, 9], [9, 10, 10], 0]
    assert mean("speed", dims={"b_speed": -1}).tolist() == [10, 6] and mean("unnamed", dims=[1]).tolist() == [10, 8]
    for source, options, words in [
        ("speed", {}, "b_speed .* has no counterpart"),
        ("pose", {}, "qx .* rotation"),
        ("unnamed", {}, "differ in width"),
        ("blind", {}, "has no state"),
        (["order", "speed"], {}, "cannot be pooled"),
        ("pose", {"dims": "y"}, "no element 'y'"),
        ("pose", {"dims": [3]}, "below 3"),
        ("pose", {"dims": []}, "names no element"),
        ("pose", {"dims": {"q*": 0}}, "matches 2"),
    ]:
        with pytest.raises(epireel.UsageError, match=words):
            mean(source, **options)


@pytest.mark.parametrize(
    ("key", "options", "words"),
    [
        ("camera_top", {"offsets": [0]}, "numeric"),
        ("frame_index", {"relative_to": "state"}, "vectors"),
        ("action", {"relative_to": "stat"}, "Did you mean 'state'"),
        ("action", {"dims": [0]}, "relative_to"),
        ("action", {"offsets": 16}, "list of whole numbers"),
        ("action", {"offsets": [0], "seconds": [0]}, "both"),
    ],
)
def test_wrong_chunks_are_refused(store, key, options, words):
    with pytest.raises(epireel.UsageError, match=words):
        store[:1].stats(key, **options)


def test_chunks_of_rows_warn_of_mixed_rates(timed):
    with pytest.warns(UserWarning, match="rates differ") as caught:
        timed.stats("action", offsets=range(4))
        timed.stats("action", offsets=range(4), by="fps")
        timed.stats("action", seconds=[0, 0.1])
    assert [each.filename for each in caught] == [__file__]
