import json

import numpy as np
import pytest

import epireel
from support.commands import converted
from support.recordings import NEW, OLD, decode, number_of, ph2d_file, react_task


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


def test_picture_stats_state_their_sample(recordings, store):
    frames = decode(recordings / "recordings_fail/20260602/episode_102000_0a1b2c3e/camera_top-images-rgb.mp4")
    stats = store[1:2].stats("camera_top", sample=6)
    assert_figures(stats, frames[5::10].reshape(-1, 3))
    assert (stats["sample"]["rows"], stats["sample"]["of"]) == (6, 60)


def test_a_hash_split_keeps_cuts_together_and_old_episodes_in_place(tmp_path):
    react_task(tmp_path / "in", {f"{NEW}/episode_00{n}_seg0{cut}": (2, {}) for n in range(4) for cut in range(2)})
    before = converted(tmp_path / "in", tmp_path / "store")
    for number in range(12):
        ph2d_file(tmp_path / "in", number=number, frames=2)
    after, sizes = converted(tmp_path / "in", tmp_path / "store"), []
    for seed in range(20):
        train, validation = ([episode.id for episode in side] for side in after.split(0.3, seed=seed))
        assert sorted(train + validation) == [episode.id for episode in after]
        assert [episode.id for episode in before.split(0.3, seed=seed)[1]] == [
            name for name in validation if "react" in name
        ]
        assert all(name[:-1] + cut in validation for name in validation if "seg" in name for cut in "01")
        sizes.append(len(validation) / len(after))
    assert 0.2 < np.mean(sizes) < 0.4


def test_no_training_window_touches_what_react_holds_out(store, tmp_path):
    keys = [f"{OLD}/episode_00{number}" for number in range(3)]
    task = react_task(tmp_path, {keys[0]: (200, {}), keys[1]: (40, {}), keys[2]: (40, {})})
    entries = {keys[0]: {"whole": None, "test": [[90, 119]], "guard": [[80, 129]]}, keys[1]: {"whole": "test"}}
    (task / "splits.json").write_text(json.dumps({"episodes": entries}))
    train, test = converted(task, tmp_path / "store").source_split()
    assert [[episode.id[-1] for episode in side] for side in (train, test)] == [["0", "2"], ["0", "1"]]

    def frames_seen(side):
        offsets = {"view_left": [-6, 0], "tactile_left": [0, 8]}
        windows = side[:1].windows(2, step=1, keys=list(offsets), offsets=offsets)
        return [{number for sample in windows for number in number_of(sample[key])} for key in offsets]

    views, touches = frames_seen(train)
    assert not (views | touches) & set(range(80, 130)) and {0, 130} <= views and 79 in touches
    assert frames_seen(test)[0] == set(range(90, 112))
    assert train[:1].stats("frame_index")["count"] == 65 + 55
    with pytest.raises(epireel.UsageError, match=r"defines a split"):
        store.source_split()
