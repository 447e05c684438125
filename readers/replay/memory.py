"""What the log of an address means for a run: which episodes are still due, and whether the outcome has changed."""

from epireel.common.text import counted
from epireel.readers.replay.identity import identity_of
from epireel.readers.replay.log import BEGUN, DUE_AGAIN, FINISHED, History, ReplayLog
from epireel.readers.replay.plan import EpisodePlan
from epireel.readers.replay.summary import ReplaySummary
from epireel.schema.errors import UsageError


class Memory:
    """The log must be held for as long as this is used."""

    def __init__(self, log: ReplayLog, plans: list[EpisodePlan]) -> None:
        self._log, self._plans, self.history = log, plans, log.history()
        self._outcomes = outcomes_of(plans)
        self._identities = {plan.data.id: identity_of(plan.data) for plan in plans}
        found = {episode: self.history.last_of(identity) for episode, identity in self._identities.items()}
        self._known = {episode: entry for episode, entry in found.items() if entry}

    def still_due(self, resume: bool, summary: ReplaySummary) -> list[EpisodePlan]:
        """The others are listed in `summary`."""
        if self._known and not resume:
            raise UsageError(
                f"{summary.address} has had {counted(len(self._known), 'episode')} of these, such as "
                f"{self._named(next(iter(self._known)))}, and would file them twice. Add --resume to skip them, or "
                f"--again to send them anyway. The log is {self._log.path}."
            )
        events = {episode: entry.event for episode, entry in self._known.items()}
        summary.skipped = [episode for episode, event in events.items() if event == FINISHED]
        summary.cut_off = [episode for episode, event in events.items() if event == BEGUN]
        return [plan for plan in self._plans if events.get(plan.data.id, DUE_AGAIN) == DUE_AGAIN]

    def notes(self, summary: ReplaySummary) -> list[str]:
        notes = [
            f"Note: {self._named(episode)} was cut off, so the server holds part of it, and it is not sent again. "
            "Remove that part from the server, then send it with --episodes and --again."
            for episode in summary.cut_off
        ]
        if others := [name for name in self._identities if name not in self._known and self.history.has_id(name)]:
            notes.append(
                f"Note: for {counted(len(others), 'episode')}, such as {others[0]}, this address has had the id, but "
                "from other files. They count as not sent."
            )
        return notes

    def make_due_again(self) -> None:
        """So that --resume, should this run be cut off, does not go by the run before."""
        self._log.add(DUE_AGAIN, [self._identities[episode] for episode in self._known])

    def add(self, event: str, episode_id: str) -> None:
        self._log.add(event, [self._identities[episode_id]], self._outcomes if event == BEGUN else ())

    def _named(self, episode_id: str) -> str:
        sent_as = self._known[episode_id].episode
        return episode_id if sent_as == episode_id else f"{episode_id} (sent as {sent_as})"


def outcomes_of(plans: list[EpisodePlan]) -> tuple[str | None, ...]:
    return tuple(sorted({plan.data.row["outcome"] for plan in plans if len(plan.rows)}, key=lambda each: each or ""))


def outcome_warning(history: History, plans: list[EpisodePlan], address: str) -> str | None:
    """If these bring an outcome that the address's last run did not have."""
    last, now = history.last_begun(), outcomes_of(plans)
    if last is None or not last.outcomes or set(now) <= set(last.outcomes):
        return None
    before, after = (", ".join(outcome or "none" for outcome in each) for each in (last.outcomes, now))
    return (
        f"{address} was last sent the outcome {before} ({last.time}), and this run has {after}. The server files all "
        "that it gets as one, so it must have been started anew for this outcome."
    )
