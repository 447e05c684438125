"""Adding up a policy's errors, one reply at a time. Replay's summary and `score` both do it here."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from epireel.common.text import as_repr, counted
from epireel.readers.replay.steps import Steps, Timeline
from epireel.schema.spans import Array

K = TypeVar("K")

_COUNT, _ERROR, _PAIRED_COUNT, _PAIRED_ERROR, _BASELINE = range(5)
"""The sums that are kept. The last three cover only the values that have a valid counterpart in the state."""
_OTHER_QUANTITY = 10
"""A state and an action that differ this many times in size are not the same quantity, whatever their names."""
_MOMENTS = 10


class LeftOut(StrEnum):
    """Why a request is not scored. The names in lower case are the keys of `RunScore.left_out`."""

    FAILED = "that failed"
    NO_ACTIONS = "whose reply has no actions"
    OTHER_SHAPE = "whose reply is not one chunk of the recorded action's width"
    BAD_ROW = "made at a bad row"
    NO_VALID_STEP = "with no valid recorded action"
    REPEATED = "that a later one repeats"
    EXCLUDED = "of excluded episodes"
    NOT_SELECTED = "of episodes or rows that the store or the selection does not have"


@dataclass(frozen=True)
class RunScore:
    """How far one run's replies are from the recorded actions, in the action's own units.

        epireel.replay(store, uri, save="replies.parquet")
        on_failures = epireel.score(store, "replies.parquet").runs[0].by_outcome["failure"]

    Attributes:
        error: the mean absolute difference between step k of a reply and the recorded action k rows later, over all
            valid steps and values. A NaN or an infinity in a reply is an infinite error.
        baseline: that of a policy that holds the present state. None unless every value has a counterpart there.
        by_step: the error of each step of the chunk. None for a step that was never valid.
        by_value: by the name of the action's element.
        by_outcome: by the episode's outcome in the store. "none" stands for no outcome.
        by_episode: by id.
        baseline_by: the baseline under `step`, `value`, `outcome` and `episode`. Without `baseline`, it has only the
            values that have a counterpart.
        paired: `error` and `baseline` over exactly the same values: those with a valid counterpart in the state. And
            their `share` of all scored values. None if there are none.
        worst: the ten requests with the largest errors, of which no two chunks overlap. Each has `episode`, `row` and
            `error`, and the `step` and the `value` that are furthest off.
        requests: how many were scored.
        not_finite: how many of their replies have a NaN or an infinity at a valid step.
        left_out: how many were not scored, by cause: `failed`, `no_actions`, `other_shape`, `bad_row`,
            `no_valid_step`, `repeated`, `excluded` and `not_selected`.
    """

    error: float
    baseline: float | None
    by_step: list[float | None]
    by_value: dict[str, float]
    by_outcome: dict[str, float]
    by_episode: dict[str, float]
    baseline_by: dict[str, Any]
    paired: dict[str, float] | None
    worst: list[dict[str, Any]]
    requests: int
    not_finite: int
    left_out: dict[str, int]

    def __repr__(self) -> str:
        return as_repr(headline(self))


def headline(score: RunScore) -> list[str]:
    """The answer, in sentences."""
    if score.not_finite:
        lines = [f"The error is infinite: {counted(score.not_finite, 'chunk')} had NaN or infinity."]
    else:
        lines = [f"The actions are off by {figure(score.error)} on average."]
        known = [(step, error) for step, error in enumerate(score.by_step) if error is not None]
        if len(known) > 1:
            ends = " and ".join(f"{figure(error)} at step {step}" for step, error in (known[0], known[-1]))
            lines = [f"{lines[0].removesuffix('.')}: {ends}."]
    if score.paired is None:
        lines.append("There is no baseline: the state does not match the action in names, units or size.")
    else:
        error, baseline, share = (score.paired[name] for name in ("error", "baseline", "share"))
        verdict = (
            "as good as" if figure(error) == figure(baseline) else "better than" if error < baseline else "worse than"
        )
        part = f"On the {math.floor(1000 * share) / 10:g}% of values that the state has too, {figure(error)} is"
        lines.append(f"{part if share < 1 else 'That is'} {verdict} holding the present state ({figure(baseline)}).")
    lines.append(f"Scored: {counted(score.requests, 'request')} in {counted(len(score.by_episode), 'episode')}.")
    return lines + left_out_lines(score.left_out)


def left_out_lines(left_out: dict[str, int]) -> list[str]:
    return [f"Left out: {counted(count, 'request')} {LeftOut[name.upper()]}." for name, count in left_out.items()]


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if not value or 0.001 <= abs(value) < 1e6 else f"{value:.2e}"


class _Request(NamedTuple):
    error: float
    episode: str
    row: int
    last_row: float
    step: int
    value: int


class _Space:
    """The sums of the episodes that share an action space."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.sums = np.zeros((5, 0, len(names)))
        """By step and value."""
        self.sizes = np.zeros((2, len(names)))
        """Of the action and of the state, summed over the rows that have both."""
        self.is_all_paired = True

    def meet(self, timeline: Timeline) -> None:
        both = np.abs(np.stack([timeline.recorded, timeline.held]))
        is_known = ~np.isnan(both)
        self.sizes += np.where(is_known.all(axis=0), both, 0).sum(axis=1)
        has_action, has_state = is_known.any(axis=1)
        self.is_all_paired &= bool(has_state[has_action].all())

    def add(self, sums: Array) -> None:
        if (more := sums.shape[1] - self.sums.shape[1]) > 0:
            self.sums = np.pad(self.sums, [(0, 0), (0, more), (0, 0)])
        self.sums[:, : sums.shape[1]] += sums

    @property
    def is_one_quantity(self) -> bool:
        """False for a position beside its change in a step, or for degrees beside radians."""
        action, state = self.sizes[:, (self.sizes > 0).all(axis=0)]
        far = max((action > _OTHER_QUANTITY * state).sum(), (state > _OTHER_QUANTITY * action).sum())
        return bool(2 * far <= len(action))


class Tally:
    def __init__(self) -> None:
        self.left_out = Counter[LeftOut]()
        self.episodes: dict[str, Array] = {}
        """The sums of each episode that has a scored request."""
        self._outcomes: dict[str, str] = {}
        self._spaces: dict[tuple[str | None, ...], _Space] = {}
        self._space_of: dict[str, _Space] = {}
        self._requests: list[_Request] = []

    def take(self, timeline: Timeline, first_row: int, row: int, chunk: Array | LeftOut) -> Steps | None:
        """Score the reply to a request of the rows from `first_row` to `row`. Gives its steps if it counts."""
        if isinstance(chunk, LeftOut):
            cause = chunk
        elif not timeline.width:
            cause = LeftOut.NO_VALID_STEP
        elif chunk.shape[1] != timeline.width:
            cause = LeftOut.OTHER_SHAPE
        elif timeline.is_bad[first_row : row + 1].any():
            cause = LeftOut.BAD_ROW
        elif self.add(timeline, row, steps := timeline.steps(row, chunk)):
            return steps
        else:
            cause = LeftOut.NO_VALID_STEP
        self.left_out[cause] += 1
        return None

    def add(self, timeline: Timeline, row: int, steps: Steps) -> bool:
        """Whether any of its values counts."""
        is_counted = ~np.isnan(steps.recorded)
        if not is_counted.any():
            return False
        sums, baseline = np.zeros((5, *is_counted.shape)), np.abs(timeline.held[row] - steps.recorded)
        sums[_COUNT], sums[_PAIRED_COUNT] = is_counted, (is_paired := ~np.isnan(baseline))
        # fmin makes a NaN infinite. If it were skipped, a policy would gain by giving up where it is unsure.
        np.fmin(np.abs(steps.actions - steps.recorded), np.inf, out=sums[_ERROR], where=is_counted)
        np.copyto(sums[_PAIRED_ERROR], sums[_ERROR], where=is_paired)
        np.copyto(sums[_BASELINE], baseline, where=is_paired)
        episode, total = timeline.episode.id, sums.sum(axis=(1, 2))
        if episode not in self.episodes:
            self._meet(timeline)
        self._space_of[episode].add(sums)
        self.episodes[episode] += total
        step, value = divmod(int((sums[_ERROR] + sums[_COUNT]).argmax()), timeline.width)
        last_row = float(np.fmax.reduce(steps.rows))
        self._requests.append(_Request(float(total[_ERROR] / total[_COUNT]), episode, row, last_row, step, value))
        return True

    def _meet(self, timeline: Timeline) -> None:
        episode, names = timeline.episode, timeline.episode.record.action.names
        space = self._spaces.setdefault((episode.row["action_space"], *names), _Space(names))
        space.meet(timeline)
        self._space_of[episode.id], self.episodes[episode.id] = space, np.zeros(5)
        self._outcomes[episode.id] = episode.outcome or "none"

    @property
    def spaces(self) -> list[str | None]:
        """The action spaces of what was scored."""
        return [key[0] for key in self._spaces]

    @property
    def causes(self) -> dict[str, int]:
        return {cause.name.lower(): self.left_out[cause] for cause in LeftOut if self.left_out[cause]}

    def error_and_count(self, episode_id: str) -> Array:
        return self.episodes[episode_id][[_ERROR, _COUNT]]

    def first_step_errors(self) -> dict[str, float]:
        """By the value's name, in whatever space."""
        return _means(
            pair for each in self._spaces.values() for pair in zip(each.names, each.sums[:, 0].T, strict=True)
        )

    def score(self) -> RunScore | None:
        """None if nothing was scored, or if the actions are of several spaces, whose errors cannot be added."""
        if len(self._spaces) != 1:
            return None
        (space,) = self._spaces.values()
        total, steps = space.sums.sum(axis=(1, 2)), range(space.sums.shape[1])
        parts: dict[str, list[tuple[Any, Array]]] = {
            "step": list(enumerate(space.sums.sum(axis=2).T)),
            "value": list(zip(space.names, space.sums.sum(axis=1).T, strict=True)),
            "outcome": [(self._outcomes[name], sums) for name, sums in self.episodes.items()],
            "episode": list(self.episodes.items()),
        }
        errors = {name: _means(part) for name, part in parts.items()}
        paired, baseline, baseline_by = None, None, dict[str, Any]()
        if (count := float(total[_PAIRED_COUNT])) and space.is_one_quantity:
            paired = {"error": float(total[_PAIRED_ERROR]) / count, "baseline": float(total[_BASELINE]) / count}
            paired["share"] = count / float(total[_COUNT])
            baseline_by = {name: _means(part, _BASELINE, _PAIRED_COUNT) for name, part in parts.items()}
            if space.is_all_paired:
                baseline, baseline_by["step"] = paired["baseline"], list(map(baseline_by["step"].get, steps))
            else:
                baseline_by = {"value": baseline_by["value"]}
        return RunScore(
            error=float(total[_ERROR] / total[_COUNT]),
            baseline=baseline,
            by_step=list(map(errors["step"].get, steps)),
            by_value=errors["value"],
            by_outcome=dict(sorted(errors["outcome"].items())),
            by_episode=errors["episode"],
            baseline_by=baseline_by,
            paired=paired,
            worst=self._worst(space.names),
            requests=len(self._requests),
            not_finite=sum(math.isinf(request.error) for request in self._requests),
            left_out=self.causes,
        )

    def _worst(self, names: list[str]) -> list[dict[str, Any]]:
        """At a short stride, one bad moment is in many chunks, and would fill the list."""
        chosen: list[_Request] = []
        for one in sorted(self._requests, key=lambda request: -request.error):
            if not any(
                one.episode == it.episode and one.row <= it.last_row and it.row <= one.last_row for it in chosen
            ):
                chosen.append(one)
            if len(chosen) == _MOMENTS:
                break
        return [
            {"episode": one.episode, "row": one.row, "error": one.error, "step": one.step, "value": names[one.value]}
            for one in chosen
        ]


def _means(parts: Iterable[tuple[K, Array]], of: int = _ERROR, count: int = _COUNT) -> dict[K, float]:
    """Parts of one name are pooled. A name that has no values is left out."""
    pooled = defaultdict[K, Array](lambda: np.zeros(5))
    for name, sums in parts:
        pooled[name] += sums
    return {name: float(sums[of] / sums[count]) for name, sums in pooled.items() if sums[count]}
