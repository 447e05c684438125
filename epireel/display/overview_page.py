"""What goes into the first page of the report and of the viewer. Its script draws the episodes, from the listing."""

from typing import Any

from epireel.display.listing import title_of, without_paths
from epireel.display.overview import totals
from epireel.readers.store import Store

_MOST_PROBLEMS_LISTED = 20


def overview_context(store: Store, failures: list[str], lags: list[dict[str, Any]]) -> dict[str, Any]:
    problems = [*failures, *(f"An episode is left out: {error}" for error in store.opened.unreadable.values())]
    if len(problems) > _MOST_PROBLEMS_LISTED:
        problems[_MOST_PROBLEMS_LISTED:] = [f"And {len(problems) - _MOST_PROBLEMS_LISTED:,} more."]
    return {
        "title": title_of(store),
        "catalog": store.catalog,
        "totals": totals(store.catalog),
        "problems": [without_paths(problem, store) for problem in problems],
        "lags": lags,
    }
