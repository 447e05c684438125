"""Batches and threads change how windows are read, and nothing of what they hold."""

import gc
import os
import sys
import threading
import time
from functools import cache
from itertools import islice

import av
import numpy as np
import psutil
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epireel
from epireel.readers.cache import Recycler
from epireel.schema.video import decoder
from epireel.schema.video.encoder import Encoder
from support.orders import IMAGE, as_worker, place
from support.recordings import decode, number_of, numbered
from support.shared import shared
from support.streams import upright_frames

SHAPES = [
    {"length": 1},
    {"length": 2, "step": 1},
    {"length": 5, "stride": 2, "step": 3},
    {"length": 1, "step": 2, "offsets": {"image": [-9, 0, 0, 5]}},
    {"length": 1, "step": 3, "size": (12, 16)},
]
KEYS = IMAGE | {"depth": "depth_left", "task": "task"}


def samples_of(batch):
    return [{name: values[number] for name, values in batch.items()} for number in range(len(batch["episode"]))]


def frame_number(sample):
    return {"shown": number_of(sample["image"][0]), "at": (sample["episode"], sample["frame_start"])}


@cache
def read_in_order(store_path, shape):
    windows = epireel.open(store_path)[1:5].windows(keys=KEYS, optional=["depth"], **SHAPES[shape])
    return windows, list(windows)


@settings(max_examples=30)
@given(shape=st.sampled_from(range(len(SHAPES))), data=st.data())
def test_a_batch_holds_the_windows_of_reading_in_order(store_path, shape, data):
    windows, in_order = read_in_order(store_path, shape)
    near = st.integers(0, 12) | st.integers(-len(windows), len(windows) - 1)
    numbers = data.draw(st.lists(near, max_size=12))
    batch = windows.__getitems__(numbers)
    np.testing.assert_equal(batch, [in_order[number] for number in numbers])
    for sample in batch[:1]:
        for values in (sample["image"], sample["frame_index"]):
            values[...] = 7
    np.testing.assert_equal(batch[1:], [in_order[number] for number in numbers[1:]])


def test_a_batch_decodes_a_shared_frame_once_and_refuses_a_wrong_number(store, monkeypatch):
    fed, real = [], decoder.make_packet
    monkeypatch.setattr(decoder, "make_packet", lambda data, pts: fed.append(pts) or real(data, pts))
    windows = store[:1].windows(4, step=1, keys=["camera_top"])
    assert [number_of(sample["camera_top"])[0] for sample in windows.__getitems__([9, 2, 5, 2])] == [9, 2, 5, 2]
    assert len(fed) == len(set(fed))
    with pytest.raises(IndexError, match=f"no window {len(windows)}"):
        windows.__getitems__([0, len(windows)])


@pytest.mark.parametrize("shape", SHAPES)
def test_threads_change_neither_order_nor_pixels(store, shape):
    windows = store[1:5].windows(keys=KEYS, optional=["depth"], **shape)
    alone, threaded = (list(windows.shuffled(1, memory=6 << 20, threads=threads)) for threads in (0, 3))
    np.testing.assert_equal(threaded, alone)
    np.testing.assert_equal(sorted(alone, key=place), list(windows))


@pytest.mark.parametrize("shape", SHAPES)
def test_whole_batches_hold_every_window_once_whatever_the_threads(store, shape):
    windows = store[1:5].windows(keys=KEYS, optional=["depth"], **shape)
    shuffled = [windows.shuffled(1, memory=6 << 20, batch_size=7, batched=True, threads=n) for n in (0, 3)]
    assert len(shuffled[0]) == -(-len(windows) // 7)
    alone, threaded = map(list, shuffled)
    np.testing.assert_equal(threaded, alone)
    assert [len(batch["image"]) for batch in alone] == [len(part) for part in batches_of(range(len(windows)), 7)]
    np.testing.assert_equal(sorted((s for batch in alone for s in samples_of(batch)), key=place), list(windows))


def batches_of(items, size):
    items = iter(items)
    return list(iter(lambda: list(islice(items, size)), []))


@pytest.mark.parametrize("workers", [1, 3])
def test_whole_batches_resume_and_are_shared_out(store, workers):
    windows = store[:3].windows(1, step=2, keys=IMAGE, transform=frame_number)

    def epoch(rank, start=0):
        shuffled = windows.shuffled(2, memory=3 << 20, rank=rank, world_size=2, batch_size=8, batched=True)
        shuffled.set_epoch(4, start)
        length, of_workers = len(shuffled), []
        for worker in range(workers):
            with as_worker(worker, workers):
                of_workers.append(list(shuffled))
        batches = [each[turn] for turn in range(length) for each in of_workers if turn < len(each)]
        assert sum(map(len, of_workers)) == length
        return [list(zip(batch["at"][0], batch["at"][1].tolist(), strict=True)) for batch in batches]

    first, second = epoch(0), epoch(1)
    assert len({at for batch in first + second for at in batch}) == len(windows) // 2 * 2
    assert epoch(1, start=5 * 8) == second[5:]


def test_a_state_counts_whole_batches(store):
    def made(**options):
        return store[:2].windows(1, step=2, keys=IMAGE).shuffled(0, batch_size=8, **options)

    batches = iter(shuffled := made(batched=True))
    assert len(list(islice(batches, 3))) == 3
    state = shuffled.state_dict()
    (resumed := made(batched=True)).load_state_dict(state)
    np.testing.assert_equal(list(resumed), list(batches))
    with pytest.raises(epireel.UsageError, match="batched"):
        made().load_state_dict(state)


def test_a_transform_sees_each_sample_wherever_it_is_read(store):
    windows = store[:1].windows(1, step=9, keys={"image": "camera_top"}, transform=frame_number)
    (batch,) = windows.shuffled(0, batch_size=99, batched=True)
    assert sorted(batch["shown"]) == list(range(0, 296, 9))
    for samples in (windows, windows.shuffled(0), windows.__getitems__(range(len(windows)))):
        assert sorted(sample["shown"] for sample in samples) == list(range(0, 296, 9))
    assert windows[2]["shown"] == 18


@pytest.mark.parametrize(
    ("options", "words"),
    [({"batched": True}, "batch_size"), ({"threads": -1}, "threads"), ({"threads": 10**6}, "threads")],
)
def test_wrong_arguments_are_named(store, options, words):
    with pytest.raises(epireel.UsageError, match=words):
        store.windows(1, keys=IMAGE).shuffled(0, **options)


@pytest.mark.parametrize("options", [{}, {"batch_size": 4, "batched": True}])
def test_damage_that_a_thread_meets_reaches_the_loop_and_no_thread_stays(own_store, options):
    store = epireel.open(own_store)
    chunk = own_store / store[0].metadata["arrays"] / "camera_left" / "c.0.0.0.0"
    data = bytearray(chunk.read_bytes())
    data[len(data) // 2] ^= 1
    chunk.write_bytes(data)
    with pytest.raises(epireel.StoreError, match=f"{store[0].id}.*camera_left"):
        list(store[:2].windows(1, keys=IMAGE).shuffled(0, threads=2, **options))
    for thread in threading.enumerate():
        if thread.name.startswith("epireel-mix"):
            thread.join(20)
            assert not thread.is_alive()


@pytest.mark.parametrize(
    "name",
    [
        "bt601_full_range.mp4",
        "bt709_full_range.mp4",
        "nasa_13013_rotated.mp4",
        "h265_video.mp4",
        "sample_18byte_nclx_colr.mp4",
        pytest.param(
            "testsrc2_odd_height_and_width_vp9.mp4",
            marks=pytest.mark.skipif(int(av.__version__.split(".")[0]) < 17, reason="the reference needs PyAV 17 here"),
        ),
    ],
)
@pytest.mark.pins
def test_pictures_that_wait_as_planes_keep_their_pixels(name, tmp_path):
    path = shared(f"formats/{name}")
    with epireel.writer(tmp_path) as writer:
        writer.add("lab/one", fps=30, streams={"front": path})
    expected = list(islice(upright_frames(path), 4))
    windows = epireel.open(tmp_path).windows(1, keys=["front"], where=pc.field("frame_index") < 4)
    found = {sample["frame_start"]: sample["front"][0] for sample in windows.shuffled(0)}
    np.testing.assert_equal(found, dict(enumerate(expected)))


def test_large_samples_that_are_kept_are_never_written_over(tmp_path):
    """Only those of 64 kB and more are made in memory that is used again."""
    encoder = Encoder("libx264", "yuv420p", (("g", "5"),))
    encoder.write(tmp_path / "a.mp4", (numbered(number, size=(192, 256)) for number in range(40)))
    with epireel.writer(tmp_path / "store") as writer:
        writer.add("lab/one", fps=30, streams={"front": tmp_path / "a.mp4"})
    windows, frames, kept = epireel.open(tmp_path / "store").windows(1, keys=["front"]), decode(tmp_path / "a.mp4"), []
    for _ in range(2):
        kept += [(s["frame_start"], s["front"][0, ::2]) for s in windows.shuffled(0) if s["frame_start"] % 3 == 0]
        kept += [(number, windows.__getitems__([5, number])[1]["front"][0, ::2]) for number in range(0, 40, 7)]
        batches = windows.shuffled(0, batch_size=4, batched=True)
        kept += [(batch["frame_start"][1], batch["front"][1, 0, ::2]) for batch in batches]
    assert all(np.array_equal(pixels, frames[number, ::2]) for number, pixels in kept) and len(kept) == 60


@pytest.mark.pins
def test_memory_is_used_again_only_once_its_last_view_has_gone():
    recycler = Recycler()
    first = recycler.empty((1 << 16,), "uint8")
    address, view = first.ctypes.data, memoryview(first[5:])
    del first
    gc.collect()
    assert (second := recycler.empty((1 << 16,), "uint8")).ctypes.data != address
    del view
    assert recycler.empty((1 << 16,), "uint8").ctypes.data == address != second.ctypes.data


@pytest.mark.pins
@pytest.mark.skipif(sys.platform != "linux", reason="other systems take their pages back later")
def test_a_sample_that_is_kept_does_not_keep_the_buffer_of_its_pass(store):
    windows = store[:1].windows(1, keys=["camera_top"], size=(480, 640))
    before = psutil.Process().memory_info().rss
    kept = [sample for number, sample in enumerate(windows.shuffled(threads=0)) if number % 30 == 0]
    assert psutil.Process().memory_info().rss - before < len(windows) * kept[0]["camera_top"].nbytes / 3
    assert [number_of(each["camera_top"]) for each in kept] == [
        number_of(windows[each["frame_start"]]["camera_top"]) for each in kept
    ]


def test_a_fork_waits_for_the_threads_that_read_ahead(store):
    """A lock that one of them held would stay taken in the child."""
    busy = []

    def slowly(sample):
        busy.append(1)
        time.sleep(0.02)
        busy.pop()
        return sample

    batches = iter(store.windows(1, keys=IMAGE, transform=slowly).shuffled(0, batch_size=8, batched=True, threads=2))
    next(batches)
    time.sleep(0.005)
    if not (child := os.fork()):
        os._exit(len(busy))
    assert os.waitpid(child, 0)[1] == 0
