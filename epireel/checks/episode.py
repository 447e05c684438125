"""Every check that needs only one episode, in the order in which one fault explains another."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

import msgspec
import numpy as np

from epireel.checks import pictures, values
from epireel.checks.evidence import Evidence
from epireel.checks.freezes import freezes
from epireel.checks.jumps import jumps
from epireel.checks.kinds import Finding
from epireel.checks.limits import Limits
from epireel.checks.stuck import stuck
from epireel.checks.touch import touch
from epireel.checks.tracking import tracking_of
from epireel.schema import spans
from epireel.schema.spans import Array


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
