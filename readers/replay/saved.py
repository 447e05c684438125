"""Reading a file of `replay --save` to score or draw it. Only the actions of one row group are in memory at a time."""

import json
import os
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from epireel.readers.episode import Episode
from epireel.readers.replay.replies import chunks_in, open_saved, reading
from epireel.readers.replay.steps import StepOptions, Timeline
from epireel.readers.replay.tally import LeftOut
from epireel.readers.replay.wire import WireError, is_batch, unpack
from epireel.schema import limits
from epireel.schema.errors import UsageError
from epireel.schema.migrations.saved_files import present_row_of
from epireel.schema.spans import Array

_LISTED = ("episode", "row", "present_row", "error", "options", "address", "store_version", "values_digest")
_STEP_OPTIONS = ("policy_fps", "relative_to", "dims")


class Request(NamedTuple):
    first_row: int
    """That of its window. Without one, its present row."""
    number: int
    """Its row in the file."""
    has_failed: bool
    digest: str | None
    version: str | None


class SavedReplies:
    """The requests of one file. `given` overrides what the user told `replay` about the steps. Threads may share it.

        timeline = replies.timeline(episode)
        for row, request in replies.requests[episode.id].items():
            if not isinstance(chunk := replies.chunk(request), LeftOut):
                rows, actions, recorded = timeline.steps(row, chunk)

    Attributes:
        requests: by episode id, and then by present row, ascending. Of a row's requests, the last answered one counts.
        repeated: for each episode, how many others there were.
    """

    def __init__(self, path: str | os.PathLike[str], given: StepOptions) -> None:
        self.path, self.repeated, self.addresses = os.fspath(path), Counter[str](), set[str]()
        self._file, self._lock = open_saved(path), threading.Lock()
        self._group: tuple[int, list[Array | LeftOut]] = -1, []
        with reading(path):
            metadata = self._file.metadata
            self._starts = np.cumsum([0, *(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))])
            self.requests, of_runs = self._list_requests()
            options = {given.over(StepOptions.checked(*map(each.get, _STEP_OPTIONS))) for each in of_runs}
        if len(options) > 1:
            raise UsageError(
                f"The runs in {self.path} differ in --policy-fps, --relative-to or --dims. Give those that are right."
            )
        self.options = options.pop() if options else given

    def close(self) -> None:
        self._file.close(force=True)

    def timeline(self, episode: Episode) -> Timeline:
        """Raises UsageError if the replies were made for other rows than this episode's."""
        timeline = Timeline(episode, self.options)
        for row, request in self.requests.get(episode.id, {}).items():
            if row >= episode.frames or request.digest not in (None, timeline.digest):
                version = f", at the version that was replayed: --at {request.version}" if request.version else ""
                raise UsageError(
                    f"{episode.id} has other states or actions than when {self.path} was saved. It was mapped "
                    f"or replaced since, or this is another store. Replay it again, or use the same store{version}."
                )
        return timeline

    def chunk(self, request: Request) -> Array | LeftOut:
        """The reply's actions as (steps, values), or why it has none. It is quickest in the file's order."""
        if request.has_failed:
            return LeftOut.FAILED
        group = int(self._starts.searchsorted(request.number, side="right")) - 1
        with self._lock:
            if self._group[0] != group:
                self._group = group, self._read_group(group)
            return self._group[1][request.number - int(self._starts[group])]

    def _list_requests(self) -> tuple[dict[str, dict[int, Request]], list[dict[str, Any]]]:
        """And the options of the runs."""
        found, of_runs = defaultdict[str, dict[int, Request]](dict), dict[str | None, dict[str, Any]]()
        shared = lru_cache(None)(lambda text: text)  # one copy of a text that many rows have
        batches = self._file.iter_batches(1000, columns=[n for n in _LISTED if n in self._file.schema_arrow.names])
        for number, saved in enumerate(saved for batch in batches for saved in batch.to_pylist()):
            if (text := saved.get("options")) not in of_runs:
                of_runs[text] = dict(json.loads(text or "{}"))
            episode, first, row = saved["episode"], saved["row"], present_row_of(saved, of_runs[text])
            if episode is None or not 0 <= first <= row <= limits.ROWS:
                raise ValueError(f"it has a row {row} of the episode {episode}")
            digest, version = shared(saved.get("values_digest")), shared(saved.get("store_version"))
            request, earlier = (
                Request(first, number, saved["error"] is not None, digest, version),
                found[episode].get(row),
            )
            self.repeated[episode] += earlier is not None
            if earlier is None or earlier.has_failed or not request.has_failed:
                found[episode][row] = request
            self.addresses.update(filter(None, [saved.get("address")]))
        return {episode: dict(sorted(own.items())) for episode, own in found.items()}, list(of_runs.values())

    def _read_group(self, group: int) -> list[Array | LeftOut]:
        with reading(self.path):
            table = self._file.read_row_group(group, ["actions", "reply_msgpack"], use_threads=False)
            chunks = [chunk for part in table["actions"].chunks for chunk in chunks_in(part)]
        return [
            LeftOut.NO_ACTIONS if chunk is None else LeftOut.OTHER_SHAPE if _was_batch(reply.as_py()) else chunk
            for chunk, reply in zip(chunks, table["reply_msgpack"], strict=True)
        ]


def _was_batch(reply: bytes | None) -> bool:
    """The column `actions` has a batch's chunks one after another, so only the reply itself shows it."""
    with suppress(WireError):
        return reply is not None and is_batch(unpack(reply))
    return False
