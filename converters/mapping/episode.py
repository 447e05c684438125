"""Applies a rule to an episode, which gives one episode, or one for each cut."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from epireel.common.text import counted, plain_text
from epireel.converters.mapping import source_rows
from epireel.converters.mapping.cuts import cut_rows
from epireel.converters.mapping.keys import NOT_FINITE, STATE_GAP, Column, Keys
from epireel.converters.mapping.parsing import WHERE_COLUMNS
from epireel.converters.mapping.resampling import SAME_TIME_NS, Places
from epireel.converters.mapping.rows import Rows
from epireel.converters.mapping.rules import VECTORS, Lookup, Mapping, MisfitError, Rule
from epireel.converters.mapping.vectors import MappedVector, VectorMaker
from epireel.converters.writing.content import motion_digests
from epireel.converters.writing.draft import UNUSUAL_VIDEO, Draft, StreamDraft, is_timed
from epireel.converters.writing.revisions import own_reasons, owners
from epireel.schema import catalog, columns, layout, spans
from epireel.schema.errors import suggest
from epireel.schema.record import (
    SOURCE_ROWS,
    Description,
    Key,
    Mapped,
    Record,
    Request,
    Span,
    bounds,
    spans_where,
    text_spans,
)
from epireel.schema.spaces import qualify_spaces
from epireel.schema.spans import Array, nearest
from epireel.schema.times import measured_rate

_TIME = "timestamp_ns"
_METADATA = "metadata/"
_EARLIEST, _LATEST = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class MappedEpisode:
    id: str
    draft: Draft
    rows: Rows


def catalog_row(draft: Draft, episode_id: str, flags: dict[str, str]) -> pa.Table:
    """What `where` sees of a recording. `flags` are the task and the outcome of the run."""
    description = draft.description
    values = {name: getattr(description, name, None) for name in WHERE_COLUMNS} | flags
    values |= {"id": episode_id, "frames": len(draft.table), "path_under_src": description.source_path}
    values |= {f"{name}_space": getattr(description, name).space for name in VECTORS}
    return catalog.with_fields(pa.Table.from_pylist([values | {"fields": "{}"}], catalog.SCHEMA))


class EpisodeMapper:
    """Raises MisfitError, before any episode is made, if the rule does not fit."""

    def __init__(
        self, mapping: Mapping, rule: Rule, episode_id: str, draft: Draft, stored: Record | None, row: pa.Table
    ) -> None:
        """For an episode of a store, `stored` is its record, and `draft` has its rows as they read."""
        self._rule, self._id, self._stored, self._row = rule, episode_id, stored, row
        draft = draft if stored else source_rows.with_source_rows(draft, draft)
        self._assumed_fps = None if draft.needs_a_rate or not draft.has_no_clock else draft.description.fps
        if rule.recorded_fps and draft.has_no_clock:
            draft = _at_recorded_rate(draft, rule.recorded_fps)
        self._draft, self._old = draft, draft.description
        marks = [*stored.check_marks, *stored.labels.marks, *stored.moved_marks] if stored else []
        self._keys = keys = Keys(draft, marks, stored.labels.spans if stored else [])
        given = {name: name for name in draft.streams} if rule.streams is None else rule.streams
        self._streams = {new: keys.stream(old, "streams", new) for new, old in given.items()}
        self._tactile = {self._new_stream(name, "tactile", place) for place, name in enumerate(rule.tactile)}
        self._columns = self._choose_columns()
        dataset = episode_id.rpartition("/")[0]
        if split := self._old.decisions.get("split"):  # the splits of a dataset share their spaces
            dataset = dataset.removesuffix(f"/{split}")
        self._vectors = {name: VectorMaker(keys, rule, name, mapping.layouts.get(name), dataset) for name in VECTORS}
        self._decided = {name: each.decisions for name, each in self._vectors.items() if each.decisions}
        self._cuts = cut_rows(keys, rule.cut)
        self._texts = {name: self._lookup(name) for name in ("task", "outcome")}

    @cached_property
    def names(self) -> dict[str, str | None]:
        """The new name of each stream and column, or None for a stream that is left out."""
        names: dict[str, str | None] = dict.fromkeys(self._draft.streams)
        names |= {old: new for new, old in reversed(self._streams.items())}
        renamed = {each.name: new for new, each in self._columns.items() if not each.signal}
        return names | {old: new for old, new in renamed.items() if old not in VECTORS}

    @property
    def table(self) -> pa.Table:
        return self._draft.table

    @property
    def ids(self) -> list[str]:
        is_whole = self._cuts == [slice(0, len(self._draft.table))]
        return [self._id] if is_whole else [layout.cut_id(self._id, number) for number in range(len(self._cuts))]

    def episodes(self) -> Iterator[MappedEpisode]:
        for number, (episode_id, old) in enumerate(zip(self.ids, self._cuts, strict=True)):
            times = self._keys.steady_times.copy()
            times[old] = np.maximum.accumulate(times[old])
            if self._rule.fps:
                rows = Rows.on_grid(times, old, self._rule.fps, any(each.sums for each in self._vectors.values()))
            else:
                rows = Rows.unchanged(times, old)
            yield MappedEpisode(episode_id, self._episode(episode_id, number, rows), rows)

    def _new_stream(self, name: str, *path: str | int) -> str:
        old = None if name in self._streams else self._keys.stream(name, *path)
        if (new := next((new for new, each in self._streams.items() if name == new or each == old), None)) is None:
            raise MisfitError(f"{name} is not among the streams. {suggest(name, self._streams)}", *path)
        if self._draft.streams[self._streams[new]].pictures.coding.is_depth:
            raise MisfitError(f"{name} has 16-bit pixels, so it cannot be tactile.", *path)
        return new

    def _choose_columns(self) -> dict[str, Column]:
        """All of the table's, by their new names, and those that the rule takes from signals."""
        asked = {new: self._keys.column(old, "columns", new) for new, old in self._rule.columns.items()}
        moved = {each.name for each in asked.values() if not each.signal}
        own = {name: each for name, each in self._keys.columns.items() if not each.signal and name not in VECTORS}
        staying = {name: each for name, each in own.items() if name not in moved}
        of_streams = {name: new for new in self._streams for name in (new, columns.source_index(new))}
        for name in asked.keys() & {*staying, *of_streams}:
            raise MisfitError(f"the name {name!r} is taken. Choose another, or rename that key too.", "columns", name)
        for name in staying.keys() & of_streams.keys():
            advice = "Choose another name, or rename that under `columns`."
            raise MisfitError(f"a column has the name {name!r}. {advice}", "streams", of_streams[name])
        return staying | asked

    def _lookup(self, name: str) -> str | Column | None:
        """The rule's task or outcome: one text, or a column of them."""
        given: str | Lookup | None = getattr(self._rule, name)
        if not isinstance(given, Lookup):
            return given
        if not self._keys.has(given.key):
            found = {key: value for key, value in self._row.to_pylist()[0].items() if not isinstance(value, list)}
            found = dict(_flat(self._old.source_metadata, _METADATA)) | found
            if given.key not in found:
                texts = [key for key, column in self._keys.columns.items() if column.is_text]
                known = suggest(given.key, [*texts, *found])
                raise MisfitError(f"there is no key {given.key!r}. {known}", name, "from")
            value = found[given.key]
            return _as_outcome(value) if name == "outcome" else None if value is None else str(value)
        column = self._keys.column(given.key)
        if not column.is_text and (name == "task" or len(self._keys.numbers(given.key, name, "from").names) > 1):
            wanted = "text" if name == "task" else "text or one flag a row"
            raise MisfitError(f"{given.key} must be {wanted}, and is {column.values.type}.", name, "from")
        return column

    def _episode(self, episode_id: str, number: int, rows: Rows) -> Draft:
        old, rule = self._old, self._rule
        made = {name: maker.make(rows) for name, maker in self._vectors.items()}
        period = self._period(number)
        signals, messages = self._signals(period)
        streams = {new: self._stream(new, number, rows) for new in self._streams}
        table = self._table(episode_id, rows, made, streams)
        mapped, whole = self._mapped(number, messages, signals[SOURCE_ROWS], table), signals[SOURCE_ROWS]
        signals[SOURCE_ROWS] = whole.drop_columns(list(mapped.same_columns))
        vectors = {name: maker.vector for name, maker in self._vectors.items()}
        changed = {name for name, maker in self._vectors.items() if not maker.is_the_sources}
        original_keys = {self.names.get(new, new): own for new, own in old.original_keys.items() if new not in changed}
        original_keys |= {new: old.original_keys.get(own, own) for own, new in self.names.items() if new != own}
        is_whole = len(self.ids) == 1 and episode_id == self._id
        own_rate = None if is_whole or old.clock == "frame_rate" else measured_rate(self._keys.steady_times[rows.old])
        description = msgspec.structs.replace(
            old,
            **vectors,
            **self._labels(rows, period),
            **self._of_streams(),
            absent={name: maker.absent for name, maker in self._vectors.items() if maker.absent is not None},
            fps=rule.fps or own_rate or old.fps,
            declared_fps=rule.fps or old.declared_fps,
            findings=self._findings(rows, made["state"]),
            segments=None if old.segments is None else [new for each in old.segments for new in rows.inside(*each)],
            held_out=None if old.held_out is None else rows.held_out(old.held_out),
            original_keys={new: own for new, own in original_keys.items() if new},
            notes=[*old.notes, *self._notes],
            not_kept=[*old.not_kept, *self._not_kept],
            mapping=mapped,
        )
        description = qualify_spaces(description, episode_id)
        digests = motion_digests(whole, source_rows.source_keys(description))
        keys = self._keys_of(table, description)
        return Draft(description, table, keys, streams, signals, digests, self._draft.shared_files)

    def _period(self, number: int) -> tuple[int, int]:
        """The times that belong to a cut. A gap after it does too, unless the mapping leaves out rows there."""
        old, times = self._cuts[number], self._keys.steady_times
        first = _EARLIEST if old.start == 0 else int(times[old].min())
        return first, _LATEST if old.stop == len(times) else max(int(times[old.stop]), int(times[old].max()) + 1)

    def _signals(self, period: tuple[int, int]) -> tuple[dict[str, pa.Table], dict[str, tuple[int, int]]]:
        """A cut has the messages of its period and the one before, which still holds. Also gives which they are."""
        dropped = [name for name in self._draft.streams if not self.names[name]]
        left_out = {f"{name}_originals" for name in dropped}  # they are its pictures
        signals, messages = dict[str, pa.Table](), {}
        for name, table in self._draft.signals.items():
            if name not in left_out and is_timed(table) and period != (_EARLIEST, _LATEST):
                times = table[_TIME].fill_null(_EARLIEST).to_numpy()
                inside = np.flatnonzero((times >= period[0]) & (times < period[1]))
                first = int(inside[0]) if len(inside) else int((times < period[0]).sum())
                is_held = first > 0 and (not len(inside) or times[first] > period[0] + SAME_TIME_NS)
                messages[name] = first - int(is_held), int(inside[-1]) + 1 if len(inside) else first
                table = table[slice(*messages[name])]
            signals |= {} if name in left_out else {name: table}
        return signals, messages

    def _mapped(self, number: int, messages: dict[str, tuple[int, int]], source: pa.Table, table: pa.Table) -> Mapped:
        before = self._old.mapping
        assert before
        offsets = {name: first for name, (first, _) in before.messages.items()}
        moved = {name: (offsets.get(name, 0) + a, offsets.get(name, 0) + b) for name, (a, b) in messages.items()}
        moved.pop(SOURCE_ROWS, None)
        step = {"rule": self._rule.recorded(), **({"taken": self._decided} if self._decided else {})}
        step |= {"shifts": self._stored.labels.totals} if self._stored and self._stored.labels.totals else {}
        streams = {new: before.streams[old] for new, old in self._streams.items()}
        renamed = {columns.source_index(old): columns.source_index(new) for new, old in streams.items()}
        renamed |= {old: new for old, new in self.names.items() if new}
        first = source["frame_index"][0].as_py()
        return Mapped(
            steps=[*before.steps, step],
            source=before.source,
            rows=(first, first + len(source)),
            same_columns=source_rows.same_columns(source, table, renamed) if len(source) == len(table) else {},
            streams=streams,
            messages=before.messages | moved,
            cuts=len(self._cuts),
            digest=layout.checksum(columns.encode_table(table))[:16] if self._stored else None,
        )

    @cached_property
    def _derived(self) -> list[str]:
        """The columns that a user's edits have added. They come along as labels."""
        added = columns.added_columns(self._stored.labels) if self._stored else []
        return [self.names.get(name) or name for name in added]

    def _stream(self, new: str, number: int, rows: Rows) -> StreamDraft:
        stream, old = self._draft.streams[self._streams[new]], rows.old
        frames, kept = self._nearest_frames(self._streams[new], rows), None
        if old != slice(0, len(stream.rows)):
            own, is_followed = stream.rows[old], any(each.start == old.stop for each in self._cuts[number + 1 :][:1])
            stop = stream.rows[old.stop] if is_followed else 0
            stop = stream.pictures.count if old.stop == len(stream.rows) else max(stop, own.max() + 1)
            kept = range(int(own.min()) if old.start else 0, int(stop))
        kind = "tactile" if new in self._tactile else stream.kind
        return StreamDraft(stream.pictures, frames, kind, None if kept else stream.clock, kept)

    def _nearest_frames(self, name: str, rows: Rows) -> Array:
        """By the camera's own clock if it has one. Going by the nearest row would round twice."""
        stream, old = self._draft.streams[name], self._old
        by_row: Array = stream.rows[rows.nearest]
        is_damaged = {"lost_packets", "size_varies"} & set(old.decisions.get(UNUSUAL_VIDEO, {}).get(name, ()))
        if not self._rule.fps or stream.clock is None or old.alignment != "time" or is_damaged:
            return by_row
        clock = self._draft.signals[stream.clock][_TIME].to_numpy()[: stream.pictures.count]
        if len(clock) <= stream.rows.max() or (np.diff(clock) < 0).any():
            return by_row
        after = np.minimum(rows.before + 1, rows.old.stop - 1)
        frames = nearest(clock, rows.times).clip(stream.rows[rows.before], stream.rows[after])
        return np.asarray(stream.pictures.usual_rows()[frames])

    def _table(
        self, episode_id: str, rows: Rows, made: dict[str, MappedVector], streams: dict[str, StreamDraft]
    ) -> pa.Table:
        state, action, maker = made["state"], made["action"], self._vectors["action"]
        present = np.delete(action.valid, maker.absent or [], axis=1)
        is_valid = np.asarray(present.all(axis=1) & present.any(axis=1))
        common = {
            "episode": pa.repeat(episode_id, len(rows)),
            "frame_index": np.arange(len(rows)),
            _TIME: rows.times if self._rule.fps else self._draft.table[_TIME][rows.old],
            "state": columns.from_numpy(state.values),
            "state_valid": columns.from_numpy(state.valid),
            "action": columns.from_numpy(action.values, is_valid),
            "action_valid": is_valid,
            "bad": pa.repeat(False, len(rows)),
            "bad_reasons": pa.nulls(len(rows), columns.COMMON.field("bad_reasons").type),
        }
        table = pa.table(common, schema=columns.COMMON)
        for name, stream in streams.items():
            table = table.append_column(columns.source_index(name), pa.array(stream.rows, pa.int64()))
        for name, column in self._columns.items():
            if name not in self._derived:
                table = table.append_column(name, _at_rows(column, rows))
        return table

    def _keys_of(self, table: pa.Table, description: Description) -> dict[str, Key]:
        keys = {name: key for name in table.column_names if (key := self._draft.keys.get(name))}
        keys |= {columns.source_index(name): Key("column", (), "int64") for name in self._streams}
        for name in VECTORS:
            vector, absent = getattr(description, name), description.absent.get(name)
            shape, lacking = (len(vector.names),), None if absent is None else tuple(absent)
            keys[name] = Key("column", shape, "float32", vector.space, absent=lacking)
        keys["state_valid"] = Key("column", keys["state"].shape, "bool", description.state.space)
        for name, column in self._columns.items():
            keys.pop(name, None)
            if name not in self._derived:
                key = columns.key_of(table[name]) if column.signal else self._draft.keys.get(column.name)
                keys |= {name: key} if key else {}
        return {name: keys[name] for name in table.column_names if name in keys}

    def _findings(self, rows: Rows, state: MappedVector) -> list[Span]:
        """Without those of a stream that is left out."""
        reasons: dict[str, list[str]] = {reason: [] for name in self._draft.streams for reason in own_reasons(name)}
        for new, old in self._streams.items():
            for before, after in zip(own_reasons(old), own_reasons(new), strict=True):
                reasons[before].append(after)
        maker = self._vectors["state"]
        renamed = [
            Span(span.start, span.stop, reason)
            for span in self._old.findings
            for reason in reasons.get(span.reason, [span.reason])
            if span.reason not in (NOT_FINITE, STATE_GAP) or maker.is_the_sources  # it may be in another element
        ]
        findings = rows.bad(renamed + (self._steps_back(rows.old) if self._rule.fps else []))
        lacks = ~state.has_sample
        if not maker.is_the_sources:
            gaps = rows.bad(span for span in self._old.findings if span.reason == STATE_GAP)
            lacks |= spans.to_mask(bounds(gaps), len(rows)) & ~np.delete(state.valid, maker.absent or [], 1).all(axis=1)
        findings += spans_where(~rows.is_covered, "gap") + spans_where(lacks & rows.is_covered, STATE_GAP)
        if not maker.is_the_sources or self._rule.fps:
            is_known = spans.to_mask(bounds([span for span in findings if span.reason == NOT_FINITE]), len(rows))
            findings += spans_where(~state.is_finite & ~is_known, NOT_FINITE)
        return findings

    def _steps_back(self, old: slice) -> list[Span]:
        times = self._keys.steady_times[old]
        found = spans.as_pairs(old.start + spans.runs(times < np.maximum.accumulate(times)))
        return [Span(*pair, "step_back") for pair in found]

    def _labels(self, rows: Rows, period: tuple[int, int]) -> dict[str, Any]:
        """The task and the outcome."""
        task, outcome = self._texts["task"], self._texts["outcome"]
        if isinstance(task, Column):
            tasks = text_spans(_held(task, rows, period).values.to_pylist())
            tasks = [Span(span.start, span.stop, plain_text(span.reason)) for span in tasks]
        else:
            tasks = [] if task else rows.texts(self._old.task_spans)
        first = tasks[0].reason or None if tasks else None if isinstance(task, Column) else task or self._old.task
        if isinstance(outcome, Column):
            is_inside = (outcome.times >= period[0]) & (outcome.times < period[1])
            own = outcome.values.filter(is_inside) if outcome.signal else outcome.values[rows.old]
            values = [each[0] if isinstance(each, list) else each for each in own.to_pylist()]
            values = [each for each in values if each is not None and each == each and each != ""]
            outcome = _as_outcome(values[-1] if outcome.is_text else max(values)) if values else None
        elif self._rule.outcome is None:
            outcome = self._old.outcome
        return {"task": first, "task_spans": tasks if len(tasks) > 1 else [], "outcome": outcome}

    def _of_streams(self) -> dict[str, Any]:
        """The fields of the description that name streams or columns."""
        old, pairs = self._old, self._streams.items()
        derived = {new: list(old.derived.get(own, [])) for new, own in pairs}
        for new, own in pairs:  # a tactile stream's columns are found by its name
            derived[new] += [f"{own}_*"] if new != own and self._draft.streams[own].kind == "tactile" else []
            moved = [
                each for name, each in self.names.items() if each and each != name and name not in self._draft.streams
            ]
            derived[new] += [name for name in moved if own in self._owners(self._columns[name].name)]
        unusual = old.decisions.get(UNUSUAL_VIDEO, {})
        kinds = {new: unusual[own] for new, own in pairs if own in unusual}
        decisions = {name: value for name, value in old.decisions.items() if name != UNUSUAL_VIDEO}
        return {
            "derived": {name: patterns for name, patterns in derived.items() if patterns},
            "decisions": decisions | ({UNUSUAL_VIDEO: kinds} if kinds else {}),
            "plots": {title: [self.names.get(n) or n for n in names] for title, names in (old.plots or {}).items()},
            "request": self._request(),
        }

    def _owners(self, column: str) -> list[str]:
        kinds = {name: stream.kind for name, stream in self._draft.streams.items()}
        return owners(self._old.derived, kinds, column, is_column=True)

    def _request(self) -> Request:
        """With a state of the rule's own, all robots send the same. Otherwise the source's request stays."""
        old, state = self._old.request, self._vectors["state"]
        streams = [new for new, own in self._streams.items() if not self._draft.streams[own].pictures.coding.is_depth]
        reasons = {
            a: b for new, own in self._streams.items() for a, b in zip(own_reasons(own), own_reasons(new), strict=True)
        }
        never, always = ([reasons.get(each, each) for each in listed] for listed in (old.never_send, old.always_send))
        if not state.is_the_sources or state.absent is not None:
            sent = ["state", *(["state_mask"] if state.absent is not None else []), *streams]
            return Request({name: name for name in sent}, {}, never, old.task, always)
        keys = {}
        for name, key in old.keys.items():
            if (new := self.names.get(key, key)) is not None:
                keys[new if name == key else name] = new
            elif name != key and key not in self._streams:
                keys[name] = key  # replay says that it lacks this
        return Request(keys, old.gaps, never, old.task, always)

    @cached_property
    def _notes(self) -> list[str]:
        notes = []
        if self._stored and (totals := self._stored.labels.totals):
            shifts = ", ".join(f"{key} {frames:+d}" for key, frames in totals.items())
            notes.append(f"Its shift ({shifts}) is part of the mapped rows, so do not apply it again.")
        if self._rule.recorded_fps and not self._draft.has_no_clock:
            notes.append("It has a rate of its own, so recorded_fps is not used.")
        elif self._assumed_fps and self._rule.recorded_fps not in (None, self._assumed_fps):
            notes.append(
                f"It has no clock, so recorded_fps replaces the usual {self._assumed_fps:g} fps of its source."
            )
        for vector, decided in self._decided.items():
            for method, what in {"angle": "angles that wrap", "slerp": "quaternions"}.items():
                if names := [name for name, how in decided.items() if how.get("resample") == method]:
                    notes.append(f"In its {vector}, {', '.join(names)} are interpolated as {what}.")
        return notes

    @cached_property
    def _not_kept(self) -> list[str]:
        items = [
            f"the stream {name}, which the mapping leaves out" for name in self._draft.streams if not self.names[name]
        ]
        if count := len(self._draft.table) - sum(each.stop - each.start for each in self._cuts):
            items.append(f"{counted(count, 'row')} outside the mapping's cuts")
        return items


def _at_recorded_rate(draft: Draft, fps: float) -> Draft:
    mapped = draft.description.mapping
    assert mapped

    def retimed(table: pa.Table) -> pa.Table:
        numbers = np.rint(table[_TIME].to_numpy() * draft.description.fps / 1e9)
        times = pa.array(np.round(numbers * 1e9 / fps).astype(np.int64))
        return table.set_column(table.schema.get_field_index(_TIME), table.field(_TIME), times)

    mapped = msgspec.structs.replace(mapped, source=mapped.source | {"fps": fps})
    description = msgspec.structs.replace(draft.description, fps=fps, mapping=mapped)
    signals = draft.signals | {SOURCE_ROWS: retimed(draft.signals[SOURCE_ROWS])}
    return replace(draft, description=description, table=retimed(draft.table), signals=signals)


def _at_rows(column: Column, rows: Rows) -> pa.ChunkedArray:
    """The nearest value. A signal gives null where it has none near."""
    if not column.signal:
        is_slice = np.array_equal(rows.nearest, np.arange(rows.old.start, rows.old.stop))
        return column.values[rows.old] if is_slice else rows.values_of(column.values)
    if not len(column.times):
        return pa.chunked_array([pa.nulls(len(rows), column.values.type)])
    places = Places.of(rows.times, column.times, is_signal=True)
    return column.values.take(pa.array(places.nearest, mask=~places.is_covered))


def _held(column: Column, rows: Rows, period: tuple[int, int]) -> Column:
    """A text for each row: the last that was sent, or before that the first of the cut."""
    if not column.signal:
        return replace(column, values=column.values.take(rows.before))
    last = column.times.searchsorted(rows.times + SAME_TIME_NS, side="right") - 1
    has_first = bool(len(column.times)) and column.times[0] < period[1]
    return replace(column, values=column.values.take(pa.array(last.clip(0), mask=(last < 0) & (not has_first))))


def _as_outcome(value: Any) -> str | None:
    """A flag or a number says whether it succeeded."""
    if value is None or isinstance(value, str):
        return plain_text(value or "").strip() or None
    return "success" if value > 0 else "failure"


def _flat(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """The single values in the source's metadata, by their paths."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(item, f"{key}{name}" if key == _METADATA else f"{key}.{name}")
    elif not isinstance(value, list):
        yield key, value
