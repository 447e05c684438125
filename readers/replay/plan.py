"""What will be sent, and its description for the user.

Every episode is planned before the first connection, since the server has no undo. `--check` prints the plan with a
request, and compares the state's range with that of a LeRobot dataset.
"""

from collections import Counter, defaultdict
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from epireel.common.text import as_lines, byte_size, counted
from epireel.readers.episode import Episode
from epireel.readers.replay.wire import pack
from epireel.readers.store import Store
from epireel.readers.training.pooling import valid_values
from epireel.readers.training.statistics import of_values
from epireel.readers.windows.samples import SampleReader
from epireel.readers.windows.spec import ALWAYS, Output, WindowSpec
from epireel.readers.windows.windows import Windows
from epireel.schema import jsontext, spans
from epireel.schema.columns import SPAN
from epireel.schema.conditions import scalar_fields
from epireel.schema.errors import UsageError, suggest
from epireel.schema.record import bounds
from epireel.schema.spans import Array

_MUST_AGREE = {"source": "sources", "outcome": "outcomes", "alignment": "alignments"}
_STATE = "observation.state"


@dataclass(frozen=True)
class Choices:
    """The arguments of `replay` that shape the requests."""

    stride: int
    window: int | None
    task: str | None
    renames: Mapping[str, str | None]
    include_bad: bool
    allow_resized: bool


@dataclass(frozen=True)
class EpisodePlan:
    """The requests of one episode. `rows` has the first row of each."""

    episode: Episode
    spec: WindowSpec
    names: dict[str, str]
    """From the request's keys to the sample's."""
    rows: Array
    edges: Array
    has_time_axis: bool
    task: str | None
    """The task that the user gave for all rows."""
    bad: int = 0
    """How many requests are left out because of their rows."""

    @property
    def is_lossy(self) -> bool:
        """Whether some picture that it sends has other pixels than the recording's."""
        record = self.episode.record
        sent = {each.chosen(record.keys) for each in self.spec.pictures if each.name in self.names.values()}
        return any(stream.lossy for name, stream in record.streams.items() if name in sent)

    @property
    def resized_to(self) -> str | None:
        """A copy of a resized store keeps this decision. An export that is converted again loses it."""
        size = self.episode.record.decisions.get("resize")
        return f"{size['height']}x{size['width']}" if size and self.is_lossy else None

    @property
    def bad_but_sent(self) -> list[str]:
        """The reasons of the bad rows that the source says to send anyway."""
        record = self.episode.record
        found = [span for span in record.bad_spans if span.reason in record.request.always_send]
        return sorted({span.reason for span in found if ((span.start <= self.rows) & (self.rows < span.stop)).any()})

    def present_row(self, row: int) -> int:
        """The last row of the request that begins at `row`. A policy acts from there on."""
        return row + self.spec.rows[-1]

    def reader(self) -> SampleReader:
        return SampleReader(self.episode, self.spec, self.rows, self.edges, is_streaming=True)

    def task_at(self, row: int) -> str | None:
        return self.task or self.episode.task_at(row) or self.episode.record.request.task

    def requests(self) -> Generator[dict[str, Any], None, None]:
        pictures = {output.name for output in self.spec.pictures if not output.key.is_16_bit}
        masks = {output.masks.get("mask") for output in self.spec.outputs}
        with closing(self.reader()) as reader:
            for row in self.rows.tolist():
                (sample,) = reader.take(1)
                request = {}
                for name, key in self.names.items():
                    value = np.moveaxis(sample[key], -1, -3) if key in pictures else sample[key]
                    has_rows = isinstance(value, np.ndarray) and key not in masks
                    request[name] = value[0] if has_rows and not self.has_time_axis else value
                yield {"task": task, **request} if (task := self.task_at(row)) else request


def plan_episodes(what: Store | Windows, choices: Choices, mix: bool) -> list[EpisodePlan]:
    store = what.store if isinstance(what, Windows) else what
    if not len(store):
        raise UsageError("The selection has no episodes, so there is nothing to replay.")
    for column, plural in _MUST_AGREE.items():
        if not mix and len(values := set(store.catalog[column].to_pylist())) > 1:
            raise UsageError(
                f"The selection spans {plural} ({', '.join(sorted(value or 'none' for value in values))}), and the "
                f"server cannot tell them apart. Choose with --where {column}=..., or add --mix."
            )
    plans, problems = [], []
    for number in range(len(store)):
        try:
            plans.append(
                _of_windows(what, number, choices) if isinstance(what, Windows) else _of_rows(store, number, choices)
            )
        except UsageError as error:
            problems.append(str(error))
    if problems:
        more = [f"... and {len(problems) - 10} more."] if len(problems) > 10 else []
        advice = "Nothing was sent. Leave such episodes out with --episodes, or change the request with --map NAME=KEY."
        raise UsageError(as_lines([*problems[:10], *more, advice]))
    if not choices.allow_resized and (resized := [plan.episode for plan in plans if plan.resized_to]):
        sizes = ", ".join(sorted({plan.resized_to for plan in plans if plan.resized_to}))
        raise UsageError(
            f"The pictures of {counted(len(resized), 'episode')}, such as {resized[0].id}, were resized to {sizes} "
            "with --resize. The server would treat them as original, and it has no undo. Nothing was sent. "
            "Replay the full-size store, or add --allow-resized."
        )
    return plans


def _of_rows(store: Store, number: int, choices: Choices) -> EpisodePlan:
    episode, length = store.episode(number), choices.window or 1
    names = _request_keys(episode, episode.record.request.keys, choices, _known_keys(store, episode))
    starts = np.arange(0, episode.frames - length + 1, choices.stride)
    is_blocked = _never_sent(episode) | store.other_split_mask(number)
    if not choices.include_bad:
        is_blocked |= _bad(episode)
    blocked_before = np.concatenate([[0], np.cumsum(is_blocked)])
    rows = starts[blocked_before[starts + length] == blocked_before[starts]]
    spec, edges = _spec_for(store, number, list(names.values()), length), np.tile([0, episode.frames], (len(rows), 1))
    return EpisodePlan(
        episode, spec, names, rows, edges, choices.window is not None, choices.task, len(starts) - len(rows)
    )


def _of_windows(windows: Windows, number: int, choices: Choices) -> EpisodePlan:
    """Each window is a request. It holds the windows' keys if the user named any, else the source's usual keys."""
    episode, spec = windows.store.episode(number), windows.spec
    defaults = episode.record.request.keys
    if spec.has_named_keys:
        usual = {key: name for name, key in defaults.items()}
        keys = windows.keys()
        own = [key for key in keys if key not in ("episode", "frame_start", "task")]
        names = _request_keys(episode, {usual.get(key, key): key for key in own}, choices, keys)
    else:
        names = _request_keys(episode, defaults, choices, _known_keys(windows.store, episode))
        shared: dict[str, Output] = {output.name: output for output in spec.outputs}
        outputs = _spec_for(windows.store, number, list(names.values()), spec.length, spec.stride).outputs
        spec = replace(spec, outputs=tuple(shared.get(output.name, output) for output in outputs))
    _, starts, edges = windows.index.locate(windows.numbers_of(number))
    sendable = ~_never_sent(episode)[starts[:, None] + np.array(spec.rows, np.int64)].any(axis=1)
    return EpisodePlan(
        episode, spec, names, starts[sendable], edges[sendable], True, choices.task, int((~sendable).sum())
    )


def _request_keys(episode: Episode, defaults: Mapping[str, str], choices: Choices, known: list[str]) -> dict[str, str]:
    if unknown := [name for name, key in choices.renames.items() if not key and name not in defaults]:
        raise UsageError(f"The request of {episode.id} has no {unknown[0]!r} to drop. {suggest(unknown[0], defaults)}")
    names = {name: key for name, key in {**defaults, **choices.renames}.items() if key}
    gaps = episode.record.request.gaps
    if lacking := [gaps.get(key, key) for key in names.values() if key not in known or key in gaps]:
        raise UsageError(f"{episode.id} lacks {', '.join(lacking)}.")
    return names


def _known_keys(store: Store, episode: Episode) -> list[str]:
    masks = [f"{name}_mask" for name, key in episode.key_info.items() if key.absent is not None]
    return [*episode.key_info, *masks, *ALWAYS, SPAN, *scalar_fields(store.catalog)]


def _spec_for(store: Store, number: int, keys: list[str], length: int, stride: int = 1) -> WindowSpec:
    row, own = store.catalog.slice(number, 1), store.episode(number).key_info
    keys = [
        name.removesuffix("_mask") if name not in own and name.removesuffix("_mask") in own else name for name in keys
    ]
    return WindowSpec.checked(row, length, stride, 1, "window", False, keys)


def _never_sent(episode: Episode) -> Array:
    reasons = episode.record.request.never_send
    return spans.to_mask(bounds([span for span in episode.record.findings if span.reason in reasons]), episode.frames)


def _bad(episode: Episode) -> Array:
    reasons = episode.record.request.always_send
    return spans.to_mask(
        bounds([span for span in episode.record.bad_spans if span.reason not in reasons]), episode.frames
    )


def describe_choices(what: Store | Windows, choices: Choices) -> dict[str, Any]:
    """As JSON values, for the saved file."""
    shared = {"task": choices.task, "map": dict(choices.renames), "allow_resized": choices.allow_resized}
    if isinstance(what, Windows):
        return {"store": what.store.name, "windows": {"rows": list(what.spec.rows), "step": what.spec.step}, **shared}
    rows = {"stride": choices.stride, "window": choices.window, "include_bad": choices.include_bad}
    return {"store": what.name, **rows, **shared}


def describe_plan(plans: list[EpisodePlan], address: str) -> str:
    def distinct(column: str) -> str:
        return ", ".join(sorted({plan.episode.row[column] or "none" for plan in plans}))

    requests, bad = sum(len(plan.rows) for plan in plans), sum(plan.bad for plan in plans)
    lines = [
        f"Plan: {counted(len(plans), 'episode')}, {counted(requests, 'request')} ({bad} bad skipped), "
        f"outcome {distinct('outcome')}, alignment {distinct('alignment')}, to {address}"
    ]
    for task, count in Counter(
        plan.episode.record.request.task for plan in plans if not plan.task and not plan.episode.task
    ).items():
        result = f'will get "{task}"' if task else "will be sent with none"
        lines.append(f"Note: {counted(count, 'episode')} without a task {result}. Set it with --task.")
    for (size, profile), count in Counter(
        (plan.resized_to, plan.episode.record.profile) for plan in plans if plan.is_lossy
    ).items():
        change = f"resized to {size}" if size else "encoded again"
        lines.append(
            f"Note: the pictures of {counted(count, 'episode')} are lossy, and differ from the recording: they were "
            f"{change} (profile {profile})."
        )
    for reason, count in Counter(reason for plan in plans for reason in plan.bad_but_sent).items():
        lines.append(f"Note: rows that are bad for {reason} are sent too, in {counted(count, 'episode')}.")
    lines += [f"Note: {plan.episode.id} has no row to send." for plan in plans if not len(plan.rows)]
    return as_lines(lines)


def check_report(plans: list[EpisodePlan], stats_file: Path | None) -> str:
    expected = None if stats_file is None else _read_range(stats_file)
    by_space = defaultdict(list)
    for plan in plans:
        if len(plan.rows):
            by_space[plan.episode.row["state_space"]].append(plan)
    lines = []
    for space, of_space in by_space.items():
        lines += [*_request_lines(of_space[0]), f"State ({space}), over all valid values of good rows:"]
        lines += _state_lines(of_space, expected)
    return as_lines([*lines, "Nothing was sent."])


def _request_lines(plan: EpisodePlan) -> list[str]:
    with closing(plan.requests()) as requests:
        request = next(requests)
    lines = [f"Request of {byte_size(len(pack(request)))}, as for row {plan.rows[0]} of {plan.episode.id}:"]
    width = max(map(len, request), default=0)
    for name, value in request.items():
        shown = f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else repr(value)
        lines.append(f"  {name:<{width}}  {shown}")
    return lines


def _state_lines(plans: list[EpisodePlan], expected: Array | None) -> list[str]:
    names, states = plans[0].episode.record.state.names, []
    for episode in (plan.episode for plan in plans):
        states.append(valid_values(episode, "state")[~episode.table["bad"].to_numpy()])
    stats = of_values(np.concatenate(states))
    if expected is not None and expected.shape[1] != len(names):
        raise UsageError(f"The dataset's {_STATE} has {expected.shape[1]} values, and this state has {len(names)}.")
    width, outside = max(map(len, names), default=0), 0
    titles = f"{'min':>10} {'max':>10}" + ("" if expected is None else f" {'their min':>12} {'their max':>12}")
    lines = [f"  {'':<{width}} {titles}"]
    for number, (name, low, high) in enumerate(zip(names, stats["min"], stats["max"], strict=True)):
        line = f"  {name:<{width}} {low:>10.3f} {high:>10.3f}"
        if expected is not None:
            # The states are float32, and a file's decimals may round either way.
            slack = 1e-6 * max(1.0, *np.abs(expected[:, number]))
            is_outside = bool(low < expected[0, number] - slack or high > expected[1, number] + slack)
            line += f" {expected[0, number]:>12.3f} {expected[1, number]:>12.3f}" + ("  OUTSIDE" if is_outside else "")
            outside += is_outside
        lines.append(line)
    return lines + ([] if expected is None else [f"{outside} of {len(names)} values are outside the dataset's range."])


def _read_range(path: Path) -> Array:
    path = path / "meta" / "stats.json" if path.is_dir() else path
    try:
        (content,) = jsontext.read_lenient(path)
        extremes = np.array([content[_STATE]["min"], content[_STATE]["max"]], np.float64)
        if extremes.ndim != 2 or not np.isfinite(extremes).all():
            raise ValueError("min and max must be lists of numbers")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a LeRobot stats.json with the min and max of {_STATE}: {error}.") from None
    return extremes
