"""Whether an episode of another store is the very one that this store holds, so that only labels need to come."""

from typing import Any

from ..api import Recording
from ..writing.options import Options
from . import fingerprint
from .discovery import Stored


def copy_of(content: str, describe: Any = None) -> Recording:
    """The episode with this fingerprint, as the recording of a copy."""
    return Recording(describe=describe, shaped_by={"episode": content})


def descends_from(source: Stored, content: str) -> bool:
    """1.0.0 kept no lineage, but the fingerprint of a copy follows from that of its original."""
    as_copied = fingerprint.content(copy_of(content), Options.from_recorded(source.options), {})
    return content in source.lineage or as_copied == source.lineage[0]


def are_kin(source: Stored, lineage: list[str]) -> bool:
    return any(descends_from(source, content) for content in lineage)
