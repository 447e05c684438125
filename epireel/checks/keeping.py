"""Where a check's results go: into the store, or else into this machine's cache. And reading both back."""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

import tenacity
from msgspec.structs import replace

from epireel.checks import cache
from epireel.common.progress import Progress
from epireel.converters.writing.locking import transaction
from epireel.converters.writing.transaction import Transaction
from epireel.readers.opened import OpenStore
from epireel.schema import history
from epireel.schema.errors import DamageError, StoreError, UsageError
from epireel.schema.findings import DUPLICATE, CheckedEpisode, Findings, newest_number, number_after, read_findings
from epireel.schema.history import Kind
from epireel.schema.snapshot import read_marker

_PATIENCE_S = 5
"""Long enough for an edit to end. A conversion may hold the lock for hours, and a writer of this program for ever."""


class _BusyError(StoreError):
    pass


def number_in_force(opened: OpenStore) -> int:
    """Without `at`, the newest: findings are facts about files, also for a store that was opened before."""
    if opened.at is None:
        return newest_number(opened.storage, read_marker(opened.storage))
    number = history.number_in(opened.version) or 0
    return opened.cache.get(("findings at", opened.storage.name), lambda: number_after(opened.storage, number), bool)


def load(opened: OpenStore, number: int) -> Findings:
    """The store's findings, with those from later checks on this machine that could not write."""
    stored, local = read_findings(opened.storage, number), cache.load_findings(opened)
    known = stored.episodes
    later = [name for name, each in local.episodes.items() if name not in known or each.at > known[name].at]
    return _merged(stored, local.of(later)) if later else stored


def keep(opened: OpenStore, new: Findings, read_only: bool, progress: Progress) -> None:
    """In a call of its own. A store that cannot be written is no failure."""
    if not new.episodes:
        return
    if not read_only and opened.at is None:
        try:
            _write(opened, new, progress)
        except (StoreError, UsageError) as error:
            progress.say(f"Note: the findings stay on this machine, and are not in the store. {error}")
        else:
            forget_local(opened, new.episodes)
            return
    with suppress(OSError):  # the check has warned of a cache that cannot be written
        cache.save_findings(opened, _merged(cache.load_findings(opened), new))


def _refuse_to_wait() -> NoReturn:
    raise _BusyError("Another run is writing to it. Check again when that has ended.")


def _write(opened: OpenStore, new: Findings, progress: Progress) -> None:
    busy, stop = tenacity.retry_if_exception_type(_BusyError), tenacity.stop_after_delay(_PATIENCE_S)
    for attempt in tenacity.Retrying(retry=busy, stop=stop, wait=tenacity.wait_fixed(0.2), reraise=True):
        with attempt, transaction(opened.storage, progress, on_wait=_refuse_to_wait) as writing:
            writing.plan(Kind.CHECK, time.time_ns(), {}, "findings")
            add_to_call(writing, new)


def add_to_call(writing: Transaction, new: Findings) -> None:
    try:
        known = read_findings(writing.storage, writing.earlier_findings)
    except DamageError:  # checking again is the repair
        known = None
    ids = set(writing.before.catalog["id"].to_pylist())
    if (merged := _merged((known or Findings()).of(ids), new.of(ids))) != known:
        writing.write_findings(merged)


def forget_local(opened: OpenStore, ids: Collection[str]) -> None:
    if (local := cache.load_findings(opened)).episodes:
        with suppress(OSError):
            cache.save_findings(opened, local.of(local.episodes.keys() - ids))


def _merged(known: Findings, new: Findings) -> Findings:
    """A check of some episodes cannot take back what a comparison with the others has found."""
    if known.episodes.keys() <= new.episodes.keys():
        return known.updated(new)

    def with_comparisons(name: str, now: CheckedEpisode) -> CheckedEpisode:
        if (before := known.episodes.get(name)) is None or before.arrays != now.arrays:
            return now
        repeated = [each for each in before.findings if each.check == DUPLICATE and each.detail not in new.episodes]
        replaced = ("length", DUPLICATE) if repeated else ("length",)
        own = [each for each in now.findings if each.check not in replaced]
        return replace(now, findings=[*own, *repeated, *(each for each in before.findings if each.check == "length")])

    episodes = {name: with_comparisons(name, each) for name, each in new.episodes.items()}
    return known.updated(replace(new, episodes=episodes))
