"""Times of frames as integer nanoseconds, and checks that refuse times in another unit."""

from pathlib import Path

import numpy as np

from epireel.converters.formats.paths import require_file, require_rows
from epireel.schema import limits
from epireel.schema.errors import SourceError
from epireel.schema.spans import Array
from epireel.schema.times import usual_step

_UNITS = {10**3: "microseconds", 10**6: "milliseconds", 10**9: "seconds"}
_LONG_STEP = 0.95
"""A quantile of the steps: above those within a burst, and below a pause."""
_CLEAR_FACTOR = 100
"""A rate or a length that is off by this factor points to a wrong unit."""
_SHORTEST_STEP_NS = 1000
_LONGEST_MISREAD_STEP_NS = 2 * 10**6
"""Two seconds, given in microseconds."""
_UNIX_MICROSECONDS = (1.4e15, 2.2e15)
"""From 2014 to 2039. Unix milliseconds need no such test, since they give far too high a rate."""
_SAME_SPAN = 20
"""A signal may last this many times longer or shorter than the rows."""
_HIGHEST_UNSTATED_FPS = 4500
"""Microseconds of 5 rows a second look like 5,000."""
_HIGHEST_UNSTATED_CAMERA_FPS = 900


def read_times(path: Path) -> Array:
    """A `.npy` file of seconds, as `seconds_to_ns` gives them. Nothing is unpickled.

    times_ns = read_times(paths["timestamps.npy"])
    """
    require_file(path)
    try:
        if path.stat().st_size > limits.TIMES_BYTES:
            raise SourceError(f"{path} is too large for the times of {limits.ROWS:,} rows, the limit.")
        seconds = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(seconds, np.ndarray):
            raise ValueError("it is an archive")
    except (ValueError, EOFError, OverflowError, SyntaxError) as error:
        raise SourceError(f"{path} is not a whole NumPy array of numbers: {str(error).partition('. ')[0]}.") from None
    require_rows(seconds.size, path)
    return seconds_to_ns(seconds, path)


def seconds_to_ns(seconds: Array, where: object) -> Array:
    """int64 nanoseconds, by truncating the float64 product. SourceError, naming `where`, if they cannot be seconds.

    times_ns = seconds_to_ns(file["time"][()], f"time of {path}")
    """
    if seconds.ndim != 1 or seconds.dtype.kind not in "fiu":
        raise SourceError(f"{where} must hold one time for each frame, not {seconds.dtype} of shape {seconds.shape}.")
    values = seconds.astype(np.float64)
    if not np.isfinite(values).all():
        raise SourceError(f"{where} has a time that is not a number, at frame {np.argmin(np.isfinite(values))}.")
    stamped = (
        values[values != 0] if np.count_nonzero(values) > 1 else values
    )  # a zero may mean that the time is missing
    period = float(np.median(np.abs(np.diff(stamped)))) if len(stamped) > 1 else 1.0
    if np.abs(values).max(initial=0) > 9e9 or not 1e-4 <= period <= 5:
        raise SourceError(
            f"{where} does not hold seconds, or not precisely enough: its {seconds.dtype} times start at "
            f"{values[0]:.6g} and are {period:.6g} apart. Save them as float64 seconds."
        )
    return (values * 1e9).astype(np.int64)


def times_from_rate(count: int, fps: float, start_ns: int = 0) -> Array:
    if fps > 1e9 or start_ns + (count - 1) * 1e9 / fps >= 2**63:
        raise SourceError(f"At {fps:g} rows a second, the times of {count:,} rows are not whole nanoseconds in int64.")
    return np.asarray(start_ns + np.round(np.arange(count) * 1e9 / fps).astype(np.int64))


def require_nanoseconds(times_ns: Array, fps: float | None, has_cameras: bool) -> None:
    """Check the rows' timestamps, from which outliers were removed. `fps` is the recording's stated rate, if any."""
    if not (step := usual_step(times_ns, _LONG_STEP)):
        return
    if fps:
        rate = (len(times_ns) - 1) * 1e9 / int(np.ptp(times_ns))  # it is right for rows that were stamped in bursts
        is_too_fast = 1e9 / step > _CLEAR_FACTOR * fps and not 0.5 < rate / fps < 2
        evidence, advice = f", and its fps is {fps:g}", ""
    else:
        is_too_fast = 1e9 / step > (_HIGHEST_UNSTATED_CAMERA_FPS if has_cameras else _HIGHEST_UNSTATED_FPS)
        evidence, advice = "", " If the rows really come so fast, give fps too."
        if _UNIX_MICROSECONDS[0] < times_ns[0] < _UNIX_MICROSECONDS[1] and step < _LONGEST_MISREAD_STEP_NS:
            is_too_fast, evidence = True, ", and they have the size of Unix microseconds"
    if is_too_fast:
        raise SourceError(
            f"timestamps_ns must be nanoseconds, but its values are only {step:,.0f} apart, which is "
            f"{1e9 / step:,.0f} rows a second{evidence}. Multiply microseconds by 10**3, milliseconds by 10**6 and "
            f"seconds by 10**9.{advice}"
        )


def require_signal_nanoseconds(name: str, times_ns: Array, rows_ns: Array) -> None:
    """A signal may have any rate, so its timestamps are compared with those of the rows."""
    start, stop = int(rows_ns.min()), int(rows_ns.max())
    if not len(times_ns) or not (length := stop - start):
        return
    low, middle, high = np.quantile(times_ns, [0.05, 0.5, 0.95], method="lower").tolist()
    step = usual_step(times_ns)
    if (
        start - length <= middle <= stop + length
        and abs(middle) > length / _CLEAR_FACTOR
        and not 0 < step < _SHORTEST_STEP_NS
    ):
        return
    is_too_short = high - low < length / _CLEAR_FACTOR and step < _LONGEST_MISREAD_STEP_NS
    for factor, unit in _UNITS.items():
        starts_match = length < start <= middle * factor <= stop
        lengths_match = is_too_short and 1 / _SAME_SPAN < (high - low) * factor / length < _SAME_SPAN
        if starts_match or lengths_match:
            raise SourceError(
                f"The timestamp_ns of the signal {name} must be nanoseconds, but looks like {unit}: it runs from "
                f"{times_ns[0]:,} to {times_ns[-1]:,}, and the rows from {start:,} to {stop:,}."
            )
