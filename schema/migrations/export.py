"""What the links and reports of earlier releases mean. Nothing stored is changed."""

from typing import Any

FORMER_REPORT_FILES = ("episode.js",)
"""Files that 1.0.0 wrote into a report. A new report in that folder deletes them."""
_ADDED_TO_LINK: dict[str, Any] = {"excluded": [], "derived": {}, "subtasks": {}, "split": "train"}
_ADDED_TO_SEEN: dict[str, Any] = {"spans": [], "derived": "{}"}


def complete_link(fields: Any) -> Any:
    """The JSON of a link, with every member that a link has today. Damaged JSON is left for the caller to refuse.

    1.1.0 had no spans, derived columns or excluded episodes, so its links saw none. It also ignored the source's split.
    Its links count as links of the training side, so one that has test rows is refused when it is opened.
    """
    if not isinstance(fields, dict) or not isinstance(fields.get("episodes"), list):
        return fields
    return _ADDED_TO_LINK | fields | {"episodes": [_complete_episode(each) for each in fields["episodes"]]}


def _complete_episode(episode: Any) -> Any:
    if isinstance(episode, dict) and isinstance(episode.get("seen"), dict):
        return episode | {"seen": _ADDED_TO_SEEN | episode["seen"]}
    return episode
