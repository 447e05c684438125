"""The report's first page. The episodes go in as data, and its script draws a screenful of them at a time."""

from collections.abc import Collection, Iterable
from typing import Any

from ..checks.remembered import remembered_lags
from ..common.text import printable
from ..readers.episode import parse_keys
from ..readers.store import Selection
from ..schema.layout import record_key
from .overview import totals
from .templating import duration, report_page, share


def overview_page(title: str, store: Selection, failed: Collection[str], problems: Iterable[str]) -> bytes:
    catalog = store.catalog
    listed = catalog.select(["id", "source", "task", "outcome", "frames", "bad_frames", "fps", "keys"]).to_pylist()
    episodes = [_entry(row, row["id"] in failed) for row in listed]
    figures = totals(catalog)
    return report_page(
        "overview",
        title=title,
        catalog=catalog,
        totals=figures,
        episodes=episodes,
        problems=problems,
        lags=remembered_lags(store),
    )


def _entry(row: dict[str, Any], is_damaged: bool) -> dict[str, Any]:
    seconds = row["frames"] / row["fps"]
    return {
        **{name: printable(row[name] or "none") for name in ("id", "source", "task", "outcome")},
        "page": record_key(row["id"]),
        "rows": row["frames"],
        "seconds": seconds,
        "length": duration(seconds),
        "bad": row["bad_frames"] / row["frames"],
        "share": share(row["bad_frames"], row["frames"]),
        "hasCamera": any(key.is_picture for key in parse_keys(row["keys"]).values()),
        "damaged": is_damaged,
    }
