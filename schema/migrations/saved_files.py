"""The files that earlier releases wrote outside a store: links, reports, replay logs and saved replies."""

from collections.abc import Mapping, Sequence
from typing import Any

FORMER_REPORT_FILES = ("episode.js",)
"""Files that 1.0.0 wrote into a report. A new report in that folder deletes them."""
_ADDED_TO_LINK: dict[str, Any] = {"excluded": [], "derived": {}, "subtasks": {}, "split": "train"}
_ADDED_TO_SEEN: dict[str, Any] = {"spans": [], "derived": "{}"}
ALWAYS_SAVED = ("episode", "row", "latency_ms", "actions", "reply", "reply_msgpack", "error")
"""The columns that every file of `replay --save` has. 1.0.0 wrote no others."""


def complete_link(fields: Any) -> Any:
    """The JSON of a link, with every member that a link has today. Damaged JSON is left for the caller to refuse.

    The first links saw no spans, derived columns or excluded episodes. All of 1.1.0 ignored the source's split. They
    count as links of the training side, so one that has test rows is refused when it is opened.
    """
    if not isinstance(fields, dict) or not isinstance(fields.get("episodes"), list):
        return fields
    return _ADDED_TO_LINK | fields | {"episodes": [_complete_episode(each) for each in fields["episodes"]]}


def _complete_episode(episode: Any) -> Any:
    if isinstance(episode, dict) and isinstance(episode.get("seen"), dict):
        return episode | {"seen": _ADDED_TO_SEEN | episode["seen"]}
    return episode


def keys_of_logged(episode_id: str, digests: Sequence[str]) -> list[str]:
    """The keys under which a line of the replay log is found. 1.0.0 logged no digests, so there the id is the key."""
    return list(digests) or [_id_key(episode_id)]


def keys_to_look_up(episode_id: str, digests: Sequence[str]) -> list[str]:
    """Every key under which the replay log may have this episode."""
    return [*digests, _id_key(episode_id)]


def run_of(saved_row: Mapping[str, Any]) -> int:
    """The number of the run that saved a reply. 1.0.0 did not number its runs, so its rows come before run 1."""
    return int(saved_row.get("run") or 0)


def present_row_of(saved_row: Mapping[str, Any], options: Mapping[str, Any]) -> int:
    """The last row that a request held. 1.1.0 saved only its first, with the window in the run's options."""
    if (present := saved_row.get("present_row")) is not None:
        return int(present)
    rows = options["windows"]["rows"] if "windows" in options else range(options.get("window") or 1)
    return int(saved_row["row"] + rows[-1])


def _id_key(episode_id: str) -> str:
    return f"id {episode_id}"
