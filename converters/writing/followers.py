"""What moves when a key is shifted: the columns that derive from it, its findings, segments and held-out rows."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from glob import escape

from epireel.schema import columns, shifts
from epireel.schema.record import DOUBTFUL_PAIRING, Record, Span, Unshifted

_FAULTS_OF_A_STREAM = ("lost", "gap", "ended", "damaged", "unreadable")


def owners(record: Record, name: str, is_column: bool) -> list[str]:
    """The streams that a column or a reason belongs to: those with the longest pattern that fits it."""
    fitting = {}
    for stream in record.streams:
        patterns = list(record.derived.get(stream, []))
        if record.keys[stream].kind == "tactile":
            patterns.append(f"{escape(stream)}_*")
        reasons = [f"{DOUBTFUL_PAIRING}:{stream}", *(f"{stream}_{each}" for each in _FAULTS_OF_A_STREAM)]
        if name in ([columns.source_index(stream)] if is_column else reasons):
            return [stream]
        fitting[stream] = max((len(pattern) for pattern in patterns if fnmatchcase(name, pattern)), default=0)
    longest = max(fitting.values(), default=0)
    return [stream for stream, length in fitting.items() if length == longest > 0]


def column_shifts(record: Record, names: Collection[str], totals: Mapping[str, int]) -> dict[str, int | None]:
    """How far each column moves, where that is not 0. None for one whose streams move by different amounts."""
    moves: dict[str, int | None] = {}
    for name in names:
        if name not in columns.COMMON.names:
            amounts = {totals.get(key, 0) for key in owners(record, name, is_column=True) or [name]}
            moves |= {name: amounts.pop() if len(amounts) == 1 else None} if amounts != {0} else {}
    return moves


def findings(record: Record, before: Unshifted, totals: Mapping[str, int]) -> list[Span]:
    """One that may be of either of several keys is marked for each."""
    moved = []
    for span in before.findings:
        amounts = {totals.get(stream, 0) for stream in owners(record, span.reason, is_column=False)}
        # A name alone does not prove that it belongs to a key, so such a finding stays as well.
        amounts = amounts or {0, *(frames for key, frames in totals.items() if span.reason.startswith(f"{key}_"))}
        pairs = shifts.within(record.frames, [(span.start - each, span.stop - each) for each in sorted(amounts)])
        moved += [Span(*pair, span.reason) for pair in pairs]
    ends = (pair for frames in _extremes(totals) for pair in shifts.padding(record.frames, frames))
    return moved + [Span(*pair, shifts.PADDING) for pair in ends]


def segments(record: Record, before: Unshifted, totals: Mapping[str, int]) -> list[tuple[int, int]] | None:
    """A row stays in its segment only if all that it shows comes from there."""
    least, most = _extremes(totals)
    if before.segments is None:
        return None
    return shifts.within(record.frames, [(start - least, stop - most) for start, stop in before.segments])


def held_out(record: Record, before: Unshifted, totals: Mapping[str, int]) -> list[Span] | None:
    """Rows that now show something of a held-out row must not train either."""
    least, most = _extremes(totals)
    if before.held_out is None:
        return None
    beside = [
        pair for span in before.held_out for pair in ((span.start - most, span.start), (span.stop, span.stop - least))
    ]
    return before.held_out + [Span(*pair, "guard") for pair in shifts.within(record.frames, beside)]


def _extremes(totals: Mapping[str, int]) -> tuple[int, int]:
    return min(0, *totals.values(), 0), max(0, *totals.values(), 0)
