"""What a replay did, and what the server said."""

from dataclasses import dataclass, field

from epireel.common.text import as_lines, counted
from epireel.schema.errors import ServerError


@dataclass
class ReplaySummary:
    """What a replay did, and what the server said.

        median_ms = epireel.replay(store, uri).latency_ms["p50"]

    Attributes:
        address: the server's, without any secret.
        requests: how many were acknowledged.
        bad_rows: how many were due, and not sent.
        finished: the ids of the episodes that were sent whole.
        skipped: those that the log has as sent before.
        cut_off: those that the log has as begun and not finished. They were not sent again.
        failed: from an id to the cause.
        latency_ms: `p50`, `p90`, `p99` and `max`.
        action_error: for each joint, the mean absolute difference between a reply's first action and the recorded one.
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
        if self.action_error:
            lines.append("Mean absolute error of the first action against the recorded one:")
            lines += [f"  {name:<22}{value:.4f}" for name, value in self.action_error.items()]
        return as_lines(lines)


class ReplayError(ServerError):
    """Some episodes failed. `summary`, a ReplaySummary, says what the server got.

    try:
        epireel.replay(store, uri)
    except epireel.ReplayError as error:
        sent = error.summary.finished
    """

    def __init__(self, summary: ReplaySummary) -> None:
        super().__init__(as_lines([*summary.failed.values(), repr(summary)]))
        self.summary = summary

    def __reduce__(self) -> tuple[type["ReplayError"], tuple[ReplaySummary]]:
        return ReplayError, (self.summary,)
