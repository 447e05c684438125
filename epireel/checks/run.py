"""`epireel.check`: decode what is not cached, check each episode, compare the episodes, and keep the results."""

import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from epireel.checks import cache, duplicates, keeping, marks
from epireel.checks.episode import EpisodeResult, NotRun, check_episode
from epireel.checks.evidence import Evidence
from epireel.checks.groups import Comparison, repeat_of
from epireel.checks.kinds import Limits, limit_flags
from epireel.checks.known import StoreFindings, duplicates_in, findings_in
from epireel.checks.lags import Group, Pools, can_be_removed, group_namer, shift_flags
from epireel.checks.marks import undismissed
from epireel.checks.summary import CheckSummary, finding_row
from epireel.checks.traces import Traces, trace
from epireel.common.progress import Progress
from epireel.converters.pipeline.executors import Executor, executor_named
from epireel.edits.calls import choose_episodes
from epireel.readers.episode import Episode
from epireel.readers.opened import OpenStore
from epireel.readers.store import Store
from epireel.schema import layout
from epireel.schema.catalog import STORE
from epireel.schema.errors import DamageError, EpireelError, UsageError
from epireel.schema.findings import DUPLICATE, LAGS, CheckedEpisode, CheckedGroup, Finding, Findings
from epireel.schema.storage import Location, Storage


def check(
    store: Store | Episode | Location,
    *,
    episodes: str | Iterable[str] | None = None,
    by: str | None = None,
    limits: Mapping[str, float] | None = None,
    mark: bool = False,
    trim_idle: bool = False,
    read_only: bool = False,
    workers: int | None = None,
    executor: str = "processes",
    ray_address: str | None = None,
    progress: bool = True,
) -> CheckSummary:
    """Look at the pictures, values and times of episodes for faults, and measure how far each stream lags.

        summary = epireel.check(store.select(source="react"))
        summary.findings, summary.lags

    The findings and lags go into the store, as one call in its history. Pages show them, and an export stops at invalid
    rows until they are marked or dismissed. If the store cannot be written, is busy or was opened with `at`, they stay
    on this machine. No row becomes bad without `mark` or `trim_idle`. With them, open the store again to see the marks.

    Each episode is decoded once. About 40 bytes a row and stream are cached in `$XDG_CACHE_HOME/epireel/checks`, until
    90 days after their last use. So a second run, with other limits too, decodes only episodes that were added,
    replaced or shifted. It does not see later damage to the others: `epireel verify` does.

    Args:
        store: a path or URL, a Store, a selection or an episode.
        episodes: one or more globs of ids. By default, all of `store`.
        by: the catalog column over whose values lags are pooled. By default, a source and a date or a folder.
        limits: limits to change, such as {"black": 20}. `epireel check --help` lists them.
        mark: mark the invalid rows as bad. This replaces the marks of earlier checks, and leaves yours alone.
        trim_idle: mark the idle rows at each end, in the same way.
        read_only: write nothing to the store.
        workers: how many episodes at once. By default, as many as there are cores.
        executor: "processes" on this machine, or "ray".
        ray_address: the Ray cluster. By default, Ray's own.
        progress: show a bar on stderr.

    Returns:
        A CheckSummary, with Arrow tables of findings and lags. An episode that cannot be read is in its `failed`.

    Raises:
        UsageError: an argument is wrong, or no episode matches.
        StoreError: the store cannot be reached, or marks cannot be written.
    """
    if read_only and (mark or trim_idle):
        raise UsageError("--read-only cannot go with --mark or --trim-idle, which write to the store.")
    shown, chosen = Progress(progress), choose_episodes(store, episodes, "checked", mark or trim_idle)
    execute = executor_named(executor, workers, ray_address)
    summary, findings = _run_checks(chosen, Limits.of(limits), by, execute, shown)
    for part in chosen.by_store():
        opened, own = part.opened.members[0], findings.of(part.catalog["id"].to_pylist())
        if mark or trim_idle:
            rows, keep = summary.findings.to_pylist(), partial(keeping.add_to_call, new=own)
            summary.marked += marks.mark(part, rows, summary.failed, mark, trim_idle, shown, keep)
            keeping.forget_local(opened, own.episodes)
        else:
            keeping.keep(opened, own, read_only, shown)
    if mark or trim_idle:
        summary.findings = marks.with_current_masks(summary.findings, chosen)
    return summary


def _run_checks(
    store: Store, limits: Limits, by: str | None, execute: Executor, progress: Progress
) -> tuple[CheckSummary, Findings]:
    group_of, comparison, pools = group_namer(store, by), Comparison(limits), Pools()
    failed = {path: str(error) for path, error in store.opened.unreadable.items()}
    checker, checked, not_run = _Checker(limits, failed), dict[str, CheckedEpisode](), Counter[NotRun]()
    checker.decode_what_is_new(store, execute, progress)
    for episode in store:
        if own := checker.result_of(episode):
            checked[episode.id] = CheckedEpisode(
                at=time.time_ns(),
                arrays=episode.row["arrays"],
                fingerprint=episode.row["fingerprint"],
                frames=episode.frames,
                shifts=own.shifts,
                limits=limits.changed(),
                findings=list(map(_rounded, [*own.findings, *comparison.add(episode.row, own)])),
            )
            not_run.update(own.not_run)
            pools.add(group_of(episode.row), episode.row, own)
    for episode_id, finding in comparison.lengths():
        checked[episode_id].findings.append(_rounded(finding))
    flat, lags = [(space, _rounded(each)) for space, each in comparison.flat_values()], list(pools.rows(limits))
    judged = duplicates_in([_beside_the_others(part, checked, comparison.telling) for part in store.by_store()])
    rows = [finding_row(episode, group_of(episode.row), each) for episode, each in _to_report(store, checked, judged)]
    rows += [finding_row(None, space, finding) for space, finding in flat]
    cache.forget_unused()
    skipped = [msgspec.structs.asdict(each) | {"episodes": count} for each, count in not_run.items()]
    flags = [*limit_flags(limits.changed()), *(["--by", by] if by else [])]
    advised = [_with_shift_flags(store, pools.members[each["group"]], each) for each in lags]
    summary = CheckSummary(store.name, flags, len(checked), checker.decoded, rows, advised, skipped, failed)
    findings, lags_of = Findings(checked, {}), defaultdict[Group, list[dict[str, Any]]](list)
    for row in lags:
        lags_of[row["group"]].append({name: row[name] for name in row if name != "group"})
    for group, ids in pools.members.items():
        _add_group(findings, CheckedGroup(LAGS, [name for name, _ in group.where], lags=lags_of[group]), ids)
    for (key, space), ids in comparison.members.items():
        of_space = [each for where, each in flat if (each.key, where) == (key, space)]
        _add_group(findings, CheckedGroup(key, [f"{key}_space"], of_space), ids)
    return summary, findings


def _with_shift_flags(store: Store, ids: list[str], lag: dict[str, Any]) -> dict[str, Any]:
    def advice(part: dict[str, Any] | None) -> dict[str, list[str]]:
        return {"shift_flags": shift_flags(store, ids, lag, part)} if can_be_removed(lag, part) else {}

    return lag | advice(None) | {"parts": [part | advice(part) for part in lag["parts"]]}


def _rounded(finding: Finding) -> Finding:
    """In plain numbers, which JSON can hold."""
    value, limit = (float(f"{each:.4g}") for each in np.nan_to_num([finding.value, finding.limit]).clip(-1e300, 1e300))
    start, stop = int(finding.start), int(finding.stop)
    return Finding(finding.check, finding.key, start, stop, bool(finding.spoils), value, limit, finding.detail)


def _add_group(findings: Findings, group: CheckedGroup, ids: list[str]) -> None:
    """It is named after its content, so that a second check changes nothing."""
    data = msgspec.json.encode(group)
    name = layout.checksum(data + msgspec.json.encode(ids))[:16]
    findings.groups[name] = msgspec.json.decode(data, type=CheckedGroup)
    for each in ids:
        findings.episodes[each].groups.append(name)


def _beside_the_others(part: Store, checked: dict[str, CheckedEpisode], telling: set[str]) -> StoreFindings:
    """One store's findings after this check. Those of `checked` that repeat an episode outside it get that finding."""
    opened, ids = part.opened.members[0], checked.keys() & set(part.catalog["id"].to_pylist())
    known, new = Findings(), Findings({name: checked[name] for name in ids})
    with suppress(DamageError):
        known = findings_in(opened).findings
    after = StoreFindings(opened, keeping.merged(known, new))
    if not (others := known.episodes.keys() - ids):
        return after
    families = duplicates.families(after.findings.episodes)
    twins = duplicates.unseen_twins(after.whole.catalog, ids & telling, others)
    unknown = [(name, other) for name, other in twins if other not in families.get(name, ())]
    for name, other in unknown:
        checked[name].findings.append(_rounded(repeat_of(other, checked[name].frames, 0)))
    return StoreFindings(opened, keeping.merged(known, new)) if unknown else after


def _to_report(
    store: Store, checked: dict[str, CheckedEpisode], judged: duplicates.Duplicates
) -> Iterator[tuple[Episode, Finding]]:
    for name, own in checked.items():
        found = [*(each for each in own.findings if each.check != DUPLICATE), *filter(None, [judged.of(name)])]
        if found:
            yield from ((episode, each) for episode in [store[name]] for each in undismissed(episode, found))


class _Checker:
    def __init__(self, limits: Limits, failed: dict[str, str]) -> None:
        self._limits, self._failed = limits, failed
        self._uncached: dict[str, EpisodeResult] = {}
        self.decoded = 0

    def decode_what_is_new(self, store: Store, execute: Executor, progress: Progress) -> None:
        for part in store.by_store():
            jobs = [
                _TraceJob(part.storage, {name: value for name, value in episode.row.items() if name != STORE})
                for episode in self._not_decoded(part)
            ]
            if not jobs:
                continue
            with closing(execute(jobs)) as results, progress.counting("Checking", len(jobs), "episode"):
                for result in results:
                    if result.traces is None:
                        self._failed[result.id] = result.cause
                    else:
                        self._apply_rules(part[result.id], result.traces, is_new=True)
                        self.decoded += 1
                    progress.advance(f"{'failed' if result.id in self._failed else 'checked'} {result.id}")

    def result_of(self, episode: Episode) -> EpisodeResult | None:
        if episode.id in self._failed:
            return None
        found = self._uncached.get(episode.id) or cache.load_result(episode)
        if found is None:
            self._failed[episode.id] = f"Its measurements were deleted from {cache.folder()}. Run the check again."
        return found

    def _not_decoded(self, store: Store) -> Iterator[Episode]:
        """Other limits need no new decode."""
        for episode in store:
            known = cache.load_result(episode)
            if known is None or known.limits != self._limits:
                has_pictures = any(key.is_picture for key in episode.key_info.values())
                if (traces := cache.load_traces(episode) if has_pictures else {}) is None:
                    yield episode
                else:
                    self._apply_rules(episode, traces, is_new=False)

    def _apply_rules(self, episode: Episode, traces: Traces, is_new: bool) -> None:
        try:
            found = check_episode(Evidence.of(episode, traces), self._limits)
            found = msgspec.structs.replace(found, shifts=episode.record.labels.totals)
        except EpireelError as error:
            self._failed[episode.id] = str(error)
            return
        try:
            if is_new:
                cache.save_traces(episode, traces)
            cache.save_result(episode, found)
        except OSError as error:
            if not self._uncached:
                warnings.warn(
                    f"The cache cannot be written, so the next check will decode everything again: {error}",
                    stacklevel=2,
                )
            self._uncached[episode.id] = found


class _Traced(NamedTuple):
    id: str
    traces: Traces | None
    cause: str = ""


@dataclass(frozen=True)
class _TraceJob:
    """Decodes one episode, in this process, in a worker or on a cluster."""

    storage: Storage
    row: dict[str, Any]

    @property
    def id(self) -> str:
        return str(self.row["id"])

    def execute(self) -> _Traced:
        try:
            return _Traced(self.id, trace(Episode(OpenStore(self.storage, {}), self.row)))
        except EpireelError as error:
            return _Traced(self.id, None, str(error))

    def failed(self, cause: str) -> _Traced:
        return _Traced(self.id, None, f"It could not be checked: {cause}.")

    def probe(self) -> Callable[[], bool]:
        return partial(_is_there, self.storage, self.row["arrays"])


def _is_there(storage: Storage, arrays: str) -> bool:
    return bool(storage.names(arrays))
