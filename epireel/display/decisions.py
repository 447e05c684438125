"""What the converter decided about an episode, as a card of the report."""

from typing import Any

from ..readers.episode import EpisodeReader
from .markup import Html, joined, table, tag
from .pages import card


def decisions_card(data: EpisodeReader) -> Html:
    record = data.record
    settled = {
        "rows paired by": record.alignment,
        "times": record.clock,
        "state space": record.state.space,
        "action space": record.action.space,
    }
    rows = [*settled.items(), *_flattened(record.decisions)]
    return card(
        "The converter's decisions",
        table(["subject", "decision"], ([subject, _plain(value)] for subject, value in rows)),
        _listed("Notes", record.notes),
        _listed("Not kept", record.not_kept),
        name="decisions",
    )


def _flattened(values: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    pairs: list[tuple[str, Any]] = []
    for name, value in values.items():
        pairs += (
            _flattened(value, f"{prefix}{name}.") if value and isinstance(value, dict) else [(prefix + name, value)]
        )
    return pairs


def _plain(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value in (None, [], {}):
        return "none"
    return ", ".join(map(_plain, value)) if isinstance(value, list) else str(value)


def _listed(title: str, items: list[str]) -> Html | None:
    return joined(tag("h3", title), tag("ul", (tag("li", item) for item in items))) if items else None
