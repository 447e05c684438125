"""Every check that needs only one episode, in the order in which one fault explains another."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter

import msgspec
import numpy as np

from epireel.checks import pictures, values
from epireel.checks.evidence import LABELS, Evidence
from epireel.checks.kinds import Finding, Limits
from epireel.checks.pictures import freezes, touch
from epireel.checks.values import jumps, stuck, tracking_of
from epireel.schema import spans
from epireel.schema.spans import Array

# MERGED from episode.py: Every check that needs only one episode, in the order in which one fault explains another.


def findings_of(evidence: Evidence, limits: Limits) -> list[Finding]:
    count, tracking = len(evidence), tracking_of(evidence)
    found = list(pictures.unusable(evidence, limits))
    unusable = {name: mask_of([each for each in found if each.key == name], count) for name in evidence.traces}
    found += pictures.twins(evidence, limits)
    tears = [each for each in pictures.torn(evidence, limits) if not unusable[each.key or ""][each.start]]
    found += tears
    # Rows that the converter has marked repeat a frame on purpose, and a tear may hide what moves.
    for name, mask in unusable.items():
        mask |= evidence.is_known_bad | mask_of([each for each in tears if each.key == name], count)
    found += [*freezes(evidence, limits, unusable), *touch(evidence, limits, unusable)]
    stalls = [*stuck(evidence, limits, tracking), *values.times(evidence, limits)]
    leaps = [
        each
        for each in stalls
        if each.check not in ("rate", "stray_timestamp") and (each.spoils or each.check != "stuck")
    ]
    is_explained = mask_of(leaps, count) | evidence.is_known_bad
    # A stall that only informs explains its own leap, and no other.
    ends = {(each.stop - 1, each.key, each.detail) for each in stalls}
    sudden = jumps(evidence, limits, tracking, is_explained | np.roll(is_explained, 1))
    found += _joined([*stalls, *(each for each in sudden if (each.start, each.key, each.detail) not in ends)])
    found += [*values.not_finite(evidence), *values.copied_action(evidence), *values.idle(evidence, limits)]
    return sorted(found, key=attrgetter("start"))


def mask_of(findings: Iterable[Finding], count: int) -> Array:
    return spans.to_mask([(each.start, each.stop) for each in findings], count)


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


# MERGED from coverage.py: Which checks an episode gives nothing to work on.


_OF_A_VECTOR = ("not_finite", "jump", "constant", "narrow")
_OF_BOTH_VECTORS = ("stuck", "copied_action")
_OF_PICTURES = ("black", "blown_out", "frozen", "held", "torn")


class NotRun(msgspec.Struct, frozen=True):
    check: str
    key: str | None
    why: str


def not_run(evidence: Evidence) -> Iterator[NotRun]:
    """Not those of depth, of a gel or of two cameras, which few robots have."""
    cameras, has_state = evidence.streams("rgb"), bool(evidence.state.is_usable.any())
    vectors = {"state": evidence.state, "action": evidence.action}
    missing = [key for key, series in vectors.items() if not series.is_usable.any()]
    why = f"there is no {' and no '.join(missing)}"
    for key in missing:
        yield from (NotRun(check, key, why) for check in _OF_A_VECTOR)
    if missing:
        yield from (NotRun(check, None, why) for check in _OF_BOTH_VECTORS)
        yield NotRun("lag", "state", why)
    for name in evidence.streams("rgb", "depth"):
        if not has_state and not set(cameras) - {name}:
            yield from (NotRun(check, name, why) for check in ("frozen", "held", "lag"))
    for name in evidence.streams(*LABELS):
        yield from (NotRun(check, name, f"{name} is a label image, and no camera") for check in _OF_PICTURES)
    if not evidence.kinds:
        yield from (NotRun(check, None, "there are no pictures") for check in ("undecodable", *_OF_PICTURES))
