"""What goes into the dataset, and what is left behind."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from epireel.common.text import counted
from epireel.export.columns import Clock, times_of
from epireel.export.feature_sources import add_derived, add_subtasks, kept_features, new_features
from epireel.export.features import HAS_AUDIO, TIMESTAMP, Features, Form, sixteen_bit_kind
from epireel.export.origin import Origin, common_rate, origin_of, original_numbers, rate_text, require_one_space
from epireel.export.rows import Segments, Split, choose_rows
from epireel.readers.filters import has_key
from epireel.readers.store import Store
from epireel.readers.training.pooling import require_poolable
from epireel.schema.errors import UsageError

_FINE_TIMES_S = 1024
"""From here on, float32 seconds are coarser than the 0.1 ms that the loader of version 2.1 allows."""


@dataclass
class Plan:
    clock: Clock
    robot: str | None
    origin: Origin | None
    features: Features
    segments: Segments
    value_names: dict[str, list[str]]
    """Of the state and the action."""
    split: Split
    notices: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @property
    def fps(self) -> float:
        return self.clock.fps


def make_plan(store: Store, is_version_2: bool, split: Split) -> Plan:
    if not len(store):
        raise UsageError("The selection has no episodes to export.")
    require_one_space(store.catalog, "state_space")
    require_one_space(store.catalog, "action_space")
    for name in ("state", "action"):
        require_poolable(store, name)
    origin, robots = origin_of(store), set(store.catalog["embodiment"].to_pylist())
    fps, rows = origin.fps if origin else common_rate(store.catalog), choose_rows(store)
    features = kept_features(store, rows.segments) if origin else new_features(store, rows.segments)
    for key in [key for key, camera in features.cameras.items() if camera.key.is_16_bit and is_version_2]:
        features.skip(f"{sixteen_bit_kind(features.cameras.pop(key).key)}, which version 2.1 does not have", key)
    of_edits = add_subtasks(features, store, rows.segments, is_version_2) + add_derived(features, store, rows.segments)
    clock = Clock(fps, features.counters[TIMESTAMP]["dtype"], features.has_video or is_version_2)
    first = store.episode(next(iter(rows.segments))).record
    names = {"state": first.state.names, "action": first.action.names}
    plan = Plan(clock, robots.pop() if len(robots) == 1 else None, origin, features, rows.segments, names, split)
    plan.left_out = rows.left_out + [f"{reason}: {', '.join(names)}" for reason, names in features.skipped.items()]
    plan.left_out += _signals_left(plan, store)
    plan.left_out += origin.left_out + _left_of_import(plan, store) if origin else _left_of_recordings(plan, store)
    plan.notices = _notices(plan, store, rows.with_placeholders) + of_edits
    if is_version_2 and any(b - a > _FINE_TIMES_S * fps for runs in rows.segments.values() for a, b in runs):
        plan.notices.append(
            f"An episode lasts over {_FINE_TIMES_S} s, where float32 times are too coarse for LeRobot's check. Load "
            "the dataset with tolerance_s=0.001."
        )
    return plan


def _signals_left(plan: Plan, store: Store) -> list[str]:
    signals = {name for number in plan.segments for name in store.episode(number).record.signals}
    signals -= {each.originals for each in plan.features.cameras.values() if each.form is Form.ORIGINAL_IMAGES}
    return [f"signals: {', '.join(sorted(signals))}"] if signals else []


def _left_of_recordings(plan: Plan, store: Store) -> list[str]:
    rates = store.catalog["fps"].take(list(plan.segments)).to_pylist()
    has_calibration = any(store.episode(number).record.calibration for number in plan.segments)
    return [
        f"the real timestamps: rows at {rate_text(rates)} fps are spaced evenly at {plan.fps} fps",
        "the masks and their reasons, and each row's source frame numbers",
        f"the source's metadata{' and calibration' if has_calibration else ''}, and the converter's decisions",
    ]


def _left_of_import(plan: Plan, store: Store) -> list[str]:
    episodes = frames = retimed = 0
    renumbered = set[str]()
    for number, runs in plan.segments.items():
        data = store.episode(number)
        own = {key: original_numbers(data, key) for key in ("episode_index", "index")}
        for start, stop in runs:
            retimed += times_of(data, start, stop, plan.clock).replace_originals
            for key, new in (("episode_index", episodes), ("index", frames + np.arange(stop - start))):
                renumbered |= {key} if (old := own[key]) is not None and (old[start:stop] != new).any() else set()
            episodes, frames = episodes + 1, frames + stop - start
    left_out = []
    if renumbered:
        left_out.append(f"the original {' and '.join(sorted(renumbered))}, as LeRobot counts from 0 without a gap")
    if retimed:
        left_out.append(
            f"the timestamps of {counted(retimed, 'episode')}, which do not give each row's frame: rows at "
            f"{rate_text(store.catalog['fps'].take(list(plan.segments)).to_pylist())} fps are spaced evenly from 0 at "
            f"{plan.fps} fps"
        )
    cameras = plan.features.cameras.items()
    if with_sound := [key for key, camera in cameras if any(map(camera.details.get, HAS_AUDIO))]:
        left_out.append(f"the sound of {', '.join(with_sound)}, which the store does not keep")
    return [*left_out, "the original's splits", "the masks and their reasons, and the converter's decisions"]


def _notices(plan: Plan, store: Store, with_placeholders: int) -> list[str]:
    notices, exported = [], store.catalog.take(list(plan.segments))
    for name, key in (("state", "observation.state"), ("action", "action")):
        if not plan.origin and not has_key(store.episode(0).key_info, name):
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
    if plan.split == "all" and (with_test_rows := sum(map(bool, exported["held_out"].to_pylist()))):
        notices.append(
            f"Rows that the source holds out for testing, in {counted(with_test_rows, 'episode')}, are exported too."
        )
    return notices
