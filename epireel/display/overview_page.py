"""The report's first page. The episodes go in as data, and its script draws a screenful of them at a time."""

from collections.abc import Collection, Iterable
from typing import Any

from ..common.text import printable
from .headline import duration, share, store_facts
from .markup import Html, facts, json_script, tag
from .pages import page, page_name

_COLUMNS = {
    "id": "episode",
    "source": "source",
    "task": "task",
    "outcome": "outcome",
    "seconds": "length",
    "bad": "bad rows",
}


def overview_page(title: str, catalog: Any, failed: Collection[str], problems: Iterable[str]) -> bytes:
    listed = catalog.select(["id", "source", "task", "outcome", "frames", "bad_frames", "fps"]).to_pylist()
    episodes = [_entry(row, row["id"] in failed) for row in listed]
    headers = [tag("th", tag("button", text), data_sort=key) for key, text in _COLUMNS.items()]
    filters = tag(
        "form.filters",
        tag("input", type="search", name="text", placeholder="Filter by id or task", aria_label="Filter"),
        (_choice(name, {episode[name] for episode in episodes}) for name in ("source", "outcome")),
        tag("label", tag("input", type="checkbox", name="flawed"), "with bad rows"),
    )
    pager = tag(
        "div.pager", tag("output", id="count"), tag("button", "Back", id="back"), tag("button", "Next", id="next")
    )
    return page(
        title,
        "",
        "overview.js",
        tag("header", tag("nav", tag("span.brand", "epireel")), tag("h1", title), facts(store_facts(catalog))),
        tag(
            "main",
            (tag("p.problem", problem) for problem in problems),
            tag("noscript", tag("p.problem", "The list of episodes needs JavaScript.")),
            tag("div.toolbar", filters, pager),
            tag("div.card.list", tag("table", tag("thead", tag("tr", tag("th"), headers)), tag("tbody"), id="list")),
        ),
        json_script("episodes", episodes),
    )


def _entry(row: dict[str, Any], is_damaged: bool) -> dict[str, Any]:
    seconds = row["frames"] / row["fps"]
    return {
        **{name: printable(row[name] or "none") for name in ("id", "source", "task", "outcome")},
        "page": page_name(row["id"]),
        "rows": row["frames"],
        "seconds": seconds,
        "length": duration(seconds),
        "bad": row["bad_frames"] / row["frames"],
        "share": share(row["bad_frames"], row["frames"]),
        "damaged": is_damaged,
    }


def _choice(name: str, values: set[str]) -> Html:
    options = (tag("option", value, value=value) for value in sorted(values))
    return tag("select", tag("option", f"any {name}", value=""), options, name=name, aria_label=name)
