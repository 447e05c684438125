"""Random calls with faults, held against a twin store that has no faults, and against a plain list of states."""

import random
import warnings
from functools import partial

import numpy as np

import epireel
from support.edits import add
from support.history import seen

KINDS = ["add", "overwrite", "outcome", "mark", "span", "shift", "column", "check", "remove", "undo", "undo", "redo"]
KINDS += ["tag", "tag", "untag", "prune"]


def reward(scale, episode):
    return scale * np.arange(len(episode))


def quietly(call, place):
    """False if it is refused."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            call(place)
        except epireel.UsageError:
            return False
    return True


def draw_call(draw, step, kind, ids, tags):
    one, start = draw.choice(ids), draw.randrange(5)
    label = partial(epireel.label, episodes=draw.choice([one, "*"]))
    calls = {
        "add": partial(add, episode_id=f"lab/{step}", rows=12, seed=step, outcome="success"),
        "overwrite": partial(add, episode_id=one, rows=12, seed=step, overwrite=True),
        "outcome": partial(label, outcome=f"outcome {step}", fields={"step": step}),
        "mark": partial(label, bad=(start, start + 3), reason=f"reason {step}"),
        "span": partial(label, span=(start, start + 4), text=f"text {step}"),
        "shift": partial(epireel.shift, keys="front", frames=draw.choice([-1, 1]), progress=False, **label.keywords),
        "column": partial(epireel.add_column, name="reward", function=partial(reward, step), progress=False),
        "check": partial(epireel.check, mark=True, limits={"black": 5 + 10 * start}, workers=1, progress=False),
        "remove": partial(epireel.remove, episodes=one),
        "undo": partial(epireel.label, undo=True),
        "redo": partial(epireel.label, redo=True),
        "tag": partial(epireel.tag, name=f"tag-{step}"),
        "untag": partial(epireel.tag, name=draw.choice([*tags, "none"]), delete=True),
        "prune": epireel.prune,
    }

    def call(place):
        try:
            calls[kind](place)
        except epireel.ConvertError as error:
            if "has labels" not in str(error) and "You shifted" not in str(error):
                raise
            raise epireel.UsageError("an overwrite does not replace labelled episodes") from None

    return call, calls[kind], one


def run_model(place, twin, seed, steps, faults, after_each=lambda: None):
    """Each of `faults` takes the number of the change at which to strike and a call, and says whether it struck."""
    draw, tags, versions, done, undone, struck = random.Random(seed), {}, {}, [], [], 0
    for store in (place, twin):
        add(store, "lab/a", rows=12, seed=100), add(store, "lab/b", rows=12, seed=101)
    for step in range(1, steps + 1):
        before, kind = seen(twin), draw.choice(KINDS)
        kind = "add" if kind == "remove" and len(before) < 3 else kind
        call, given, one = draw_call(draw, step, kind, list(before), list(tags))
        is_done, opened = quietly(call, twin), epireel.open(place)
        after, point = seen(twin), draw.choice([draw.randint(1, 6), draw.randint(1, 25), draw.randint(1, 60)])
        if not is_done or draw.random() < 0.3:
            assert quietly(call, place) == is_done, (step, kind)
        elif draw.choice(faults)(point, partial(quietly, call, place)):
            struck += 1
            assert seen(place) in (
                (before, after) if kind in ("add", "overwrite", "remove", "column") else (before,)
            ), (
                step,
                kind,
            )
            quietly(call, place)
        assert seen(place) == after, (step, kind)

        if kind in ("undo", "redo"):
            source, target = (done, undone) if kind == "undo" else (undone, done)
            if is_done:
                assert source.pop() == after, (step, kind)
                target.append(before)
            else:
                assert not source or "prune" in versions, (step, kind)
        elif kind in ("add", "remove"):
            done, undone = [], []
        elif after != before:
            done, undone = [*done, before], []
        if kind == "prune":
            versions = {"prune": None}
        elif kind == "remove":
            for state in (*tags.values(), *filter(None, versions.values())):
                state.pop(one, None)
        else:
            assert seen(opened) == before, (step, kind)
        if kind == "tag":
            tags[given.keywords["name"]] = dict(after)
        elif kind == "untag":
            tags.pop(given.keywords["name"], None)
        versions[epireel.open(place).version] = dict(after)
        assert list(epireel.tags(place)) == list(tags)
        for at, state in [*tags.items(), draw.choice([each for each in versions.items() if each[1]])]:
            assert seen(place, at) == state, (step, kind, at)
        after_each()
    return struck
