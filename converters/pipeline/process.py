"""Settings for a process that does nothing but convert: the command's own, or a worker. Never a caller's."""

import ctypes
import gc
import sys

from epireel.converters.formats.pandas_import import defer_pandas

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 16 << 20


def tune_process(has_plug_ins: bool) -> None:
    """Call it after the imports, and before the work."""
    if not has_plug_ins:  # which may give Arrow the values of pandas
        defer_pandas()
    # glibc gives a freed buffer of some megabytes back at once, so the next one costs a fault for each page.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _KEPT_BYTES)
    gc.freeze()  # what was imported is never garbage
