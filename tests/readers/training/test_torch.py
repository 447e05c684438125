"""Windows under a real DataLoader."""

import pickle
import re
import threading
from itertools import islice

import pytest

import epireel
from support.commands import python
from support.live import until
from support.recordings import number_of
from support.shared import REPOSITORY

pytestmark = pytest.mark.heavy
KEYS = {
    "image": ["camera_top", "view_middle", "image_left"],
    "task": "task",
    "is_robot": "is_robot",
    "time": "timestamp_ns",
}


def places(batches):
    batches = list(batches)
    assert all(number_of(batch["image"][:, 0]) == batch["frame_start"].tolist() for batch in batches)
    return [list(zip(batch["episode"], batch["frame_start"].tolist(), strict=True)) for batch in batches]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_both_kinds_of_dataset_with_persistent_workers(store, start_method):
    from torch.utils.data import DataLoader

    windows = store.windows(4, keys=KEYS)
    expected = sorted((sample["episode"], sample["frame_start"]) for sample in windows)
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": start_method}
    assert (
        sorted(place for batch in places(DataLoader(windows, 8, shuffle=True, **options)) for place in batch)
        == expected
    )
    loader = DataLoader(shuffled := windows.shuffled(7, batch_size=8), 8, **options)
    epochs = []
    for epoch in (0, 1, 0):
        shuffled.set_epoch(epoch)
        epochs.append(places(loader))
        assert sorted(place for batch in epochs[-1] for place in batch) == expected and len(epochs[-1]) == len(loader)
    assert epochs[0] == epochs[2] != epochs[1]
    shuffled.set_epoch(1, start=5 * 8)
    assert places(loader) == epochs[1][5:]


def test_ranks_get_equal_numbers_of_batches_of_every_default_key(store):
    from torch.utils.data import DataLoader

    windows = store.select(source="react").windows(3)
    loaders = [DataLoader(windows.shuffled(0, rank=rank, world_size=3), 5, num_workers=2) for rank in range(3)]
    sizes = [[len(batch["depth_left"]) for batch in loader] for loader in loaders]
    assert sizes[0] == sizes[1] == sizes[2] and sum(sizes[0]) == len(windows) // 3


def test_shuffled_needs_no_torch_and_says_what_to_do_if_it_comes_later(store_path):
    code = """
import sys, epireel
shuffled = epireel.open(sys.argv[1]).windows(50, keys=["bad"]).shuffled(0)
assert "torch" not in sys.modules
from torch.utils.data import DataLoader
try:
    list(DataLoader(shuffled))
except epireel.UsageError as error:
    print(error)
"""
    assert "import torch before" in python(code, store_path)


def test_the_loader_gives_every_window_as_tensors_and_any_batch_by_its_number(store):
    import torch

    windows = store.windows(4, keys=KEYS)
    loader = windows.loader(8, seed=3, device="cpu")
    first, second = places(loader), places(loader)
    assert isinstance(loader, torch.utils.data.DataLoader) and first != second and len(first) == len(loader)
    assert sorted(sum(first, [])) == sorted((each["episode"], each["frame_start"]) for each in windows)  # noqa: RUF017
    assert 0 < loader.waiting.share <= 1 and "for data" in repr(loader.waiting)
    copy = pickle.loads(pickle.dumps(loader))
    copy.set_epoch(0)
    assert places(copy.collate_fn([copy.dataset[n]]) for n in (5, 6, 2)) == [first[5], first[6], first[2]]
    batch = next(iter(windows.loader(8, device="meta")))
    assert (batch["image"].device.type, batch["image"].dtype, len(batch["task"])) == ("meta", torch.uint8, 8)


def test_a_loop_that_ends_its_passes_early_gets_a_new_order_and_a_resume_decodes_only_the_rest(store):
    windows, seen = store.windows(4, keys=KEYS), []
    loader = windows.loader(8)
    assert places(islice(loader, 1)) == places(islice(loader, 3))[:1] != places(islice(loader, 1))
    counted = store.windows(4, keys=KEYS, transform=lambda sample: seen.append(1) or sample)
    states = [loader.state_dict() for _ in loader]
    (resumed := counted.loader(8)).load_state_dict(states[-3])
    assert len(list(resumed)) == 2 and len(seen) == len(windows) - 8 * (len(loader) - 2)
    for wrong, words in [(windows.loader(4).state_dict(), "batch_size was 4"), ({}, "not a state")]:
        with pytest.raises(epireel.UsageError, match=words):
            resumed.load_state_dict(wrong)
    with pytest.raises(epireel.UsageError, match="not a device"):
        windows.loader(8, device="gpu")


def test_the_example_trains_on_all_three_sources(store_path):
    code = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    losses = [
        float(loss)
        for loss in re.findall(r"loss (\S+)", python(code, REPOSITORY / "examples/train_all_sources.py", store_path))
    ]
    assert len(losses) == 3 and 0 < losses[-1] < losses[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_whole_batches_reach_the_loop_as_tensors(store, workers):
    import torch
    from torch.utils.data import DataLoader

    windows = store.windows(4, keys=KEYS)
    loader = DataLoader(windows.shuffled(0, batch_size=8, batched=True), None, num_workers=workers)
    batches = list(loader)
    assert len(batches) == len(loader) and batches[0]["image"].dtype == torch.uint8
    plain = next(iter(DataLoader(windows, 8)))
    assert {name: getattr(value, "dtype", str) for name, value in batches[0].items()} == {
        name: getattr(value, "dtype", str) for name, value in plain.items()
    }
    assert sorted(place for batch in places(batches) for place in batch) == sorted(
        (sample["episode"], sample["frame_start"]) for sample in windows
    )


@pytest.fixture
def small(store):
    """Its windows, and the batches of their first epochs."""
    windows = store.windows(1, step=12, keys=KEYS)
    loader = windows.loader(8)
    return windows, [starts(loader) for _ in range(4)]


def starts(batches):
    return [list(zip(batch["episode"], batch["frame_start"].tolist(), strict=True)) for batch in batches]


def test_a_look_changes_nothing_after_a_resume_or_inside_the_loop_and_keeps_no_buffer(small):
    windows, epochs = small
    loader, states = windows.loader(8), []
    for _ in loader:
        next(iter(loader))
        states.append(loader.state_dict())
    assert [state["batches"] for state in states] == [*range(1, len(loader)), 0] and starts(loader) == epochs[1]
    for named in (None, 0):
        (loader := windows.loader(8)).load_state_dict(states[2])
        next(iter(loader))
        named is None or loader.set_epoch(named)
        assert loader.state_dict() == states[2] and starts(loader) == epochs[0][3:]
    next(iter(loader))
    until(lambda: not any(each.name.startswith("epireel-mix") for each in threading.enumerate()))


def test_a_programs_epoch_wins_over_a_state_and_no_pass_stays_empty(small):
    windows, epochs = small
    states = [loader.state_dict() for loader in [windows.loader(8)] for _ in loader]
    (loader := windows.loader(8)).load_state_dict(states[2])
    assert [loader.set_epoch(epoch) or starts(loader) for epoch in (1, 2)] == epochs[1:3]
    (loader := windows.loader(8)).sampler.set_epoch(0)
    loader.load_state_dict(states[-1])
    assert [starts(loader), starts(loader)] == [[], epochs[0]]


def test_a_trainer_that_has_one_batch_of_a_limited_epoch_left_goes_on_to_the_next(small):
    windows, epochs = small
    (loader := windows.loader(8)).load_state_dict(loader.state_dict() | {"batches": 3})
    loader.sampler.set_epoch(0)
    assert starts([next(_held := iter(loader))]) == epochs[0][3:4]
    loader.sampler.set_epoch(1)
    assert starts(loader) == epochs[1]


def test_under_accelerate_a_pass_that_was_cut_short_or_skipped_into_is_not_repeated(small):
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    PartialState(cpu=True)

    windows, epochs = small
    loader = prepare_data_loader(windows.loader(8))
    assert [starts(islice(loader, 3)) for _ in range(2)] == [each[:3] for each in epochs[:2]]
    loader = prepare_data_loader(windows.loader(8))
    with pytest.warns(UserWarning, match="call set_epoch before"):
        assert starts(skip_first_batches(loader, 3)) == epochs[0][3:]
    assert [starts(loader), starts(loader)] == epochs[1:3]
    (loader := windows.loader(8)).load_state_dict(loader.state_dict() | {"batches": 3})
    with pytest.raises(epireel.UsageError, match="after 3 batches"):
        list(prepare_data_loader(loader))


@pytest.mark.parametrize("dispatches", [True, False])
def test_one_process_of_accelerate_refuses_shuffled_only_if_it_is_prepared(small, dispatches):
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader
    from torch.utils.data import DataLoader

    PartialState(cpu=True)
    windows, epochs = small
    loader = DataLoader(shuffled := windows.shuffled(batch_size=8, batched=True), None)
    shuffled.set_epoch(1)
    assert starts(loader) == epochs[1]
    with pytest.raises(epireel.UsageError, match=r"accelerator.prepare\(windows.loader"):
        list(prepare_data_loader(loader, "cpu", put_on_device=True, dispatch_batches=dispatches))


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_stateful_loader_that_is_out_of_order_is_refused(store):
    from torchdata.stateful_dataloader import StatefulDataLoader

    shuffled = store.windows(50, keys=["frame_index"]).shuffled(batch_size=4)
    with pytest.raises(epireel.UsageError, match="in_order=True"):
        list(StatefulDataLoader(shuffled, 4, num_workers=2, in_order=False))


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_shuffled_resumes_at_a_last_batch_in_a_loop_that_names_epochs_and_can_be_unpickled(store, tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    windows = store.windows(50, keys=["frame_index"])
    loader = StatefulDataLoader(windows.shuffled(), 4)
    state, second = [loader.state_dict() for _ in loader][-1], starts(loader)
    (loader := StatefulDataLoader(shuffled := windows.shuffled(), 4)).load_state_dict(state)
    assert [shuffled.set_epoch(epoch) or starts(loader) for epoch in (0, 1)] == [[], second]
    (tmp_path / "saved").write_bytes(pickle.dumps(shuffled))
    code = "import pickle, sys, torch.utils.data as data\n"
    code += "print(len(list(data.DataLoader(pickle.load(open(sys.argv[1], 'rb'))))))"
    assert int(python(code, tmp_path / "saved")) == len(windows)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_finder_of_a_learning_rate_is_no_resume(small, tmp_path):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.lr = torch.nn.Linear(1, 1), 0.1

        def training_step(self, batch):
            return self.layer(batch["frame_start"][:, None] / 1000).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    finder = lightning.pytorch.callbacks.LearningRateFinder(num_training_steps=3, update_attr=False)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, callbacks=[finder], default_root_dir=tmp_path, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(small[0].shuffled(batch_size=8, batched=True), None))
    assert trainer.global_step == 2
