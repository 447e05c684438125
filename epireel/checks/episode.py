"""The checks of one episode: which rules run, in which order, and what is kept of them."""

import hashlib
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

import msgspec
import numpy as np

from epireel.checks import pictures, values
from epireel.checks.curves import Curve, Pair, curves_of
from epireel.checks.evidence import LABELS, Evidence, Series, mask_of
from epireel.checks.kinds import CHECKS, Limits
from epireel.schema.findings import Finding
from epireel.schema.spans import Array


class NotRun(msgspec.Struct, frozen=True):
    check: str
    key: str | None
    why: str


class EpisodeResult(msgspec.Struct, frozen=True):
    """One episode's findings, and what the checks across episodes need of it."""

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
    shifts: dict[str, int] = {}


def check_episode(evidence: Evidence, limits: Limits) -> EpisodeResult:
    findings, vectors = _findings(evidence, limits), {"state": evidence.state, "action": evidence.action}
    is_good = ~(evidence.is_known_bad | mask_of([each for each in findings if each.spoils], len(evidence)))
    moving = b"".join(series.raw.tobytes() for series in vectors.values() if series.scale)
    return EpisodeResult(
        limits=limits,
        findings=findings,
        not_run=list(_not_run(evidence)),
        fps=evidence.fps,
        curves=list(curves_of(evidence, findings).items()),
        spreads={key: _spread(series, is_good) for key, series in vectors.items() if series.names},
        digest=hashlib.sha256(moving).hexdigest() if moving else "",
        signatures={name: trace["signature"].round().astype(np.uint8) for name, trace in evidence.traces.items()},
    )


def _findings(evidence: Evidence, limits: Limits) -> list[Finding]:
    """One fault can explain another, so the order matters: a black picture is not also frozen."""
    count, tracking = len(evidence), values.tracking_of(evidence)
    found = list(pictures.unusable(evidence, limits))
    unusable = {name: mask_of([each for each in found if each.key == name], count) for name in evidence.traces}
    tears = [each for each in pictures.torn(evidence, limits) if not unusable[each.key or ""][each.start]]
    found += tears
    # Rows that the converter has marked repeat a frame on purpose, and a tear may hide what moves.
    for name, mask in unusable.items():
        mask |= evidence.is_known_bad | mask_of([each for each in tears if each.key == name], count)
    found += [*pictures.frozen_cameras(evidence, limits, unusable), *pictures.gel_faults(evidence, limits, unusable)]
    stalls = [*values.stuck(evidence, limits, tracking), *values.times(evidence, limits)]
    leaps = [
        each
        for each in stalls
        if each.check not in ("rate", "stray_timestamp") and (each.spoils or each.check != "stuck")
    ]
    is_explained = mask_of(leaps, count) | evidence.is_known_bad
    # A stuck value that leaves its rows valid explains the jump at its own end, and no other.
    ends = {(each.stop - 1, each.key, each.detail) for each in stalls}
    sudden = values.jumps(evidence, limits, tracking, is_explained | np.roll(is_explained, 1))
    found += _joined([*stalls, *(each for each in sudden if (each.start, each.key, each.detail) not in ends)])
    found += [finding for rule in (*pictures.RULES, *values.RULES) for finding in rule(evidence, limits)]
    return sorted(found, key=attrgetter("start"))


def _joined(findings: list[Finding]) -> list[Finding]:
    """One finding for the elements of a vector that have the same fault in the same rows."""
    same, joined = attrgetter("check", "key", "start", "stop", "spoils"), []
    for _, group in groupby(sorted(findings, key=same), same):
        first, *rest = alike = list(group)
        detail = ", ".join(each.detail or "" for each in alike)
        joined.append(
            msgspec.structs.replace(first, value=max(each.value for each in alike), detail=detail) if rest else first
        )
    return joined


def _not_run(evidence: Evidence) -> Iterator[NotRun]:
    """The checks for which the episode has no data."""
    cameras, has_state = evidence.streams("rgb"), bool(evidence.state.is_usable.any())
    vectors = {"state": evidence.state, "action": evidence.action}
    missing = [key for key, series in vectors.items() if not series.is_usable.any()]
    why = f"there is no {' and no '.join(missing)}"
    for key in missing:
        yield from (NotRun(check, key, why) for check in _checks_needing("a vector"))
    if missing:
        yield from (NotRun(check, None, why) for check in _checks_needing("both vectors"))
        yield NotRun("lag", "state", why)
    for name in evidence.streams("rgb", "depth"):
        if not has_state and not set(cameras) - {name}:
            yield from (NotRun(check, name, why) for check in ("frozen", "held", "lag"))
    for name in evidence.streams(*LABELS):
        skipped = [check for check in _checks_needing("pictures") if check != "undecodable"]
        yield from (NotRun(check, name, f"{name} is a label image, not a camera") for check in skipped)
    if not evidence.kinds:
        yield from (NotRun(check, None, "there are no pictures") for check in _checks_needing("pictures"))


def _checks_needing(what: str) -> list[str]:
    return [name for name, check in CHECKS.items() if check.needs == what]


def _spread(series: Series, is_good: Array) -> tuple[list[str], Array]:
    is_kept = series.is_usable & is_good[:, None]
    ordered, counts = np.sort(np.where(is_kept, series.raw, np.nan), axis=0), is_kept.sum(axis=0)
    least, median, greatest = np.take_along_axis(ordered, np.stack([0 * counts, counts // 2, counts - 1]), axis=0)
    names, places = series.whole or (series.names, list(range(len(series.names))))
    spread = np.zeros((6, len(names)))
    spread[:, places] = counts, least, median, greatest, (ordered < median).sum(axis=0), (ordered > median).sum(axis=0)
    return names, spread
