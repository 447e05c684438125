"""Keeps what the server said: figures for the summary, and with --save every reply."""

from collections import defaultdict
from typing import Any

import numpy as np

from epireel.common.text import valid_text
from epireel.readers.replay.plan import EpisodePlan
from epireel.readers.replay.saving import SaveFile
from epireel.readers.replay.summary import ReplaySummary
from epireel.readers.replay.wire import actions_of


class Replies:
    def __init__(self, file: SaveFile | None) -> None:
        self._file = file
        self._latencies: list[float] = []
        self._errors: dict[str, list[float]] = defaultdict(list)

    def add(
        self, plan: EpisodePlan, row: int, greeting: str | None, latency_ms: float, raw: bytes, reply: dict[str, Any]
    ) -> None:
        self._latencies.append(latency_ms)
        data, actions = plan.data, actions_of(reply)
        if (
            actions is not None
            and actions.shape[1:] == data.key_info["action"].shape
            and data.column("action_valid")[row]
        ):
            errors = np.abs(actions[0] - data.column("action")[row])
            for name, error in zip(data.record.action.names, errors.tolist(), strict=True):
                self._errors[name].append(error)
        self._keep(plan, row, greeting, latency_ms=latency_ms, reply_msgpack=raw)

    def add_failure(self, plan: EpisodePlan, row: int, greeting: str | None, cause: str) -> None:
        self._keep(plan, row, greeting, error=valid_text(cause))

    def sum_up(self, summary: ReplaySummary) -> None:
        if self._latencies:
            figures = np.percentile(self._latencies, [50, 90, 99, 100]).tolist()
            summary.latency_ms = dict(zip(("p50", "p90", "p99", "max"), figures, strict=True))
        summary.action_error = {name: float(np.mean(errors)) for name, errors in self._errors.items()}

    def _keep(self, plan: EpisodePlan, row: int, greeting: str | None, **result: Any) -> None:
        if self._file:
            self._file.add(
                {"episode": plan.data.id, "row": row, "greeting": greeting, "task": plan.task_at(row), **result}
            )
