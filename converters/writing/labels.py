"""Changing what a user says about episodes. No picture is rewritten."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ...common.progress import Progress
from ...common.text import valid_text
from ...schema import columns, layout
from ...schema.errors import UsageError, whole_number
from ...schema.files import read_table
from ...schema.record import FileSum, Labels, Record, Span, to_fields
from ...schema.snapshot import read_record
from ...schema.storage import Storage
from .transaction import Transaction, transaction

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
    before, now = labels.marks_from_convert or [], given.marks_from_convert
    if now is None:
        return labels
    marks = [mark for mark in labels.marks if mark in now or mark not in before]
    marks += [mark for mark in now if mark not in before and mark not in marks]
    return msgspec.structs.replace(labels, marks=marks, marks_from_convert=now)


def label_change(
    task: str | None, outcome: str | None, bad: Iterable[int] | None, reason: str | None, unmark: Iterable[int] | None
) -> Change:
    texts = {name: label_text(name, text) for name, text in (("task", task), ("outcome", outcome)) if text is not None}
    reason = label_text("reason", reason)
    marked, unmarked = _rows("bad", bad), _rows("unmark", unmark)
    if not texts and not marked and not unmarked:
        raise UsageError("Say what to change: a task, an outcome, rows to mark bad or rows to unmark.")
    if (marked and not reason) or (reason and not marked and not unmarked):
        raise UsageError("Rows to mark bad and their reason go together: --bad START:STOP --reason TEXT.")

    def change(record: Record) -> Labels:
        marks = _without(record.labels.marks, *unmarked, reason) if unmarked else record.labels.marks
        if marked and reason:
            if marked[1] > record.frames:
                raise UsageError(f"{record.id} has {record.frames} rows, so {marked[0]}:{marked[1]} is not in it.")
            marks = marks if Span(*marked, reason) in marks else [*marks, Span(*marked, reason)]
        return msgspec.structs.replace(record.labels, **texts, marks=marks)

    return change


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


def label_episodes(storage: Storage, ids: Iterable[str], change: Change, progress: Progress) -> list[str]:
    """Every change is worked out before the first is made, so a wrong call changes nothing."""
    with transaction(storage, progress) as writing:
        table = writing.before.catalog
        paths = dict(zip(table["id"].to_pylist(), table["record"].to_pylist(), strict=True))
        changed = []
        for episode_id in ids:
            if episode_id not in paths:
                raise UsageError(f"{episode_id} is no longer in {storage.name}.")
            record = read_record(storage, paths[episode_id])[0]
            changed += [episode_id] if change(record) != record.labels else []
        for episode_id in changed:
            relabel(writing, paths[episode_id], change)
    return changed


def relabel(writing: Transaction, path: str, change: Change) -> bool:
    """Whether anything changed. New marks bring a new table, so that plain Parquet readers see them."""
    record, fields = read_record(writing.storage, path)
    labels = change(record)
    if labels == record.labels:
        return False
    news: dict[str, Any] = {"labels": fields["labels"] | to_fields(labels)}
    if labels.marks != record.labels.marks:
        table = read_table(writing.storage, record, record.table)
        data = columns.encode_table(columns.with_mask(table, [*record.findings, *labels.marks]))
        news["table"] = f"{layout.TABLES}/{layout.new_revision(record.id, writing.run)}.parquet"
        news["files"] = {name: file for name, file in fields["files"].items() if name != record.table}
        news["files"][news["table"]] = to_fields(FileSum(len(data), layout.checksum(data)))
        writing.begin()
        writing.storage.create(news["table"], data)
    writing.commit(fields | news)
    return True
