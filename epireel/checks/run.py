"""`epireel.check`: faults and lags, measured in the data."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec

from epireel.checks import cache, marks
from epireel.checks.episode import NotRun
from epireel.checks.evidence import Evidence
from epireel.checks.groups import Comparison
from epireel.checks.kinds import Finding, Limits
from epireel.checks.lags import Pools, group_namer
from epireel.checks.marks import current
from epireel.checks.summary import CheckSummary, finding_row
from epireel.checks.survey import Survey, survey
from epireel.checks.traces import Traces, trace
from epireel.common.progress import Progress
from epireel.converters.pipeline.executors import Executor, executor_named
from epireel.readers.episode import Episode, OpenStore
from epireel.readers.store import Store, as_store
from epireel.schema.catalog import STORE
from epireel.schema.errors import EpireelError, UsageError
from epireel.schema.storage import Location, Storage

# MERGED from job.py: Decoding one episode for its traces, the same in this process, in a worker and on a cluster.


class Traced(NamedTuple):
    id: str
    traces: Traces | None
    cause: str = ""


@dataclass(frozen=True)
class TraceJob:
    storage: Storage
    row: dict[str, Any]

    @property
    def id(self) -> str:
        return str(self.row["id"])

    def execute(self) -> Traced:
        try:
            return Traced(self.id, trace(Episode(OpenStore(self.storage, {}), self.row)))
        except EpireelError as error:
            return Traced(self.id, None, str(error))

    def failed(self, cause: str) -> Traced:
        return Traced(self.id, None, f"It could not be checked: {cause}.")

    def probe(self) -> Callable[[], bool]:
        return partial(_is_there, self.storage, self.row["arrays"])


def _is_there(storage: Storage, arrays: str) -> bool:
    return bool(storage.names(arrays))


# MERGED from run.py: A check of a selection: decode what no earlier run has, judge each episode, then compare and
# pool them.


def run_checks(store: Store, limits: Limits, by: str | None, execute: Executor, progress: Progress) -> CheckSummary:
    group_of, comparison, pools = group_namer(store, by), Comparison(limits), Pools()
    failed = {path: str(error) for path, error in store.opened.unreadable.items()}
    surveyor, found = _Surveyor(limits, failed), defaultdict[str, list[Finding]](list)
    not_run = Counter[NotRun]()
    surveyor.decode_what_is_new(store, execute, progress)
    for data in store:
        if own := surveyor.survey_of(data):
            found[data.id] += [*own.findings, *comparison.add(data.row, own)]
            not_run.update(own.not_run)
            pools.add(group_of(data.row), data.row, own)
    for episode, finding in comparison.lengths():
        found[episode].append(finding)
    rows: list[dict[str, Any]] = []
    for episode, findings in found.items():
        if findings:
            data = store[episode]
            rows += [finding_row(data, group_of(data.row), each) for each in current(data, findings)]
    rows += [finding_row(None, space, finding) for space, finding in comparison.flat_values()]
    cache.forget_unused()
    skipped = [msgspec.structs.asdict(each) | {"episodes": count} for each, count in not_run.items()]
    return CheckSummary(store.name, len(found), surveyor.decoded, rows, list(pools.rows(limits)), skipped, failed)


class _Surveyor:
    def __init__(self, limits: Limits, failed: dict[str, str]) -> None:
        self._limits, self._failed = limits, failed
        self._uncached: dict[str, Survey] = {}
        self.decoded = 0

    def decode_what_is_new(self, store: Store, execute: Executor, progress: Progress) -> None:
        for part in store.by_store():
            jobs = [
                TraceJob(part.storage, {name: value for name, value in data.row.items() if name != STORE})
                for data in self._unsurveyed(part)
            ]
            if not jobs:
                continue
            with closing(execute(jobs)) as results, progress.counting("Checking", len(jobs), "episode"):
                for result in results:
                    if result.traces is None:
                        self._failed[result.id] = result.cause
                    else:
                        self._judge(part[result.id], result.traces, is_new=True)
                        self.decoded += 1
                    progress.advance(f"{'failed' if result.id in self._failed else 'checked'} {result.id}")

    def survey_of(self, data: Episode) -> Survey | None:
        if data.id in self._failed:
            return None
        found = self._uncached.get(data.id) or cache.load_survey(data)
        if found is None:
            self._failed[data.id] = f"Its measurements vanished from {cache.folder()}. Run the check again."
        return found

    def _unsurveyed(self, store: Store) -> Iterator[Episode]:
        """Other limits need no new decode."""
        for data in store:
            known = cache.load_survey(data)
            if known is None or known.limits != self._limits:
                has_pictures = any(key.is_picture for key in data.key_info.values())
                if (traces := cache.load_traces(data) if has_pictures else {}) is None:
                    yield data
                else:
                    self._judge(data, traces, is_new=False)

    def _judge(self, data: Episode, traces: Traces, is_new: bool) -> None:
        try:
            found = survey(Evidence.of(data, traces), self._limits)
        except EpireelError as error:
            self._failed[data.id] = str(error)
            return
        try:
            if is_new:
                cache.save_traces(data, traces)
            cache.save_survey(data, found)
        except OSError as error:
            if not self._uncached:
                warnings.warn(
                    f"The next check will start afresh, since its cache cannot be written: {error}", stacklevel=2
                )
            self._uncached[data.id] = found


# MERGED from checking.py: `epireel.check`: faults and lags, measured in the data.


def check(
    store: Store | Episode | Location,
    *,
    episodes: str | Iterable[str] | None = None,
    by: str | None = None,
    limits: Mapping[str, float] | None = None,
    mark: bool = False,
    trim_idle: bool = False,
    workers: int | None = None,
    executor: str = "processes",
    ray_address: str | None = None,
    progress: bool = True,
) -> CheckSummary:
    """Look at the pictures, values and times of episodes for faults, and measure how far each stream lags.

        summary = epireel.check(store.select(source="react"))
        summary.findings, summary.lags

    It decodes each episode once, and remembers what it saw in the user's cache folder. Without `mark` or `trim_idle`
    it writes nothing to the store. With them, a store that is open already must be opened again.

    Args:
        store: a path or URL, a Store, a selection or an episode.
        episodes: one or more globs of ids. By default, all of `store`.
        by: the catalog column over whose values lags are pooled. By default, a source and a date or a folder.
        limits: other limits than the usual, such as {"black": 20}. `epireel check --help` lists them.
        mark: make the findings that spoil rows the checks' part of the mask, in place of what that was.
        trim_idle: likewise for the idle rows at each end.
        workers: how many episodes at once. By default, as many as there are cores.
        executor: "processes" on this machine, or "ray".
        ray_address: the Ray cluster. By default, Ray's own.
        progress: show a bar on stderr.

    Returns:
        A CheckSummary, with Arrow tables of findings and lags. An episode that cannot be read is in its `failed`.

    Raises:
        UsageError: an argument is wrong, or no episode matches.
        StoreError: the store cannot be reached or written.
    """
    shown, chosen = Progress(progress), as_store(store).select(episodes=episodes)
    execute = executor_named(executor, workers, ray_address)
    if not len(chosen):
        raise UsageError("No episode matches, so nothing was checked.")
    summary = run_checks(chosen, Limits.of(limits), by, execute, shown)
    if mark or trim_idle:
        summary.marked = marks.mark(chosen, summary.findings.to_pylist(), summary.failed, mark, trim_idle, shown)
        summary.findings = marks.with_masks_as_they_are(summary.findings, chosen)
    return summary
