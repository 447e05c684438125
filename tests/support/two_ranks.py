"""What each of two ranks runs: `python two_ranks.py FRAMEWORK STORE FOLDER`. It writes down what its loops got.

The programs are those of users. A run is a list of epochs, and an epoch a list of batches of [episode, first row].
"""

import faulthandler
import gc
import json
import os
import shutil
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.utils.data import DataLoader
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


def loader(**options):
    return windows().loader(BATCH, **options)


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


def of_rank_0(value):
    distributed.broadcast_object_list(values := [value])
    return values[0]


def start_group(folder):
    distributed.init_process_group("gloo", (folder / "group").as_uri(), rank=int(os.environ["RANK"]), world_size=2)


def ddp(folder):
    early = loader()
    yield from shuffled_under_ddp(folder)
    if distributed.get_rank():
        next(iter(early))
    yield "plain", epochs(early)
    epochs(own := loader(), 1)
    states = [own.state_dict() for _ in own]
    for when, state in {"midway": states[STOP - 1], "end": states[-1]}.items():
        (own := loader()).load_state_dict(state := of_rank_0(state))
        yield when, epochs(own, EPOCHS - state["epoch"])
        (own := loader()).load_state_dict(state)
        yield f"{when}, named", [own.sampler.set_epoch(n) or epochs(own, 1)[0] for n in range(state["epoch"], EPOCHS)]
    yield "one group", epochs(loader(rank=0, world_size=1), 1)

    if not distributed.get_rank():
        epireel.label(shutil.copytree(sys.argv[2], folder / "edited"), outcome="failure")
        before = windows_of(epireel.open(folder / "edited"))
        len(before.loader(BATCH))
        epireel.label(folder / "edited", bad=(0, 9), reason="blur")
    distributed.barrier()
    own = windows_of(epireel.open(folder / "edited")) if distributed.get_rank() else before
    copy = (
        windows_of(epireel.open(shutil.copytree(folder / "edited", folder / "copy"))) if distributed.get_rank() else own
    )
    yield "edited", [refusal(lambda: own.loader(BATCH)), refusal(own.shuffled), refusal(copy.shuffled)]


def shuffled_under_ddp(folder):
    early = windows().shuffled(batch_size=BATCH)
    start_group(folder)
    yield "spawned", epochs(DataLoader(early, BATCH, num_workers=1, multiprocessing_context="spawn"), 1)
    for name, options in LOADERS.items():
        yield name, epochs(DataLoader(windows().shuffled(batch_size=BATCH), BATCH, **options))
        own, states = StatefulDataLoader(windows().shuffled(batch_size=BATCH), BATCH, **options), {}
        epochs(own, 1)
        for number, _ in enumerate(own, 1):
            states[number] = own.state_dict()
        for when, state in {"midway": states[STOP], "last batch": states[number], "end": own.state_dict()}.items():
            own = StatefulDataLoader(windows().shuffled(batch_size=BATCH), BATCH, **options)
            own.load_state_dict(of_rank_0(state))
            yield f"{name}, {when}", epochs(own, 1 if when == "end" else 2)
    epochs(own := DataLoader(shuffled := windows().shuffled(), BATCH), 1)
    state = [shuffled.state_dict() for _ in own][STOP - 1]
    (shuffled := windows().shuffled()).load_state_dict(of_rank_0(state))
    yield "own state", epochs(DataLoader(shuffled, BATCH), 2)
    first = epochs(own := whole_batches(StatefulDataLoader), 1)
    state = [own.state_dict() for _ in own][STOP - 1]
    (own := whole_batches(StatefulDataLoader)).load_state_dict(of_rank_0(state))
    yield "batched", first + epochs(own, 2)
    for name in ("no workers", "workers"):
        yield f"{name}, one looks", after_a_look([1], LOADERS[name])
        yield f"{name}, both look", after_a_look([0, 1], LOADERS[name])
    yield "all", len(list(windows().shuffled(world_size=1)))
    yield "rank given", len(list(windows().shuffled(rank=0)))
    yield "size given", epochs(DataLoader(windows().shuffled(world_size=2), BATCH), 1)
    yield "too few", refusal(lambda: len(epireel.open(sys.argv[2])[:1].windows(290).shuffled()))


def after_a_look(ranks, options):
    shuffled = epireel.open(sys.argv[2]).windows(2, step=4, keys=["frame_index"]).shuffled(batch_size=BATCH)
    own = DataLoader(shuffled, BATCH, **options)
    with warnings.catch_warnings(record=True, action="always") as said:
        if distributed.get_rank() in ranks:
            next(iter(own))
        for _ in range(2):
            epochs(own, 1)
            distributed.barrier()
    return next((str(each.message) for each in said if "shuffled()" in str(each.message)), None)


def accelerate(folder):
    from accelerate import Accelerator, DataLoaderConfiguration

    start_group(folder)

    def prepared(is_stateful=False):
        accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=is_stateful)
        )
        return accelerator, accelerator.prepare(loader())

    accelerator, own = prepared()
    optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), 1)
    own = loader()
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * len(own.dataset))
    model, optimizer, own, schedule = accelerator.prepare(model, optimizer, own, schedule)
    if accelerator.process_index:
        next(iter(own))
    run, rates = [[] for _ in range(EPOCHS)], []
    for epoch in range(EPOCHS):
        for batch in own:
            run[epoch].append(places(batch))
            rates.append(schedule.get_last_lr()[0])
            accelerator.backward(model(batch["frame_start"][:, None] / 1000).mean())
            optimizer.step(), schedule.step(), optimizer.zero_grad()
    yield "plain", run
    yield "rates", [*rates, schedule.get_last_lr()[0]]
    yield "gathered", sum(len(accelerator.gather_for_metrics(batch["frame_start"])) for batch in own)

    accelerator, own = prepared()
    own.set_epoch(1)
    run = epochs(accelerator.skip_first_batches(own, STOP), 1)
    own.set_epoch(2)
    yield "midway, named", run + epochs(own, 1)
    accelerator, own = prepared(is_stateful=True)
    epochs(own, 1)
    for number, _ in enumerate(own, 1):
        if number == STOP:
            accelerator.save_state(folder / "midway")
    accelerator.save_state(folder / "end")
    for when in ("midway", "end"):
        accelerator, own = prepared(is_stateful=True)
        accelerator.wait_for_everyone()
        accelerator.load_state(folder / when)
        yield when, epochs(own, 2 if when == "midway" else 1)
    yield "shuffled", refusal(lambda: len(accelerator.prepare(DataLoader(windows().shuffled(), BATCH))))
    yield "first epoch", epochs(accelerator.skip_first_batches(prepared()[1], STOP), 1)
    yield "for one rank", refusal(lambda: epochs(accelerator.prepare(loader(world_size=1)), 1))
    yield "place given", epochs(accelerator.prepare(loader(rank=accelerator.process_index, world_size=2)), 1)
    yield "map-style", epochs(Accelerator(cpu=True).prepare(DataLoader(windows(), BATCH, shuffle=True)), 2)
    yield from tensor_parallel()
    yield from trainer_of_transformers(folder)


def tensor_parallel():
    from accelerate.data_loader import prepare_data_loader
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    yield "one group", epochs(prepare_data_loader(loader(), torch_device_mesh=mesh), 1)


def trainer_of_transformers(folder):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, **batch):
            run.append(places(batch))
            return {"loss": super().forward(batch["frame_start"][:, None] / 1000).mean()}

    class OwnTrainer(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(self.train_dataset.loader(self.args.per_device_train_batch_size))

    steps = len(loader()) + STOP
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "ddp_backend": "gloo"}
    options = {"per_device_train_batch_size": BATCH, "num_train_epochs": EPOCHS, "save_steps": steps}
    for name, checkpoint in {"transformers": None, "transformers, midway": f"{folder}/hf/checkpoint-{steps}"}.items():
        run = []
        OwnTrainer(Model(1, 1), TrainingArguments(folder / "hf", **quiet, **options), train_dataset=windows()).train(
            checkpoint
        )
        yield name, run


def lightning(folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Model(lightning.LightningModule):
        def __init__(self, estimates):
            super().__init__()
            self.layer, self.run, self.estimates = torch.nn.Linear(1, 1), {}, estimates

        def configure_model(self):
            pass

        def training_step(self, batch):
            batch = batch.get("second", batch)
            self.run.setdefault(self.current_epoch, []).append(places(batch))
            return self.layer(batch["frame_start"][:, None] / 1000).mean()

        def validation_step(self, batch):
            pass

        def predict_step(self, batch):
            return places(batch)

        def configure_optimizers(self):
            assert not self.estimates or self.trainer.estimated_stepping_batches == EPOCHS * batches
            return torch.optim.SGD(self.parameters(), 0.1)

    def trainer_with(strategy="ddp", **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **quiet, **options)

    def fit(own, saves=None, resumes=None, estimates=False, validation=None, **options):
        callbacks = [
            ModelCheckpoint(folder / saves, name, auto_insert_metric_name=False, save_top_k=-1, **when)
            for name, when in ([("{step}", {"every_n_train_steps": 1}), ("end {epoch}", {})] if saves else [])
        ]
        trainer = trainer_with(
            **{"max_epochs": EPOCHS, "callbacks": callbacks, "enable_checkpointing": bool(saves)} | options
        )
        trainer.fit(model := Model(estimates), own, validation, ckpt_path=resumes and folder / f"{resumes}.ckpt")
        trainer.save_checkpoint(folder / "last.ckpt")
        return list(model.run.values())

    yield "plain", (run := fit(loader(), saves="plain"))
    batches = len(run[0])
    midway, steps = f"plain/{batches + STOP}", {"max_epochs": -1, "max_steps": EPOCHS * batches}
    yield "midway", fit(loader(), resumes=midway)
    yield "midway, estimating", fit(loader(), resumes=midway, estimates=True)
    yield "end", fit(loader(), resumes="plain/end 1")
    yield "end, last batch", fit(loader(), resumes=f"plain/{2 * batches}")
    yield "end, estimating", fit(loader(), resumes=f"plain/{2 * batches}", estimates=True)
    yield "end, by steps", fit(loader(), resumes="plain/end 0", **steps)
    fit(loader(), max_steps=batches + STOP)
    yield "midway, stopped", fit(loader(), resumes="last", **steps)
    yield "several", fit({"first": loader(seed=1), "second": loader()})
    yield "shuffled", fit({"first": whole_batches(), "second": whole_batches()})
    yield "shuffled, resumed", refusal(lambda: fit(whole_batches(), resumes="plain/end 1"))
    yield "reloading", fit(loader(), reload_dataloaders_every_n_epochs=1)
    yield "validating", fit(loader(), validation=loader(), val_check_interval=STOP)
    limited = {"limit_train_batches": 6, "accumulate_grad_batches": 2}
    fit(loader(), saves="limited", **limited)
    yield "limited", fit(loader(), resumes="limited/4", **limited)
    yield "predicted", [trainer_with().predict(Model(False), loader())]
    yield "map-style", fit(DataLoader(windows(), BATCH, shuffle=True), max_epochs=2)

    def in_one_group(own):
        trainer = trainer_with(ModelParallelStrategy(1, 2), max_epochs=1, enable_checkpointing=False)
        trainer.fit(model := Model(False), own)
        return list(model.run.values())

    yield "one group, shared", [refusal(lambda own=own: in_one_group(own)) for own in (loader(), whole_batches())]
    yield "one group", in_one_group(loader(rank=0, world_size=1))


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
