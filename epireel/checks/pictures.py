"""Faults that show in a picture by itself."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from epireel.checks.evidence import LABELS, Evidence, bridged, most, runs
from epireel.checks.kinds import Finding
from epireel.checks.limits import Limits
from epireel.checks.traces import apart_from
from epireel.schema.spans import Array

_SPOILING_EMPTY_SHARE = 0.9
_USUAL_SEAM_ROWS = 0.7
_TEARING_CHANGE = 20
_LEAP, _UNMATCHED = 2.5, 0.4
_TWINS_CONTRAST = 10


def unusable(evidence: Evidence, limits: Limits) -> Iterator[Finding]:
    """Rows that show nothing. The other checks leave them out."""
    for name, trace in evidence.traces.items():
        decodes = ~trace["undecodable"]
        for start, stop in runs(~decodes):
            yield Finding("undecodable", name, start, stop, True, stop - start, 0)
        if evidence.kinds[name] in LABELS:
            continue
        if evidence.kinds[name] == "depth":
            for start, stop in runs(trace["empty"] > limits.empty_depth):
                share = float(np.median(trace["empty"][start:stop]))
                yield Finding(
                    "empty_depth", name, start, stop, share >= _SPOILING_EMPTY_SHARE, share, limits.empty_depth
                )
            continue
        for start, stop in runs(decodes & (trace["bright"] < limits.black)):
            yield Finding("black", name, start, stop, True, float(np.median(trace["bright"][start:stop])), limits.black)
        for start, stop in runs(decodes & (trace["dark"] > limits.blown_out)):
            level = float(np.median(trace["dark"][start:stop]))
            # A small robot before a white ground is no fault, and shows by its motion.
            spoils = bool(np.median(trace["change"][start:stop]) < _TEARING_CHANGE or stop - start < len(evidence) / 2)
            yield Finding("blown_out", name, start, stop, spoils, level, limits.blown_out)


def torn(evidence: Evidence, limits: Limits) -> Iterator[Finding]:
    """A seam across the picture that comes and goes at a stroke. A table's edge is always there, or moves in."""
    for name in evidence.streams("rgb", "tactile"):
        trace = evidence.traces[name]
        widths = _unusual_seams(trace["seam"].astype(np.float32), trace["seam_line"], limits.torn / 2)
        for start, stop in runs(bridged(widths > limits.torn / 2, 2)):
            width = float(np.median(widths[start:stop]))
            stands_out = width > 2 * max(most(widths, start - 3, start), most(widths, stop, stop + 3))
            if most(widths, start, stop) > limits.torn and stands_out and _is_sudden(trace, start, stop, width):
                yield Finding("torn", name, start, stop, True, most(widths, start, stop), limits.torn)


def _is_sudden(trace: dict[str, Array], start: int, stop: int, width: float) -> bool:
    """At each end, the frame outside has no such edge nearby. Or a calm picture leaps, and the seam stays put."""
    change, motion = trace["change"], trace["motion"]
    if stop - start == len(change):
        return bool(np.median(trace["seam_comes"]) > _UNMATCHED * width)
    lines = trace["seam_line"][np.arange(start, stop), trace["seam"][start:stop].argmax(axis=1)]
    ends = [
        (start, most(motion, start - 3, start), trace["seam_comes"]),
        (stop, most(motion, stop + 1, stop + 4), trace["seam_goes"]),
    ]
    return all(
        change[row] > _TEARING_CHANGE
        and (unmatched[row] > _UNMATCHED * width or (motion[row] > _LEAP * beside > 0 and np.ptp(lines) <= 1))
        for row, beside, unmatched in ends
        if 0 < row < len(change)
    )


def _unusual_seams(widths: Array, lines: Array, least: float) -> Array:
    is_usual = np.bincount(lines[widths > least / 2], minlength=256) > _USUAL_SEAM_ROWS * len(widths)
    is_usual = np.convolve(is_usual, np.ones(3), "same") > 0
    return np.asarray(np.where(is_usual[lines], 0, widths).max(axis=1))


def twins(evidence: Evidence, limits: Limits) -> Iterator[Finding]:
    """Only cameras, since two gels at rest look alike."""
    for first, second in combinations(evidence.streams("rgb"), 2):
        trace = evidence.traces[second]
        apart, has_contrast = trace[apart_from(first)], trace["bright"] - trace["dark"] > _TWINS_CONTRAST
        # Each stream's own encoder now and then takes a region further than the limit.
        for start, stop in runs(bridged((apart < limits.twin_cameras) & has_contrast, 3), evidence.rows(0.3, 2)):
            level = float(np.median(apart[start:stop]))
            yield Finding("twin_cameras", second, start, stop, True, level, limits.twin_cameras, first)
