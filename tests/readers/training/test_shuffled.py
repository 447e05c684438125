"""shuffled() gives the windows that indexing gives, each once."""

import copy
import json
import pickle
import shutil
from collections import Counter
from functools import cache

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epireel
from epireel.schema.video import decoder
from support.commands import converted
from support.orders import IMAGE, loaded, orders, place
from support.recordings import ph2d_file
from support.shared import REPOSITORY


@pytest.mark.pins
def test_the_orders_are_the_pinned_ones(store):
    assert orders(store) == json.loads((REPOSITORY / "tests/golden/v1/orders.json").read_text())


@cache
def indexed(store_path, shape, offsets):
    windows = epireel.open(store_path).windows(*shape, keys=IMAGE, offsets=offsets and {"image": offsets})
    return windows, {place(sample): sample for sample in map(windows.__getitem__, range(len(windows)))}


@settings(max_examples=12)
@given(
    shape=st.sampled_from([(1, 1, 3), (4, 2, 3), (16, 1, 16), (3, 1, 40)]),
    offsets=st.sampled_from([None, (-9, 0, 5)]),
    seed=st.integers(0, 2**40),
    layout=st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 7)),
    memory=st.sampled_from([2 << 20, 20 << 20, 2 << 30]),
)
def test_ranks_and_workers_share_out_the_windows_of_indexing(store_path, shape, offsets, seed, layout, memory):
    world_size, workers, batch_size = layout
    windows, by_place = map(copy.copy, indexed(store_path, shape, offsets))
    counts = set()
    for rank in range(world_size):
        shuffled = windows.shuffled(seed, memory=memory, rank=rank, world_size=world_size, batch_size=batch_size)
        batches = loaded(shuffled, workers, batch_size)
        counts.add(len(batches))
        assert sum(map(len, batches)) == len(shuffled)
        for sample in (sample for batch in batches for sample in batch):
            np.testing.assert_equal(sample, by_place.pop(place(sample)))
    assert len(by_place) == len(windows) % world_size and counts == {-(-len(shuffled) // batch_size)}


def test_the_order_follows_seed_and_epoch_and_others_sit_out(store):
    windows = store.windows(1, step=2, keys=["frame_index"])

    def order(seed, epoch, rank=0):
        shuffled = windows.shuffled(seed, rank=rank, world_size=4)
        shuffled.set_epoch(epoch)
        return [place(sample) for sample in pickle.loads(pickle.dumps(shuffled))]

    assert (
        order(1, 0) == order(1, 0) != order(2, 0) and order(1, 0) != order(1, 1) and order(1, 0) != sorted(order(1, 0))
    )
    left_out = [
        {place(s) for s in windows} - {p for rank in range(4) for p in order(1, epoch, rank)} for epoch in range(3)
    ]
    assert len(set.union(*left_out)) == 3 * (len(windows) % 4) > 0


@pytest.mark.parametrize(("workers", "done"), [(1, 1), (1, 20), (3, 7), (2, 44), (2, 45)])
def test_resuming_gives_the_rest_of_the_epoch(store, workers, done):
    shuffled = store.windows(2, step=2, keys=IMAGE).shuffled(3, memory=3 << 20, batch_size=8)
    shuffled.set_epoch(5)
    whole = loaded(shuffled, workers, 8)
    shuffled.set_epoch(5, start=sum(map(len, whole[:done])))
    np.testing.assert_equal(loaded(shuffled, workers, 8), whole[done:])
    assert len(shuffled) == sum(map(len, whole[done:])) and len(whole) == 45


def test_what_cannot_work_is_refused(store):
    windows = store.windows(16, keys=IMAGE)
    with pytest.raises(epireel.UsageError, match="memory="):
        windows.shuffled(0, memory=100_000)
    with pytest.raises(epireel.UsageError, match="world_size"):
        windows.shuffled(0, rank=2, world_size=2)
    with pytest.raises(epireel.UsageError, match="weights"):
        windows.shuffled(0, weights={"karma": 1})
    (shuffled := windows.shuffled(0)).set_epoch(0, start=4)
    with pytest.raises(epireel.UsageError, match="batch_size"):
        loaded(shuffled, workers=2)


def test_overlapping_windows_decode_a_frame_once(store, monkeypatch):
    fed, real = [], decoder.make_packet
    monkeypatch.setattr(decoder, "make_packet", lambda data, pts: fed.append(pts) or real(data, pts))
    assert len(list(store[:1].windows(16, step=1, keys=["camera_top"]).shuffled(0))) == 281
    # Only the 15 rows that reach into the next block are decoded by both.
    assert set(fed) == set(range(296)) and len(fed) <= 296 + 15 * 2


def test_weights_give_each_source_its_share(store):
    windows, weights = store.windows(1, keys=["source"]), {"karma": 1, "react": 1, "ph2d": 3}
    shuffled = windows.shuffled(0, weights=weights)
    times = Counter((sample["source"], *place(sample)) for sample in shuffled)
    shares = Counter(source for source, *_ in times.elements())
    assert shares == pytest.approx({name: len(windows) * weight / 5 for name, weight in weights.items()}, abs=1)
    assert {count for (source, *_), count in times.items() if source == "ph2d"} == {7, 8}
    is_ph2d = np.array([sample["source"] == "ph2d" for sample in windows])
    assert windows.sample_weights(weights)[is_ph2d].sum() == pytest.approx(0.6)


@pytest.mark.heavy
def test_open_files_stay_bounded_over_a_thousand_episodes(tmp_path, monkeypatch):
    first = ph2d_file(tmp_path / "in", frames=2, datasets={"observation.image.right": None})
    for number in range(1, 1000):
        shutil.copyfile(first, first.with_name(f"processed_episode_{number}.hdf5"))
    process, counts = psutil.Process(), []
    before = process.num_fds()
    windows = converted(tmp_path / "in", tmp_path / "store").windows(2, keys=["image_left", "state"])
    for samples in (windows.shuffled(0), map(windows.__getitem__, range(1000))):
        counts += [process.num_fds() for _ in samples]
    assert len(counts) == 2000 and max(counts) <= before + 4
