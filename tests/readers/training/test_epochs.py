"""How shuffled() counts epochs, finds its rank and resumes. test_trainers.py uses the real trainers."""

import json
import pickle
import sys
from itertools import islice
from types import SimpleNamespace

import pytest

import epireel
from support.orders import as_worker, loaded, place


@pytest.fixture(scope="module")
def windows(store_path):
    return epireel.open(store_path).windows(2, step=24, keys=["frame_index"])


@pytest.fixture
def join_group(monkeypatch):
    def join(rank, world_size):
        agreed = SimpleNamespace(compare_set=lambda key, expected, version: version.encode())
        world = SimpleNamespace(rank=lambda: rank, size=lambda: world_size, get_group_store=lambda: agreed)
        group = SimpleNamespace(
            is_available=lambda: True, is_initialized=lambda: True, group=SimpleNamespace(WORLD=world)
        )
        monkeypatch.setitem(sys.modules, "torch.distributed", group)

    return join


def order(samples, workers=0):
    if workers:
        samples = (sample for batch in loaded(samples, workers, 4) for sample in batch)
    return [place(sample) for sample in samples]


def named(windows, epoch, workers=0, rank=0, world_size=1):
    """The order of a program that passes `rank` and calls `set_epoch`, which tests/golden pins."""
    (shuffled := windows.shuffled(rank=rank, world_size=world_size, batch_size=4)).set_epoch(epoch)
    return order(shuffled, workers)


def test_each_pass_is_the_next_epoch_with_any_number_of_workers(windows):
    shuffled = windows.shuffled(batch_size=4)
    for epoch, workers in enumerate([0, 0, 2, 2, 3, 0, 1]):
        assert order(shuffled, workers) == named(windows, epoch, workers)
    next(iter(shuffled))
    assert order(pickle.loads(pickle.dumps(shuffled))) == order(shuffled) == named(windows, 8) != named(windows, 7)


def test_workers_agree_on_the_epoch_after_one_of_them_never_began(windows):
    shuffled = windows.shuffled(batch_size=4)
    with as_worker(0, 2, seed=100):
        iter(shuffled)
    assert order(shuffled, 2) == named(windows, 1, 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_named_epoch_holds_and_a_start_holds_for_one_pass(windows, workers):
    (shuffled := windows.shuffled(batch_size=4)).set_epoch(3)
    assert order(shuffled, workers) == order(shuffled, workers) == named(windows, 3, workers)
    shuffled.set_epoch(3, start=12)
    assert len(shuffled) == len(windows) - 12 and order(shuffled, workers) == named(windows, 3, workers)[12:]
    assert order(shuffled, workers) == named(windows, 4, workers) and len(shuffled) == len(windows)


def test_the_process_group_is_found_even_late_and_what_is_given_wins(windows, join_group):
    early = windows.shuffled()
    join_group(2, 3)
    assert order(early) == order(windows.shuffled(world_size=3)) == named(windows, 0, rank=2, world_size=3)
    assert "rank 2 of 3" in repr(early) and len(early) == len(windows) // 3
    assert order(windows.shuffled(world_size=1)) == order(windows.shuffled(rank=0)) == named(windows, 0)
    with pytest.warns(UserWarning, match="3 ranks.*rank 0"):
        assert order(windows.shuffled(world_size=2)) == named(windows, 0, world_size=2)


def test_fewer_windows_than_ranks_is_said(store, join_group):
    one = store[:1].windows(290, keys=["frame_index"])
    with pytest.warns(UserWarning, match="1 window for 2 ranks"):
        assert list(one.shuffled(rank=0, world_size=2)) == []
    join_group(0, 2)
    for ask in (len, iter):
        with pytest.raises(epireel.UsageError, match="1 window for 2 ranks"):
            ask(one.shuffled())


@pytest.mark.parametrize("taken", [0, 1, 9, None])
def test_a_state_resumes_on_any_rank(windows, join_group, taken):
    join_group(0, 2)
    list(shuffled := windows.shuffled())
    taken = len(list(islice(shuffled, taken)))
    state = json.loads(json.dumps(shuffled.state_dict()))
    join_group(1, 2)
    expected = [each for epoch in (1, 2, 3) for each in named(windows, epoch, rank=1, world_size=2)][taken:]
    (resumed := windows.shuffled()).load_state_dict(state)
    assert order(resumed) + order(resumed) == expected[: 2 * len(resumed) - taken % len(resumed)]


def test_a_loop_that_names_its_epochs_does_not_undo_a_loaded_state(windows):
    (shuffled := windows.shuffled()).set_epoch(2)
    got = order(islice(shuffled, 5))
    for count in (3, None):
        state, shuffled = shuffled.state_dict(), windows.shuffled()
        shuffled.load_state_dict(state)
        shuffled.set_epoch(state["epoch"])
        got += order(islice(shuffled, count))
    assert got == named(windows, 2) and shuffled.state_dict()["epoch"] == 3


def test_a_state_of_another_order_is_refused(store, windows, join_group):
    next(iter(shuffled := windows.shuffled()))
    state = shuffled.state_dict()
    others = {
        "seed was 0 and is 1": windows.shuffled(1),
        "memory was": windows.shuffled(memory=1 << 30),
        "weights was": windows.shuffled(weights="equal"),
        "world_size was 1 and is 2": windows.shuffled(rank=0, world_size=2),
        "windows was": store[1:].windows(2, step=24, keys=["frame_index"]).shuffled(),
    }
    for words, other in others.items():
        with pytest.raises(epireel.UsageError, match=words):
            other.load_state_dict(state)
    for words, wrong in {"not a state": {"data": state}, "past": state | {"taken": 10**6}}.items():
        with pytest.raises(epireel.UsageError, match=words):
            shuffled.load_state_dict(wrong)
    shuffled.load_state_dict(state)
    with pytest.raises(epireel.UsageError, match="num_workers=0"):
        order(shuffled, 2)
