"""The replies that `replay --save` kept, as plots: one for each value of the action, with every reply as its own chunk.

Colour tells the runs apart, so values do not share a plot here.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from epireel.common.text import counted
from epireel.pages.plots import Chunks, Line, Plot, Plots, Value, elements, paired
from epireel.readers.episode import Episode
from epireel.readers.replay.saved import SavedReplies
from epireel.readers.replay.steps import StepOptions
from epireel.readers.replay.tally import LeftOut
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

_RUN_COLOURS = ("#2f7bf0", "#f07d14")
_ACTION_COLOUR, _STATE_COLOUR = "#8a93a1", "#a9dcc2"
_ROWS_LISTED = 5


class Reply(NamedTuple):
    row: int
    """That of the request."""
    rows: Array
    """Where each step falls, perhaps between two rows. NaN where it has no place."""
    actions: Array
    recorded: Array
    """The recorded action at each step, with NaN for what does not count."""


class Replies:
    """One or two runs. Iterating gives the ids of the episodes that any has replies for."""

    def __init__(self, paths: Sequence[str], options: StepOptions) -> None:
        if len(paths) > len(_RUN_COLOURS):
            raise UsageError(f"Give --replies once or twice, not {len(paths)} times.")
        self.saved = [SavedReplies(path, options) for path in paths]
        names = [Path(path).name for path in paths]
        if len(set(names)) < len(names):
            names = ["/".join(Path(path).parts[-2:]) for path in paths]
        self._names = [f"{letter}: {name}" for letter, name in zip("AB", names, strict=False)]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(episode for run in self.saved for episode in run.requests))

    def plots(self, episode: Episode) -> Plots:
        try:
            runs = [list(_placed(episode, run)) for run in self.saved]
        except UsageError as error:  # the episode has changed, or the options do not fit it
            message = str(error)
            for run, name in zip(self.saved, self._names, strict=True):  # a page names no folders
                message = message.replace(run.path, name)
            return Plots(notes=[message])
        return reply_plots(episode, dict(zip(self._names, runs, strict=True)))


def _placed(episode: Episode, run: SavedReplies) -> Iterator[Reply]:
    if requests := run.requests.get(episode.id):
        timeline = run.timeline(episode)
        for row, request in requests.items():
            if not isinstance(chunk := run.chunk(request), LeftOut):
                rows, actions, recorded = timeline.steps(row, chunk)
                if timeline.is_bad[request.first_row : row + 1].any():  # it is drawn, but has no error, as in `score`
                    recorded = np.full_like(recorded, np.nan)
                yield Reply(row, rows, actions, recorded)


def reply_plots(episode: Episode, runs: dict[str, list[Reply]]) -> Plots:
    """`runs` has each run's replies by its name, in the order of their rows."""
    state, action = elements(episode, "state", ""), elements(episode, "action", "")
    pairs = paired(episode, state, action)
    found = Plots(notes=[f"{name} has no replies for this episode." for name, run in runs.items() if not run])
    found.notes += [note for name, run in runs.items() for note in _not_finite(name, run)]
    widths = {reply.actions.shape[1] for run in runs.values() for reply in run}
    for width in sorted(widths, key=lambda width: (width != len(action), width)):
        parts = [
            _Run(name, colour, replies)
            for (name, run), colour in zip(runs.items(), _RUN_COLOURS, strict=False)
            if (replies := [reply for reply in run if reply.actions.shape[1] == width])
        ]
        if width != len(action):
            found.notes.append(
                f"Replies of {counted(width, 'value')} are drawn alone, since the recorded action has {len(action)}."
            )
            found.plots += [Plot(f"reply_{n}", [run.line(run.actions[:, n]) for run in parts]) for n in range(width)]
            continue
        found.plots.append(Plot("mean absolute error", [run.line(run.errors()) for run in parts]))
        for number, value in enumerate(action):
            lines = [_recorded("state", _STATE_COLOUR, state[pairs[number]])] if number in pairs else []
            lines.append(_recorded("recorded action", _ACTION_COLOUR, value))
            found.plots.append(Plot(value.label, lines + [run.line(run.actions[:, number]) for run in parts]))
    return found


def _not_finite(name: str, run: list[Reply]) -> Iterator[str]:
    """These are the worst moments of `score`, and a plot has only a gap there."""
    if rows := [reply.row for reply in run if not np.isfinite(reply.actions).all()]:
        listed = ", ".join(map(str, rows[:_ROWS_LISTED])) + (", ..." if rows[_ROWS_LISTED:] else "")
        yield f"{name} has NaN or infinity, drawn as gaps, in its replies at {counted(len(rows), 'row')}: {listed}."


def _recorded(name: str, colour: str, value: Value) -> Line:
    return Line(name, name, colour, value.by_role[""])


class _Run:
    """Replies of one width, joined."""

    def __init__(self, name: str, colour: str, replies: list[Reply]) -> None:
        self._name, self._colour, self._replies = name, colour, replies
        requests, rows, actions, _ = zip(*replies, strict=True)
        self._chunks = Chunks(np.array(requests), np.array(list(map(len, rows))), np.concatenate(rows))
        self.actions = np.concatenate(actions)

    def line(self, values: Array) -> Line:
        return Line(self._name, self._name, self._colour, values, chunks=self._chunks)

    def errors(self) -> Array:
        """For each step, over the values that count. As in `score`, the reply's NaN makes it infinite."""
        recorded = np.concatenate([reply.recorded for reply in self._replies])
        apart, counts = np.fmin(np.abs(self.actions - recorded), np.inf), (is_valid := ~np.isnan(recorded)).sum(axis=1)
        return np.asarray(apart.sum(axis=1, where=is_valid) / np.where(counts, counts, np.nan))
