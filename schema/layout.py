"""The names of a store's files. docs/reference/format.md describes them.

A name from a recording enters a path only as an ASCII slug. A revision is the name of one version of an episode's data.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable

from epireel.common.text import slug

MARKER = "epireel.json"
README = "README.md"
CATALOG = "episodes.parquet"
LOCK = "epireel.lock"
LEASES = "epireel.leases"
RECORDING = "epireel.recording"
"""Episodes that a recorder has not committed yet. Readers ignore them."""
RECORDS = "records"
ARRAYS = "arrays.zarr"
TABLES = "tables"
SIGNALS = "signals"
DATA_FOLDERS = (ARRAYS, TABLES, SIGNALS)
SIDE_FILES = "side_files"
"""Not a data folder: the catalog does not name its files, and several episodes may share one."""
HISTORY = "history"
"""Replaced records and tables move here, under the same paths. Other replaced files stay where they are."""
CALLS = f"{HISTORY}/calls"
TAGS = f"{HISTORY}/tags"
FINDINGS = f"{HISTORY}/findings"
UNFINISHED_SUFFIX = ".tmp"
CUT = ":cut"

_RECORD = re.compile(rf"{RECORDS}/(\w+-[0-9a-f]{{16}})\.(\d{{1,18}})\.json", re.ASCII)
_REVISION = re.compile(r"\w+-([0-9a-f]{8})[0-9a-f]{8}(?=\.|$)", re.ASCII)
_CUTS = re.compile(rf"({CUT}\d{{3,}})+$", re.ASCII)
_INSIDE = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def cut_id(episode_id: str, number: int) -> str:
    """The id of one of the episodes that a mapping cuts a recording into."""
    return f"{episode_id}{CUT}{number:03d}"


def uncut_id(episode_id: str) -> str:
    """The id of the whole recording, also where a cut was cut again."""
    return _CUTS.sub("", episode_id)


def record_key(episode_id: str) -> str:
    return f"{slug(episode_id)}-{checksum(episode_id.encode())[:16]}"


def record_path(episode_id: str, number: int) -> str:
    return numbered_record(record_key(episode_id), number)


def numbered_record(key: str, number: int) -> str:
    return f"{RECORDS}/{key}.{number}.json"


def split_record_path(path: str) -> tuple[str, int] | None:
    match = _RECORD.fullmatch(path)
    return (match[1], int(match[2])) if match else None


def key_of(record: str) -> str:
    return record.rpartition("/")[2].partition(".")[0]


def record_number(path: str) -> int:
    return int(path.rsplit(".", 2)[1])


def newest_records(paths: Iterable[str]) -> dict[str, str]:
    """For each record key, the path with the highest number."""
    found = sorted((parts, path) for path in paths if (parts := split_record_path(path)))
    return {key: path for (key, _), path in found}


def in_history(path: str) -> str:
    return f"{HISTORY}/{path}"


def outside_history(path: str) -> str:
    return path.removeprefix(f"{HISTORY}/")


def call_path(number: int) -> str:
    return f"{CALLS}/{number}.json"


def findings_path(number: int) -> str:
    return f"{FINDINGS}/{number}.json"


def tag_path(name: str) -> str:
    return f"{TAGS}/{name}.parquet"


def new_run() -> str:
    return secrets.token_hex(4)


def new_revision(episode_id: str, run: str) -> str:
    """A name never used before. It contains the run's token, which identifies the files of a run that died."""
    return f"{slug(episode_id)}-{run}{secrets.token_hex(4)}"


def revision_of(path: str) -> tuple[str, str] | None:
    """The revision that a data file or folder belongs to, and the run that wrote it."""
    parts = outside_history(path).split("/")
    match = _REVISION.match(parts[1]) if len(parts) > 1 and parts[0] in DATA_FOLDERS else None
    return (match[0], match[1]) if match else None


def run_of(path: str) -> str | None:
    return revision[1] if (revision := revision_of(path)) else None


def slug_of(path: str) -> str:
    """The slug of the episode that a record or a revision is named after."""
    return path.rpartition("/")[2].partition("-")[0]


def chunk_path(array: str, number: int, dimensions: int) -> str:
    return f"{array}/c.{number}" + ".0" * (dimensions - 1)


def signals_folder(arrays: str) -> str:
    """The folder of an episode's files other than its pictures and its table."""
    return SIGNALS + arrays.removeprefix(ARRAYS)


def derived_path(arrays: str, digest: str) -> str:
    """One version of a derived column."""
    return f"{signals_folder(arrays)}/derived/{digest}.parquet"


def stays_inside(path: str) -> bool:
    return _INSIDE.fullmatch(path) is not None
