"""`epireel.replay`: one connection for each episode, one request at a time, and no retries.

The server stores everything that it receives under one outcome, and has no undo. So all episodes are planned before the
first connection, each episode's packets are verified before its own, and nothing is sent twice unless the user asks.
The next request is decoded while the server works.
"""

import numbers
import os
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from epireel.common.defaults import DEFAULT_STRIDE, DEFAULT_TIMEOUT_S, DEFAULT_URI
from epireel.common.progress import Progress
from epireel.common.text import Lines, as_lines, as_repr, counted, printable, valid_text
from epireel.readers.episode import Episode
from epireel.readers.replay.connection import Connection, public_address
from epireel.readers.replay.log import BEGUN, FINISHED, ReplayLog
from epireel.readers.replay.plan import (
    Choices,
    EpisodePlan,
    check_report,
    describe_choices,
    describe_plan,
    plan_episodes,
)
from epireel.readers.replay.replies import SaveFile, saving
from epireel.readers.replay.steps import StepOptions, Timeline
from epireel.readers.replay.tally import LeftOut, RunScore, Tally, headline
from epireel.readers.replay.wire import actions_of, is_batch, pack
from epireel.readers.store import Dims, Store, as_store
from epireel.readers.windows.windows import Windows
from epireel.schema import VERSION
from epireel.schema.errors import ServerError, StoreError, UsageError, whole_number
from epireel.schema.storage import Location


@dataclass
class ReplaySummary:
    """What a replay did, and what the server said.

        median_ms = epireel.replay(store, uri).latency_ms["p50"]

    Attributes:
        address: the server's, without any secret.
        requests: how many were acknowledged.
        bad_rows: how many rows were not sent because they are bad.
        finished: the ids of the episodes that were sent whole.
        skipped: the ids of those that were sent before, according to the log.
        cut_off: the ids of those that an earlier run began and did not finish. They were not sent again.
        failed: from an id to the cause.
        latency_ms: `p50`, `p90`, `p99` and `max`.
        action_error: for each joint, the mean absolute difference between a reply's first action and the recorded one.
        score: a RunScore of the whole chunks, as `epireel.score` gives it. None if no reply could be scored, or if the
            episodes' actions are of several spaces.
    """

    address: str
    requests: int = 0
    bad_rows: int = 0
    finished: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    cut_off: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    latency_ms: dict[str, float] = field(default_factory=dict)
    action_error: dict[str, float] = field(default_factory=dict)
    score: RunScore | None = None

    def __repr__(self) -> str:
        lines = [
            f"{self.address}: {counted(self.requests, 'request')} acknowledged, "
            f"{counted(len(self.finished), 'episode')} finished, {counted(self.bad_rows, 'bad row')} skipped, "
            f"{len(self.failed)} failed"
        ]
        if self.skipped:
            lines.append(f"Sent before, and skipped: {counted(len(self.skipped), 'episode')}")
        lines += [f"Cut off before, and not sent again: {episode}" for episode in self.cut_off]
        if self.latency_ms:
            lines.append(
                "Latency in ms: " + ", ".join(f"{name} {value:.1f}" for name, value in self.latency_ms.items())
            )
        if self.score:
            lines += headline(self.score)
        if self.action_error:
            lines.append("Mean absolute error of the first action against the recorded one:")
            width = max(map(len, self.action_error))
            lines += [f"  {name:<{width}}  {value:.4f}" for name, value in self.action_error.items()]
        return as_repr(lines)


class ReplayError(ServerError):
    """Some episodes failed. `summary`, a ReplaySummary, says what the server got.

    try:
        epireel.replay(store, uri)
    except epireel.ReplayError as error:
        sent = error.summary.finished
    """

    def __init__(self, summary: ReplaySummary) -> None:
        super().__init__(as_lines([*summary.failed.values(), Lines(repr(summary))]))
        self.summary = summary

    def __reduce__(self) -> tuple[type["ReplayError"], tuple[ReplaySummary]]:
        return ReplayError, (self.summary,)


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
    policy_fps: float | None = None,
    relative_to: str | None = None,
    dims: Dims = None,
    progress: bool = True,
) -> ReplaySummary:
    """Stream episodes to the prefix server, one connection each and one request at a time.

        summary = epireel.replay(store.select(outcome="failure"), "ws://127.0.0.1:8112", stride=30)

    An API key, if the server needs one, comes from EPIREEL_API_KEY, and is never printed. Pictures are sent as uint8
    RGB with their channels first. The protocol is openpi's, and is tested against `openpi-client`. The real prefix
    server is not public, and has not been tried.

    Args:
        store: a path or URL, a Store, a selection or an Episode; or Windows, each of which is then a request.
        uri: the server.
        stride: send every Nth row. By default, 30.
        task: send this task. By default the episode's, else its source's usual one, else none.
        window: send N rows in each request, on a leading time axis. If one is bad, the request is skipped.
        map: from a name in the request to the key, catalog field or "span" to send under it. None drops the name.
        include_bad: send bad rows too.
        mix: allow several sources, outcomes or alignments, though the server cannot tell them apart.
        allow_resized: send the pictures of a store that was made with `resize`, or is a copy of one.
        timeout: seconds to wait for a reply.
        keep_going: move on after a failed episode.
        save: a Parquet file for each request's latency and reply. It must be new, unless `resume` adds to it.
        log: a folder in which to keep what each address has received. Without it, no log is kept.
        resume: skip the recordings that the log has for this address.
        again: send them even so.
        confirm: if the log says that the address was last sent another outcome, there is a UserWarning. This function
            then gets its text, and nothing is sent unless it returns True. Without it, the run continues.
        check: send nothing, and print the request and the state's range.
        stats: with `check`, a LeRobot stats.json to compare the state with.
        policy_fps: the policy's steps a second, as in `score`. This and the next two change no request. They are for
            the summary, and are saved as the defaults of `score`.
        relative_to: "state" or "previous", if the policy's actions are relative, as in `score`.
        dims: the elements that are relative.
        progress: show a bar and notes on stderr.

    Returns:
        A ReplaySummary.

    Raises:
        ReplayError: an episode failed: at once, or with `keep_going` at the end. Its `summary` says what was sent.
        UsageError: an argument is wrong, or an episode is resized or lacks a part of the request. Nothing is sent then.
    """
    address = public_address(uri)
    if isinstance(store, Windows) and (stride is not None or window is not None or include_bad):
        raise UsageError("Windows have their own rows. Set step, length and skip_bad in store.windows() instead.")
    if not isinstance(timeout, numbers.Real) or not 0 < timeout < 1e9:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if resume and (again or log is None):
        raise UsageError("--resume needs a log, and cannot be used with --again.")
    if stats is not None and not check:
        raise UsageError("--stats needs --check.")
    stride = DEFAULT_STRIDE if stride is None else whole_number("stride", stride)
    window = None if window is None else whole_number("window", window)
    choices = Choices(stride, window, task, map or {}, include_bad, allow_resized)
    step_options = StepOptions.checked(policy_fps, relative_to, dims)
    what = store if isinstance(store, Windows) else as_store(store).without_excluded("Replay")
    plans = plan_episodes(what, choices, mix)
    for plan in plans:
        Timeline(plan.episode, step_options)  # it refuses options that do not fit, while nothing is sent
    summary, replay_log = ReplaySummary(address), None if log is None else ReplayLog(Path(log), address, plans)
    if check:
        print(describe_plan(plans, address))
        print(check_report(plans, None if stats is None else Path(stats)))
        _confirm_outcome(replay_log, plans, None)
        return summary
    options = describe_choices(what, choices) | {"mix": mix, "timeout": float(timeout), "keep_going": keep_going}
    options |= {"resume": resume, "again": again, "epireel": VERSION} | asdict(step_options)
    bar = Progress(progress)
    with ExitStack() as exits:
        if replay_log:
            exits.enter_context(replay_log.locked())
            plans = plans if again else _skip_sent(replay_log, resume, summary)
            for note in replay_log.notes(summary.cut_off):
                bar.say(printable(note))
        if plans:
            bar.say(describe_plan(plans, address))
        _confirm_outcome(replay_log, plans, confirm)
        version = (what.store if isinstance(what, Windows) else what).version
        file = None if save is None else exits.enter_context(saving(Path(save), resume, address, options, version))
        sender = _Sender(summary, replay_log, file, bar)
        exits.callback(sender.finish_summary)
        if replay_log and again:
            replay_log.mark_unsent()
        with bar.counting("Replaying", sum(len(plan.rows) for plan in plans), "request"):
            for plan in plans:
                sender.send(plan, Timeline(plan.episode, step_options), Connection(uri, timeout))
                if summary.failed and not keep_going:
                    break
    if summary.failed:
        raise ReplayError(summary)
    return summary


def _skip_sent(log: ReplayLog, resume: bool, summary: ReplaySummary) -> list[EpisodePlan]:
    """The plans that are still to be sent. The others go into `summary`."""
    if not resume:
        log.require_unsent()
    summary.skipped, summary.cut_off = log.episodes_with(FINISHED), log.episodes_with(BEGUN)
    return log.unsent_plans()


def _confirm_outcome(log: ReplayLog | None, plans: list[EpisodePlan], confirm: Callable[[str], bool] | None) -> None:
    if log and (warning := log.outcome_warning(plans)):
        warnings.warn(warning := printable(warning), stacklevel=3)
        if confirm and not confirm(warning):
            raise UsageError("Nothing was sent.")


class _Sender:
    """Sends episodes, and keeps the summary, the log and the saved file up to date."""

    def __init__(
        self, summary: ReplaySummary, log: ReplayLog | None, file: SaveFile | None, progress: Progress
    ) -> None:
        self._summary, self._log, self._file, self._progress = summary, log, file, progress
        self._latencies: list[float] = []
        self._tally = Tally()
        self._acknowledged = 0

    def send(self, plan: EpisodePlan, timeline: Timeline, connection: Connection) -> None:
        summary, episode_id, self._acknowledged = self._summary, plan.episode.id, 0
        summary.bad_rows += plan.bad
        if not len(plan.rows):
            return
        try:
            # Damage found halfway would leave half an episode on the server.
            with closing(plan.reader()) as reader:
                reader.verify()
            with closing(connection):
                self._stream(plan, timeline, connection)
        except (ServerError, StoreError) as error:
            row = int(plan.rows[min(self._acknowledged, len(plan.rows) - 1)])
            summary.failed[episode_id] = cause = Lines(
                f"{printable(summary.address)}, {printable(episode_id)}, row {row}, after {self._acknowledged} of "
                f"{len(plan.rows)} requests were acknowledged: {error}"
            )
            self._tally.left_out[LeftOut.FAILED] += 1
            self._save(plan, row, connection, error=valid_text(cause))
            self._progress.advance(f"failed {episode_id}", len(plan.rows) - self._acknowledged)
            return
        summary.finished.append(episode_id)
        self._progress.advance(f"sent {episode_id}", 0)

    def finish_summary(self) -> None:
        if self._latencies:
            percentiles = np.percentile(self._latencies, [50, 90, 99, 100]).tolist()
            self._summary.latency_ms = dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True))
        self._summary.action_error, self._summary.score = self._tally.first_step_errors(), self._tally.score()

    def _stream(self, plan: EpisodePlan, timeline: Timeline, connection: Connection) -> None:
        with closing(plan.requests()) as requests, ThreadPoolExecutor(1, "epireel-replay") as ahead:
            upcoming = ahead.submit(lambda: pack(next(requests)))
            connection.open()
            for number, row in enumerate(plan.rows.tolist(), 1):
                request = upcoming.result()
                if number < len(plan.rows):
                    upcoming = ahead.submit(lambda: pack(next(requests)))
                if number == 1 and self._log:
                    self._log.add(BEGUN, [plan.episode.id])
                began = time.perf_counter()
                raw, reply = connection.exchange(request)
                self._latencies.append(latency_ms := 1000 * (time.perf_counter() - began))
                self._acknowledged += 1
                self._summary.requests += 1
                recorded = self._score(timeline, row, plan.present_row(row), reply)
                self._save(plan, row, connection, latency_ms=latency_ms, reply_msgpack=raw, **recorded)
                self._progress.advance()
        if self._log:
            self._log.add(FINISHED, [plan.episode.id])

    def _score(self, timeline: Timeline, first_row: int, row: int, reply: dict[str, Any]) -> dict[str, Any]:
        """Gives the saved file's columns about the recording."""
        chunk, recorded = actions_of(reply), None
        if chunk is None or is_batch(reply):
            self._tally.left_out[LeftOut.NO_ACTIONS if chunk is None else LeftOut.OTHER_SHAPE] += 1
        else:
            steps = self._tally.take(timeline, first_row, row, chunk)
            if self._file and timeline.width:
                values = (steps or timeline.steps(row, chunk)).recorded
                recorded = np.where(timeline.is_bad[first_row : row + 1].any(), np.nan, values).tolist()
        return {"recorded_actions": recorded, "values_digest": timeline.digest} if self._file else {}

    def _save(self, plan: EpisodePlan, row: int, connection: Connection, **result: Any) -> None:
        if self._file:
            request = {"episode": plan.episode.id, "row": row, "task": plan.task_at(row)}
            request |= {"outcome": plan.episode.outcome, "present_row": plan.present_row(row)}
            self._file.add(request | {"greeting": connection.greeting} | result)
