"""Writes that outlive a power cut."""

import errno
import fcntl
import os

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


def sync(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's own cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # as on a network share
                raise
    os.fsync(descriptor)
