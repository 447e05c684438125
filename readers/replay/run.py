"""Sending: one connection an episode, one request at a time, and nothing ever sent twice unasked."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path

from ...common.progress import Progress
from ...common.text import counted, printable
from ...schema.errors import ServerError, StoreError, UsageError
from ...schema.storage import Location
from .connection import Connection, public_address
from .log import BEGUN, DUE_AGAIN, FINISHED, ReplayLog
from .plan import EpisodePlan, describe_plan
from .replies import Replies
from .summary import ReplayError, ReplaySummary
from .wire import pack


def send_all(
    plans: list[EpisodePlan],
    uri: str,
    *,
    timeout: float,
    keep_going: bool,
    save: Location | None,
    log: Location | None,
    resume: bool,
    again: bool,
    progress: Progress,
) -> ReplaySummary:
    summary = ReplaySummary(address := public_address(uri))
    journal = None if log is None else ReplayLog(Path(log), address)
    with journal.held() if journal else nullcontext():
        if journal and again:
            # So that --resume, should this run be cut off, does not go by the run before.
            journal.add(DUE_AGAIN, *(journal.states().keys() & {plan.data.id for plan in plans}))
        elif journal:
            plans = _not_yet_sent(plans, journal, resume, summary, progress)
        if plans:
            progress.say(describe_plan(plans, address))
        replies = Replies(None if save is None else Path(save))
        try:
            with progress.counting("Replaying", sum(len(plan.rows) for plan in plans), "request"):
                for plan in plans:
                    _Sender(plan, summary, replies, journal, progress).send(Connection(uri, timeout))
                    if summary.failed and not keep_going:
                        break
        finally:
            replies.close(summary)
    if summary.failed:
        raise ReplayError(summary)
    return summary


def _not_yet_sent(
    plans: list[EpisodePlan], journal: ReplayLog, resume: bool, summary: ReplaySummary, progress: Progress
) -> list[EpisodePlan]:
    states = journal.states()
    known = [plan.data.id for plan in plans if plan.data.id in states]
    if known and not resume:
        raise UsageError(
            f"{summary.address} has had {counted(len(known), 'episode')} of these, such as {known[0]}, and would "
            f"file them twice. Add --resume to skip them, or --again to send them anyway. The log is {journal.path}."
        )
    summary.skipped = [episode for episode in known if states[episode] == FINISHED]
    summary.cut_off = [episode for episode in known if states[episode] == BEGUN]
    for episode in summary.cut_off:
        progress.say(
            f"Note: {printable(episode)} was cut off, so the server holds part of it, and it is not sent again. "
            "Remove that part from the server, then send it with --episodes and --again."
        )
    return [plan for plan in plans if states.get(plan.data.id, DUE_AGAIN) == DUE_AGAIN]


class _Sender:
    def __init__(
        self, plan: EpisodePlan, summary: ReplaySummary, replies: Replies, journal: ReplayLog | None, progress: Progress
    ) -> None:
        self._plan, self._summary, self._replies = plan, summary, replies
        self._journal, self._progress = journal, progress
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
            summary.failed[plan.data.id] = cause = (
                f"{summary.address}, {printable(plan.data.id)}, row {row}, after {self._acknowledged} of "
                f"{len(plan.rows)} requests were acknowledged: {error}"
            )
            self._replies.add_failure(plan.data.id, row, cause)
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
                if number == 1 and self._journal:
                    self._journal.add(BEGUN, plan.data.id)
                began = time.perf_counter()
                raw, reply = connection.exchange(request)
                latency_ms = 1000 * (time.perf_counter() - began)
                self._acknowledged += 1
                self._summary.requests += 1
                self._replies.add(plan.data, row, latency_ms, raw, reply)
                self._progress.advance()
        if self._journal:
            self._journal.add(FINISHED, plan.data.id)
