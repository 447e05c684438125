"""Whether a block shuffle hurts: one small policy, trained on the real dataset in each order."""

import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import epireel
from epireel.readers.training import block_shuffle
from epireel.schema.spans import Array

from . import subjects
from .measure import Bench

_SIZE = (36, 48)
_AHEAD = [8, 16, 24, 32]
_BATCH, _STEPS, _STEPS_A_LOOK, _SEEDS = 64, 2000, 100, 5
_ONE_OF_THREE_CAMERAS = (2 << 30) // 3
_LARGE_ROWS = 1_000_000
_Order = Callable[[int], Iterator[int]]


def learning(bench: Bench) -> None:
    real = subjects.real(bench)
    train, validation = epireel.open(real.store()).split(0.15, seed=0)
    camera = next(name for name, key in train[0].metadata["keys"].items() if key["kind"] == "rgb")

    def decode(folder: Path) -> None:
        for name, part in (("train", train), ("validation", validation)):
            np.savez(folder / name, **_examples(part, camera))

    folder = bench.footage.made(f"{real.folder}-examples", decode)
    examples, held_out = (dict(np.load(folder / f"{name}.npz")) for name in ("train", "validation"))
    count = len(examples["state"])
    bench.tell("rows to train on", count, f"{len(train)} episodes, and {len(validation)} held out")
    blocks = partial(_block_shuffle, train, camera)
    orders: dict[str, _Order] = {
        "uniform": lambda seed: _epochs(lambda epoch: np.random.default_rng([seed, epoch]).permutation(count)),
        "shuffled(), default": partial(blocks, _ONE_OF_THREE_CAMERAS),
        "shuffled(), a quarter": partial(blocks, _ONE_OF_THREE_CAMERAS // 4),
        "shuffled(), to scale": partial(blocks, _ONE_OF_THREE_CAMERAS * count // _LARGE_ROWS),
        "file order": lambda seed: _epochs(lambda epoch: range(count)),
    }
    curves = {}
    for name, order in orders.items():
        curves[name] = [_train(examples, held_out, order(seed), seed) for seed in range(_SEEDS)]
        last = np.array(curves[name])[:, -1]
        batches = np.fromiter(order(0), int, 200 * _BATCH).reshape(-1, _BATCH)
        episodes = np.mean([len(set(batch)) for batch in examples["episode"][batches]])
        detail = f"{last.min():.3f} to {last.max():.3f}, sd {last.std(ddof=1):.3f}; {episodes:.1f} episodes a batch"
        bench.tell(f"validation loss, {name}", last.mean(), detail)
    (bench.footage.root / "learning.json").write_text(json.dumps(curves))
    _draw(curves, bench.footage.root / "learning.png")


def _examples(store: epireel.Store, camera: str) -> dict[str, Array]:
    """The target is the coming actions less the present one, which the state does not give away."""
    windows = store.windows(1, keys=[camera, "state", "action"], offsets={"action": [0, *_AHEAD]}, size=_SIZE)
    rows = [(s[camera][0], s["state"][0], (s["action"][1:] - s["action"][0]).ravel(), s["episode"]) for s in windows]
    return dict(zip(("picture", "state", "target", "episode"), map(np.array, zip(*rows, strict=True)), strict=True))


def _epochs(order_of: Callable[[int], Any]) -> Iterator[int]:
    return itertools.chain.from_iterable(map(order_of, itertools.count()))


def _block_shuffle(store: epireel.Store, camera: str, memory: int, seed: int) -> Iterator[int]:
    """The very order of shuffled() on full-size pictures. It reads windows without them, to spare the decoding."""
    shuffled = store.windows(1, keys=[camera, "state", "action"]).shuffled(seed, memory=memory)
    bare, mixing = store.windows(1, keys=["frame_index"]), block_shuffle.Mixing
    numbers = {(sample["episode"], sample["frame_start"]): number for number, sample in enumerate(bare)}

    def order_of(epoch: int) -> list[int]:
        shuffled.set_epoch(epoch)
        with mock.patch.object(block_shuffle, "Mixing", lambda _, *rest: mixing(bare, *rest)):
            return [numbers[sample["episode"], sample["frame_start"]] for sample in shuffled]

    return _epochs(order_of)


def _train(examples: dict[str, Array], held_out: dict[str, Array], order: Iterator[int], seed: int) -> list[float]:
    """Validation losses. Batch normalisation is there on purpose: no layer suffers more from a batch of like rows."""
    import torch
    from torch import nn

    def tensors(part: dict[str, Array], every: int) -> list[Any]:
        vectors = [
            (part[name][::every] - examples[name].mean(0)) / examples[name].std(0).clip(1e-3)
            for name in ("state", "target")
        ]
        return [torch.from_numpy(values) for values in (part["picture"][::every], *vectors)]

    def loss_of(picture: Any, state: Any, target: Any) -> Any:
        seen = eyes(picture.permute(0, 3, 1, 2) / 255 - 0.5)
        return nn.functional.l1_loss(head(torch.cat([seen, state], 1)), target)

    torch.manual_seed(seed)
    torch.set_num_threads(1)
    train, validation = tensors(examples, 1), tensors(held_out, 4)
    layers = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in itertools.pairwise((3, 16, 32, 32))]
    eyes = nn.Sequential(*itertools.chain(*layers), nn.Flatten(), nn.LazyLinear(64), nn.ReLU())
    head = nn.Sequential(
        nn.LazyLinear(256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, train[2].shape[1])
    )
    model, losses = nn.ModuleList([eyes, head]).eval(), []
    loss_of(*(values[:2] for values in train))  # sizes the lazy layers
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, _STEPS, pct_start=0.05)
    for step in range(1, _STEPS + 1):
        model.train()
        batch = torch.tensor(list(itertools.islice(order, _BATCH)))
        optimiser.zero_grad()
        loss_of(*(values[batch] for values in train)).backward()
        optimiser.step()
        schedule.step()
        if step % _STEPS_A_LOOK == 0:
            model.eval()
            with torch.no_grad():
                losses.append(float(loss_of(*validation)))
    return losses


def _draw(curves: dict[str, list[list[float]]], out: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes, steps = figure.subplots(), np.arange(_STEPS_A_LOOK, _STEPS + 1, _STEPS_A_LOOK)
    for name, losses in curves.items():
        axes.plot(steps, np.mean(losses, 0), label=name)
        axes.fill_between(steps, np.min(losses, 0), np.max(losses, 0), alpha=0.2)
    axes.set(xlabel=f"steps of {_BATCH} rows", ylabel=f"validation loss: mean and range of {_SEEDS} seeds")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, dpi=110)
