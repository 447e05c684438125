"""JSON and JSON Lines files, as programs and editors save them."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from epireel.converters.formats.paths import SourcePath, as_source_path, require_content
from epireel.schema import jsontext, limits
from epireel.schema.errors import MissingFileError, SourceError

_MOST_BROKEN_LINES = 100


def read_json_objects(path: Path | SourcePath, broken_lines: list[str] | None = None) -> list[dict[str, Any]] | None:
    """The objects of a JSON Lines file, or of a JSON list. None if there is no such file, and SourceError if it is bad.

        episodes = read_json_objects(folder.path / "episodes.jsonl") or []

    With a list as `broken_lines`, a line that is not a JSON object is skipped, and a message about it is added there.
    """
    try:
        if (data := _content(as_source_path(path))) is None:
            return None
    except ValueError as error:
        raise SourceError(f"{path} is not valid JSON: {error}.") from None
    require_content(data, path)
    try:
        return _objects_in(data, str(path))
    except SourceError:
        objects, broken = _by_line(data, path) if broken_lines is not None else ([], [])
        if broken_lines is None or not objects:
            raise
        broken_lines += broken
        return objects


def read_json_object(path: Path | SourcePath) -> dict[str, Any] | None:
    """The one object of a JSON file. None if there is no such file, and SourceError if it is bad.

    task = (read_json_object(folder.path / "meta.json") or {}).get("task")
    """
    objects = read_json_objects(path)
    if objects is not None and len(objects) != 1:
        raise SourceError(f"{path} must hold one JSON object, but holds {len(objects)}.")
    return objects[0] if objects else None


def _objects_in(data: bytes, where: str) -> list[dict[str, Any]]:
    try:
        values = jsontext.load_lenient(data)
    except ValueError as error:
        raise SourceError(f"{where} is not valid JSON: {error}.") from None
    objects = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if not all(isinstance(value, dict) for value in objects):
        raise SourceError(f"{where} must hold JSON objects, but holds something else.")
    return objects


def _by_line(data: bytes, path: Path | SourcePath) -> tuple[list[dict[str, Any]], list[str]]:
    """The objects of the valid lines, and what is wrong with the others. No objects if too many are broken."""
    if (encoding := json.detect_encoding(data)) not in ("utf-8", "utf-8-sig"):
        data = data.decode(encoding, "replace").encode()
    objects, broken = list[dict[str, Any]](), list[str]()
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if line.strip():
                objects += _objects_in(line, f"Line {number} of {path}")
        except SourceError as error:
            broken.append(str(error))
        if len(broken) > _MOST_BROKEN_LINES:
            return [], broken
    return objects, broken


def _content(file: SourcePath) -> bytes | None:
    if file.listed or (not file.bucket and os.path.isfile(file.key)):
        jsontext.check_size(file.status().size)
    elif file.bucket:
        with suppress(MissingFileError):
            return file.bucket.get(file.key, 0, limits.JSON_BYTES + 1)
        return None
    elif os.path.exists(file.key):  # a pipe or a device has no end
        raise SourceError(f"{file} is not a regular file.")
    return file.read()
