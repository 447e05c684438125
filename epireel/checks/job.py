"""Decoding one episode for its traces, the same in this process, in a worker and on a cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from epireel.checks.traces import Traces, trace
from epireel.readers.episode import Episode, OpenStore
from epireel.schema.errors import EpireelError
from epireel.schema.storage import Storage


class Traced(NamedTuple):
    id: str
    traces: Traces | None
    cause: str = ""


@dataclass(frozen=True)
class TraceJob:
    storage: Storage
    row: dict[str, Any]

    @property
    def id(self) -> str:
        return str(self.row["id"])

    def execute(self) -> Traced:
        try:
            return Traced(self.id, trace(Episode(OpenStore(self.storage, {}), self.row)))
        except EpireelError as error:
            return Traced(self.id, None, str(error))

    def failed(self, cause: str) -> Traced:
        return Traced(self.id, None, f"It could not be checked: {cause}.")

    def probe(self) -> Callable[[], bool]:
        return partial(_is_there, self.storage, self.row["arrays"])


def _is_there(storage: Storage, arrays: str) -> bool:
    return bool(storage.names(arrays))
