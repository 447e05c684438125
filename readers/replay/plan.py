"""What will be sent, settled for every episode before the first connection, since the server has no undo."""

from collections import Counter, defaultdict
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from epireel.common.text import as_lines, byte_size, counted
from epireel.readers.episode import Episode
from epireel.readers.filters import scalar_fields
from epireel.readers.replay.wire import pack
from epireel.readers.store import Store
from epireel.readers.training.stats import of_values
from epireel.readers.windows.outputs import ALWAYS, Output
from epireel.readers.windows.samples import SampleReader
from epireel.readers.windows.spec import WindowSpec
from epireel.readers.windows.windows import Windows
from epireel.schema import jsontext, spans
from epireel.schema.columns import SPAN
from epireel.schema.errors import UsageError, suggest
from epireel.schema.record import bounds
from epireel.schema.spans import Array

# MERGED from plan.py: What will be sent, settled for every episode before the first connection, since the server has
# no undo.


_MUST_AGREE = {"source": "sources", "outcome": "outcomes", "alignment": "alignments"}


@dataclass(frozen=True)
class EpisodePlan:
    data: Episode
    spec: WindowSpec
    names: dict[str, str]
    """From the request's keys to the sample's."""
    rows: Array
    edges: Array
    has_time_axis: bool
    task: str | None
    """The one that was given for all rows."""
    bad: int = 0
    """Rows that are due and not sent."""

    @property
    def is_lossy(self) -> bool:
        """Whether some picture that it sends has other pixels than the recording's."""
        record = self.data.record
        sent = {each.chosen(record.keys) for each in self.spec.pictures if each.name in self.names.values()}
        return any(stream.lossy for name, stream in record.streams.items() if name in sent)

    @property
    def resized_to(self) -> str | None:
        """A copy of a resized store keeps this decision, though not the option."""
        size = self.data.record.decisions.get("resize")
        return f"{size['height']}x{size['width']}" if size and self.is_lossy else None

    @property
    def bad_but_sent(self) -> list[str]:
        record = self.data.record
        found = [span for span in record.bad_spans if span.reason in record.request.always_send]
        return sorted({span.reason for span in found if ((span.start <= self.rows) & (self.rows < span.stop)).any()})

    def reader(self) -> SampleReader:
        return SampleReader(self.data, self.spec, self.rows, self.edges, is_long=True)

    def task_at(self, row: int) -> str | None:
        return self.task or self.data.task_at(row) or self.data.record.request.task

    def requests(self) -> Generator[dict[str, Any], None, None]:
        pictures = {output.name for output in self.spec.pictures if not output.key.is_16_bit}
        with closing(self.reader()) as reader:
            for row in self.rows.tolist():
                (sample,) = reader.take(1)
                request = {}
                for name, key in self.names.items():
                    value = np.moveaxis(sample[key], -1, -3) if key in pictures else sample[key]
                    request[name] = value if self.has_time_axis or not isinstance(value, np.ndarray) else value[0]
                yield {"task": task, **request} if (task := self.task_at(row)) else request


@dataclass(frozen=True)
class Choices:
    stride: int
    window: int | None
    task: str | None
    renames: Mapping[str, str | None]
    include_bad: bool
    allow_resized: bool


def plan_episodes(what: Store | Windows, choices: Choices, mix: bool) -> list[EpisodePlan]:
    store = what.store if isinstance(what, Windows) else what
    if not len(store):
        raise UsageError("The selection has no episodes, so there is nothing to replay.")
    for column, plural in _MUST_AGREE.items():
        if not mix and len(values := set(store.catalog[column].to_pylist())) > 1:
            raise UsageError(
                f"The selection spans {plural} ({', '.join(sorted(value or 'none' for value in values))}), and the "
                f"server files all that it gets as one. Choose with --where {column}=..., or add --mix."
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
    if not choices.allow_resized and (resized := [plan.data for plan in plans if plan.resized_to]):
        sizes = ", ".join(sorted({plan.resized_to for plan in plans if plan.resized_to}))
        raise UsageError(
            f"The pictures of {counted(len(resized), 'episode')}, such as {resized[0].id}, were resized to {sizes} "
            "with --resize. The server would take them for the camera's, and it has no undo. Nothing was sent. "
            "Replay the full-size store, or add --allow-resized."
        )
    return plans


def _request_keys(data: Episode, defaults: Mapping[str, str], choices: Choices, known: list[str]) -> dict[str, str]:
    if unknown := [name for name, key in choices.renames.items() if not key and name not in defaults]:
        raise UsageError(f"The request of {data.id} has no {unknown[0]!r} to drop. {suggest(unknown[0], defaults)}")
    names = {name: key for name, key in {**defaults, **choices.renames}.items() if key}
    gaps = data.record.request.gaps
    if lacking := [gaps.get(key, key) for key in names.values() if key not in known or key in gaps]:
        raise UsageError(f"{data.id} lacks {', '.join(lacking)}.")
    return names


def _known(store: Store, data: Episode) -> list[str]:
    return [*data.key_info, *ALWAYS, SPAN, *scalar_fields(store.catalog)]


def _spec_for(store: Store, number: int, keys: list[str], length: int, stride: int = 1) -> WindowSpec:
    row = store.catalog.slice(number, 1)
    return WindowSpec.checked(row, length, stride, 1, "window", False, keys)


def _never(data: Episode) -> Array:
    reasons = data.record.request.never_send
    return spans.to_mask(bounds([span for span in data.record.findings if span.reason in reasons]), data.frames)


def _bad(data: Episode) -> Array:
    reasons = data.record.request.always_send
    return spans.to_mask(bounds([span for span in data.record.bad_spans if span.reason not in reasons]), data.frames)


def _of_rows(store: Store, number: int, choices: Choices) -> EpisodePlan:
    data, length = store.episode(number), choices.window or 1
    names = _request_keys(data, data.record.request.keys, choices, _known(store, data))
    due = np.arange(0, data.frames - length + 1, choices.stride)
    barred = _never(data) | store.withheld_mask(number)
    if not choices.include_bad:
        barred |= _bad(data)
    seen = np.concatenate([[0], np.cumsum(barred)])
    rows = due[seen[due + length] == seen[due]]
    spec, edges = _spec_for(store, number, list(names.values()), length), np.tile([0, data.frames], (len(rows), 1))
    return EpisodePlan(data, spec, names, rows, edges, choices.window is not None, choices.task, len(due) - len(rows))


def _of_windows(windows: Windows, number: int, choices: Choices) -> EpisodePlan:
    """Each window is a request. Keys that were named are what it holds; otherwise it is the source's own."""
    data, spec = windows.store.episode(number), windows.spec
    defaults = data.record.request.keys
    if spec.names_keys:
        usual = {key: name for name, key in defaults.items()}
        keys = windows.keys()
        own = [key for key in keys if key not in ("episode", "frame_start", "task")]
        names = _request_keys(data, {usual.get(key, key): key for key in own}, choices, keys)
    else:
        names = _request_keys(data, defaults, choices, _known(windows.store, data))
        shared: dict[str, Output] = {output.name: output for output in spec.outputs}
        outputs = _spec_for(windows.store, number, list(names.values()), spec.length, spec.stride).outputs
        spec = replace(spec, outputs=tuple(shared.get(output.name, output) for output in outputs))
    _, due, edges = windows.index.locate(windows.numbers_of(number))
    sendable = ~_never(data)[due[:, None] + np.array(spec.rows, np.int64)].any(axis=1)
    return EpisodePlan(data, spec, names, due[sendable], edges[sendable], True, choices.task, int((~sendable).sum()))


def describe_choices(what: Store | Windows, choices: Choices) -> dict[str, Any]:
    """As JSON values, for the saved file."""
    shared = {"task": choices.task, "map": dict(choices.renames), "allow_resized": choices.allow_resized}
    if isinstance(what, Windows):
        return {"store": what.store.name, "windows": {"rows": list(what.spec.rows), "step": what.spec.step}, **shared}
    rows = {"stride": choices.stride, "window": choices.window, "include_bad": choices.include_bad}
    return {"store": what.name, **rows, **shared}


def describe_plan(plans: list[EpisodePlan], address: str) -> str:
    def distinct(column: str) -> str:
        return ", ".join(sorted({plan.data.row[column] or "none" for plan in plans}))

    requests, bad = sum(len(plan.rows) for plan in plans), sum(plan.bad for plan in plans)
    lines = [
        f"Plan: {counted(len(plans), 'episode')}, {counted(requests, 'request')} ({bad} bad skipped), "
        f"outcome {distinct('outcome')}, alignment {distinct('alignment')}, to {address}"
    ]
    for task, count in Counter(
        plan.data.record.request.task for plan in plans if not plan.task and not plan.data.row["task"]
    ).items():
        fate = f'will get "{task}"' if task else "will be sent with none"
        lines.append(f"Note: {counted(count, 'episode')} without a task {fate}. Set it with --task.")
    for (size, profile), count in Counter(
        (plan.resized_to, plan.data.record.profile) for plan in plans if plan.is_lossy
    ).items():
        change = f"resized to {size}" if size else "encoded again"
        lines.append(
            f"Note: the pictures of {counted(count, 'episode')} are lossy, and not the camera's own: they were "
            f"{change} (profile {profile})."
        )
    for reason, count in Counter(reason for plan in plans for reason in plan.bad_but_sent).items():
        lines.append(f"Note: rows that are bad for {reason} are sent too, in {counted(count, 'episode')}.")
    lines += [f"Note: {plan.data.id} has no row to send." for plan in plans if not len(plan.rows)]
    return as_lines(lines)


# MERGED from check.py: `replay --check`: what would be sent, and how its state compares with a LeRobot dataset's.


_STATE = "observation.state"


def check_report(plans: list[EpisodePlan], stats_file: Path | None) -> str:
    theirs = None if stats_file is None else _read_range(stats_file)
    by_space = defaultdict(list)
    for plan in plans:
        if len(plan.rows):
            by_space[plan.data.row["state_space"]].append(plan)
    lines = []
    for space, alike in by_space.items():
        lines += [*_request_lines(alike[0]), f"State ({space}), over all valid values of good rows:"]
        lines += _state_lines(alike, theirs)
    return as_lines([*lines, "Nothing was sent."])


def _request_lines(plan: EpisodePlan) -> list[str]:
    with closing(plan.requests()) as requests:
        request = next(requests)
    lines = [f"Request of {byte_size(len(pack(request)))}, as for row {plan.rows[0]} of {plan.data.id}:"]
    for name, value in request.items():
        lines.append(f"  {name:<26}{f'{value.dtype} {value.shape}' if isinstance(value, np.ndarray) else repr(value)}")
    return lines


def _state_lines(plans: list[EpisodePlan], theirs: Array | None) -> list[str]:
    names, states = plans[0].data.record.state.names, []
    for data in (plan.data for plan in plans):
        states.append(np.where(data.column("state_valid"), data.column("state"), np.nan)[~data.table["bad"].to_numpy()])
    figures = of_values(np.concatenate(states))
    if theirs is not None and theirs.shape[1] != len(names):
        raise UsageError(f"The dataset's {_STATE} has {theirs.shape[1]} values, and this state has {len(names)}.")
    lines = [f"  {'':<22}{'min':>10}{'max':>10}" + ("" if theirs is None else f"{'their min':>12}{'their max':>12}")]
    outside = 0
    for number, (name, low, high) in enumerate(zip(names, figures["min"], figures["max"], strict=True)):
        line = f"  {name:<22}{low:>10.3f}{high:>10.3f}"
        if theirs is not None:
            # The states are float32, and a file's decimals may round either way.
            slack = 1e-6 * max(1.0, *np.abs(theirs[:, number]))
            is_outside = bool(low < theirs[0, number] - slack or high > theirs[1, number] + slack)
            line += f"{theirs[0, number]:>12.3f}{theirs[1, number]:>12.3f}" + "  OUTSIDE" * is_outside
            outside += is_outside
        lines.append(line)
    return lines + ([] if theirs is None else [f"{outside} of {len(names)} values leave the dataset's range."])


def _read_range(path: Path) -> Array:
    path = path / "meta" / "stats.json" if path.is_dir() else path
    try:
        (content,) = jsontext.read_edited(path)
        extremes = np.array([content[_STATE]["min"], content[_STATE]["max"]], np.float64)
        if extremes.ndim != 2 or not np.isfinite(extremes).all():
            raise ValueError("min and max must be lists of numbers")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a LeRobot stats.json with the min and max of {_STATE}: {error}.") from None
    return extremes
