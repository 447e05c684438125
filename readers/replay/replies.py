"""Keeps what the server said: figures for the summary, and with --save every reply."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...schema import jsontext
from ...schema.errors import UsageError
from ...schema.spans import Array
from ..episode import EpisodeReader
from .saved import SCHEMA
from .summary import ReplaySummary

_ROWS_A_GROUP = 1000


class Replies:
    def __init__(self, path: Path | None) -> None:
        self._latencies: list[float] = []
        self._errors: dict[str, list[float]] = defaultdict(list)
        self._rows: list[dict[str, Any]] = []
        self._writer = None
        if path is not None:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(exist_ok=False)
            except OSError as error:
                raise UsageError(f"Cannot save to {path}: {error.strerror}. Give --save a new file.") from None
            self._writer = pq.ParquetWriter(str(path), SCHEMA, compression="zstd")

    def add(self, data: EpisodeReader, row: int, latency_ms: float, raw: bytes, reply: dict[str, Any]) -> None:
        self._latencies.append(latency_ms)
        actions = _actions_of(reply)
        if actions is not None and actions.shape[1:] == data.keys["action"].shape and data.column("action_valid")[row]:
            errors = np.abs(actions[0] - data.column("action")[row])
            for name, error in zip(data.record.action.names, errors.tolist(), strict=True):
                self._errors[name].append(error)
        if self._writer:
            kept = {
                "actions": None if actions is None else actions.tolist(),
                "reply": json.dumps(jsontext.strict(reply)),
            }
            self._keep({"episode": data.id, "row": row, "latency_ms": latency_ms, "reply_msgpack": raw, **kept})

    def add_failure(self, episode_id: str, row: int, cause: str) -> None:
        if self._writer:
            self._keep({"episode": episode_id, "row": row, "error": cause})

    def close(self, summary: ReplaySummary) -> None:
        if self._latencies:
            figures = np.percentile(self._latencies, [50, 90, 99, 100]).tolist()
            summary.latency_ms = dict(zip(("p50", "p90", "p99", "max"), figures, strict=True))
        summary.action_error = {name: float(np.mean(errors)) for name, errors in self._errors.items()}
        if self._writer:
            self._flush()
            self._writer.close()

    def _keep(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        if len(self._rows) >= _ROWS_A_GROUP:
            self._flush()

    def _flush(self) -> None:
        if self._writer and self._rows:
            self._writer.write_table(pa.Table.from_pylist(self._rows, SCHEMA))
        self._rows = []


def _actions_of(reply: dict[str, Any]) -> Array | None:
    """As (steps, joints), if the reply has anything of the kind."""
    try:
        with np.errstate(over="ignore"):
            actions = np.asarray(reply["actions"], np.float32)
    except (KeyError, TypeError, ValueError):
        return None
    return actions.reshape(-1, actions.shape[-1]) if actions.ndim and actions.size else None
