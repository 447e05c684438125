"""What is unusual about a video, in the words and frames of its record."""

import numpy as np

from epireel.common.text import counted
from epireel.converters.formats.pictures import Oddity
from epireel.schema.spans import Array
from epireel.schema.video.changes import Changes
from epireel.schema.video.index import HIDDEN, Coding
from epireel.schema.video.orientation import Orientation

LOST_PACKETS = "lost_packets"
REFRESHED = Oddity("intra_refresh")
MISTIMED = Oddity("mistimed", "has times that are not in its frames' order. Its frames are in a player's.")


def of_orientation(orientation: Orientation) -> list[Oddity]:
    note = (
        "has a display matrix that is no multiple of 90 degrees. "
        f"Its pictures are turned by {orientation.rotation} degrees instead."
    )
    return [Oddity("mirrored")] * orientation.mirrored + [Oddity("oblique", note)] * (not orientation.is_exact)


def of_damage(frames: Array) -> list[Oddity]:
    """`frames` are those that may be predicted from a lost one."""
    if not len(frames := np.unique(frames[frames != HIDDEN])):
        return []
    note = (
        f"lacks a packet near frame {frames[0]}, which was lost before the file was written. That leaves "
        f"{counted(len(frames), 'frame')} damaged, whose rows are bad."
    )
    return [Oddity(LOST_PACKETS, note, damaged=frames.tolist())]


def of_changes(changes: Changes, coding: Coding, frames: Array) -> list[Oddity]:
    """`frames` has the number of each packet's frame."""
    oddities, is_unreadable = [Oddity("parameter_sets")] * bool(coding.parameters_vary), np.zeros(len(frames), bool)
    own, other, colours = (coding.height, coding.width, coding.pixel_format), "", ""
    for packet, old, new in changes.found:
        if not len(shown := frames[packet:][frames[packet:] != HIDDEN]):
            break
        # Colour converts from any pixel format, and depth from none.
        is_unreadable[packet:] = new[:2] != own[:2] or (coding.is_depth and new.pixel_format != own[2])
        if is_unreadable[packet]:
            other = other or f"{new.height}x{new.width} {new.pixel_format} at frame {shown.min()}"
        elif old[2:] != new[2:] and not colours:
            is_format = old.pixel_format != new.pixel_format
            what = f"from {old.pixel_format} to {new.pixel_format}" if is_format else "its colour matrix or range"
            colours = f"changes {what} at frame {shown.min()}. Each frame is converted to RGB by its own."
    if unreadable := frames[is_unreadable & (frames != HIDDEN)].tolist():
        note = (
            f"changes from {own[0]}x{own[1]} {own[2]} to {other}. That leaves {counted(len(unreadable), 'frame')} "
            "kept but unreadable, whose rows are bad."
        )
        oddities.append(Oddity("size_varies", note, unreadable))
    return oddities + [Oddity("colours_vary", colours)] * bool(colours)
