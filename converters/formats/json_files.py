"""JSON and JSON Lines files, as programs and editors save them."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...schema import jsontext, limits
from ...schema.errors import MissingFileError, SourceError
from .checks import as_source_path, require_content
from .paths import SourcePath


def read_json_objects(path: Path | SourcePath) -> list[dict[str, Any]] | None:
    """The objects of a JSON Lines file, or of a JSON list. None if there is no such file, and SourceError if it is bad.

    episodes = read_json_objects(folder.path / "episodes.jsonl") or []
    """
    try:
        if (data := _content(as_source_path(path))) is None:
            return None
        require_content(data, path)
        values = jsontext.load_edited(data)
    except ValueError as error:
        raise SourceError(f"{path} is not valid JSON: {error}.") from None
    objects = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if not all(isinstance(value, dict) for value in objects):
        raise SourceError(f"{path} must hold JSON objects, and holds something else.")
    return objects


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


def read_json_object(path: Path | SourcePath) -> dict[str, Any] | None:
    """The one object of a JSON file. None if there is no such file, and SourceError if it is bad.

    task = (read_json_object(folder.path / "meta.json") or {}).get("task")
    """
    objects = read_json_objects(path)
    if objects is not None and len(objects) != 1:
        raise SourceError(f"{path} must hold one JSON object, and holds {len(objects)}.")
    return objects[0] if objects else None
