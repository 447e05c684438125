"""Rates that earlier releases stored wrongly."""

from epireel.schema import limits
from epireel.schema.spans import Array
from epireel.schema.times import measured_rate

_USUAL_FPS = 30.0


def usable_rate(stored: float, times_ns: Array, has_strays: bool) -> float:
    """Releases up to 1.1.0 took the rate from stray timestamps too, and from times in another unit."""
    measured = measured_rate(times_ns) or stored
    rates = [measured] if has_strays and stored < measured / 2 else [stored, measured]
    return next((rate for rate in rates if limits.LOWEST_FPS <= rate <= limits.HIGHEST_FPS), _USUAL_FPS)
