"""An episode's segments and bad rows, as a lane for each reason."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import cycle

from ..common.text import counted
from ..readers.episode import EpisodeReader
from ..schema import spans
from ..schema.record import Span, bounds
from ..schema.spans import Array
from .markup import Html, tag

SEGMENT_COLOUR = "#2f9e77"
_BAD_COLOURS = ("#e5484d", "#f08c1a", "#b05ad9", "#d6409f", "#b8960c", "#a1694a")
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


def bad_lanes(data: EpisodeReader) -> list[Lane]:
    by_reason: dict[str, list[Span]] = defaultdict(list)
    for span in data.bad:
        by_reason[span.reason].append(span)
    return [
        Lane(reason, colour, spans.merge(bounds(by_reason[reason])))
        for reason, colour in zip(sorted(by_reason), cycle(_BAD_COLOURS))
    ]


def segment_lane(data: EpisodeReader) -> Lane:
    pairs = [(span["start"], span["stop"]) for span in data.row["segments"]]
    return Lane("segments", SEGMENT_COLOUR, spans.as_spans(pairs))


def reasons_at(lanes: list[Lane], row: int) -> list[str]:
    # Merged spans have ascending edges, so a row lies in one exactly after an odd number of them.
    return [lane.name for lane in lanes if lane.spans.ravel().searchsorted(row, side="right") % 2]


def bands(lane: Lane) -> Html:
    """For an SVG whose x counts rows, and whose y runs from 0 to 1."""
    outline = "".join(f"M{start} 0H{stop}V1H{start}Z" for start, stop in lane.spans.tolist())
    return tag("path.bands", d=outline, fill=lane.colour, stroke=lane.colour)


def stretched_svg(frames: int, *children: object) -> Html:
    return tag("svg", children, viewBox=f"0 0 {frames} 1", preserveAspectRatio="none")


def timeline(data: EpisodeReader) -> Html:
    def row(lane: Lane) -> list[Html]:
        return [
            tag("span.name", lane.name, title=lane.name),
            tag("div.track", stretched_svg(data.frames, bands(lane)), title=lane.listed()),
            tag("span.muted", lane.listed() or "none", title=counted(lane.rows, "row")),
        ]

    return tag("div.timeline", map(row, [segment_lane(data), *bad_lanes(data)]))
