"""The findings that come with episodes from another store. They merge as the checks' marks do."""

from collections.abc import Mapping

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
    new, ids = Findings({}, {}), {}
    for episode_id, each in incoming.items():
        assert each.findings
        ((former_id, theirs),) = each.findings.episodes.items()
        ids[former_id], own = episode_id, known.episodes.get(episode_id)
        arrays = writing.stored(episode_id, "arrays")
        if theirs.frames == writing.stored(episode_id, "frames") and _wins(theirs, own, arrays, each.is_from_parent):
            record = writing.read(episode_id)[0]
            is_current = theirs.arrays and theirs.shifts == record.labels.totals
            new.episodes[episode_id] = replace(
                theirs, arrays=arrays if is_current else "", fingerprint=record.fingerprint.content, copied=True
            )
            new.groups.update(each.findings.groups)
    if new.episodes and (merged := known.updated(new.renamed(ids))) != known:
        writing.write_findings(merged)


def _wins(theirs: CheckedEpisode, own: CheckedEpisode | None, arrays: str, is_from_parent: bool) -> bool:
    """A copy may have worse pictures, so its findings count only where this store has none."""
    if not is_from_parent:
        return own is None and not theirs.copied
    if own is None:
        return True
    if (own.arrays == arrays) != bool(theirs.arrays):  # one is out of date
        return bool(theirs.arrays)
    return theirs.at > own.at
