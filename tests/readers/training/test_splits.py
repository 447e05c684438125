"""Splits by hash, and the source's own."""

import hashlib
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epireel
from epireel.readers.store import Store
from support.commands import converted
from support.recordings import NEW, OLD, number_of, ph2d_file, react_task


@pytest.mark.filterwarnings("ignore:Split. there is no validation")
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


@pytest.mark.filterwarnings("ignore:Split")
def test_copies_in_several_stores_lie_on_the_first_ones_side(tmp_path):
    def held(store, seed):
        return set(store.split(0.5, seed=seed)[1].catalog["id"].to_pylist())

    for name, episodes in (("z", {"z/0": 0, "z/1": 1}), ("a", {"a/0": 1, "a/cut": 2, "a/own": 3})):
        with epireel.writer(tmp_path / name, progress=False) as writer:
            for episode_id, start in episodes.items():
                writer.add(episode_id, fps=30, state=np.arange(5) + start, recording=episode_id.replace("cut", "0"))
    first, second = (epireel.open(tmp_path / name) for name in "za")
    both = epireel.open([first, second])
    for seed in range(8):
        copies = {"a/0", "a/cut"} if "z/1" in held(first, seed) else set()
        assert held(both, seed) == held(first, seed) | copies | (held(second, seed) & {"a/own"})
        assert held(both.select(id="a/cut"), seed) == copies - {"a/0"}


def with_outcomes(timed, episodes):
    """A catalog of (recording, outcome) pairs."""
    row = timed.catalog.slice(0, 1).to_pylist()[0]
    rows = [
        row | {"id": f"lab/{number:03d}", "recording": str(recording), "outcome": outcome}
        for number, (recording, outcome) in enumerate(episodes)
    ]
    return Store(timed.opened, pa.Table.from_pylist(rows, timed.catalog.schema))


@pytest.mark.filterwarnings("ignore:Split. there is no validation")
@settings(max_examples=40)
@given(
    episodes=st.lists(st.tuples(st.integers(0, 40), st.sampled_from(["a", "b", "c", None])), max_size=60),
    percent=st.integers(0, 100),
    seed=st.integers(0, 5),
)
def test_a_side_follows_from_the_recording_alone(timed_path, episodes, percent, seed):
    store = with_outcomes(epireel.open(timed_path), episodes)
    digests = {str(name): hashlib.sha256(f"{seed}/{name}".encode()).hexdigest() for name, _ in episodes}
    as_released = {name for name, digest in digests.items() if int(digest[:12], 16) / 2**48 < percent / 100}
    for by in (None, "outcome"):
        train, held = (side.catalog["recording"].to_pylist() for side in store.split(percent / 100, seed=seed, by=by))
        assert set(held) == as_released and set(train) == digests.keys() - as_released
        assert len(train) + len(held) == len(episodes)


def test_a_split_says_what_has_no_validation_episode(tmp_path):
    draws = {f"take {n}": int(hashlib.sha256(f"0/take {n}".encode()).hexdigest()[:12], 16) / 2**48 for n in range(9)}
    held, trained = min(draws, key=draws.get), max(draws, key=draws.get)
    with epireel.writer(tmp_path, progress=False) as writer:
        for name, recording, robot, outcome in [
            ("lab/x/0", held, "arm", "success"),
            ("lab/x/1", held, "arm", "success"),
            ("lab/x/2", trained, "arm", "failure"),
            ("lab/y/0", trained, "leg", "success"),
        ]:
            writer.add(
                name,
                fps=30,
                state=list(name.encode()),
                outcome=outcome,
                embodiment=robot,
                recording=recording,
            )
    store = epireel.open(tmp_path)
    with pytest.warns(UserWarning, match="embodiment 'leg'; nor of the dataset 'lab/y'; nor of the outcome 'failure'"):
        assert [episode.id for episode in store.split(0.5, by="outcome")[1]] == ["lab/x/0", "lab/x/1"]
    assert [len(side) for side in (*store[:3].split(0.5), *store.split(0))] == [1, 2, 4, 0]  # without a warning
    with pytest.raises(epireel.UsageError, match="Did you mean 'outcome'"):
        store.split(by="outcom")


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
    timed = train[:1].windows(1, keys=["tactile_left"], seconds={"tactile_left": [-0.2, 0.3]}).shuffled()
    touches = {number for sample in timed for number in number_of(sample["tactile_left"])}
    assert not touches & set(range(80, 130)) and {79, 145} <= touches
    assert train[:1].stats("frame_index")["count"] == 65 + 55
    with pytest.raises(epireel.UsageError, match=r"store\.split"):
        store.source_split()
