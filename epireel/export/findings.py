"""Stopping an export or a link at rows that a check has found invalid, while nobody has decided on them."""

import shlex
from collections.abc import Iterator
from glob import escape

from epireel.checks.known import Standing, findings_in
from epireel.common.text import as_lines, counted
from epireel.export.rows import Runs
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema.findings import DUPLICATE, Finding

_MOST_LISTED = 5
_MOST_IN_A_COMMAND = 20

OpenFinding = tuple[Episode, Finding, Standing]


def open_findings(store: Store, runs: Runs) -> Iterator[OpenFinding]:
    """Those that spoil any of these rows."""
    found = {each.storage.name: findings_in(each) for each in store.opened.members}
    for number, pairs in runs.items() if any(each.findings.episodes for each in found.values()) else ():
        episode = store.episode(number)
        standing, findings = found[episode.storage.name].of(episode)
        for each in findings:
            if each.spoils and any(start < each.stop and each.start < stop for start, stop in pairs):
                yield episode, each, standing


def extent(found: list[OpenFinding]) -> str:
    episodes = {episode.id for episode, _, _ in found}
    return f"{counted(len(found), 'finding')} in {counted(len(episodes), 'episode')}"


def refusal(found: list[OpenFinding], opening: str, last_resort: str) -> str:
    lines = [f"{opening} rows that `epireel check` has found invalid, and nobody has decided on ({extent(found)}):"]
    for episode, each, standing in found[:_MOST_LISTED]:
        more = [each.detail] if each.check == DUPLICATE else []
        more += ["the episode has changed since"] if standing == Standing.OUTDATED else []
        lines.append(", ".join([f"  {episode.id} rows {each.start}:{each.stop}", each.reason, *filter(None, more)]))
    if len(found) > _MOST_LISTED:
        lines.append(f"  and {len(found) - _MOST_LISTED:,} more")
    episode, first, _ = found[0]
    if episode.opened.at is not None:
        return as_lines(
            [*lines, f"{episode.opened.at} cannot change. Decide on them in the store as it is now.", last_resort]
        )
    store, own = episode.storage.name, ["--episodes", escape(episode.id)]
    commands = {
        "To accept them, which leaves those rows out": ["check", store, "--mark", *_as_checked(found)],
        "To dismiss one": ["label", store, *own, "--dismiss", f"{first.reason}@{first.start}:{first.stop}"],
        "To look at each, and decide there": ["view", store],
    }
    lines += [f"{purpose}: {shlex.join(['epireel', *words])}" for purpose, words in commands.items()]
    return as_lines([*lines, "In Python, open the store again afterwards.", last_resort])


def _as_checked(found: list[OpenFinding]) -> list[str]:
    """The flags with which a check finds them again. A duplicate is found only beside the episode that it repeats."""
    first = found[0][0]
    ids = list(dict.fromkeys(episode.id for episode, _, _ in found if episode.storage.name == first.storage.name))
    checked = findings_in(first.opened).findings.episodes[first.id]
    flags = [word for name, value in checked.limits.items() for word in ("--limit", f"{name}={value:g}")]
    if len(ids) <= _MOST_IN_A_COMMAND and all(each.check != DUPLICATE for _, each, _ in found):
        flags += [word for each in ids for word in ("--episodes", escape(each))]
    return flags
