"""DDP, Accelerate and Lightning, each in two real processes that run support/two_ranks.py."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

import epireel
from support.orders import loaded, place
from support.shared import REPOSITORY

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
BATCH, STOP = 4, 5
WORKERS = {"no workers": 1, "workers": 2, "persistent workers": 2}


@pytest.fixture(scope="module")
def windows(store_path):
    return epireel.open(store_path).windows(2, step=12, keys=["frame_index", "task"])


def launch(framework, store_path, folder):
    """For each of the program's runs, what each rank got."""
    if "Timeout (" in (failure := run_ranks(framework, store_path, folder)):
        # Lightning's pair has stalled once, for no known cause. A second stall fails the test.
        print(failure, file=sys.__stderr__)
        (folder := folder / "again").mkdir()
        failure = run_ranks(framework, store_path, folder)
    assert not failure, failure
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in "01")
    return {name: [first[name], second[name]] for name in first}


def run_ranks(framework, store_path, folder):
    """The end of their logs, if one fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [sys.executable, REPOSITORY / "tests/support/two_ranks.py", framework, store_path, folder]
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            variables = os.environ | group | {"RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": loopback}
            log = stack.enter_context((folder / f"{rank}.log").open("w"))
            ranks.append(stack.enter_context(subprocess.Popen(command, env=variables, stdout=log, stderr=log)))
            stack.callback(ranks[-1].kill)
        statuses = [each.wait() for each in ranks]
    return "\n".join((folder / f"{rank}.log").read_text()[-8000:] for rank in "01") if any(statuses) else ""


@pytest.fixture(scope="module")
def ddp(store_path, tmp_path_factory):
    return launch("ddp", store_path, tmp_path_factory.mktemp("ddp"))


@pytest.fixture(scope="module")
def accelerate(store_path, tmp_path_factory):
    return launch("accelerate", store_path, tmp_path_factory.mktemp("accelerate"))


@pytest.fixture(scope="module")
def lightning(store_path, tmp_path_factory):
    return launch("lightning", store_path, tmp_path_factory.mktemp("lightning"))


def by_hand(windows, workers=1, epochs=(0, 1, 2), skip=0):
    """What a program gets that passes `rank` and calls `set_epoch`, less the first batches."""
    ranks = []
    for rank in range(2):
        shuffled, run = windows.shuffled(rank=rank, world_size=2, batch_size=BATCH), []
        for epoch in epochs:
            shuffled.set_epoch(epoch)
            run.append([[list(place(sample)) for sample in batch] for batch in loaded(shuffled, workers, BATCH)])
        ranks.append([run[0][skip:], *run[1:]])
    return ranks


def times_seen(ranks):
    """For each epoch, how often each window came."""
    return [
        Counter(tuple(each) for batches in epoch for batch in batches for each in batch)
        for epoch in zip(*ranks, strict=True)
    ]


def assert_whole_epochs(ranks, windows, most_repeats=0):
    every = {place(sample) for sample in windows}
    for times in times_seen(ranks):
        assert times.keys() <= every and len(every - times.keys()) < 2 and times.total() - len(times) <= most_repeats
    assert ranks[0][0] != ranks[0][1] and len({len(epoch) for run in ranks for epoch in run}) == 1


@pytest.mark.parametrize("framework", ["ddp", "accelerate", "lightning"])
@pytest.mark.parametrize("loader", WORKERS)
def test_every_window_comes_once_an_epoch_and_in_another_order_each_time(request, windows, framework, loader):
    ranks = request.getfixturevalue(framework)[loader]
    assert_whole_epochs(ranks, windows)
    assert ranks == by_hand(windows, WORKERS[loader])
    assert len(windows) % 2 and len(windows) // 2 % BATCH, "one window should sit out, and the last batch be short"


@pytest.mark.parametrize("framework", ["ddp", "accelerate", "lightning"])
def test_whole_batches_are_shared_out_and_resumed(request, windows, framework):
    for rank, run in enumerate(request.getfixturevalue(framework)["batched"]):
        shuffled = windows.shuffled(rank=rank, world_size=2, batch_size=BATCH, batched=True)
        first, second, third = (
            [list(map(list, zip(batch["episode"], batch["frame_start"].tolist(), strict=True))) for batch in shuffled]
            for _ in range(3)
        )
        assert run == [first, second[STOP:], third]


@pytest.mark.parametrize("loader", WORKERS)
def test_stateful_loaders_resume_from_the_state_of_rank_0(ddp, windows, loader):
    assert ddp[f"{loader}, midway"] == by_hand(windows, WORKERS[loader], (1, 2), STOP)
    assert ddp[f"{loader}, last batch"] == [[[], *run] for run in by_hand(windows, WORKERS[loader], [2])]
    assert ddp[f"{loader}, end"] == by_hand(windows, WORKERS[loader], [2])


def test_without_workers_the_datasets_own_state_resumes(ddp, windows):
    assert ddp["own state"] == by_hand(windows, 1, (1, 2), STOP)


def test_the_group_is_found_late_and_what_is_given_wins(ddp, windows):
    assert ddp["spawned"] == ddp["size given"] == by_hand(windows, epochs=[0])
    assert ddp["all"] == ddp["rank given"] == [len(windows)] * 2
    assert all("1 window for 2 ranks" in message for message in ddp["too few"])


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
@pytest.mark.parametrize("loader", WORKERS)
@pytest.mark.parametrize("kind", ["", ", stateful"])
def test_a_trainers_checkpoint_resumes_exactly(request, windows, framework, loader, kind):
    runs = request.getfixturevalue(framework)
    assert runs[loader + kind] == runs[loader]
    assert runs[f"{loader}{kind}, midway"] == by_hand(windows, WORKERS[loader], (1, 2), STOP)
    assert runs[f"{loader}{kind}, end"] == by_hand(windows, WORKERS[loader], [2])
    if framework == "lightning":
        assert runs[f"{loader}{kind}, last batch"] == by_hand(windows, WORKERS[loader], [2])


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_map_style_windows_are_shared_out_by_the_trainer(request, windows, framework):
    assert_whole_epochs(request.getfixturevalue(framework)["map-style"], windows, most_repeats=2 * BATCH - 1)


@pytest.mark.parametrize(
    "way", ["dispatch_batches=True", "dispatch_batches=False", "split_batches", "unprepared", "rank given"]
)
def test_accelerates_ways_of_loading_are_all_alike(accelerate, windows, way):
    assert accelerate[way] == by_hand(windows)


def test_accelerate_keeps_a_start_and_an_epoch_that_the_program_names(accelerate, windows):
    batches = len(by_hand(windows)[0][0])
    assert accelerate["start"] == [[batches, run] for run in by_hand(windows, 1, (1, 2), STOP)]
    assert accelerate["named epoch"] == by_hand(windows, 2, (1, 2))
    assert accelerate["gathered"] == [len(windows) - 1] * 2 and accelerate["state at the end"] == [1, 1]


def test_accelerate_shares_out_a_dataset_around_shuffled_only_once(accelerate, windows):
    assert_whole_epochs(accelerate["wrapped, True"], windows, most_repeats=1)
    assert_whole_epochs(accelerate["wrapped, False"], windows, most_repeats=2 * BATCH - 1)


@pytest.mark.parametrize(
    ("framework", "case", "words"),
    [
        ("accelerate", "state midway", "use_stateful_dataloader=True"),
        ("accelerate", "shared twice", "again"),
        ("accelerate", "text", "send their text"),
        ("accelerate", "dispatched state", "runs ahead"),
        ("accelerate", "skipping", "skipped in epoch 0"),
        ("lightning", "short batches", "batch_size=4"),
        ("lightning", "wrapped", "start over"),
    ],
)
def test_what_a_trainer_cannot_do_is_said_on_every_rank(request, framework, case, words):
    assert [words in message for message in request.getfixturevalue(framework)[case]] == [True, True]


@pytest.mark.parametrize("kind", ["workers", "workers, stateful"])
def test_lightning_resumes_runs_that_count_steps(lightning, windows, kind):
    assert lightning[f"{kind}, end, by steps"] == by_hand(windows, 2, [2])
    rest = by_hand(windows, 2, (1, 2), STOP)
    assert lightning[f"{kind}, midway, estimating"] == lightning[f"{kind}, midway, stopped"] == rest


def test_lightning_may_reload_validate_and_begin_at_a_start(lightning, windows):
    assert lightning["reloading"] == by_hand(windows, 2) and lightning["validating"] == by_hand(windows)
    assert lightning["validating, midway"] == lightning["start"] == by_hand(windows, 1, (1, 2), STOP)


def test_lightning_resumes_limited_epochs_with_accumulated_gradients(lightning, windows):
    assert lightning["limited"] == [[first[2:6], second[:6]] for first, second in by_hand(windows, 1, (1, 2))]
