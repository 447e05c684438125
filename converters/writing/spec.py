"""What a converter hands over: a recording that it found, and later the description of its episode."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ...schema.record import Description, Labels
from ...schema.spans import Array
from ..formats.paths import Folder, SourcePath
from ..formats.pictures import Pictures
from .options import Options


@dataclass(frozen=True)
class StreamSpec:
    kind: str
    pictures: Pictures
    rows: Array
    """For each row, the number of the source frame that it shows."""
    clock: str | None = None
    """The signal whose `timestamp_ns` gives each source frame's own time."""


@dataclass(frozen=True, kw_only=True)
class EpisodeSpec:
    description: Description
    timestamps_ns: Array
    state: Array
    state_valid: Array
    action: Array | None
    """NaN in every value of a row that has none."""
    action_valid: Array | None
    streams: dict[str, StreamSpec]
    columns: dict[str, Any] = field(default_factory=dict)
    """The source's own, as Arrow arrays."""
    time_columns: frozenset[str] = frozenset()
    """Those that float32 would ruin."""
    column_spaces: dict[str, str] = field(default_factory=dict)
    signals: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Recording:
    """It travels to a worker, so `describe` must pickle."""

    files: dict[str, SourcePath]
    shaped_by: dict[str, Any]
    """Its entries in shared index files, and the source's options as resolved. The fingerprint covers them."""
    describe: Callable[[dict[str, Path]], EpisodeSpec]
    may_be_growing: bool = False
    ignored: tuple[str, ...] = ()
    """Names of files that belong to it and are not read."""
    labels: Labels = field(default_factory=Labels)


@dataclass(frozen=True)
class Candidate:
    """Something that looks like a recording. `prepare` raises SourceError if it cannot be one."""

    id: str
    origin: str
    prepare: Callable[[Options], Recording]


class Finder(Protocol):
    """One source's part in the walk through SRC. It lives for one run, so it may keep index files."""

    looks_for: str
    suffixes: tuple[str, ...]

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        """Recordings, and notices as text. It takes the subfolders that it has dealt with out of `folder`."""
