"""Gels. Many of their frames are repeats, and one at rest is still, so they have rules of their own."""

from collections.abc import Iterator

import numpy as np

from epireel.checks.evidence import Evidence, most, runs
from epireel.checks.kinds import Finding
from epireel.checks.limits import Limits
from epireel.schema.spans import Array

_QUIET, _DEAD = 2.0, 0.02
_CHANGING = 4.0
_FAR_LARGER = 1.5
_EARLY_ROWS = 2
_LONGEST_SPIKE_S = 3.0


def touch(evidence: Evidence, limits: Limits, unusable: dict[str, Array]) -> Iterator[Finding]:
    for name in evidence.streams("tactile"):
        trace, is_usable = evidence.traces[name], ~unusable[name]
        if not is_usable.any():
            continue
        spikes = list(_spikes(evidence, name, limits, is_usable))
        for spike in spikes:
            is_usable[spike.start : spike.stop] = False
        yield from spikes
        if (contact := float(trace["contact"][is_usable].max(initial=0))) < limits.no_contact:
            yield Finding("no_contact", name, 0, len(evidence), False, contact, limits.no_contact)
        else:
            yield from _freezes(evidence, name, limits, is_usable)


def _spikes(evidence: Evidence, name: str, limits: Limits, is_usable: Array) -> Iterator[Finding]:
    """Contact dents a part of a gel. A flash changes all of it, and at once."""
    glare = evidence.traces[name]["glare"]
    away = np.abs(glare - np.median(glare[is_usable]))
    for start, stop in runs((away > limits.spike) & is_usable):
        beside = max(away[start - 1] if start else 0, away[stop] if stop < len(away) else 0)
        if stop - start <= evidence.rows(_LONGEST_SPIKE_S) and min(away[start], away[stop - 1]) > 2 * beside:
            yield Finding("spike", name, start, stop, True, most(away, start, stop), limits.spike)


def _freezes(evidence: Evidence, name: str, limits: Limits, is_usable: Array) -> Iterator[Finding]:
    trace = evidence.traces[name]
    stills = runs((trace["change"] < _QUIET) & is_usable)
    repeats = [stop - start for start, stop in stills if stop - start < evidence.rows(limits.frozen)]
    least = max(evidence.rows(limits.frozen, 3), 2 * int(np.median(repeats or [0])) + 2)
    for start, stop in stills:
        # The frames just before a leap may be coded with a trace of it.
        leaps = np.flatnonzero(trace["change"][stop : stop + _EARLY_ROWS + 1] > _CHANGING)
        stop += int(leaps[0]) if len(leaps) and is_usable[stop : stop + leaps[0]].all() else 0
        spoils = _judge(trace, is_usable, start, stop, least // 2, limits) if stop - start >= least else None
        if spoils is not None:
            yield Finding("frozen", name, start, stop, spoils, (stop - start) / evidence.fps, limits.frozen)


def _judge(trace: dict[str, Array], is_usable: Array, start: int, stop: int, reach: int, limits: Limits) -> bool | None:
    """Whether a still run spoils its rows, or None if it is no fault."""
    change, motion, drift = trace["change"], trace["motion"], trace["drift"]
    has_start, has_end = start > 0 and is_usable[start - 1], stop < len(change) and is_usable[stop]
    is_pressed = np.median(trace["contact"][start:stop]) > limits.no_contact
    was_changing = has_start and most(change, start - reach, start) > _CHANGING
    leaps_on = has_end and change[stop] > _CHANGING
    # A first touch comes out of stillness too, but it grows, and a frozen gel is far into it when it wakes.
    next_steps = most(motion, stop + 1, stop + 1 + reach)
    is_sudden = leaps_on and motion[stop] > _FAR_LARGER * next_steps
    sets_off_gently = leaps_on and next_steps > _FAR_LARGER * motion[stop]
    catches_up = is_sudden and drift[stop - 1] < 2 * _QUIET
    stays_put = most(drift, start + 8, stop) < 2 * _QUIET
    is_cut = is_pressed and was_changing and stays_put and (leaps_on or not has_end)
    is_dead = is_pressed and np.percentile(motion[start:stop], 90) < _DEAD
    if (catches_up and (is_pressed or was_changing)) or (is_cut and (is_dead or (has_end and not sets_off_gently))):
        return True
    return False if catches_up or is_cut or is_dead else None
