"""What the replay logs and saved replies of earlier releases mean."""

from collections.abc import Mapping, Sequence
from typing import Any

ALWAYS_SAVED = ("episode", "row", "latency_ms", "actions", "reply", "reply_msgpack", "error")
"""The columns that every file of `replay --save` has. 1.0.0 wrote no others."""


def keys_of_logged(episode_id: str, digests: Sequence[str]) -> list[str]:
    """The keys under which a line of the replay log is found. 1.0.0 logged no digests, so there the id is the key."""
    return list(digests) or [_id_key(episode_id)]


def keys_to_look_up(episode_id: str, digests: Sequence[str]) -> list[str]:
    """Every key under which the replay log may have this episode."""
    return [*digests, _id_key(episode_id)]


def run_of(saved_row: Mapping[str, Any]) -> int:
    """The number of the run that saved a reply. 1.0.0 did not number its runs, so its rows come before run 1."""
    return int(saved_row.get("run") or 0)


def _id_key(episode_id: str) -> str:
    return f"id {episode_id}"
