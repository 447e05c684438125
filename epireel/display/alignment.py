"""How the streams were lined up: each one's offset from the row's time, and the tactile frames before their shift."""

from dataclasses import dataclass

import numpy as np

from epireel.common.text import counted
from epireel.display.mosaic import NO_ROW
from epireel.display.panels import Panel
from epireel.readers.episode import Episode
from epireel.schema import columns
from epireel.schema.spans import Array


@dataclass(frozen=True)
class TactileShift:
    ours: int
    producers: int
    reason: str

    @property
    def total(self) -> int:
        return self.ours + self.producers

    def explained(self) -> str:
        shares = {"epireel": self.ours, "the producer": self.producers}
        moves = " and ".join(f"{counted(frames, 'frame')} by {who}" for who, frames in shares.items() if frames)
        return f"Shifted {moves}: {self.reason}." if moves else f"Not shifted: {self.reason}."


def tactile_shift(data: Episode) -> TactileShift | None:
    match data.record.decisions.get("tactile_shift"):
        case {"ours": int(ours), "producers": int(producers), "reason": str(reason)}:
            return TactileShift(ours, producers, reason)
    return None


def source_frames(data: Episode, stream: str) -> Array:
    return data.column(columns.source_index(stream))


def rows_before_shift(data: Episode, stream: str, shift: TactileShift, rows: Array) -> Array:
    """For each row, the row that now holds the frame recorded with it, or NO_ROW if the shift pushed that out."""
    frames, first_rows = np.unique(source_frames(data, stream), return_index=True)
    wanted = rows - shift.producers  # the producer's shift is in the file's own numbering already
    found = frames.searchsorted(wanted).clip(max=len(frames) - 1)
    return np.where(frames[found] == wanted, first_rows[found], NO_ROW)


def offsets_ms(data: Episode, stream: str) -> Array:
    """The time stamped on each row's frame, less the row's own. NaN for a frame that has no stamp."""
    times, clock, frames = data.steady_times(), data.record.streams[stream].clock, source_frames(data, stream)
    stamps = times if clock is None else data.signal(clock)["timestamp_ns"].to_numpy()
    offsets, stamped = np.full(data.frames, np.nan), frames < len(stamps)
    offsets[stamped] = (stamps[frames[stamped]] - times[stamped]) / 1e6
    return offsets


def offsets_panel(offsets: dict[str, Array]) -> Panel | None:
    """Of the streams that are ever off the row's time."""
    apart = {name: values for name, values in offsets.items() if np.nan_to_num(values).any()}
    return Panel("offset", list(apart), ["ms"] * len(apart), np.array(list(apart.values())).T) if apart else None


def offset_figures(offsets: Array) -> list[str]:
    """The median, the largest, and the row of the largest."""
    if np.isnan(offsets).all():
        return ["no stamps", "", ""]
    worst = int(np.nanargmax(np.abs(offsets)))
    return [f"{np.nanmedian(offsets):.1f}", f"{offsets[worst]:.1f}", str(worst) if offsets[worst] else ""]
