"""Which rows and keys of a selection go into the dataset, and what is left behind."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ..common.text import counted
from ..readers.episode import EpisodeReader
from ..readers.filters import layouts
from ..readers.store import Selection
from ..schema import columns, spans
from ..schema.errors import UsageError
from ..schema.record import Key
from ..schema.spans import Array, finite_rows
from .agreement import common_rate, rate_text, require_one_space

STATE, ACTION = "observation.state", "action"
NO_TASK = "no task given"
_MASKS = ("bad", "action_valid")


@dataclass
class Plan:
    fps: int
    robot: str | None
    streams: dict[str, Key]
    """By the store's names, as are the columns."""
    columns: dict[str, Key]
    value_names: dict[str, list[str]]
    segments: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    """By the episode's number in the selection."""
    notices: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def feature_name(name: str, key: Key) -> str:
    """LeRobot's policies take every `observation.*` as an input, so the other columns stay outside it."""
    if key.is_picture:
        return f"observation.images.{name}"
    return {"state": STATE, "action": ACTION, "state_valid": "state_valid"}.get(name, f"source.{name}")


def make_plan(store: Selection) -> Plan:
    if not len(store):
        raise UsageError("The selection has no episodes to export.")
    catalog, first = store.catalog, store.episode(0).record
    require_one_space(catalog, "state_space")
    require_one_space(catalog, "action_space")
    robots = set(catalog["embodiment"].to_pylist())
    plan = Plan(
        fps=common_rate(catalog),
        robot=robots.pop() if len(robots) == 1 else None,
        streams={},
        columns={},
        value_names={"state": first.state.names, "state_valid": first.state.names, "action": first.action.names},
    )
    _choose_keys(plan, layouts(catalog)[0], has_action=first.action.space is not None)
    _choose_rows(plan, store)
    _list_the_rest(plan, store)
    return plan


def _choose_keys(plan: Plan, distinct: list[dict[str, Key]], has_action: bool) -> None:
    skipped: dict[str, list[str]] = {}
    names = dict.fromkeys(name for keys in distinct for name in keys)
    derived = {"frame_index", "timestamp_ns", *_MASKS, *map(columns.source_index, names)}
    for name in names:
        if name in derived or (name == "action" and not has_action):
            continue
        found = [keys[name] for keys in distinct if name in keys]
        key = found[0]
        if len(found) < len(distinct) or len({(k.kind, k.shape, k.dtype, k.space) for k in found}) > 1:
            if name in ("state", "action"):
                raise UsageError(f"The episodes' {name} vectors differ in length. Select some with --episodes.")
            reason = "keys that the episodes do not share in one shape"
        elif key.kind == "depth":
            reason = "depth"
        elif key.is_picture:
            plan.streams[name] = key
            continue
        # LeRobot takes `/` for nesting and a key with `image` for a picture, and reads every float as float32.
        elif len(key.shape) > 1 or 0 in key.shape or key.dtype.endswith(("float64", "uint64")) or _is_misread(name):
            reason = "columns whose type or name LeRobot would misread"
        else:
            plan.columns[name] = key
            continue
        skipped.setdefault(reason, []).append(name)
    plan.left_out += [f"{reason}: {', '.join(found)}" for reason, found in skipped.items()]
    if not has_action:
        plan.notices.append("These recordings have no actions, so the dataset has no `action`.")


def _is_misread(name: str) -> bool:
    return "/" in name or "image" in name


def _choose_rows(plan: Plan, store: Selection) -> None:
    dropped, with_gaps, invalid_states = Counter[str](), set[str](), 0
    for number in range(len(store)):
        data = store.episode(number)
        listed = [(span["start"], span["stop"]) for span in data.row["segments"]]
        usable = np.ones(data.frames, bool)
        for reason, passes in _conditions(store, number, listed, "action" in plan.columns).items():
            dropped[reason] += int((usable & ~passes).sum())
            usable &= passes
        runs = [run for start, stop in listed for run in spans.as_pairs(start + spans.runs(usable[start:stop]))]
        if runs:
            plan.segments[number] = runs
        with_gaps |= {name for name in plan.columns if not np.isfinite(data.column(name)[usable]).all()}
        invalid_states += int((~data.column("state_valid")[usable].all(axis=1)).sum())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items() if count)
    if not plan.segments:
        raise UsageError(f"No row of the selection can be exported: {reasons}.")
    if reasons:
        plan.left_out.insert(0, f"{counted(dropped.total(), 'row')}: {reasons}")
    if empty := [store.catalog["id"][n].as_py() for n in range(len(store)) if n not in plan.segments]:
        plan.left_out.insert(1, f"episodes with no usable row: {', '.join(empty)}")
    if with_gaps:
        plan.columns = {name: key for name, key in plan.columns.items() if name not in with_gaps}
        plan.left_out.append(f"columns with NaN in them: {', '.join(sorted(with_gaps))}")
    if invalid_states:
        plan.notices.append(
            f"In {counted(invalid_states, 'row')}, part of the state is a placeholder for an untracked sensor or an "
            "absent arm or gripper. `state_valid` says which part, and LeRobot's policies do not look at it."
        )


def _conditions(store: Selection, number: int, listed: list[tuple[int, int]], has_action: bool) -> dict[str, Array]:
    """What a row must pass, by what it is called if it does not."""
    data = store.episode(number)
    conditions = {
        "on the other side of the split": ~store.withheld_mask(number),
        "bad": store.good_mask(number),
        "outside the segments": spans.to_mask(listed, data.frames),
        "whose state is not finite": finite_rows(data.column("state")),
    }
    if has_action:
        conditions["without a valid action"] = data.column("action_valid") & finite_rows(data.column("action"))
    return conditions


def _list_the_rest(plan: Plan, store: Selection) -> None:
    signals, others, rates, outcomes = set[str](), set[str](), list[float](), Counter[str]()
    has_calibration, taskless, with_test_rows = False, 0, 0
    for data in map(store.episode, plan.segments):
        signals |= data.record.signals.keys()
        others |= _columns_of_no_key(data)
        has_calibration |= bool(data.record.calibration)
        rates.append(data.row["fps"])
        outcomes[data.row["outcome"] or "none"] += 1
        taskless += not data.row["task"]
        with_test_rows += bool(data.row["held_out"]) and store.part is None
    plan.left_out += [f"columns that are not numbers of one shape: {', '.join(sorted(others))}"] if others else []
    plan.left_out += [f"signals: {', '.join(sorted(signals))}"] if signals else []
    plan.left_out += [
        f"the real timestamps: rows at {rate_text(rates)} fps are spaced evenly at {plan.fps} fps",
        "the masks and their reasons, and each row's source frame numbers",
        f"the source's metadata{' and calibration' if has_calibration else ''}, and the converter's decisions",
    ]
    if taskless:
        plan.notices.append(
            f'The task is "{NO_TASK}" for {counted(taskless, "episode")} of the store. Set one with `epireel label '
            "--set-task`, and export again."
        )
    if len(outcomes) > 1:
        mix = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
        plan.notices.append(f"Outcomes are mixed ({mix}), and LeRobot trains on all alike. Select with --where.")
    if with_test_rows:
        plan.notices.append(
            f"Rows that the source holds out for testing, in {counted(with_test_rows, 'episode')}, are exported too."
        )


def _columns_of_no_key(data: EpisodeReader) -> set[str]:
    return set(data.table().column_names) - data.keys.keys() - set(columns.COMMON.names)
