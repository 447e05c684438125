"""A check of a selection: decode what no earlier run has, judge each episode, then compare and pool them."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import msgspec

from epireel.checks import cache
from epireel.checks.coverage import NotRun
from epireel.checks.evidence import Evidence
from epireel.checks.groups import Comparison
from epireel.checks.job import TraceJob
from epireel.checks.kinds import Finding
from epireel.checks.limits import Limits
from epireel.checks.marks import current
from epireel.checks.pooling import Pools, group_namer
from epireel.checks.summary import CheckSummary, finding_row
from epireel.checks.survey import Survey, survey
from epireel.checks.traces import Traces
from epireel.common.progress import Progress
from epireel.converters.pipeline.executors import Executor
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema.catalog import STORE
from epireel.schema.errors import EpireelError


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
