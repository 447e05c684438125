"""Episodes that repeat each other. Their outcomes are labels, so those are compared whenever the findings are read."""

from collections.abc import Callable, Iterator, Mapping

import pyarrow as pa
from msgspec.structs import replace

from epireel.readers.episode import Episode
from epireel.schema import layout, spans
from epireel.schema.findings import CheckedEpisode, Finding
from epireel.schema.record import bounds


class Duplicates:
    """`find` gives the episode of an id, if there still is one."""

    def __init__(self, checked: Mapping[str, CheckedEpisode], find: Callable[[str], Episode | None]) -> None:
        self._checked, self._find, self._judged = checked, find, dict[str, Finding | None]()
        self.families = families(checked)

    def of(self, episode_id: str) -> Finding | None:
        """Also if it was dismissed."""
        if episode_id not in self._judged and (family := self.families.get(episode_id)):
            names = sorted(family & self._checked.keys(), reverse=True)
            repeat = next(each for name in names for each in self._checked[name].repeats)
            self._judged |= dict.fromkeys(family) | _judged(self.alike(family), repeat)
        return self._judged.get(episode_id)

    def alike(self, family: set[str]) -> list[Episode]:
        """Those that are still there, and still that recording. The one that they repeat comes first."""
        names = sorted(family & self._checked.keys(), key=lambda name: (bool(self._checked[name].repeats), name))
        return [each for each in filter(None, map(self._find, names)) if self._is_same_recording(each)]

    def _is_same_recording(self, episode: Episode) -> bool:
        checked = self._checked[episode.id]
        return checked.arrays == episode.row["arrays"] or checked.is_of(episode.record)


def families(checked: Mapping[str, CheckedEpisode]) -> dict[str, set[str]]:
    """For each episode that repeats another or is repeated, all that are alike. Checks of selections leave chains."""
    found: dict[str, set[str]] = {}
    for name, own in checked.items():
        for repeat in own.repeats:
            small, large = sorted((found.setdefault(each, {each}) for each in (name, repeat.detail or "")), key=len)
            large |= small
            found |= dict.fromkeys(small, large)
    return found


def unseen_twins(catalog: pa.Table, own: set[str], others: set[str]) -> Iterator[tuple[str, str]]:
    """Each of `own` with one of `others` that `convert` has found to be the same recording, so nothing is decoded."""
    columns = (catalog[name].to_pylist() for name in ("id", "recording", "content_digest", "frames"))
    contents = {
        name: (name.removeprefix(layout.uncut_id(name)), *content)  # a cut has the digest of its whole recording
        for name, *content in zip(*columns, strict=True)
        if content[1]
    }
    firsts = {content: name for name, content in reversed(contents.items()) if name in others}
    return ((name, firsts[content]) for name, content in contents.items() if name in own and content in firsts)


def _judged(alike: list[Episode], repeat: Finding) -> dict[str, Finding]:
    """Each but the first gets a note. If the outcomes differ, nobody knows which is right, so each is invalid."""
    found = {each.id: replace(repeat, stop=each.frames, detail=alike[0].id) for each in alike[1:]}
    used = [each for each in alike if each.row["outcome"] and not _is_left_out(each)]
    examples = {each.row["outcome"]: each.id for each in reversed(used)}
    for each in used if len(examples) > 1 else ():
        own = each.row["outcome"]
        other = next(outcome for outcome in examples if outcome != own)
        detail = f"{examples[other]} has the outcome {other} and this one {own}, so one of them is wrong to learn from"
        found[each.id] = replace(repeat, stop=each.frames, spoils=True, detail=detail)
    return found


def _is_left_out(episode: Episode) -> bool:
    """By a user. The checks' own marks do not count, or every second `--mark` would take them back."""
    if episode.row["excluded"] or episode.row["bad_frames"] < episode.frames:
        return bool(episode.row["excluded"])
    return not len(spans.gaps(bounds(episode.record.labels.marks), 0, episode.frames))
