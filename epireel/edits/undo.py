"""Undo and redo: taking back the newest call of the log. A redo takes back the newest undo.

An episode gets the record again that the call replaced, with the same pictures and so at no cost. Its edits gain one
that cancels the call's, so that the undo reaches other stores in a merge. If that record was pruned, or the edit is
older than the log or came from another store, the edit is only cancelled, and the files are written again from that.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from epireel.common.progress import Progress
from epireel.common.text import as_lines, counted
from epireel.converters.writing import edit_log
from epireel.converters.writing.locking import transaction
from epireel.converters.writing.revisions import column_files_of, prepare_revision, record_to_edit
from epireel.converters.writing.side_files import readable_removals
from epireel.converters.writing.transaction import Transaction
from epireel.edits.calls import MOST_LISTED, choose_episodes, require_present
from epireel.readers.episode import Episode
from epireel.readers.store import Store, as_store
from epireel.schema import files, findings, history, layout, past
from epireel.schema.errors import DamageError, MissingFileError, RemovedError, StoreError, UsageError
from epireel.schema.history import Call, Effect, Kind
from epireel.schema.migrations.edits import is_real_time
from epireel.schema.record import Checked, Edit, Labels, Record, Span, to_fields
from epireel.schema.snapshot import read_record
from epireel.schema.storage import Location

_OF_EDITS = (Kind.LABEL, Kind.SHIFT, Kind.ADD_COLUMN)
"""The calls that are in the episodes' own edits, whole."""
_LEARNT_SINCE = ("fingerprint", "recording", "source_path", "side_files", "content_digest", "content_sketch")
"""Fields in which a later conversion notes more about the same recording."""
_FINDINGS = "findings"
"""Stands among the keys of a call's records, for its file of findings."""
_REACH_PAST = "To undo an earlier edit, name its episodes, as in --episodes '*'."


class Undone(NamedTuple):
    ids: list[str]
    text: str


class _CannotRestoreError(UsageError):
    """The call must stay. A selection reaches past it."""


@dataclass(frozen=True)
class _Target:
    """What to take back."""

    at: int
    replaced: dict[str, str | None]
    """By episode, the path of the record from before it. With None, its edit is only cancelled."""
    call: Call | None = None
    times: frozenset[int] = frozenset()
    """Its own, and those of the later calls. Any of those that still counts has changed nothing, and goes with it."""
    written: dict[str, str] = field(default_factory=dict)
    """By episode, the path of the last record that the call wrote."""
    findings: int | None = None
    """The call whose findings come back."""

    def __str__(self) -> str:
        when = f"{datetime.fromtimestamp(self.at / 1e9):%Y-%m-%d %H:%M:%S}"
        if self.call is None:
            return f"the edit of {when}"
        return f"call {self.call.number} of {when} ({': '.join(filter(None, [self.call.kind, self.call.summary]))})"


def take_back(
    store: Store | Episode | Location,
    episodes: str | Iterable[str] | None,
    kind: Kind,
    progress: Progress,
    expected_at: int | None = None,
) -> Undone:
    """`kind` is undo or redo. With `expected_at`, it is refused unless the call has that time."""
    chosen = as_store(store)
    require_present(chosen)
    is_whole = episodes is None and not isinstance(store, Episode) and chosen.is_whole
    ids = None if is_whole else choose_episodes(chosen, episodes, "changed").catalog["id"].to_pylist()
    with transaction(chosen.storage, progress) as writing:
        target = _newest(writing, ids, kind)
        if expected_at not in (None, target.at):
            raise UsageError(f"Nothing was undone, because there is a later change from elsewhere: {target}.")
        at, earlier = time.time_ns(), dict(sorted(target.replaced.items()))
        for name in earlier:
            at = edit_log.next_time(record_to_edit(writing, name).labels, at)
        call = target.call
        summary = f"call {call.number}" if call else "an edit that is not in the log"
        writing.plan(kind, at, dict.fromkeys(earlier, Effect.CHANGED), summary, takes_back=call and call.number)
        redone = history.read_call(writing.storage, call.takes_back) if call and call.takes_back else None
        what = _Target(redone.at, {}, redone) if redone else "an earlier edit" if kind == Kind.REDO else target
        extent = f" in {counted(len(earlier), 'episode')}" if earlier else ""
        lines = [f"{'Undid' if kind == Kind.UNDO else 'Redid'} {what}{extent}."]
        if target.findings is not None:
            writing.use_findings(target.findings)
        for name, path in earlier.items():
            now = record_to_edit(writing, name)
            fields = _restored(writing, target, now, path, at) if path else _cancelled(writing, target, now, at)
            writing.commit(fields)
            if len(lines) <= MOST_LISTED and (edits := _describe(now.labels, writing.read(name)[0].labels)):
                lines.append(f"  {name}: {edits}")
    return Undone(sorted(earlier), as_lines(lines))


def _newest(writing: Transaction, ids: list[str] | None, kind: Kind) -> _Target:
    """The newest call that changed any of these episodes, and is not taken back in them. None is the whole store."""
    all_ids = writing.before.catalog["id"].to_pylist() if ids is None else ids
    by_key = {layout.record_key(name): name for name in all_ids}
    taken_back, added, passed = defaultdict[int | None, set[str]](set), set[str](), set[str]()
    digest, times, gap = history.digest_of(writing.before.records), list[int](), 0
    for call in past.calls(writing.storage, writing.before):
        if call.after != digest:  # an earlier release has written here, or an entry is lost
            gap = call.at
            break
        digest = call.before
        times.append(call.at)
        keys = {each.key for each in call.changes if each.effect and (ids is None or each.key in by_key)}
        keys |= {_FINDINGS} if ids is None and call.changes_findings else set()
        keys -= taken_back[call.number] | added
        if ids is not None:  # an episode's own story begins where it was added
            added |= call.keys(Effect.ADDED)
            keys -= added
        if call.kind == Kind.REDO or (call.kind == Kind.UNDO and kind == Kind.UNDO):
            taken_back[call.takes_back] |= keys
        elif keys and kind == Kind.REDO and call.kind != Kind.UNDO:
            break
        elif keys:
            try:
                return _target_of(writing, call, keys, by_key, frozenset(times), passed)
            except _CannotRestoreError:
                if ids is None or kind == Kind.REDO:
                    raise
                passed |= keys
    if kind == Kind.REDO:
        raise UsageError("There is nothing to redo: the newest change of these episodes is not an undo.")
    return _newest_unlogged(writing, all_ids, ids is None, gap, min(times, default=None))


def _target_of(
    writing: Transaction, call: Call, keys: set[str], by_key: dict[str, str], times: frozenset[int], passed: set[str]
) -> _Target:
    """`passed` are the episodes in which a later call stays, so that their earlier records cannot come back."""
    target = _Target(call.at, {}, call, times, findings=call.earlier_findings if _FINDINGS in keys else None)
    if call.kind == Kind.REMOVE:
        raise UsageError(
            f"Nothing was undone. The newest change is {target}, and a removal is permanent. {_REACH_PAST}"
        )
    if new := call.keys(Effect.ADDED) & keys:
        raise UsageError(
            f"Nothing was undone. The newest change is {target}, which added {counted(len(new), 'episode')}. Their "
            f"recordings may be gone, so only `epireel remove` deletes them. {_REACH_PAST}"
        )
    if call.keys(Effect.REMOVED) & keys:
        raise UsageError(
            f"Nothing was undone. The newest change is {target}, which cut recordings otherwise. Convert them again "
            f"with the earlier mapping and --overwrite. {_REACH_PAST}"
        )
    if unreadable := keys - by_key.keys() - {_FINDINGS}:
        raise StoreError(f"Nothing was changed, since the record of {min(unreadable)} cannot be read. Repair it first.")
    for change in (each for each in call.changes if each.key in keys):
        name = by_key[change.key]
        if name not in target.written:
            cause = "were replaced since" if change.key in passed else _obstacle(writing, name, change.old_path or "")
            if not cause or (call.kind in _OF_EDITS and _has_edit(writing, name, call.at)):
                target.replaced[name] = None if cause else change.old_path
            elif call.kind not in _OF_EDITS or change.key not in passed:  # else its labels went with an overwrite
                raise _CannotRestoreError(
                    f"Nothing was changed. The files of {name} from before {target} {cause}."
                    + ("" if call.kind == Kind.UNDO else f" {_REACH_PAST}")
                )
        target.written[name] = change.new_path
    try:
        findings.read_findings(writing.storage, target.findings or 0)
    except DamageError:
        raise _CannotRestoreError(
            f"Nothing was changed. The findings from before {target} were pruned or are damaged."
            + ("" if call.kind == Kind.UNDO else f" {_REACH_PAST}")
        ) from None
    if not target.replaced and target.findings is None:
        raise _CannotRestoreError(f"Nothing is left of {target}.")
    return target


def _has_edit(writing: Transaction, episode_id: str, at: int) -> bool:
    return at in _undoable_times(record_to_edit(writing, episode_id).labels)


def _obstacle(writing: Transaction, episode_id: str, path: str) -> str | None:
    """Why this earlier record cannot come back."""
    try:
        record = read_record(writing.storage, path)[0]
        if record.arrays != writing.stored(episode_id, "arrays"):
            return "are damaged" if files.file_problems(writing.storage, record) else None
        files.read_file(writing.storage, record, record.table)
    except DamageError:
        return "are damaged"
    except MissingFileError:
        return "were pruned"
    except RemovedError:
        return "were erased by a removal"
    return None


def _newest_unlogged(
    writing: Transaction, ids: list[str], is_whole: bool, gap: int, logged_since: int | None
) -> _Target:
    """From the episodes' own edits, which earlier releases and other stores have made.

    The log has all calls from `logged_since` on. `gap` is the time of the last one before those that it lacks.
    """
    times, others = {}, [gap]
    for name in ids:
        labels = record_to_edit(writing, name).labels
        times[name] = _last_change(labels) or 0
        others += [labels.checked.at] if labels.checked else []
    if not (since := max(times.values(), default=0)):
        raise UsageError("These episodes have no edit to undo.")
    others += [each.at for each in readable_removals(writing.storage, writing.before.removed.values())]
    if is_whole and (since == gap or any(since < at < (logged_since or at + 1) for at in others)):
        raise UsageError(
            "Nothing was undone. The newest change is not in the log, and is no label or shift. It may be a removal, "
            f"a check's marks or a conversion. {_REACH_PAST}"
        )
    return _Target(since, {name: None for name, at in times.items() if at == since})


def _restored(writing: Transaction, target: _Target, now: Record, path: str, at: int) -> dict[str, Any]:
    then = read_record(writing.storage, path)[0]
    is_same_recording = then.fingerprint.content == now.fingerprint.content
    times = _times_of(writing, target, now) if is_same_recording else {edit.at for edit in _all_edits(now.labels)}
    labels = _with_edits_cancelled(edit_log.labels_of(then), now.labels, times, at)
    if is_same_recording and labels.checked != now.labels.checked:  # the newest marks win in a merge
        newest = max(at, now.labels.checked.at + 1 if now.labels.checked else 0)
        labels = replace(labels, checked=Checked(newest, labels.checked.marks if labels.checked else []))
    missing = set(labels.columns.values()) - column_files_of(writing.storage, then).keys()
    column_files = {key: place for key, place in column_files_of(writing.storage, now).items() if key in missing}
    fields, present = prepare_revision(writing, path, labels, column_files), to_fields(now)
    if is_same_recording:
        fields |= {name: present[name] for name in _LEARNT_SINCE}
    if then.arrays == now.arrays:  # later values of derived columns stay, for a redo
        fields["files"] = {name: sums for name, sums in present["files"].items() if name != now.table} | fields["files"]
    if fields["table"] == then.table != now.table:  # that table is in the history
        fields["table"] = f"{layout.TABLES}/{layout.new_revision(now.id, writing.run)}.parquet"
        fields["files"][fields["table"]] = fields["files"].pop(then.table)
        writing.begin()
        writing.storage.create(fields["table"], files.read_file(writing.storage, then, then.table))
    return fields


def _times_of(writing: Transaction, target: _Target, now: Record) -> set[int]:
    """Of the edits that the call made or merged. Those that a later merge has brought unnoticed are not among them."""
    times = {*target.times, *(edit.at for edit in now.labels.edits if edit.by_convert and edit.at >= target.at)}
    if target.call and target.call.kind == Kind.CONVERT:
        labels = now.labels
        with suppress(MissingFileError, DamageError):
            labels = read_record(writing.storage, target.written[now.id])[0].labels
        times.update(edit.at for edit in _all_edits(labels))
    return times


def _all_edits(labels: Labels) -> list[Edit]:
    return [*labels.edits, *edit_log.shifts_as_edits(labels)]


def _with_edits_cancelled(then: Labels, now: Labels, times: Collection[int], at: int) -> Labels:
    """The earlier labels with all later edits, and an undo of those that have these times."""
    known, later = {edit.at for edit in _all_edits(then)}, defaultdict[int, list[Edit]](list)
    for edit in _all_edits(now):
        if edit.at not in known and is_real_time(edit.at):
            later[edit.at].append(edit)
    cancels, undone = [], set[int]()
    for when in sorted(later, reverse=True):
        if when in undone:
            continue
        targets = {each for edit in later[when] for each in edit.cancels}
        is_undo = all(edit.kind == "undo" for edit in later[when])
        if when not in times or (is_undo and targets.isdisjoint(known)):  # that has taken back only later edits
            undone |= targets if is_undo else set()
        else:
            cancels.append(when)
    edits = [edit for edit in now.edits if edit.at in later]
    edits += [Edit(at, "undo", cancels=tuple(sorted(cancels)))] if cancels else []
    shifts = sorted([*then.shifts, *(each for each in now.shifts if each.at in later)], key=lambda each: each.at)
    return edit_log.with_edits(replace(then, shifts=shifts), edits)


def _cancelled(writing: Transaction, target: _Target, now: Record, at: int) -> dict[str, Any]:
    before, since = now.labels, target.at
    after = _undone_since(before, since, at, target.times or None)
    is_retimed = any(edit.kind == "retimed" and edit.at > since for edit in edit_log.active_edits(before))
    if is_retimed and _restores_rows(before, after):
        raise UsageError(f"{now.id} has other rows than at its last edit, so that edit cannot be undone.")
    return prepare_revision(writing, writing.stored(now.id, "record"), after, {})


def _last_change(labels: Labels) -> int | None:
    """The time of the latest edit that a reader would notice if it were undone."""
    now = edit_log.effect(labels)
    times = reversed(_undoable_times(labels))
    return next((at for at in times if edit_log.effect(_undone_since(labels, at, 0)) != now), None)


def _undoable_times(labels: Labels) -> list[int]:
    """The task and the outcome that an episode was converted with are no edits."""
    edits = _user_edits(labels)
    first = min((edit.at for edit in edits if not edit.by_convert), default=None)
    return sorted({edit.at for edit in edits if is_real_time(edit.at) and first is not None and first <= edit.at})


def _user_edits(labels: Labels) -> list[Edit]:
    edits = [*edit_log.active_edits(labels), *edit_log.shifts_as_edits(labels)]
    return [edit for edit in edits if edit.kind not in edit_log.NOTE_KINDS]


def _undone_since(labels: Labels, since: int, now: int, only: Collection[int] | None = None) -> Labels:
    if not (times := tuple(at for at in _undoable_times(labels) if at >= since and (only is None or at in only))):
        return labels
    return edit_log.with_edits(labels, [Edit(edit_log.next_time(labels, now), "undo", cancels=times)])


def _restores_rows(before: Labels, after: Labels) -> bool:
    """Whether a mark or a span comes back."""

    def marks(labels: Labels) -> set[tuple[str | None, Span]]:
        return {(key, mark) for key in (None, *before.shifted_keys) for _, mark in labels.marks_in(key)}

    return not marks(after) <= marks(before) or not set(after.spans) <= set(before.spans)


def _describe(before: Labels, after: Labels) -> str:
    """The edits that have gone, or come back."""
    edits = sorted(set(_user_edits(before)) ^ set(_user_edits(after)), key=lambda edit: (edit.at, repr(edit)))
    return "; ".join(
        f"{edit_log.describe_target(edit)} {edit_log.describe_value(edit)}" for edit in edits[:MOST_LISTED]
    )
