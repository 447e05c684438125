"""What earlier checks measured. It is kept in the user's cache folder, as are findings that no store could take."""

import io
import os
import tempfile
import time
import zipfile
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from epireel.checks.episode import EpisodeResult
from epireel.checks.traces import Traces
from epireel.readers.episode import Episode
from epireel.readers.opened import OpenStore
from epireel.schema import VERSION, layout
from epireel.schema.errors import DamageError
from epireel.schema.findings import Findings, decode_findings, encode_findings

_UNUSED_FOR_S = 90 * 24 * 3600


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "epireel", "checks")


@cache
def _code_digest(ending: str) -> str:
    """Of this package's files with that ending, so that a changed rule never gets an old result."""
    files = [file for file in resources.files("epireel.checks").iterdir() if file.name.endswith(ending)]
    return layout.checksum(b"".join(sorted(file.read_bytes() for file in files)))


def _path(episode: Episode, suffix: str, code: str) -> Path:
    # The name of an episode's arrays is never used again, and only labels change without it.
    key = repr((VERSION, _code_digest(code), episode.row["arrays"]))
    return folder() / f"{layout.checksum(key.encode())[:32]}.{suffix}"


def _result_path(episode: Episode) -> Path:
    return _path(episode, "survey", ".py")


def _traces_path(episode: Episode) -> Path:
    return _path(episode, "npz", "traces.py")


def load_result(episode: Episode) -> EpisodeResult | None:
    with suppress(OSError, ValueError, EOFError):
        return msgspec.msgpack.decode(_read(_result_path(episode)), type=EpisodeResult, dec_hook=_to_array)
    return None


def load_traces(episode: Episode) -> Traces | None:
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        traces: Traces = {}
        for name, values in np.load(io.BytesIO(_read(_traces_path(episode)))).items():
            stream, _, trace = name.partition("/")
            traces.setdefault(stream, {})[trace] = values
        return traces
    return None


def save_result(episode: Episode, result: EpisodeResult) -> None:
    _write(_result_path(episode), msgspec.msgpack.encode(result, enc_hook=_from_array))


def save_traces(episode: Episode, traces: Traces) -> None:
    arrays: dict[str, Any] = {f"{stream}/{name}": each for stream, own in traces.items() for name, each in own.items()}
    np.savez(file := io.BytesIO(), **arrays)
    _write(_traces_path(episode), file.getvalue())


def _findings_path(opened: OpenStore) -> Path:
    name = opened.storage.name if opened.storage.remote else os.path.realpath(opened.storage.name)
    key = repr((name, opened.version if opened.at else None))
    return folder() / f"{layout.checksum(key.encode())[:32]}.findings"


def findings_stamp(opened: OpenStore) -> int | None:
    """It changes when they do, since each save makes a new file."""
    with suppress(OSError):
        return hash(((status := _findings_path(opened).stat()).st_ino, status.st_mtime_ns))
    return None


def load_findings(opened: OpenStore) -> Findings:
    with suppress(OSError, DamageError):
        return decode_findings(_findings_path(opened).read_bytes(), "")
    return Findings()


def save_findings(opened: OpenStore, findings: Findings) -> None:
    _write(_findings_path(opened), encode_findings(findings))


def forget_unused() -> None:
    for path in folder().glob("*"):
        with suppress(OSError):
            if path.suffix != ".findings" and time.time() - path.stat().st_mtime > _UNUSED_FOR_S:
                path.unlink()


def _read(path: Path) -> bytes:
    with suppress(OSError):
        os.utime(path)
    return path.read_bytes()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)


def _from_array(values: Any) -> Any:
    return values.item() if isinstance(values, np.generic) else (values.dtype.str, values.shape, values.tobytes())


def _to_array(kind: type, packed: Any) -> Any:
    return np.frombuffer(packed[2], packed[0]).reshape(packed[1])
