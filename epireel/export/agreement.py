"""What a LeRobot dataset has only one of: a rate, a state space and an action space."""

import shlex
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import median

import pyarrow as pa

from ..common.text import as_lines, counted
from ..readers.store import Selection
from ..schema.errors import UsageError
from ..schema.upgrade import same_space

_ONE_RATE = 1.06
"""The fastest episode may be this much faster than the slowest."""
_USUAL_RATES = (10, 15, 20, 25, 30, 50, 60, 90, 120)


def require_one_space(catalog: pa.Table, column: str) -> None:
    counts = Counter(same_space(space) or "none" for space in catalog[column].to_pylist())
    if len(counts) > 1:
        choices = [(counts[space], "", f"--where {shlex.quote(f'{column}={space}')}") for space in sorted(counts)]
        raise _refusal(column.replace("_", " "), choices)


def require_one(store: Selection, values: Sequence[Hashable], what: str) -> None:
    """`values` has one for each episode. The choices are the folders that the episodes came from."""
    if len(set(values)) > 1:
        counts = Counter(store.catalog["source_folder"].to_pylist())
        choices = [(counts[name], "", f"--where {shlex.quote(f'source_folder={name}')}") for name in sorted(counts)]
        raise _refusal(what, choices)


def common_rate(catalog: pa.Table) -> int:
    """A whole number, as LeRobot needs: the nominal rate if the measured ones are near one."""
    rates, groups = sorted(catalog["fps"].to_pylist()), list[list[float]]()
    for rate in rates:
        if not groups or rate > groups[-1][0] * _ONE_RATE:
            groups.append([])
        groups[-1].append(rate)
    if len(groups) > 1:
        raise _refusal("rate", [(len(g), f" at {rate_text(g)} fps", _selecting(g, rates)) for g in groups])
    middle = median(rates)
    return next((usual for usual in _USUAL_RATES if abs(middle / usual - 1) < 0.03), max(1, round(middle)))


def rate_text(rates: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{rate:.1f}" for rate in (min(rates), max(rates))))


def _selecting(group: list[float], rates: list[float]) -> str:
    """The shortest globs over the catalog's `fps` that match this group and no other."""
    others = {str(rate) for rate in rates if not group[0] <= rate <= group[-1]}
    for decimals in range(18):
        starts = {text[: text.find(".") + 1 + decimals] for text in map(str, group)}
        if not any(other.startswith(tuple(starts)) for other in others):
            break
    return " ".join(f"--where 'fps={start}*'" for start in sorted(starts))


def _refusal(what: str, choices: list[tuple[int, str, str]]) -> UsageError:
    lines = [f"  {counted(count, 'episode')}{detail}: {flags}" for count, detail, flags in choices]
    return UsageError(as_lines([f"A LeRobot dataset has one {what}, and these episodes differ. Select one:", *lines]))
