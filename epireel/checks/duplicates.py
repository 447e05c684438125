"""Episodes that repeat each other. Their outcomes are labels, so those are compared whenever the findings are read."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from epireel.checks.marks import undismissed
from epireel.readers.episode import Episode
from epireel.schema import spans
from epireel.schema.findings import Finding
from epireel.schema.record import bounds


def families(repeats: Mapping[str, Finding]) -> dict[str, list[str]]:
    """For each episode that repeats another or is repeated, all that are alike. The first was found first."""
    by_first = defaultdict[str, list[str]](list)
    for episode_id, finding in repeats.items():
        by_first[finding.detail or ""].append(episode_id)
    alike = ([first, *others] for first, others in by_first.items())
    return {episode_id: family for family in alike for episode_id in family}


def undismissed_of(family: Iterable[Episode], repeats: Mapping[str, Finding]) -> list[Episode]:
    return [each for each in family if each.id not in repeats or any(undismissed(each, [repeats[each.id]]))]


def judged(family: Iterable[Episode], repeats: Mapping[str, Finding]) -> dict[str, Finding]:
    """Each but the first gets a note. If the outcomes differ, nobody knows which is right, so each is invalid."""
    alike = undismissed_of(family, repeats)
    if len(alike) < 2:
        return {}
    found = {each.id: replace(repeats[each.id], detail=alike[0].id) for each in alike[1:]}
    used = [each for each in alike if each.row["outcome"] and not _is_left_out(each)]
    examples = {each.row["outcome"]: each.id for each in reversed(used)}
    for each in used if len(examples) > 1 else ():
        own = each.row["outcome"]
        other = next(outcome for outcome in examples if outcome != own)
        detail = f"{examples[other]} has the outcome {other} and this one {own}, so one of them is wrong to learn from"
        found[each.id] = replace(found[alike[1].id], spoils=True, detail=detail)
    return found


def _is_left_out(episode: Episode) -> bool:
    """By a user. The checks' own marks do not count, or every second `--mark` would take them back."""
    if episode.row["excluded"] or episode.row["bad_frames"] < episode.frames:
        return bool(episode.row["excluded"])
    return not len(spans.gaps(bounds(episode.record.labels.marks), 0, episode.frames))
