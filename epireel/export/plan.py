"""What goes into the dataset, and what is left out.

A LeRobot dataset has one rate, one state space and one action space. A selection that mixes them is refused, with the
`--where` flags that select each part. Episodes with and without actions count as two action spaces.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.common.text import as_lines, counted
from epireel.export.cameras import Form
from epireel.export.features import VECTOR_KEYS, Features, choose_features
from epireel.export.rows import (
    TIMESTAMP,
    Clock,
    Runs,
    choose_rows,
    is_imported,
    original_numbers,
    times_of,
)
from epireel.export.tasks import ANNOTATION, MOST_TASKS
from epireel.readers.filters import has_key
from epireel.readers.store import Store
from epireel.readers.training.pooling import require_poolable
from epireel.readers.training.splits import Split, side_of
from epireel.schema import limits
from epireel.schema.errors import UsageError
from epireel.schema.migrations.records import same_space

_RATE_SPREAD = 1.06
"""The fastest episode may be this much faster than the slowest."""
_IMPORTED_RATE_SPREAD = 1.25
"""The same for imported episodes, whose recorder may have lagged in some of them."""
_USUAL_RATES = (10, 15, 20, 25, 30, 50, 60, 90, 120)
_NEAR_NOMINAL_RATE, _NEAR_WHOLE_RATE = 0.03, 0.01
_LOWEST_RATE = 0.1
_OTHER_UNIT = 10
"""Timestamps whose rate differs from the declared one by this factor are not seconds."""
_FLOAT32_LIMIT_S = 1024
"""From here on, float32 seconds are coarser than the 0.1 ms that the loader of version 2.1 allows."""
_KEPT_EPISODE_FIELDS = ("episode_index", "tasks", "length")


@dataclass(frozen=True)
class Origin:
    """What the datasets of imported episodes have in common."""

    fps: float
    info: dict[str, Any]
    """The members of meta/info.json that all episodes agree on."""
    modality: dict[str, Any] | None
    tasks: dict[int, str]
    """Empty if the original indices cannot be kept."""
    left_out: list[str]


@dataclass
class Plan:
    store: Store
    """The selected episodes that are on the chosen side of the split, and are not excluded."""
    excluded: list[str]
    split: Split
    runs: Runs
    clock: Clock
    features: Features
    origin: Origin | None
    """None unless the episodes were imported."""
    notices: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @property
    def fps(self) -> float:
        return self.clock.fps


def make_plan(selection: Store, split: Split, is_version_2: bool) -> Plan:
    side = side_of(selection, split)
    is_excluded = side.catalog["excluded"].to_numpy()
    store, excluded = side.where(~is_excluded), side.where(is_excluded).catalog["id"].to_pylist()
    if excluded and not len(store):
        raise UsageError("Every episode of the selection is excluded. Include some with `epireel label --include`.")
    if not len(store):
        raise UsageError("The selection has no episodes to export.")
    for name in VECTOR_KEYS:
        _require_one_space(store.catalog, f"{name}_space")
    for name in VECTOR_KEYS:
        require_poolable(store, name)
    _require_one(store, [is_imported(episode) for episode in store], "set of keys (imported from LeRobot, or not)")
    if is_imported(store.episode(0)):
        own_keys = [tuple(map(episode.record.original_keys.get, VECTOR_KEYS)) for episode in store]
        _require_one(store, own_keys, "key for its state and one for its action")
    origin = _origin_of(store) if is_imported(store.episode(0)) else None
    fps = origin.fps if origin else _recorded_rate(store)
    rows = choose_rows(store)
    features = choose_features(store, rows.runs, is_version_2)
    clock = Clock(fps, features.computed[TIMESTAMP]["dtype"], must_be_even=bool(features.videos) or is_version_2)
    plan = Plan(store, excluded, split, rows.runs, clock, features, origin)
    plan.left_out = _episodes_left_out(plan, len(selection) - len(side)) + rows.left_out + _keys_left_out(plan)
    plan.left_out += origin.left_out + _left_out_of_imports(plan) if origin else _left_out_of_recordings(plan)
    plan.notices = _notices(plan, rows.with_placeholders) + features.notices
    if is_version_2 and any(b - a > _FLOAT32_LIMIT_S * fps for pairs in plan.runs.values() for a, b in pairs):
        plan.notices.append(
            f"An episode is longer than {_FLOAT32_LIMIT_S} s, so its float32 times are too coarse for LeRobot's check. "
            "Load the dataset with tolerance_s=0.001."
        )
    return plan


def _origin_of(store: Store) -> Origin:
    first = store.episode(0).record.source_metadata
    info, modality = dict(first.get("info", {})), first.get("modality")
    rates, tasks, left_out = list[float](), dict[int, str](), set[str]()
    tasks_agree, has_annotations = True, False
    for record in (episode.record for episode in store):
        metadata = record.source_metadata
        rates.append(float(metadata.get("info", {}).get("fps", record.fps)))
        info = {name: value for name, value in info.items() if metadata.get("info", {}).get(name) == value}
        if metadata.get("modality") != modality:
            modality = None
            left_out.add("meta/modality.json, which differs between the datasets")
        for index, text in metadata.get("tasks", {}).items():
            tasks_agree &= tasks.setdefault(int(index), text) == text and int(index) < MOST_TASKS
        has_annotations |= any(key.startswith(ANNOTATION) for key in record.features)
        if extras := [name for name in metadata.get("episode", {}) if name not in _KEPT_EPISODE_FIELDS]:
            left_out.add(f"these fields of the original list of episodes: {', '.join(extras)}")
    _require_one(store, rates, "rate")
    if not tasks_agree:
        if has_annotations:  # they point into the table of tasks
            _require_one(store, store.catalog["source_folder"].to_pylist(), "table of tasks for its annotations")
        left_out.add("the original task indices, which do not fit in one table")
    fps = _imported_rate(store, int(rates[0]) if rates[0].is_integer() else rates[0])
    return Origin(fps, info, modality, tasks if tasks_agree else {}, sorted(left_out))


def _recorded_rate(store: Store) -> float:
    _require_near(rates := store.catalog["fps"].to_pylist(), _RATE_SPREAD)
    if len(set(rates)) == 1 and any("fps" in step["rule"] for step in store.episode(0).record.mapping_steps):
        return int(rates[0]) if rates[0].is_integer() else float(rates[0])  # the rows lie on exactly this grid
    return _rounded_rate(median(rates), _USUAL_RATES)


def _imported_rate(store: Store, declared: float) -> float:
    """The declared rate, unless the rows' timestamps show another."""
    by_dataset = defaultdict[str, list[float]](list)
    for row in store.catalog.select(["source_folder", "fps"]).to_pylist():
        if 1 / _OTHER_UNIT < row["fps"] / declared < _OTHER_UNIT:
            by_dataset[row["source_folder"]].append(row["fps"])
    if not by_dataset:
        return declared
    medians = [median(rates) for rates in by_dataset.values()]
    if max(medians) > _RATE_SPREAD * min(medians):
        counts = Counter(store.catalog["source_folder"].to_pylist())
        choices = [(counts[name], _at(rates), _where("source_folder", name)) for name, rates in by_dataset.items()]
        raise _mixed_error("rate", choices)
    _require_near(rates := [rate for each in by_dataset.values() for rate in each], _IMPORTED_RATE_SPREAD)
    return _rounded_rate(median(rates), (declared, *_USUAL_RATES))


def _rounded_rate(rate: float, nominal: Sequence[float]) -> float:
    """The first nominal rate that is near, else a whole number that is near, else three digits, such as 18.5."""
    if not _LOWEST_RATE <= rate <= limits.HIGHEST_FPS:
        raise UsageError(f"A video cannot have {rate:.3g} fps. If the timestamps are wrong, run `convert --repair`.")
    if near := [each for each in nominal if abs(rate / each - 1) < _NEAR_NOMINAL_RATE]:
        return near[0]
    return round(rate) if abs(round(rate) / rate - 1) < _NEAR_WHOLE_RATE else float(f"{rate:.3g}")


def _require_one_space(catalog: pa.Table, column: str) -> None:
    counts = Counter(same_space(space) or "none" for space in catalog[column].to_pylist())
    if len(counts) > 1:
        choices = [(counts[space], "", _where(column, space)) for space in sorted(counts)]
        raise _mixed_error(column.replace("_", " "), choices)


def _require_one(store: Store, values: Sequence[Hashable], what: str) -> None:
    """`values` has one value for each episode. The error offers the folders that the episodes came from."""
    if len(set(values)) > 1:
        counts = Counter(store.catalog["source_folder"].to_pylist())
        raise _mixed_error(what, [(counts[name], "", _where("source_folder", name)) for name in sorted(counts)])


def _require_near(rates: list[float], spread: float) -> None:
    groups = list[list[float]]()
    for rate in sorted(rates):
        if not groups or rate > groups[-1][0] * spread:
            groups.append([])
        groups[-1].append(rate)
    if len(groups) > 1:
        raise _mixed_error("rate", [(len(group), _at(group), _where_rate(group, rates)) for group in groups])


def _mixed_error(what: str, choices: list[tuple[int, str, str]]) -> UsageError:
    lines = [f"  {counted(count, 'episode')}{detail}: {flags}" for count, detail, flags in choices]
    heading = f"A LeRobot dataset has one {what}, but these episodes have several."
    heading += " Unify them with a mapping (see `epireel inspect`), or select one group:"
    return UsageError(as_lines([heading, *lines]))


def _where(column: str, value: str) -> str:
    return f"--where {shlex.quote(f'{column}={value}')}"


def _where_rate(group: list[float], rates: list[float]) -> str:
    """The shortest globs over the catalog's `fps` that match this group and no other."""
    others = {str(rate) for rate in rates if not group[0] <= rate <= group[-1]}
    for decimals in range(18):
        starts = {text[: text.find(".") + 1 + decimals] for text in map(str, group)}
        if not any(other.startswith(tuple(starts)) for other in others):
            break
    return " ".join(_where("fps", f"{start}*") for start in sorted(starts))


def _at(rates: list[float]) -> str:
    """Such as " at 29.6 to 30.0 fps"."""
    return f" at {' to '.join(dict.fromkeys(f'{rate:.1f}' for rate in (min(rates), max(rates))))} fps"


def _episodes_left_out(plan: Plan, on_other_side: int) -> list[str]:
    left_out = [counted(len(plan.excluded), "excluded episode")] if plan.excluded else []
    if on_other_side:
        why = "without test rows" if plan.split == "test" else "held out by the source (see `--split test`)"
        left_out.append(f"{counted(on_other_side, 'episode')} {why}")
    return left_out


def _keys_left_out(plan: Plan) -> list[str]:
    left_out = [f"{reason}: {', '.join(names)}" for reason, names in plan.features.skipped.items()]
    signals = {name for number in plan.runs for name in plan.store.episode(number).record.signals}
    signals -= {each.originals for each in plan.features.cameras.values() if each.form is Form.ORIGINAL_IMAGES}
    if signals:
        left_out.append(f"signals: {', '.join(sorted(signals))}")
    return left_out


def _left_out_of_recordings(plan: Plan) -> list[str]:
    has_calibration = any(plan.store.episode(number).record.calibration for number in plan.runs)
    return [
        f"the real timestamps: {_even_spacing(plan)}",
        "which rows are bad and why, and each row's source frame numbers",
        f"the source's metadata{' and calibration' if has_calibration else ''}, and the converter's decisions",
    ]


def _left_out_of_imports(plan: Plan) -> list[str]:
    episodes = frames = retimed = 0
    renumbered = set[str]()
    for number, pairs in plan.runs.items():
        episode = plan.store.episode(number)
        originals = {key: original_numbers(episode, key) for key in ("episode_index", "index")}
        for start, stop in pairs:
            retimed += times_of(episode, start, stop, plan.clock).replace_originals
            for key, new in (("episode_index", episodes), ("index", frames + np.arange(stop - start))):
                if (old := originals[key]) is not None and (old[start:stop] != new).any():
                    renumbered.add(key)
            episodes, frames = episodes + 1, frames + stop - start
    left_out = []
    if renumbered:
        left_out.append(f"the original {' and '.join(sorted(renumbered))}, because LeRobot counts from 0 without gaps")
    if retimed:
        left_out.append(
            f"the timestamps of {counted(retimed, 'episode')}, which do not match the frames: {_even_spacing(plan)}"
        )
    if with_sound := [key for key, camera in plan.features.cameras.items() if camera.had_sound]:
        left_out.append(f"the sound of {', '.join(with_sound)}, which the store does not keep")
    return [*left_out, "the original dataset's splits", "which rows are bad and why, and the converter's decisions"]


def _even_spacing(plan: Plan) -> str:
    rates = plan.store.catalog["fps"].take(list(plan.runs)).to_pylist()
    return f"rows recorded{_at(rates)} are now evenly spaced from 0 at {plan.fps} fps"


def _notices(plan: Plan, with_placeholders: int) -> list[str]:
    notices, exported = [], plan.store.catalog.take(list(plan.runs))
    for name, key in VECTOR_KEYS.items():
        if not plan.origin and not has_key(plan.store.episode(0).key_info, name):
            notices.append(f"These recordings have no {name}s, so the dataset has no `{key}`.")
    if with_placeholders:
        notices.append(
            f"In {counted(with_placeholders, 'row')}, part of the state is a placeholder for an untracked sensor, or a "
            "missing arm or gripper. `state_valid` says which part, but LeRobot's policies ignore it."
        )
    outcomes = Counter(outcome or "none" for outcome in exported["outcome"].to_pylist())
    if len(outcomes) > 1:
        mix = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
        notices.append(f"The outcomes are mixed ({mix}), and LeRobot trains on all of them. Select some with --where.")
    if plan.split == "all" and (with_test_rows := sum(map(bool, exported["held_out"].to_pylist()))):
        notices.append(f"The export includes the source's test rows, in {counted(with_test_rows, 'episode')}.")
    return notices
