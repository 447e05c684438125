"""The findings that come with episodes from another store. They merge as the checks' marks do."""

from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from epireel.converters.writing.edit_log import IncomingLabels
from epireel.converters.writing.transaction import Transaction
from epireel.schema.errors import DamageError
from epireel.schema.findings import CheckedEpisode, Findings, read_findings


def copy_findings(writing: Transaction, incoming: Mapping[str, IncomingLabels]) -> None:
    """`incoming` is by the ids that the episodes have here."""
    if not incoming:
        return
    try:
        known = read_findings(writing.storage, writing.earlier_findings)
    except DamageError:  # only a check replaces them, or nobody would learn of the loss
        return
    new = Findings({}, {})
    for episode_id, each in incoming.items():
        assert each.findings
        ((former_id, theirs),) = each.findings.episodes.items()
        if theirs.frames == writing.stored(episode_id, "frames") and _wins(writing, episode_id, theirs, known, each):
            record = writing.read(episode_id)[0]
            arrays = record.arrays if theirs.arrays and theirs.shifts == record.labels.totals else ""
            own = replace(theirs, arrays=arrays, fingerprint=record.fingerprint.content, copied=True)
            groups = {name: group for name, group in each.findings.groups.items() if name not in new.groups}
            named = Findings({episode_id: own}, groups).renamed(partial(_id_here, episode_id, former_id))
            new.episodes.update(named.episodes)
            new.groups.update(named.groups)
    if new.episodes and (merged := known.updated(new)) != known:
        writing.write_findings(merged)


def _id_here(episode_id: str, former_id: str, other: str) -> str:
    """Another episode of SRC gets the same prefix, and the same number of its cut."""
    prefix, _, cut = episode_id.rpartition(former_id)
    return prefix + other + cut


def _wins(writing: Transaction, episode_id: str, theirs: CheckedEpisode, known: Findings, its: IncomingLabels) -> bool:
    """A copy may have worse pictures, so its findings count only where this store has none."""
    own = known.episodes.get(episode_id)
    if not its.is_from_parent:
        return own is None and not theirs.copied
    if own is None:
        return True
    if own.arrays == writing.stored(episode_id, "arrays"):
        return bool(theirs.arrays) and theirs.at > own.at
    # With the same time it is the same check, whose rows a new mapping may have moved.
    return bool(theirs.arrays) or theirs.at >= own.at or not own.is_of(writing.read(episode_id)[0])
