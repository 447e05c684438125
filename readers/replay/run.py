"""Sending: one connection an episode, one request at a time, and nothing ever sent twice unasked."""

import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from epireel.common.progress import Progress
from epireel.common.text import Lines, printable
from epireel.readers.replay.connection import Connection, public_address
from epireel.readers.replay.log import BEGUN, FINISHED, ReplayLog
from epireel.readers.replay.memory import Memory, outcome_warning
from epireel.readers.replay.plan import EpisodePlan, describe_plan
from epireel.readers.replay.replies import Replies
from epireel.readers.replay.saving import saving
from epireel.readers.replay.summary import ReplayError, ReplaySummary
from epireel.readers.replay.wire import pack
from epireel.schema.errors import ServerError, StoreError, UsageError
from epireel.schema.storage import Location


def send_all(
    plans: list[EpisodePlan],
    uri: str,
    *,
    timeout: float,
    keep_going: bool,
    save: Location | None,
    options: dict[str, Any],
    log: Location | None,
    resume: bool,
    again: bool,
    confirm: Callable[[str], bool] | None,
    progress: Progress,
) -> ReplaySummary:
    """`options` are what the saved file says of the run."""
    summary, memory = ReplaySummary(address := public_address(uri)), None
    with ExitStack() as exits:
        if log is not None:
            exits.enter_context((journal := ReplayLog(Path(log), address)).held())
            memory = Memory(journal, plans)
            plans = plans if again else memory.still_due(resume, summary)
            for note in memory.notes(summary):
                progress.say(printable(note))
        if plans:
            progress.say(describe_plan(plans, address))
        if memory and (warning := outcome_warning(memory.history, plans, address)):
            warnings.warn(warning := printable(warning), stacklevel=3)
            if confirm and not confirm(warning):
                raise UsageError("Nothing was sent.")
        replies = Replies(None if save is None else exits.enter_context(saving(Path(save), resume, address, options)))
        exits.callback(replies.sum_up, summary)
        if memory and again:
            memory.make_due_again()
        with progress.counting("Replaying", sum(len(plan.rows) for plan in plans), "request"):
            for plan in plans:
                _Sender(plan, summary, replies, memory, progress).send(Connection(uri, timeout))
                if summary.failed and not keep_going:
                    break
    if summary.failed:
        raise ReplayError(summary)
    return summary


class _Sender:
    def __init__(
        self, plan: EpisodePlan, summary: ReplaySummary, replies: Replies, memory: Memory | None, progress: Progress
    ) -> None:
        self._plan, self._summary, self._replies = plan, summary, replies
        self._memory, self._progress = memory, progress
        self._acknowledged = 0

    def send(self, connection: Connection) -> None:
        plan, summary = self._plan, self._summary
        summary.bad_rows += plan.bad
        if not len(plan.rows):
            return
        try:
            # Damage found halfway would leave half an episode on the server.
            with closing(plan.reader()) as reader:
                reader.verify()
            with closing(connection):
                self._stream(connection)
        except (ServerError, StoreError) as error:
            row = int(plan.rows[min(self._acknowledged, len(plan.rows) - 1)])
            summary.failed[plan.data.id] = cause = Lines(
                f"{printable(summary.address)}, {printable(plan.data.id)}, row {row}, after {self._acknowledged} of "
                f"{len(plan.rows)} requests were acknowledged: {error}"
            )
            self._replies.add_failure(plan, row, connection.greeting, cause)
            self._progress.advance(f"failed {plan.data.id}", len(plan.rows) - self._acknowledged)
            return
        summary.finished.append(plan.data.id)
        self._progress.advance(f"sent {plan.data.id}", 0)

    def _stream(self, connection: Connection) -> None:
        plan = self._plan
        with closing(plan.requests()) as requests, ThreadPoolExecutor(1, "epireel-replay") as ahead:
            coming = ahead.submit(lambda: pack(next(requests)))
            connection.open()
            for number, row in enumerate(plan.rows.tolist(), 1):
                request = coming.result()
                if number < len(plan.rows):
                    coming = ahead.submit(lambda: pack(next(requests)))
                if number == 1 and self._memory:
                    self._memory.add(BEGUN, plan.data.id)
                began = time.perf_counter()
                raw, reply = connection.exchange(request)
                latency_ms = 1000 * (time.perf_counter() - began)
                self._acknowledged += 1
                self._summary.requests += 1
                self._replies.add(plan, row, connection.greeting, latency_ms, raw, reply)
                self._progress.advance()
        if self._memory:
            self._memory.add(FINISHED, plan.data.id)
