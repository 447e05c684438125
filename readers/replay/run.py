"""Sending: one connection an episode, one request at a time, and nothing ever sent twice unasked."""

import numbers
import os
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from epireel.common.defaults import DEFAULT_STRIDE, DEFAULT_TIMEOUT_S, DEFAULT_URI
from epireel.common.progress import Progress
from epireel.common.text import Lines, printable
from epireel.readers.episode import Episode
from epireel.readers.replay.connection import Connection, public_address
from epireel.readers.replay.log import BEGUN, FINISHED, Memory, ReplayLog, outcome_warning
from epireel.readers.replay.plan import (
    Choices,
    EpisodePlan,
    check_report,
    describe_choices,
    describe_plan,
    plan_episodes,
)
from epireel.readers.replay.replies import Replies, saving
from epireel.readers.replay.summary import ReplayError, ReplaySummary
from epireel.readers.replay.wire import pack
from epireel.readers.store import Store, as_store
from epireel.readers.windows.windows import Windows
from epireel.schema import VERSION
from epireel.schema.errors import ServerError, StoreError, UsageError, whole_number
from epireel.schema.storage import Location

# MERGED from run.py: Sending: one connection an episode, one request at a time, and nothing ever sent twice unasked.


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


# MERGED from replaying.py: `epireel.replay`.


def replay(
    store: Store | Episode | Windows | Location,
    uri: str = DEFAULT_URI,
    *,
    stride: int | None = None,
    task: str | None = None,
    window: int | None = None,
    map: Mapping[str, str | None] | None = None,
    include_bad: bool = False,
    mix: bool = False,
    allow_resized: bool = False,
    timeout: float = DEFAULT_TIMEOUT_S,
    keep_going: bool = False,
    save: str | os.PathLike[str] | None = None,
    log: str | os.PathLike[str] | None = None,
    resume: bool = False,
    again: bool = False,
    confirm: Callable[[str], bool] | None = None,
    check: bool = False,
    stats: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> ReplaySummary:
    """Stream episodes to the prefix server, one connection each and one request at a time.

        summary = epireel.replay(store.select(outcome="failure"), "ws://127.0.0.1:8112", stride=30)

    An API key, if the server needs one, comes from EPIREEL_API_KEY.

    Args:
        store: a path or URL, a Store, a selection or an Episode; or Windows, each of which is then a request.
        uri: the server.
        stride: send every Nth row. By default, 30.
        task: send this task. By default the episode's, else its source's usual one, else none.
        window: send N rows a request, on a leading time axis.
        map: from a name in the request to the key to send under it. None drops the name.
        include_bad: send bad rows too.
        mix: allow several sources, outcomes or alignments, which the server files as one.
        allow_resized: send the pictures of a store that was made with `resize`, or is a copy of one.
        timeout: seconds to wait for a reply.
        keep_going: move on after a failed episode.
        save: a Parquet file for each request's latency and reply. It must be new, unless `resume` goes on in it.
        log: a folder in which to keep what each address has had. Without it, no log is kept.
        resume: skip the recordings that the log has for this address.
        again: send them even so.
        confirm: where the log says that the address was last sent another outcome, there is a UserWarning. This then
            gets its text, and nothing is sent unless it returns True. Without it, the run goes on.
        check: send nothing, and print the request and the state's range.
        stats: with `check`, a LeRobot stats.json to compare the state with.
        progress: show a bar and notes on stderr.

    Returns:
        A ReplaySummary.

    Raises:
        ReplayError: an episode failed: at once, or with `keep_going` at the end. Its `summary` says what was sent.
        UsageError: an argument is wrong, or an episode is resized or lacks a part of the request. Nothing is sent then.
    """
    address = public_address(uri)
    if isinstance(store, Windows) and (stride is not None or window is not None or include_bad):
        raise UsageError("Windows bring their own rows. Set step, length and skip_bad in store.windows().")
    if not isinstance(timeout, numbers.Real) or not 0 < timeout < 1e9:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if (resume and (again or log is None)) or (stats is not None and not check):
        raise UsageError("--resume needs a log and excludes --again, and --stats needs --check.")
    stride = DEFAULT_STRIDE if stride is None else whole_number("stride", stride)
    window = None if window is None else whole_number("window", window)
    choices = Choices(stride, window, task, map or {}, include_bad, allow_resized)
    what = store if isinstance(store, Windows) else as_store(store).included("Replay")
    plans = plan_episodes(what, choices, mix)
    if check:
        print(describe_plan(plans, address))
        print(check_report(plans, None if stats is None else Path(stats)))
        if log is not None and (warning := outcome_warning(ReplayLog(Path(log), address).history(), plans, address)):
            warnings.warn(printable(warning), stacklevel=2)
        return ReplaySummary(address)
    options = {"mix": mix, "timeout": float(timeout), "keep_going": keep_going, "resume": resume, "again": again}
    return send_all(
        plans,
        uri,
        timeout=timeout,
        keep_going=keep_going,
        save=save,
        options=describe_choices(what, choices) | options | {"epireel": VERSION},
        log=log,
        resume=resume,
        again=again,
        confirm=confirm,
        progress=Progress(progress),
    )
