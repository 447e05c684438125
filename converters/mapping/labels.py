"""A stored episode's labels on the rows of a mapping. Marks, spans and derived columns keep their times.

The new rows are made from the episode as it reads, so its shifts are part of them, and are no labels any more. Each
edit keeps its time, by which a later run knows it again.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import msgspec
import pyarrow as pa

from epireel.converters.mapping.rows import Rows
from epireel.converters.writing import edit_log
from epireel.converters.writing.edit_log import IncomingLabels
from epireel.converters.writing.revisions import column_digest
from epireel.schema import columns
from epireel.schema.findings import Findings
from epireel.schema.record import Checked, CheckedRows, Edit, Labels, Record


def of_whole_episode(labels: Labels, without: Collection[str] = ()) -> Labels:
    """Those that are about no rows. `without` are kinds of edit that a rule gives anew."""
    edits = [edit for edit in labels.edits if edit.kind not in (*edit_log.ABOUT_ROWS, *without)]
    from_convert = {name: text for name, text in labels.from_convert.items() if name not in without}
    return edit_log.with_edits(Labels(from_convert=from_convert), edits)


def on_new_rows(
    incoming: IncomingLabels,
    record: Record,
    table: pa.Table,
    rows: Rows,
    times: pa.ChunkedArray,
    names: Mapping[str, str | None],
) -> IncomingLabels:
    """`incoming` gets the labels of the record's rows, whose `table` has its derived columns. `times` are those that
    the new table has. `names` has the new name of each key that has one, or None for a key that is left out."""
    labels, files = record.labels, {}

    def checked(mark: CheckedRows) -> list[CheckedRows]:
        frames, key = record.shift_of(mark.key), mark.key and names.get(mark.key, mark.key)
        pairs = rows.touching(mark.start - frames, mark.stop - frames) if key or not mark.key else []
        return [CheckedRows(mark.check, key, *pair) for pair in pairs]

    edits = [
        Edit(edit.at, "mark", mark.reason, rows=pair)
        for edit, mark in labels.shown_marks(record.frames)
        for pair in rows.touching(mark.start, mark.stop)
    ]
    active = edit_log.active_edits(labels)
    edits += [
        Edit(edit.at, "span", value=span.reason, rows=pair)
        for edit, span in edit_log.spans_of(active)
        for pair in rows.during(span.start, span.stop)
    ]
    for edit in active:
        if edit.kind == "dismiss" and edit.name and edit.rows:
            dismissed = checked(CheckedRows(edit.name, None if edit.value is None else str(edit.value), *edit.rows))
            edits += [Edit(edit.at, "dismiss", each.check, each.key, (each.start, each.stop)) for each in dismissed]
    for name, edit in edit_log.columns_of(labels).items():
        if name in labels.columns:
            data = columns.encode_table(pa.table({"timestamp_ns": times, columns.VALUES: rows.values_of(table[name])}))
            files[digest := column_digest(data)], new = data, names.get(name) or name
            inputs = filter(None, (names.get(key, key) for key in sorted(edit_log.inputs_of(labels, edit))))
            edits += [Edit(edit.at, "column", new, digest), *(Edit(edit.at, "input", new, key) for key in inputs)]
    marks = labels.checked and Checked(labels.checked.at, [new for old in labels.checked.marks for new in checked(old)])
    mapped = edit_log.with_edits(msgspec.structs.replace(incoming.labels or Labels(), checked=marks), edits)
    return replace(
        incoming,
        labels=mapped,
        column_files=files,
        replaces=edit_log.times_of(labels),
        findings=incoming.findings and _findings_on(incoming.findings, rows, names),
    )


def _findings_on(found: Findings, rows: Rows, names: Mapping[str, str | None]) -> Findings:
    """Those that may spoil rows, so that an export still stops. They are out of date: the new rows were not checked."""
    ((episode_id, checked),) = found.episodes.items()
    moved = [
        msgspec.structs.replace(each, key=key, start=start, stop=stop)
        for each in checked.findings
        if each.spoils and ((key := each.key and names.get(each.key, each.key)) or not each.key)
        for start, stop in rows.touching(each.start, each.stop)
    ]
    moved += [msgspec.structs.replace(each, stop=len(rows)) for each in checked.repeats]
    checked = msgspec.structs.replace(checked, arrays="", frames=len(rows), shifts={}, findings=moved, groups=[])
    return Findings({episode_id: checked})
