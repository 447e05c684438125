"""Whether an episode of another store is the very one that this store holds, so that only labels need to come."""

from typing import Any

from epireel.converters.api import Recording
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.discovery import Stored
from epireel.converters.writing.options import Options


def copy_of(content: str, describe: Any = None) -> Recording:
    """The episode with this fingerprint, as the recording of a copy."""
    return Recording(describe=describe, shaped_by={"episode": content})


def descends_from(source: Stored, content: str) -> bool:
    """1.0.0 kept no lineage, but the fingerprint of a copy follows from that of its original."""
    as_copied = fingerprint.content(copy_of(content), Options.from_recorded(source.options), {})
    return content in source.lineage or as_copied == source.lineage[0]


def are_kin(source: Stored, lineage: list[str]) -> bool:
    return any(descends_from(source, content) for content in lineage)
