"""Changing what a user says about episodes. No picture is encoded again."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import msgspec

from ...common.progress import Progress
from ...common.text import valid_text
from ...schema import columns, layout
from ...schema.errors import UsageError, whole_number
from ...schema.files import read_table
from ...schema.record import CHECK_MARKS, CheckedRows, FileSum, Labels, Record, Span, to_fields
from ...schema.snapshot import read_record
from ...schema.storage import Storage
from .shifted_files import CHANGED_FIELDS, write_shifted
from .transaction import Transaction, transaction

T = TypeVar("T")

LABELLED = ("task", "outcome")
Change = Callable[[Record], Labels]


def label_text(name: str, text: str | None) -> str | None:
    if text is not None and (not isinstance(text, str) or not text.strip()):
        raise UsageError(f"{name} must be some text, not {text!r}.")
    return text and valid_text(text)


def with_given(labels: Labels, given: Labels) -> Labels:
    """Apply what a convert brings. Running the same command again does not undo a label set since."""
    news = {
        name: text for name in LABELLED if (text := getattr(given, name)) not in (None, labels.from_convert.get(name))
    }
    labels = msgspec.structs.replace(labels, **news, from_convert=labels.from_convert | news)
    checked = max(filter(None, [labels.checked, given.checked]), key=attrgetter("at"), default=None)
    labels = msgspec.structs.replace(
        labels,
        shifts=sorted(_joined(labels.shifts, given.shifts), key=attrgetter("at")),
        checked=checked,
        dismissed=_joined(labels.dismissed, given.dismissed),
    )
    before, now = labels.marks_from_convert or [], given.marks_from_convert
    if now is None:
        return labels
    marks = [mark for mark in labels.marks if mark in now or mark not in before]
    marks += [mark for mark in now if mark not in before and mark not in marks]
    return msgspec.structs.replace(labels, marks=marks, marks_from_convert=now)


def _joined(own: list[T], more: list[T]) -> list[T]:
    return own + [each for each in more if each not in own]


def later_than(times: Iterable[int]) -> int:
    """Now, in nanoseconds, unless this machine's clock is behind the one that made those."""
    return max([time.time_ns(), *(each + 1 for each in times)])


def label_change(
    task: str | None,
    outcome: str | None,
    bad: Iterable[int] | None,
    reason: str | None,
    unmark: Iterable[int] | None,
    dismiss: Sequence[tuple[str, str | None]],
) -> Change:
    texts = {name: label_text(name, text) for name, text in (("task", task), ("outcome", outcome)) if text is not None}
    reason = label_text("reason", reason)
    marked, unmarked = _rows("bad", bad), _rows("unmark", unmark)
    if not texts and not marked and not unmarked and not dismiss:
        raise UsageError(
            "Say what to change: a task, an outcome, rows to mark bad or to unmark, or a check to dismiss."
        )
    if (marked and not reason) or (reason and not marked and not unmarked):
        raise UsageError("Rows to mark bad and their reason go together: --bad START:STOP --reason TEXT.")

    def change(record: Record) -> Labels:
        marks = _without(record.labels.marks, *unmarked, reason) if unmarked else record.labels.marks
        if marked and reason:
            if marked[1] > record.frames:
                raise UsageError(f"{record.id} has {record.frames} rows, so {marked[0]}:{marked[1]} is not in it.")
            marks = marks if Span(*marked, reason) in marks else [*marks, Span(*marked, reason)]
        dismissed = [CheckedRows(check, key, 0, record.frames) for check, key in dismiss]
        dismissed += _checks_marks_in(record, *unmarked, reason) if unmarked else []
        return msgspec.structs.replace(
            record.labels, **texts, marks=marks, dismissed=_joined(record.labels.dismissed, dismissed)
        )

    return change


def _checks_marks_in(record: Record, start: int, stop: int, reason: str | None) -> list[CheckedRows]:
    found = []
    for mark in record.labels.checked.marks if record.labels.checked else []:
        if reason in (None, mark.reason, mark.check):
            for asked in record.rows_as_converted(mark.check, mark.key, start, stop):
                both = msgspec.structs.replace(
                    mark, start=max(mark.start, asked.start), stop=min(mark.stop, asked.stop)
                )
                found += record.labels.undismissed(both) if both.start < both.stop else []
    return found


def _rows(name: str, rows: Iterable[int] | None) -> tuple[int, int] | None:
    if rows is None:
        return None
    if not isinstance(rows, tuple | list) or len(rows) != 2:
        raise UsageError(f"{name} must be (start, stop), not {rows!r}.")
    start = whole_number(f"The start of {name}", rows[0], 0)
    return start, whole_number(f"The stop of {name}", rows[1], start + 1)


def _without(marks: list[Span], start: int, stop: int, reason: str | None) -> list[Span]:
    kept = []
    for mark in marks:
        if reason in (None, mark.reason) and mark.start < stop and start < mark.stop:
            ends = ((mark.start, start), (stop, mark.stop))
            kept += [Span(first, last, mark.reason) for first, last in ends if first < last]
        else:
            kept.append(mark)
    return kept


def label_episodes(
    storage: Storage, ids: Iterable[str], change: Change, progress: Progress, title: str | None = None
) -> list[str]:
    """All files are written before the first record is, so a wrong call or an early end changes nothing."""
    with transaction(storage, progress) as writing:
        changed: dict[str, Labels] = {}
        for episode_id in ids:
            if not writing.holds(episode_id):
                raise UsageError(f"{episode_id} is no longer in {storage.name}.")
            record = read_record(storage, writing.stored(episode_id, "record"))[0]
            changed |= {episode_id: labels} if (labels := change(record)) != record.labels else {}
        prepared = []
        with progress.counting(title or "", len(changed) if title else 0, "episode"):
            for episode_id, labels in changed.items():
                prepared.append(_prepare(writing, *read_record(storage, writing.stored(episode_id, "record")), labels))
                progress.advance()
        for fields in prepared:
            writing.commit(json.loads(fields))
    return list(changed)


def relabel(writing: Transaction, path: str, change: Change) -> bool:
    """Whether anything changed."""
    record, fields = read_record(writing.storage, path)
    if (labels := change(record)) == record.labels:
        return False
    writing.commit(json.loads(_prepare(writing, record, fields, labels)))
    return True


def _prepare(writing: Transaction, record: Record, fields: dict[str, Any], labels: Labels) -> str:
    """The new record, as text since that is small. A new mask brings a new table, so that plain readers see it."""
    requires = [name for name in record.requires if name != CHECK_MARKS] + [CHECK_MARKS] * labels.has_check_marks
    news: dict[str, Any] = {"labels": fields["labels"] | to_fields(labels), "requires": requires}
    relabelled = msgspec.structs.replace(record, labels=labels)
    if labels.totals != record.labels.totals:
        writing.begin()
        shifted = to_fields(write_shifted(writing.storage, writing.run, relabelled))
        news |= {name: shifted[name] for name in CHANGED_FIELDS}
    elif relabelled.bad_spans != record.bad_spans:
        table = read_table(writing.storage, record, record.table)
        data = columns.encode_table(columns.with_mask(table, relabelled.bad_spans))
        news["table"] = f"{layout.TABLES}/{layout.new_revision(record.id, writing.run)}.parquet"
        news["files"] = {name: file for name, file in fields["files"].items() if name != record.table}
        news["files"][news["table"]] = to_fields(FileSum(len(data), layout.checksum(data)))
        writing.begin()
        writing.storage.create(news["table"], data)
    return json.dumps(fields | news)
