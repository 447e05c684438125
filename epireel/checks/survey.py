"""All that is kept of one episode's check: its findings, and what the checks of a whole selection need of it."""

import hashlib

import msgspec
import numpy as np

from epireel.checks.curves import Curve, Pair, curves_of
from epireel.checks.episode import NotRun, findings_of, mask_of, not_run
from epireel.checks.evidence import Evidence, Series
from epireel.checks.kinds import Finding, Limits
from epireel.schema.spans import Array


class Survey(msgspec.Struct, frozen=True):
    limits: Limits
    findings: list[Finding]
    not_run: list[NotRun]
    fps: float
    curves: list[tuple[Pair, Curve | None]]
    spreads: dict[str, tuple[list[str], Array]]
    """For state and action, the elements' names, and of each its count, least, median, greatest, and the counts below
    and above the median."""
    digest: str
    """Of the state and the action, where those move."""
    signatures: dict[str, Array]
    """A few tiny pictures of each stream."""


def survey(evidence: Evidence, limits: Limits) -> Survey:
    findings, vectors = findings_of(evidence, limits), {"state": evidence.state, "action": evidence.action}
    is_good = ~(evidence.is_known_bad | mask_of([each for each in findings if each.spoils], len(evidence)))
    moving = b"".join(series.raw.tobytes() for series in vectors.values() if series.scale)
    return Survey(
        limits=limits,
        findings=findings,
        not_run=list(not_run(evidence)),
        fps=evidence.fps,
        curves=list(curves_of(evidence, findings).items()),
        spreads={key: (series.names, _spread(series, is_good)) for key, series in vectors.items() if series.names},
        digest=hashlib.sha256(moving).hexdigest() if moving else "",
        signatures={name: trace["signature"].round().astype(np.uint8) for name, trace in evidence.traces.items()},
    )


def _spread(series: Series, is_good: Array) -> Array:
    is_kept = series.is_usable & is_good[:, None]
    ordered, counts = np.sort(np.where(is_kept, series.raw, np.nan), axis=0), is_kept.sum(axis=0)
    least, median, greatest = np.take_along_axis(ordered, np.stack([0 * counts, counts // 2, counts - 1]), axis=0)
    return np.stack([counts, least, median, greatest, (ordered < median).sum(axis=0), (ordered > median).sum(axis=0)])
