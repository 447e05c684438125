"""What a replay did, and what the server said."""

from dataclasses import dataclass, field

from ...common.text import counted, printable
from ...schema.errors import ServerError


@dataclass
class ReplaySummary:
    """`finished`, `skipped` and `cut_off` are episode ids, and `failed` maps an id to the cause."""

    address: str
    requests: int = 0
    bad_rows: int = 0
    finished: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    cut_off: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    latency_ms: dict[str, float] = field(default_factory=dict)
    action_error: dict[str, float] = field(default_factory=dict)
    """For each joint, the mean absolute difference between a reply's first action and the recorded one."""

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
        return "\n".join(map(printable, lines))


class ReplayError(ServerError):
    """Some episodes failed. `summary` says what the server got."""

    def __init__(self, summary: ReplaySummary) -> None:
        super().__init__("\n".join([*summary.failed.values(), repr(summary)]))
        self.summary = summary

    def __reduce__(self) -> tuple[type["ReplayError"], tuple[ReplaySummary]]:
        return ReplayError, (self.summary,)
