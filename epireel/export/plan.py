"""What goes into the dataset, and what is left behind."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ..common.text import counted
from ..readers.filters import has_key
from ..readers.store import Selection
from ..schema.errors import UsageError
from .agreement import common_rate, rate_text, require_one_space
from .features import Features, Form
from .kept_features import kept_features
from .new_features import new_features
from .origin import Origin, origin_of, original_numbers
from .rows import Segments, choose_rows
from .times import times_of


@dataclass
class Plan:
    fps: float
    robot: str | None
    origin: Origin | None
    features: Features
    segments: Segments
    notices: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def make_plan(store: Selection) -> Plan:
    if not len(store):
        raise UsageError("The selection has no episodes to export.")
    require_one_space(store.catalog, "state_space")
    require_one_space(store.catalog, "action_space")
    origin, robots = origin_of(store), set(store.catalog["embodiment"].to_pylist())
    fps, rows = origin.fps if origin else common_rate(store.catalog), choose_rows(store)
    features = kept_features(store, rows.segments, fps) if origin else new_features(store, rows.segments)
    plan = Plan(fps, robots.pop() if len(robots) == 1 else None, origin, features, rows.segments)
    plan.left_out = rows.left_out + [f"{reason}: {', '.join(names)}" for reason, names in features.skipped.items()]
    plan.left_out += _signals_left(plan, store)
    plan.left_out += origin.left_out + _left_of_import(plan, store) if origin else _left_of_recordings(plan, store)
    plan.notices = _notices(plan, store, rows.with_placeholders)
    return plan


def _signals_left(plan: Plan, store: Selection) -> list[str]:
    signals = {name for number in plan.segments for name in store.episode(number).record.signals}
    signals -= {each.originals for each in plan.features.cameras.values() if each.form is Form.ORIGINAL_IMAGES}
    return [f"signals: {', '.join(sorted(signals))}"] if signals else []


def _left_of_recordings(plan: Plan, store: Selection) -> list[str]:
    rates = store.catalog["fps"].take(list(plan.segments)).to_pylist()
    has_calibration = any(store.episode(number).record.calibration for number in plan.segments)
    return [
        f"the real timestamps: rows at {rate_text(rates)} fps are spaced evenly at {plan.fps} fps",
        "the masks and their reasons, and each row's source frame numbers",
        f"the source's metadata{' and calibration' if has_calibration else ''}, and the converter's decisions",
    ]


def _left_of_import(plan: Plan, store: Selection) -> list[str]:
    episodes = frames = retimed = 0
    renumbered = set[str]()
    for number, runs in plan.segments.items():
        data = store.episode(number)
        own = {key: original_numbers(data, key) for key in ("episode_index", "index")}
        for start, stop in runs:
            retimed += times_of(data, start, stop, plan.fps, plan.features).replace_originals
            for key, new in (("episode_index", episodes), ("index", frames + np.arange(stop - start))):
                renumbered |= {key} if (old := own[key]) is not None and (old[start:stop] != new).any() else set()
            episodes, frames = episodes + 1, frames + stop - start
    left_out = [f"the original {' and '.join(sorted(renumbered))}, as LeRobot counts from 0 without a gap"]
    left_out *= bool(renumbered)
    if retimed:
        left_out.append(
            f"the timestamps of {counted(retimed, 'episode')}, by which LeRobot would find no frame: "
            f"rows are spaced evenly at {plan.fps} fps"
        )
    return [*left_out, "the original's splits", "the masks and their reasons, and the converter's decisions"]


def _notices(plan: Plan, store: Selection, with_placeholders: int) -> list[str]:
    notices, exported = [], store.catalog.take(list(plan.segments))
    for name, key in (("state", "observation.state"), ("action", "action")):
        if not plan.origin and not has_key(store.episode(0).keys, name):
            notices.append(f"These recordings have no {name}s, so the dataset has no `{key}`.")
    if with_placeholders:
        notices.append(
            f"In {counted(with_placeholders, 'row')}, part of the state is a placeholder for an untracked sensor or an "
            "absent arm or gripper. `state_valid` says which part, and LeRobot's policies do not look at it."
        )
    outcomes = Counter(outcome or "none" for outcome in exported["outcome"].to_pylist())
    if len(outcomes) > 1:
        mix = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
        notices.append(f"Outcomes are mixed ({mix}), and LeRobot trains on all alike. Select with --where.")
    if store.part is None and (with_test_rows := sum(map(bool, exported["held_out"].to_pylist()))):
        notices.append(
            f"Rows that the source holds out for testing, in {counted(with_test_rows, 'episode')}, are exported too."
        )
    return notices
