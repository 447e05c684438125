"""Taking a store for one call: the lock, and first ending whatever an earlier call has left unfinished.

Readers take no lock. A second writer waits. On a network file system, the lock is only as good as its `flock`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from epireel.common.progress import Progress
from epireel.converters.writing.erasure import erase, still_to_remove
from epireel.converters.writing.transaction import Transaction
from epireel.schema import history, layout
from epireel.schema.errors import DamageError, FullError, StoreError, UsageError
from epireel.schema.history import Kind
from epireel.schema.snapshot import read_marker, take_snapshot
from epireel.schema.storage import Storage

_BEFORE_THE_MARKER = (
    layout.LOCK,
    layout.LEASES,
    layout.RECORDING,
    layout.MARKER + layout.UNFINISHED_SUFFIX,
    "lost+found",
)


@contextmanager
def transaction(
    storage: Storage,
    progress: Progress,
    create: bool = False,
    frees_space: bool = False,
    prunes: bool = True,
    on_wait: Callable[[], None] | None = None,
) -> Iterator[Transaction]:
    """With `create`, an empty folder becomes a store. A call that `frees_space` works on a full disk. Unless
    `prunes` is off, expired files are deleted first. `on_wait` replaces the notice that another run has the lock."""
    storage.require_writable()
    if read_marker(storage) is None:
        if create:
            _require_store_or_empty(storage)
        else:
            take_snapshot(storage)  # raises if this is no store, before the lock leaves a file there
    with storage.lock(on_wait or partial(say_waiting, storage, progress)) as check:
        writing = _tidied(storage, check, frees_space, progress)
        if prunes and not frees_space:
            writing.prune_expired()
        try:
            yield writing
            if writing.call.is_atomic:
                writing.finish()
                return
        except BaseException:
            with suppress(StoreError):  # the next writer tries again, and the first error is the one to report
                if writing.is_announced():
                    _end(writing, progress, stopped=True)
            raise
        _end(writing, progress)


def say_waiting(storage: Storage, progress: Progress) -> None:
    progress.say(f"Waiting for another run that is writing to {storage.name}")


def _tidied(storage: Storage, check_lock: Callable[[], None], frees_space: bool, progress: Progress) -> Transaction:
    found = Transaction(storage, check_lock, frees_space)
    # An earlier release that removes an episode knows nothing of the history.
    if (
        found.before.removed
        and not history.number_in(found.before.version)
        and not frees_space
        and storage.names(layout.CALLS)
    ):
        _end(found, progress, checks_all=True)
        found = Transaction(storage, check_lock, frees_space)
    if found.is_tidy or not (found.before.marker or found.before.records):
        return found
    if found.is_resumed and found.call.kind != Kind.CONVERT:
        outcome = "taken back" if found.call.is_atomic else "finished now"
        progress.say(f"Note: an earlier `{found.call.kind}` did not end. It is {outcome}.")
    found.frees_space = frees_space and found.call.kind != Kind.CONVERT  # the last room is for the call to come
    try:
        _end(found, progress)
    except FullError:
        if not frees_space or found.call.is_atomic or still_to_remove(found):
            raise
        return Transaction(storage, check_lock, frees_space, found.as_logged(found.now(), stopped=True))
    writing = Transaction(storage, check_lock, frees_space)
    writing.follows_a_stop = found.follows_a_stop
    return writing


def _end(writing: Transaction, progress: Progress, stopped: bool = False, checks_all: bool = False) -> None:
    if writing.call.is_atomic:
        writing.take_back()
        return
    if (erased := erase(writing, checks_all)) and (tags := _tags_with(writing.storage, erased)):
        progress.say(f"These tags have lost episodes too: {', '.join(tags)}.")
    writing.finish(stopped)


def _tags_with(storage: Storage, records: set[str]) -> list[str]:
    names = []
    for name in history.tag_names(storage):
        with suppress(DamageError):
            names += [] if records.isdisjoint(history.read_tag(storage, name).records) else [name]
    return names


def _require_store_or_empty(storage: Storage) -> None:
    others = [name for name in storage.names("") if name not in _BEFORE_THE_MARKER and not name.startswith(".")]
    # The marker is read again, since another run may be creating the store just now.
    if others and read_marker(storage) is None and not layout.newest_records(storage.names(layout.RECORDS)):
        raise UsageError(
            f"{storage.name} is not an epireel store, and has other files ({', '.join(sorted(others)[:3])}). "
            "Give --out a new or empty folder."
        )
