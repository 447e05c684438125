"""An episode's segments, spans, bad rows and findings, as a lane for each text or reason."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle

from epireel.checks.kinds import Finding
from epireel.checks.remembered import remembered_findings
from epireel.readers.episode import Episode
from epireel.schema import spans
from epireel.schema.record import Span, bounds
from epireel.schema.spans import Array

SEGMENT_COLOUR = "#2f9e77"
_BAD_COLOURS = ("#e5484d", "#f08c1a", "#b05ad9", "#d6409f", "#b8960c", "#a1694a")
_SPAN_COLOURS = ("#3b7dd8", "#1aa9bd", "#6a6fdc", "#5aa0e8")
_SPOILING_COLOUR, _NOTE_COLOUR = "#b3264f", "#7f8fa6"
_MOST_LISTED = 4


@dataclass(frozen=True, eq=False)
class Lane:
    name: str
    colour: str
    spans: Array

    @property
    def rows(self) -> int:
        return int((self.spans[:, 1] - self.spans[:, 0]).sum())

    def listed(self) -> str:
        more = f" and {len(self.spans) - _MOST_LISTED:,} more" if len(self.spans) > _MOST_LISTED else ""
        return ", ".join(f"{start}:{stop}" for start, stop in self.spans[:_MOST_LISTED].tolist()) + more


def lanes_of(data: Episode, findings: Iterable[Finding] | None = None) -> list[Lane]:
    """By default, the findings are those of the last `epireel check` on this machine."""
    found = remembered_findings(data) if findings is None else findings
    named = [Lane(f"span {lane.name}", lane.colour, lane.spans) for lane in span_lanes(data)]
    return [_segment_lane(data), *named, *bad_lanes(data), *_finding_lanes(unmasked(data, found))]


def span_lanes(data: Episode) -> list[Lane]:
    """In the order in which their texts first come."""
    by_text: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for span in data.row["spans"]:
        by_text[span["reason"]].append((span["start"], span["stop"]))
    return [
        Lane(text, colour, spans.merge(spans.as_spans(pairs)))
        for (text, pairs), colour in zip(by_text.items(), cycle(_SPAN_COLOURS))
    ]


def bad_lanes(data: Episode) -> list[Lane]:
    by_reason: dict[str, list[Span]] = defaultdict(list)
    for span in data.bad:
        by_reason[span.reason].append(span)
    return [
        Lane(reason, colour, spans.merge(bounds(by_reason[reason])))
        for reason, colour in zip(sorted(by_reason), cycle(_BAD_COLOURS))
    ]


def unmasked(data: Episode, findings: Iterable[Finding]) -> list[Finding]:
    """Those that the mask does not show already."""
    return [each for each in findings if len(spans.gaps(data.bad_rows, each.start, each.stop))]


def _finding_lanes(findings: list[Finding]) -> list[Lane]:
    by_name: dict[tuple[bool, str], list[tuple[int, int]]] = defaultdict(list)
    for finding in findings:
        name = f"{'found' if finding.spoils else 'note'} {finding.check}" + f":{finding.key}" * bool(finding.key)
        by_name[finding.spoils, name].append((finding.start, finding.stop))
    return [
        Lane(name, _SPOILING_COLOUR if spoils else _NOTE_COLOUR, spans.merge(spans.as_spans(pairs)))
        for (spoils, name), pairs in sorted(by_name.items(), key=lambda item: item[0][1])
    ]


def _segment_lane(data: Episode) -> Lane:
    pairs = [(span["start"], span["stop"]) for span in data.row["segments"]]
    return Lane("segments", SEGMENT_COLOUR, spans.as_spans(pairs))


def reasons_at(lanes: list[Lane], row: int) -> list[str]:
    # Merged spans have ascending edges, so a row lies in one exactly after an odd number of them.
    return [lane.name for lane in lanes if lane.spans.ravel().searchsorted(row, side="right") % 2]
