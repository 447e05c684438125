"""Where a check's results go: into the store, or else into this machine's cache. And reading both back."""

import time
import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

import tenacity
from msgspec.structs import replace

from epireel.checks import cache, duplicates
from epireel.common.progress import Progress
from epireel.converters.writing.locking import transaction
from epireel.converters.writing.transaction import Transaction
from epireel.readers.opened import OpenStore
from epireel.schema.errors import DamageError, StoreError, UsageError
from epireel.schema.findings import CheckedEpisode, Findings, newest_number, number_at, read_findings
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
    storage = opened.storage
    return opened.cache.get(("findings at", storage.name), lambda: number_at(storage, opened.version), bool)


def load(opened: OpenStore, number: int) -> Findings:
    """The store's findings, with those from later checks on this machine that could not write."""
    local = cache.load_findings(opened)
    try:
        stored = read_findings(opened.storage, number)
    except DamageError:
        if not local.episodes or len(local.episodes) < opened.size:
            raise
        return local
    known = stored.episodes
    later = [name for name, each in local.episodes.items() if name not in known or each.at > known[name].at]
    return merged(stored, local.of(later)) if later else stored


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
        cache.save_findings(opened, merged(cache.load_findings(opened), new))


def _refuse_to_wait() -> NoReturn:
    raise _BusyError("Another run is writing to it. Check again when that has ended.")


def _write(opened: OpenStore, new: Findings, progress: Progress) -> None:
    busy, stop = tenacity.retry_if_exception_type(_BusyError), tenacity.stop_after_delay(_PATIENCE_S)
    for attempt in tenacity.Retrying(retry=busy, stop=stop, wait=tenacity.wait_fixed(0.2), reraise=True):
        with attempt, transaction(opened.storage, progress, on_wait=_refuse_to_wait) as writing:
            writing.plan(Kind.CHECK, time.time_ns(), {}, "findings")
            add_to_call(writing, new)


def add_to_call(writing: Transaction, new: Findings) -> None:
    arrays = dict(zip(*(writing.before.catalog[name].to_pylist() for name in ("id", "arrays")), strict=True))
    try:
        known = read_findings(writing.storage, writing.earlier_findings)
    except DamageError as error:  # checking again is the repair
        writing.write_findings(new.of(arrays))
        if arrays.keys() - new.episodes.keys():
            warnings.warn(f"{error.args[0]}. Check the other episodes again too: they now have none.", stacklevel=2)
        return
    current = {name for name, each in known.episodes.items() if each.arrays == arrays.get(name)}
    # A store that was opened before a shift must not bring back the lag.
    stale = {name for name in current & new.episodes.keys() if new.episodes[name].arrays != arrays[name]}
    if stale:
        groups = {group for name in stale for group in new.episodes[name].groups}
        episodes = {
            name: replace(each, groups=sorted(set(each.groups) - groups)) for name, each in new.episodes.items()
        }
        new = replace(new, episodes=episodes)
    if (both := merged(known.of(arrays), new.of(arrays.keys() - stale))) != known:
        writing.write_findings(both)


def forget_local(opened: OpenStore, ids: Collection[str]) -> None:
    if (local := cache.load_findings(opened)).episodes:
        with suppress(OSError):
            cache.save_findings(opened, local.of(local.episodes.keys() - ids))


def merged(known: Findings, new: Findings) -> Findings:
    """A check cannot take back a comparison that it could not make: with other episodes, or across a shift."""
    is_whole = known.episodes.keys() <= new.episodes.keys()
    same = {
        name
        for name, each in new.episodes.items()
        if (before := known.episodes.get(name)) and before.fingerprint == each.fingerprint
    }
    # Those that repeated an episode which is now another recording still repeat each other.
    if replaced := (new.episodes.keys() - same) & duplicates.families(known.episodes).keys():
        known = known.renamed(lambda name: f"{name} (replaced)" if name in replaced else name)

    def with_comparisons(name: str, now: CheckedEpisode) -> CheckedEpisode:
        before, own = known.episodes[name], {each.detail for each in now.repeats}
        repeats = [
            each
            for each in before.repeats
            if each.detail not in own
            and (other.shifts != now.shifts if (other := new.episodes.get(each.detail or "")) else not is_whole)
        ]
        lengths = [each for each in (now if is_whole else before).findings if each.check == "length"]
        others = [each for each in now.findings if each.check != "length"]
        return replace(now, findings=[*others, *repeats, *lengths])

    episodes = {name: with_comparisons(name, each) if name in same else each for name, each in new.episodes.items()}
    return known.updated(replace(new, episodes=episodes))
