"""What each of two ranks runs: `python two_ranks.py FRAMEWORK STORE FOLDER`. It writes down what its loops got.

The programs are those of users. A run is a list of epochs, and an epoch a list of batches of [episode, first row].
"""

import faulthandler
import gc
import json
import os
import sys
import warnings
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import epireel

BATCH, EPOCHS, STOP = 4, 3, 5
MOST_STEP_S = 90
LOADERS = {
    "no workers": {},
    "workers": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent workers": {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
}


def windows_of(store):
    return store.windows(2, step=12, keys=["frame_index", "task"])


def windows():
    return windows_of(epireel.open(sys.argv[2]))


def whole_batches(loader_type=DataLoader):
    return loader_type(windows().shuffled(batch_size=BATCH, batched=True), batch_size=None)


def places(batch):
    assert batch["frame_index"][:, 0].tolist() == batch["frame_start"].tolist()
    return list(zip(batch["episode"], batch["frame_start"].tolist(), strict=True))


def epochs(loader, count=EPOCHS):
    return [[places(batch) for batch in loader] for _ in range(count)]


def refusal(call):
    try:
        call()
    except epireel.UsageError as error:
        return str(error)


def warned(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return " ".join(str(each.message) for each in caught)


def of_rank_0(value):
    distributed.broadcast_object_list(values := [value])
    return values[0]


def start_group(folder):
    distributed.init_process_group("gloo", (folder / "group").as_uri(), rank=int(os.environ["RANK"]), world_size=2)


class Same(IterableDataset):
    """A user's own dataset around shuffled()."""

    def __init__(self, shuffled):
        self.shuffled = shuffled

    def __len__(self):
        return len(self.shuffled)

    def __iter__(self):
        return iter(self.shuffled)


class Rows(Same):
    """One without text."""

    def __iter__(self):
        ids = epireel.open(sys.argv[2]).catalog["id"].to_pylist()
        return (torch.tensor([ids.index(each["episode"]), each["frame_start"]]) for each in self.shuffled)


def ddp(folder):
    early = windows().shuffled(batch_size=BATCH)
    start_group(folder)
    yield "spawned", epochs(DataLoader(early, BATCH, num_workers=1, multiprocessing_context="spawn"), 1)
    for name, options in LOADERS.items():
        yield name, epochs(DataLoader(windows().shuffled(batch_size=BATCH), BATCH, **options))
        loader, states = StatefulDataLoader(windows().shuffled(batch_size=BATCH), BATCH, **options), {}
        epochs(loader, 1)
        for number, _ in enumerate(loader, 1):
            states[number] = loader.state_dict()
        for when, state in {"midway": states[STOP], "last batch": states[number], "end": loader.state_dict()}.items():
            loader = StatefulDataLoader(windows().shuffled(batch_size=BATCH), BATCH, **options)
            loader.load_state_dict(of_rank_0(state))
            yield f"{name}, {when}", epochs(loader, 1 if when == "end" else 2)
    epochs(loader := DataLoader(shuffled := windows().shuffled(), BATCH), 1)
    state = [shuffled.state_dict() for _ in loader][STOP - 1]
    (shuffled := windows().shuffled()).load_state_dict(of_rank_0(state))
    yield "own state", epochs(DataLoader(shuffled, BATCH), 2)
    first = epochs(loader := whole_batches(StatefulDataLoader), 1)
    state = [loader.state_dict() for _ in loader][STOP - 1]
    (loader := whole_batches(StatefulDataLoader)).load_state_dict(of_rank_0(state))
    yield "batched", first + epochs(loader, 2)
    yield "all", len(list(windows().shuffled(world_size=1)))
    yield "rank given", len(list(windows().shuffled(rank=0)))
    yield "size given", epochs(DataLoader(windows().shuffled(world_size=2), BATCH), 1)
    yield "too few", refusal(lambda: len(epireel.open(sys.argv[2])[:1].windows(290).shuffled()))


def accelerate(folder):
    from accelerate import Accelerator, DataLoaderConfiguration

    start_group(folder)

    def prepared(dataset=None, batch_size=BATCH, options=None, **configuration):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))
        dataset = windows().shuffled() if dataset is None else dataset
        return accelerator, accelerator.prepare(DataLoader(dataset, batch_size, **options or {}))

    for (name, options), dispatches in zip(LOADERS.items(), (None, True, False), strict=True):
        for is_stateful in (False, True):
            settings = {"options": options, "dispatch_batches": dispatches, "use_stateful_dataloader": is_stateful}
            kind = f"{name}, stateful" if is_stateful else name
            accelerator, loader = prepared(**settings)
            run = [[] for _ in range(EPOCHS)]
            for epoch in range(EPOCHS):
                for batch in loader:
                    run[epoch].append(places(batch))
                    if (epoch, len(run[epoch])) == (1, STOP):
                        accelerator.save_state(folder / kind / "midway")
                if epoch == 1:
                    accelerator.save_state(folder / kind / "end")
                assert len(run[epoch]) == len(loader)
            yield kind, run
            for when in ("midway", "end"):
                accelerator, loader = prepared(**settings)
                accelerator.wait_for_everyone()
                accelerator.load_state(folder / kind / when)
                first = loader if is_stateful or when == "end" else accelerator.skip_first_batches(loader, STOP)
                yield f"{kind}, {when}", epochs(first, 1) + epochs(loader, when == "midway")
    for dispatches in (True, False):
        yield f"dispatch_batches={dispatches}", epochs(prepared(dispatch_batches=dispatches)[1])
    yield "split_batches", epochs(prepared(batch_size=2 * BATCH, split_batches=True)[1])
    accelerator, loader = prepared(whole_batches().dataset, None, use_stateful_dataloader=True)
    first = epochs(loader, 1)
    for _ in islice(loader, STOP):
        accelerator.save_state(folder / "batched")
    accelerator, loader = prepared(whole_batches().dataset, None, use_stateful_dataloader=True)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "batched")
    yield "batched", first + epochs(loader, 2)
    yield "unprepared", epochs(DataLoader(windows().shuffled(), BATCH))
    yield "rank given", epochs(prepared(windows().shuffled(rank=distributed.get_rank(), world_size=2))[1])

    (shuffled := windows().shuffled()).set_epoch(1, start=STOP * BATCH)
    loader = prepared(shuffled)[1]
    yield "start", [len(loader), epochs(loader, 2)]
    loader = prepared(options=LOADERS["workers"], use_stateful_dataloader=True)[1]
    loader.set_epoch(1)
    yield "named epoch", epochs(loader, 2)
    accelerator, loader = prepared(shuffled := windows().shuffled())
    yield "gathered", sum(len(accelerator.gather_for_metrics(batch["frame_start"])) for batch in loader)
    yield "state at the end", shuffled.state_dict()["epoch"]
    yield "state midway", [refusal(shuffled.state_dict) for _ in loader][STOP]

    ids = epireel.open(sys.argv[2]).catalog["id"].to_pylist()
    for dispatches in (True, False):
        loader = prepared(Rows(windows().shuffled()), dispatch_batches=dispatches)[1]
        run = [[[(ids[number], row) for number, row in batch.tolist()] for batch in loader] for _ in range(2)]
        assert len(run[0]) == len(loader)
        yield f"wrapped, {dispatches}", run
    halved = Rows(windows().shuffled(rank=distributed.get_rank(), world_size=2))
    yield "shared twice", refusal(lambda: list(prepared(halved, dispatch_batches=False)[1]))
    yield "text", refusal(lambda: list(prepared(windows().shuffled(world_size=1))[1]))
    dispatched = prepared(windows().shuffled(world_size=1), use_stateful_dataloader=True)[1]
    yield "dispatched state", refusal(lambda: list(dispatched))
    accelerator, loader = prepared()
    yield "skipping", warned(lambda: list(accelerator.skip_first_batches(loader, STOP)))
    accelerator = Accelerator(cpu=True)
    yield "map-style", epochs(accelerator.prepare(DataLoader(windows(), BATCH, shuffle=True)), 2)


def lightning(folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self, estimates):
            super().__init__()
            self.layer, self.run, self.estimates = torch.nn.Linear(1, 1), {}, estimates

        def training_step(self, batch):
            self.run.setdefault(self.current_epoch, []).append(places(batch))
            return self.layer(batch["frame_start"][:, None] / 1000).mean()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            assert not self.estimates or self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(loader, saves=None, resumes=None, estimates=False, validation=None, **options):
        callbacks = [
            ModelCheckpoint(folder / saves, name, auto_insert_metric_name=False, save_top_k=-1, **when)
            for name, when in ([("{step}", {"every_n_train_steps": 1}), ("end {epoch}", {})] if saves else [])
        ]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options = {"max_epochs": EPOCHS, "callbacks": callbacks, "enable_checkpointing": bool(saves)} | options
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet, **options)
        trainer.fit(model := Model(estimates), loader, validation, ckpt_path=resumes and folder / f"{resumes}.ckpt")
        trainer.save_checkpoint(folder / "last.ckpt")
        return list(model.run.values())

    for name, options in LOADERS.items():
        for kind, loader_type in {name: DataLoader, f"{name}, stateful": StatefulDataLoader}.items():

            def loader(loader_type=loader_type, options=options):
                return loader_type(windows().shuffled(), BATCH, **options)

            yield kind, (run := fit(loader(), saves=kind))
            midway, batches = f"{kind}/{len(run[0]) + STOP}", len(run[0])
            yield f"{kind}, midway", fit(loader(), resumes=midway)
            yield f"{kind}, last batch", fit(loader(), resumes=f"{kind}/{2 * batches}")
            yield f"{kind}, end", fit(loader(), resumes=f"{kind}/end 1")
            if name != "workers":
                continue
            steps = {"max_epochs": -1, "max_steps": EPOCHS * batches}
            yield f"{kind}, end, by steps", fit(loader(), resumes=f"{kind}/end 1", **steps)
            yield f"{kind}, midway, estimating", fit(loader(), resumes=midway, estimates=True)
            fit(loader(), max_steps=batches + STOP)
            yield f"{kind}, midway, stopped", fit(loader(), resumes="last", **steps)

    def loader(**options):
        return DataLoader(windows().shuffled(), BATCH, **options)

    yield "reloading", fit(loader(**LOADERS["persistent workers"]), reload_dataloaders_every_n_epochs=1)
    validating = {"validation": loader(), "val_check_interval": STOP}
    yield "validating", fit(loader(), saves="validating", **validating)
    yield "validating, midway", fit(loader(), resumes="validating/end 1", **validating)
    (started := loader()).dataset.set_epoch(1, start=STOP * BATCH)
    yield "start", fit(started, max_epochs=2)
    (first, _) = fit(whole_batches(), saves="batched", max_epochs=2)
    yield "batched", [first, *fit(whole_batches(), resumes=f"batched/{len(first) + STOP}")]
    limited = {"limit_train_batches": 6, "accumulate_grad_batches": 2}
    fit(loader(), saves="limited", **limited)
    yield "limited", fit(loader(), resumes="limited/4", **limited)
    by_rank = windows().shuffled(rank=distributed.get_rank(), world_size=2)
    yield "short batches", warned(lambda: fit(DataLoader(by_rank, BATCH, **LOADERS["workers"]), max_steps=1))
    wrapped = DataLoader(Same(windows().shuffled()), BATCH)
    yield "wrapped", warned(lambda: fit(wrapped, resumes=f"no workers/{STOP}", max_epochs=1))
    yield "map-style", fit(DataLoader(windows(), BATCH, shuffle=True), max_epochs=2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.disable()  # collecting a loader waits five seconds for each of its persistent workers
    program, folder = globals()[sys.argv[1]], Path(sys.argv[3])
    runs = {}
    faulthandler.dump_traceback_later(MOST_STEP_S, exit=True)  # a rank that stalls says where, and ends
    for name, run in program(folder):
        runs[name] = run
        faulthandler.dump_traceback_later(MOST_STEP_S, exit=True)
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(runs))
    distributed.destroy_process_group()
