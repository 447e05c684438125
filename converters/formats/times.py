"""Times of frames, as integer nanoseconds."""

from pathlib import Path

import numpy as np

from ...schema import limits
from ...schema.errors import SourceError
from ...schema.spans import Array
from .checks import require_file, require_rows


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
    period = float(np.median(np.abs(np.diff(values)))) if len(values) > 1 else 1.0
    if np.abs(values).max(initial=0) > 9e9 or not 1e-4 <= period <= 5:
        raise SourceError(
            f"{where} does not hold seconds, or not precisely enough: its {seconds.dtype} times start at "
            f"{values[0]:.6g} and lie {period:.6g} apart. Save them as float64 seconds."
        )
    return (values * 1e9).astype(np.int64)


def times_from_rate(count: int, fps: float, start_ns: int = 0) -> Array:
    if fps > 1e9 or start_ns + (count - 1) * 1e9 / fps >= 2**63:
        raise SourceError(f"At {fps:g} rows a second, the times of {count:,} rows are not whole nanoseconds in int64.")
    return np.asarray(start_ns + np.round(np.arange(count) * 1e9 / fps).astype(np.int64))
