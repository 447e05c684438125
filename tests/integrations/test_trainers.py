"""DDP, Accelerate, transformers and Lightning, each in two real processes that run support/two_ranks.py."""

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
            variables = (
                os.environ
                | group
                | {"HF_HUB_OFFLINE": "1"}
                | {"RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": loopback}
            )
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


def whole_batches(windows, epochs=(0, 1, 2), skip=0, world_size=2):
    """What each rank gets from `shuffled(batched=True)`, whose order tests/golden pins."""
    ranks = []
    for rank in range(world_size):
        shuffled, run = windows.shuffled(rank=rank, world_size=world_size, batch_size=BATCH, batched=True), []
        for epoch in epochs:
            shuffled.set_epoch(epoch)
            run.append([list(map(list, zip(b["episode"], b["frame_start"].tolist(), strict=True))) for b in shuffled])
        ranks.append([run[0][skip:], *run[1:]])
    return ranks


@pytest.mark.parametrize("framework", ["ddp", "accelerate", "lightning"])
def test_every_window_comes_once_an_epoch_and_in_another_order_each_time(request, windows, framework):
    ranks = request.getfixturevalue(framework)["plain"]
    assert_whole_epochs(ranks, windows)
    assert ranks == whole_batches(windows)
    assert len(windows) % 2 and len(windows) // 2 % BATCH, "one window should sit out, and the last batch be short"


@pytest.mark.parametrize(
    ("framework", "case"),
    [
        *(("ddp", case) for case in ("midway", "midway, named", "end", "end, named")),
        *(("accelerate", case) for case in ("midway", "midway, named", "end")),
        *(("lightning", case) for case in ("midway", "midway, estimating", "midway, stopped")),
        *(("lightning", case) for case in ("end", "end, last batch", "end, estimating")),
    ],
)
def test_a_checkpoint_resumes_exactly(request, windows, framework, case):
    expected = whole_batches(windows, (1, 2), STOP) if case.startswith("midway") else whole_batches(windows, [2])
    assert request.getfixturevalue(framework)[case] == expected


def test_lightnings_epoch_of_one_batch_after_a_resume_with_max_steps_repeats_nothing(lightning, windows):
    assert lightning["end, by steps"] == [[one[:1], one[1:], two] for one, two in whole_batches(windows, (1, 2))]


def test_a_prepared_schedule_ends_at_the_last_step(accelerate, windows):
    steps = sum(map(len, whole_batches(windows)[0]))
    assert accelerate["rates"] == [pytest.approx([1 - step / steps for step in range(steps + 1)])] * 2
    assert accelerate["gathered"] == [len(windows) - 1] * 2


def test_the_trainer_of_transformers_trains_and_resumes(accelerate, windows):
    for name, arguments in {"transformers": (), "transformers, midway": ((1, 2), STOP)}.items():
        assert accelerate[name] == [sum(run, []) for run in whole_batches(windows, *arguments)]  # noqa: RUF017


def test_ranks_of_one_tensor_parallel_group_get_the_same_batches(ddp, accelerate, windows):
    assert ddp["one group"] == whole_batches(windows, [0], world_size=1) * 2
    (first,), (second,) = whole_batches(windows, [0])
    assert accelerate["one group"] == [[[batch for pair in zip(first, second, strict=True) for batch in pair]]] * 2


def test_lightning_stops_a_tensor_parallel_group_that_would_get_different_batches(lightning, windows):
    assert all("distributed_sampler_kwargs" in said for rank in lightning["one group, shared"] for said in rank)
    assert lightning["one group"] == whole_batches(windows, [0], world_size=1) * 2


def test_a_rank_that_has_opened_another_version_stops(ddp):
    assert ddp["edited"][0] == [None] * 3 and all("edited meanwhile" in said for said in ddp["edited"][1])


def test_lightning_may_have_several_loaders_reload_validate_limit_and_predict(lightning, windows):
    assert lightning["several"] == lightning["reloading"] == lightning["validating"] == whole_batches(windows)
    assert lightning["limited"] == [[first[2:6], second[:6]] for first, second in whole_batches(windows, (1, 2))]
    assert lightning["predicted"] == whole_batches(windows, [0])


def test_shuffled_is_refused_under_accelerate(accelerate):
    assert all("accelerator.prepare(windows.loader(" in said for said in accelerate["shuffled"])


def test_accelerate_skips_batches_of_the_first_epoch_without_set_epoch(accelerate, windows):
    assert accelerate["first epoch"] == whole_batches(windows, [0], STOP)


def test_a_prepared_loader_must_be_for_accelerates_ranks(accelerate, windows):
    assert all("Leave out rank and world_size" in said for said in accelerate["for one rank"])
    assert accelerate["place given"] == whole_batches(windows, [0])


def test_lightning_trains_on_shuffled_and_refuses_to_resume_it(lightning, windows):
    assert lightning["shuffled"] == whole_batches(windows)
    assert all("trainer.fit(model, windows.loader(" in said for said in lightning["shuffled, resumed"])


@pytest.mark.parametrize("loader", ["no workers", "workers"])
def test_a_look_at_shuffled_on_only_one_rank_gets_a_warning(ddp, loader):
    assert any("shuffled.set_epoch(epoch)" in (said or "") for said in ddp[f"{loader}, one looks"])
    assert ddp[f"{loader}, both look"] == [None, None]


@pytest.mark.parametrize("loader", WORKERS)
def test_shuffled_shares_itself_out_under_plain_ddp(ddp, windows, loader):
    assert_whole_epochs(ddp[loader], windows)
    assert ddp[loader] == by_hand(windows, WORKERS[loader])
    assert ddp["batched"] == [[first, second[STOP:], third] for first, second, third in whole_batches(windows)]


@pytest.mark.parametrize("loader", WORKERS)
def test_stateful_loaders_resume_from_the_state_of_rank_0(ddp, windows, loader):
    assert ddp[f"{loader}, midway"] == by_hand(windows, WORKERS[loader], (1, 2), STOP)
    after_the_last = [next(filter(None, run)) for run in ddp[f"{loader}, last batch"]]
    assert after_the_last == [run[0] for run in by_hand(windows, WORKERS[loader], [2])]
    assert ddp[f"{loader}, end"] == by_hand(windows, WORKERS[loader], [2])


def test_without_workers_the_datasets_own_state_resumes(ddp, windows):
    assert ddp["own state"] == by_hand(windows, 1, (1, 2), STOP)


def test_the_group_is_found_late_and_what_is_given_wins(ddp, windows):
    assert ddp["spawned"] == ddp["size given"] == by_hand(windows, epochs=[0])
    assert ddp["all"] == ddp["rank given"] == [len(windows)] * 2
    assert all("1 window for 2 ranks" in message for message in ddp["too few"])


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_map_style_windows_are_shared_out_by_the_trainer(request, windows, framework):
    assert_whole_epochs(request.getfixturevalue(framework)["map-style"], windows, most_repeats=2 * BATCH - 1)
