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
        if own := _if_better(writing, episode_id, theirs, known.episodes.get(episode_id), each.is_from_parent):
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


def _if_better(
    writing: Transaction, episode_id: str, theirs: CheckedEpisode, own: CheckedEpisode | None, is_from_parent: bool
) -> CheckedEpisode | None:
    """`theirs`, as this store keeps it. One that is current wins, and then the later one."""
    is_current = own and own.arrays == writing.stored(episode_id, "arrays")
    if theirs.frames != writing.stored(episode_id, "frames") or (own and is_current and own.at >= theirs.at):
        return None
    if not is_from_parent and (own or theirs.copied):  # a copy may have worse pictures
        return None
    record = writing.read(episode_id)[0]
    arrays = record.arrays if theirs.arrays and theirs.shifts == record.labels.totals else ""
    # With the same time it is the same check, whose rows a new mapping may have moved.
    if own and not arrays and (is_current or (own.at > theirs.at and own.is_of(record))):
        return None
    return replace(theirs, arrays=arrays, fingerprint=record.fingerprint.content, copied=True)
