"""The errors, and helpers that raise them. The type says what is at fault: call, recording, store or server."""

import difflib
import importlib
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType

from epireel.common.text import printable


class EpireelError(Exception):
    """The base of every error that epireel raises. Its message says what to do.

    try:
        epireel.convert("recordings", "store")
    except epireel.EpireelError as error:
        print(error)
    """

    def __str__(self) -> str:
        # Messages quote names from recordings, which must not control a terminal.
        return printable(str(self.args[0]) if self.args else "")


class UsageError(EpireelError, ValueError):
    """The call asks for something that cannot be done. It is a ValueError too.

    try:
        store.windows(0)
    except epireel.UsageError as error:
        print(error)
    """


class SourceError(EpireelError):
    """A recording is damaged, incomplete or ambiguous.

    try:
        writer.add("lab/run_007", fps=30, state=state)
    except epireel.SourceError as error:
        print(error)
    """


class StoreError(EpireelError):
    """A store is damaged, unreachable or too new.

    try:
        episode["camera_top"][0]
    except epireel.StoreError as error:
        print(error)
    """

    def __init__(self, message: str = "", *details: object, episode: str | None = None) -> None:
        super().__init__(message, *details)
        self.episode = episode
        """The id of the episode that the message names, if any."""


class ServerError(EpireelError):
    """The prefix server failed, or could not be reached.

    try:
        epireel.replay(store, uri)
    except epireel.ServerError as error:
        print(error)
    """


class MissingFileError(StoreError):
    """A file of the store does not exist."""


class TooNewError(StoreError):
    """The store or an episode needs a newer epireel."""


class RemovedError(StoreError):
    """The record says that a user removed the episode."""


class FileTakenError(StoreError):
    """An exclusive create found a file of that name."""


class FullError(StoreError):
    """The disk or the quota is full."""


class DamageError(StoreError):
    """Bytes are not what was written."""


class UndecodableError(DamageError):
    """The packets match their checksums, but do not decode to a correct picture. The recording had this damage."""


class UnknownKeyError(UsageError, KeyError):
    """No episode, stream or column has this name."""


class OutOfRangeError(UsageError, IndexError):
    """An index or a time is outside what exists."""


def suggest(name: str, choices: Iterable[str], most: int = 40) -> str:
    """The end of a message about a wrong name: the nearest one, and what exists."""
    known = list(choices)
    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    more = f" and {len(known) - most} more" if len(known) > most else ""
    return f"{hint}Available: {', '.join(known[:most]) or 'nothing'}{more}."


def whole_number(name: str, value: object, least: int = 1) -> int:
    """An argument that must be an integer of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value.__index__())


def require_pyarrow() -> None:
    """pyarrow 26 and later need NumPy 2 and do not declare it, so pip installs them beside NumPy 1 too."""
    try:
        import pyarrow  # noqa: F401
    except ImportError as error:
        import numpy

        if isinstance(error, ModuleNotFoundError) or not numpy.__version__.startswith("1."):
            raise
        python = shlex.quote(sys.executable)
        raise EpireelError(
            f"The installed pyarrow does not work with NumPy {numpy.__version__}. Install one that does with: "
            f"{python} -m pip install 'pyarrow<26'  (with uv: uv pip install --python {python} 'pyarrow<26')"
        ) from error


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise EpireelError(
            f'This needs {package}. Install it with: pip install {package}  (in a checkout: pip install ".[{extra}]")'
        ) from error
