"""`replay --check`: what would be sent, and how its state compares with a LeRobot dataset's."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np

from epireel.common.text import as_lines, byte_size
from epireel.readers.replay.plan import EpisodePlan
from epireel.readers.replay.wire import pack
from epireel.readers.training.stats import of_values
from epireel.schema import jsontext
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

_STATE = "observation.state"


def check_report(plans: list[EpisodePlan], stats_file: Path | None) -> str:
    theirs = None if stats_file is None else _read_range(stats_file)
    by_space = defaultdict(list)
    for plan in plans:
        if len(plan.rows):
            by_space[plan.data.row["state_space"]].append(plan)
    lines = []
    for space, alike in by_space.items():
        lines += [*_request_lines(alike[0]), f"State ({space}), over all valid values of good rows:"]
        lines += _state_lines(alike, theirs)
    return as_lines([*lines, "Nothing was sent."])


def _request_lines(plan: EpisodePlan) -> list[str]:
    with closing(plan.requests()) as requests:
        request = next(requests)
    lines = [f"Request of {byte_size(len(pack(request)))}, as for row {plan.rows[0]} of {plan.data.id}:"]
    for name, value in request.items():
        lines.append(f"  {name:<26}{f'{value.dtype} {value.shape}' if isinstance(value, np.ndarray) else repr(value)}")
    return lines


def _state_lines(plans: list[EpisodePlan], theirs: Array | None) -> list[str]:
    names, states = plans[0].data.record.state.names, []
    for data in (plan.data for plan in plans):
        states.append(np.where(data.column("state_valid"), data.column("state"), np.nan)[~data.table["bad"].to_numpy()])
    figures = of_values(np.concatenate(states))
    if theirs is not None and theirs.shape[1] != len(names):
        raise UsageError(f"The dataset's {_STATE} has {theirs.shape[1]} values, and this state has {len(names)}.")
    lines = [f"  {'':<22}{'min':>10}{'max':>10}" + ("" if theirs is None else f"{'their min':>12}{'their max':>12}")]
    outside = 0
    for number, (name, low, high) in enumerate(zip(names, figures["min"], figures["max"], strict=True)):
        line = f"  {name:<22}{low:>10.3f}{high:>10.3f}"
        if theirs is not None:
            # The states are float32, and a file's decimals may round either way.
            slack = 1e-6 * max(1.0, *np.abs(theirs[:, number]))
            is_outside = bool(low < theirs[0, number] - slack or high > theirs[1, number] + slack)
            line += f"{theirs[0, number]:>12.3f}{theirs[1, number]:>12.3f}" + "  OUTSIDE" * is_outside
            outside += is_outside
        lines.append(line)
    return lines + ([] if theirs is None else [f"{outside} of {len(names)} values leave the dataset's range."])


def _read_range(path: Path) -> Array:
    path = path / "meta" / "stats.json" if path.is_dir() else path
    try:
        (content,) = jsontext.read_edited(path)
        extremes = np.array([content[_STATE]["min"], content[_STATE]["max"]], np.float64)
        if extremes.ndim != 2 or not np.isfinite(extremes).all():
            raise ValueError("min and max must be lists of numbers")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a LeRobot stats.json with the min and max of {_STATE}: {error}.") from None
    return extremes
