"""Whether an episode has changed. Sizes and times are the shortcut, and content decides."""

import json
import time
from contextlib import suppress
from dataclasses import replace

from epireel.converters.api import Recording
from epireel.converters.pipeline.fetching import on_disk
from epireel.converters.writing.options import Options
from epireel.schema import jsontext, layout
from epireel.schema.errors import SourceError
from epireel.schema.record import FileSum

_RECENT_S = 10.0
_WATCH_S = 3.0


def stamp(recording: Recording, options: Options) -> str:
    versions: dict[str, object] = {name: file.version[1:] for name, file in recording.files.items()}
    for name, part in recording.parts.items():
        versions[name] = [[file.version[1:] for file in part.files], jsontext.strict(part.chosen_by)]
    return _digest(recording, options, versions)


def content(recording: Recording, options: Options, sums: dict[str, FileSum]) -> str:
    return _digest(recording, options, {name: sums[name].sha256 for name in (*recording.files, *recording.parts)})


def views_of(recording: Recording) -> list[Recording]:
    """As this release sees it, and as earlier ones did."""
    return [recording, *(views_of(recording.formerly) if recording.formerly else [])]


def view_that_made(
    stored: str | None, recording: Recording, options: Options, sums: dict[str, FileSum]
) -> Recording | None:
    """The view that has this fingerprint. Parts that an earlier release cut otherwise are cut again only if need be."""
    for view in views_of(recording) if stored else ():
        others = {name: part for name, part in view.parts.items() if part is not recording.parts.get(name)}
        with suppress(SourceError), on_disk(replace(view, files={}, parts=others)) as (_, their_sums):
            if content(view, options, sums | their_sums) == stored:
                return view
    return None


def is_growing(recording: Recording, options: Options) -> bool:
    """Watch files that were written a moment ago. Recorders buffer, so a short look is not enough."""
    on_disk = [location for location in recording.files.values() if not location.bucket]
    if time.time() - max((location.status().modified for location in on_disk), default=0) > _RECENT_S:
        return False
    before, deadline = stamp(recording, options), time.monotonic() + _WATCH_S
    while time.monotonic() < deadline:
        time.sleep(0.05)
        if stamp(recording, options) != before:
            return True
    return False


def _digest(recording: Recording, options: Options, files: object) -> str:
    parts = [files, jsontext.strict(dict(recording.shaped_by)), options.profile, options.resize]
    return layout.checksum(json.dumps(parts, sort_keys=True).encode())[:32]
