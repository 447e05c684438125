"""`epireel.score`: saved replies against a store's actions, and two runs against each other."""

import dataclasses
import math
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import msgspec
import numpy as np

from epireel.common.text import as_lines, as_repr, counted, printable, valid_text
from epireel.readers.episode import Episode
from epireel.readers.replay.saved import SavedReplies
from epireel.readers.replay.steps import SAME_MOMENT, StepOptions, Steps, Timeline
from epireel.readers.replay.tally import LeftOut, RunScore, Tally, figure, headline, left_out_lines
from epireel.readers.store import Dims, Store, as_store
from epireel.readers.training.pooling import require_poolable
from epireel.schema import layout
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array
from epireel.schema.storage import Location

_FEWEST_RECORDINGS, _DRAWS = 5, 2000
_STEPS_SHOWN, _EPISODES_SHOWN = 8, 5


@dataclass(frozen=True)
class ScoreDifference:
    """The second run's error less the first's, on the requests and the steps that both have. Below 0, it is better.

        epireel.replay(store, uri, save="a.parquet")
        epireel.replay(store, uri, save="b.parquet")
        gain = -epireel.score(store, "a.parquet", "b.parquet").difference.error

    Attributes:
        error: the difference. None if both errors are infinite.
        interval: its 95% interval, from a seeded bootstrap over episodes, in which the cuts of a recording stay
            together. None with fewer than 5 recordings, or if an error is infinite.
        by_outcome: the difference for each outcome.
        recordings: how many the two runs share.
        runs: a RunScore for each run, of only what both have.
    """

    error: float | None
    interval: tuple[float, float] | None
    by_outcome: dict[str, float | None]
    recordings: int
    runs: list[RunScore]


@dataclass(frozen=True)
class ScoreSummary:
    """What `epireel.score` found. Printed, it is the text of `epireel score`.

        epireel.replay(store, uri, save="replies.parquet")
        print(epireel.score(store, "replies.parquet"))

    Attributes:
        runs: a RunScore for each file, of all its requests.
        difference: with two files, a ScoreDifference. Otherwise None.
        files: their paths.
        view_command: the command that shows these replies in the viewer.
        notes: what else to know when reading the figures.
    """

    runs: list[RunScore]
    difference: ScoreDifference | None
    files: list[str]
    view_command: str
    notes: list[str]

    def __repr__(self) -> str:
        return as_repr(_text(self))


def score(
    store: Store | Episode | Location,
    replies: str | os.PathLike[str],
    other: str | os.PathLike[str] | None = None,
    *,
    policy_fps: float | None = None,
    relative_to: str | None = None,
    dims: Dims = None,
) -> ScoreSummary:
    """Score a policy's saved replies against the recorded actions, or compare two runs.

        epireel.replay(store, uri, save="replies.parquet")
        by_step = epireel.score(store, "replies.parquet").runs[0].by_step

    Invalid actions, bad rows and excluded episodes count for nothing. They and the outcomes are as in `store`, so later
    labels count. Step 0 belongs to the request's row, or to the last row of its window. The last three arguments
    default to what each file's replay was given.

    Args:
        store: a path or URL, a Store, a selection or an Episode. Requests of other episodes are left out.
        replies: a file of `replay(save=...)`.
        other: a second one, to compare with the first.
        policy_fps: the policy's steps a second, if they are not the store's rows. The recorded action is then
            interpolated linearly at each step's time.
        relative_to: "state" if each step is a difference from the state at the request, or "previous" if it is one from
            the step before, beginning at that state. "none" is for actions of the same kind as the recorded ones.
        dims: the elements that are relative, as in `Store.stats`. By default, all.

    Returns:
        A ScoreSummary.

    Raises:
        UsageError: a file cannot be read, or has nothing to score; the two share no request; an episode's states or
            actions are not those that were replayed; or the episodes' actions differ in space or units.
    """
    given, chosen = StepOptions.checked(policy_fps, relative_to, dims), as_store(store)
    with ExitStack() as exits:
        paths = [replies] if other is None else [replies, other]
        files = [exits.enter_context(closing(SavedReplies(path, given))) for path in paths]
        own, shared = [Tally() for _ in files], [Tally() for _ in files]
        for episode_id in sorted({name for file in files for name in file.requests}):
            _score_episode(chosen, episode_id, files, own, shared)
        runs = [_score_of(chosen, file, tally) for file, tally in zip(files, own, strict=True)]
    difference = None if other is None else _difference(chosen, files, shared)
    notes = [note for file, tally in zip(files, own, strict=True) for note in _notes(chosen, file, tally)]
    if len({file.options.policy_fps for file in files}) > 1:
        notes.append(f"Where the two are compared, steps are numbered as in {files[0].path}.")
    return ScoreSummary(runs, difference, [file.path for file in files], _view_command(chosen, files, given), notes)


def _view_command(store: Store, files: list[SavedReplies], given: StepOptions) -> str:
    opened = store.by_store()[0].opened.members[0]  # the viewer shows one store
    dims = ["=".join(map(str, each)) if isinstance(each, tuple) else each for each in given.dims or ()]
    if dims and isinstance(dims[0], bool):
        dims = [number for number, is_relative in enumerate(dims) if is_relative]
    flags = [("at", opened.at), ("policy-fps", given.policy_fps), ("relative-to", given.relative_to)]
    flags = [*(("replies", file.path) for file in files), *flags, *(("dims", each) for each in dims)]
    words = [word for name, value in flags if value is not None for word in (f"--{name}", str(value))]
    return shlex.join(["epireel", "view", opened.storage.name, *words])


def _score_episode(store: Store, name: str, files: list[SavedReplies], own: list[Tally], shared: list[Tally]) -> None:
    number, requests = store.number_of(name), [file.requests.get(name, {}) for file in files]
    for file, tally in zip(files, own, strict=True):
        tally.left_out[LeftOut.REPEATED] += file.repeated[name]
    if number is None or store.episode(number).row["excluded"]:
        for tally, of_file in zip(own, requests, strict=True):
            tally.left_out[LeftOut.NOT_SELECTED if number is None else LeftOut.EXCLUDED] += len(of_file)
        return
    timelines, is_withheld = [file.timeline(store.episode(number)) for file in files], store.other_split_mask(number)
    for row in sorted({row for of_file in requests for row in of_file}):
        scored = []
        for file, of_file, tally, timeline in zip(files, requests, own, timelines, strict=True):
            if request := of_file.get(row):
                chunk = LeftOut.NOT_SELECTED if is_withheld[row] else file.chunk(request)
                if steps := tally.take(timeline, request.first_row, row, chunk):
                    scored.append(steps)
        if len(scored) == 2:
            for tally, timeline, steps in zip(shared, timelines, _common_steps(timelines, *scored), strict=True):
                tally.add(timeline, row, steps)


def _common_steps(timelines: list[Timeline], first: Steps, second: Steps) -> tuple[Steps, Steps]:
    """The values that both have for the same moments. Late steps are harder, so a shorter chunk would look better."""
    ours, theirs = (timeline.options.policy_fps or timeline.episode.row["fps"] for timeline in timelines)
    places: list[Any] = [slice(min(len(first.rows), len(second.rows)))] * 2
    if timelines[0].options.policy_fps != timelines[1].options.policy_fps:
        nearest = np.rint(np.arange(len(first.rows)) * theirs / ours).clip(max=len(second.rows) - 1).astype(np.intp)
        is_same = np.abs(first.rows - second.rows[nearest]) <= SAME_MOMENT
        # The others keep their places, so that a step's number means one time in every request.
        count = np.flatnonzero(is_same)[-1] + 1
        places = [slice(count), nearest[:count]]
        first = Steps(*first[:2], np.where(is_same[:, None], first.recorded, np.nan))
    first, second = (Steps(*(part[at] for part in steps)) for steps, at in zip((first, second), places, strict=True))
    gaps = 0 * (first.recorded + second.recorded)
    return Steps(first.rows, first.actions, first.recorded + gaps), Steps(*second[:2], second.recorded + gaps)


def _score_of(store: Store, file: SavedReplies, tally: Tally) -> RunScore:
    if len(tally.spaces) > 1:
        raise UsageError(
            f"{file.path} has actions of several kinds ({', '.join(map(str, tally.spaces))}), whose errors cannot be "
            "added. Score each by itself, with --where action_space=... or --episodes."
        )
    if (found := tally.score()) is None:
        causes = left_out_lines(tally.causes) or ["It has no requests."]
        raise UsageError(as_lines([f"{file.path} has nothing to score against {store.name}.", *causes]))
    require_poolable(store.select(id=list(tally.episodes)), "action")
    return found


def _notes(store: Store, file: SavedReplies, tally: Tally) -> Iterator[str]:
    requests = [request for name in tally.episodes for request in file.requests[name].values()]
    if any(request.digest is None for request in requests):
        yield f"An earlier release saved {file.path}, so it cannot show whether the store's actions have changed since."
    if versions := sorted({request.version for request in requests if request.version} - {store.version}):
        yield (
            f"{file.path} was replayed from version {', '.join(versions)}. Outcomes and bad rows are those of version "
            f"{store.version}."
        )
    if len(file.addresses) > 1:
        yield f"{file.path} has replies from {', '.join(sorted(file.addresses))}. They are scored as one policy's."
    if (options := file.options).policy_fps:
        yield f"The steps of {file.path} are read at {options.policy_fps:g} a second."
    if options.relative_to in ("state", "previous"):
        values = f"values {', '.join(map(str, options.dims))}" if options.dims else "actions"
        origin = "the state" if options.relative_to == "state" else "the step before"
        yield f"The {values} of {file.path} are read as relative to {origin}."


def _difference(store: Store, files: list[SavedReplies], shared: list[Tally]) -> ScoreDifference:
    first, second = (tally.score() for tally in shared)
    if first is None or second is None:
        raise UsageError(
            f"{files[0].path} and {files[1].path} share no request that can be scored. Replay the same episodes to "
            "both, with the same --stride and --window."
        )
    recording_of = dict(zip(store.catalog["id"].to_pylist(), store.catalog["recording"].to_pylist(), strict=True))
    sums = defaultdict[str, Array](lambda: np.zeros((2, 2)))
    for name in shared[0].episodes:
        sums[recording_of[name]] += [tally.error_and_count(name) for tally in shared]
    is_finite = math.isfinite(first.error + second.error)
    interval = _interval(np.stack(list(sums.values()))) if is_finite and len(sums) >= _FEWEST_RECORDINGS else None
    by_outcome = {name: _less(error, first.by_outcome[name]) for name, error in second.by_outcome.items()}
    return ScoreDifference(_less(second.error, first.error), interval, by_outcome, len(sums), [first, second])


def _less(second: float, first: float) -> float | None:
    return None if math.isnan(second - first) else second - first


def _interval(sums: Array) -> tuple[float, float]:
    """`sums` has, for each recording and run, the sum of the errors and their count."""
    gaps, counts, size = sums[:, 1, 0] - sums[:, 0, 0], sums[:, 0, 1], len(sums)
    rng, middle = np.random.default_rng(0), gaps.sum() / counts.sum()
    draws = [gaps[each].sum() / counts[each].sum() for each in (rng.integers(size, size=size) for _ in range(_DRAWS))]
    # Percentiles of few recordings are too narrow. So they are widened as Student's t, by its series, widens z.
    z, free = NormalDist().inv_cdf(0.975), size - 1
    widening = (1 + (z**2 + 1) / (4 * free) + (5 * z**4 + 16 * z**2 + 3) / (96 * free**2)) * math.sqrt(size / free)
    low, high = (middle + widening * (np.quantile(draws, [0.025, 0.975]) - middle)).tolist()
    return low, high


def as_json(summary: ScoreSummary) -> str:
    """JSON has no infinity, and tools sort null as the best score. So it is 1e999, which they read as infinity."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, float) and math.isinf(value):
            return msgspec.Raw(b"1e999" if value > 0 else b"-1e999")
        return valid_text(value) if isinstance(value, str) else value

    return msgspec.json.format(msgspec.json.encode(plain(dataclasses.asdict(summary)))).decode()


def _text(summary: ScoreSummary) -> Iterator[str]:
    runs, titles = summary.runs, ["error"]
    if difference := summary.difference:
        yield from _verdict(difference, *summary.files)
        for title, file, run in zip(titles := ["first", "second"], summary.files, runs, strict=True):
            yield from ("", f"The {title}, {file}, on all its requests:", *(f"  {line}" for line in headline(run)))
        runs = difference.runs
    else:
        yield from headline(runs[0])
    yield from (f"Note: {note}" for note in summary.notes)
    yield from ("", "The rest is on the requests and steps that both have.") if difference else ()
    last = runs[-1]
    known = _known_steps(last)
    steps = [known[at] for at in np.unique(np.linspace(0, len(known) - 1, _STEPS_SHOWN).round().astype(int))]
    episodes = sorted(last.by_episode, key=lambda name: -max(run.by_episode[name] for run in runs))[:_EPISODES_SHOWN]
    for kind, title, keys in (
        ("outcome", "By outcome", list(last.by_outcome)),
        ("step", "By step", steps),
        ("value", "By value", list(last.by_value)),
        ("episode", "Worst episodes", episodes),
    ):
        columns = dict(zip(titles, (getattr(run, f"by_{kind}") for run in runs), strict=True))
        columns |= {"baseline": last.baseline_by[kind]} if kind in last.baseline_by else {}
        rows = [[str(key), *(figure(_entry(column, key)) for column in columns.values())] for key in keys]
        yield from _table([title, *columns], rows)
    for title, run in zip(titles, runs, strict=True):
        rows = [
            [f"{each['episode']}, row {each['row']}", figure(each["error"]), each["value"], _page(each)]
            for each in run.worst[: len(run.worst) if len(runs) == 1 else _EPISODES_SHOWN]
        ]
        yield from _table(
            [f"Worst moments{f' of the {title}' if difference else ''}", "error", "most off", "page"], rows
        )
    yield from ("", f"To see a moment, add its page to the address that this prints: {summary.view_command}")


def _verdict(difference: ScoreDifference, first: str, second: str) -> Iterator[str]:
    (one, other), error, interval = difference.runs, difference.error, difference.interval
    figures = f"its error is {figure(other.error)} against {figure(one.error)}"
    if error is None:
        yield f"{first} and {second} cannot be compared: both have replies with NaN or infinity."
    elif math.isinf(error):
        yield f"{second} is {'better' if error < 0 else 'worse'} than {first}: {figures}."
    elif interval is None:
        yield f"{second}, beside {first}: {figures}."
        yield f"That may be chance: an interval needs {_FEWEST_RECORDINGS} recordings, not {difference.recordings}."
    else:
        (low, high), verdict = interval, "better" if error < 0 else "worse"
        yield f"{second} is {'not clearly better or worse' if low <= 0 <= high else verdict} than {first}: {figures}."
        yield f"The difference is {figure(error)}, with a 95% interval from {figure(low)} to {figure(high)}."
    yield (
        f"Compared: {counted(one.requests, 'request')} in {counted(len(one.by_episode), 'episode')}, and up to "
        f"{counted(len(_known_steps(one)), 'step')} of each."
    )


def _known_steps(run: RunScore) -> list[int]:
    return [step for step, error in enumerate(run.by_step) if error is not None]


def _entry(column: Mapping[Any, float] | Sequence[float | None], key: Any) -> float | None:
    return column.get(key) if isinstance(column, Mapping) else column[key]


def _page(moment: dict[str, Any]) -> str:
    return f"episodes/{layout.record_key(moment['episode'])}.html#row={moment['row']}"


def _table(titles: list[str], rows: list[list[str]]) -> Iterator[str]:
    cells = [titles, *([f"  {printable(name)}", *map(printable, rest)] for name, *rest in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield ""
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
