"""The first page of the report and the viewer: totals, the findings that span episodes, and the lags.

Its script draws the list of episodes, and the summary of their findings, from listing.py's.
"""

from typing import Any

from epireel.checks.kinds import CHECKS
from epireel.checks.known import duplicate_sets, findings_in, group_results
from epireel.pages.lags import lags_of
from epireel.pages.overview import title_of, totals, without_paths
from epireel.readers.store import Store
from epireel.schema.errors import DamageError

_MOST_PROBLEMS_LISTED = 20


def overview_context(store: Store, failures: list[str]) -> dict[str, Any]:
    problems = [*failures, *(f"An episode is left out: {error}" for error in store.opened.unreadable.values())]
    if len(problems) > _MOST_PROBLEMS_LISTED:
        problems[_MOST_PROBLEMS_LISTED:] = [f"And {len(problems) - _MOST_PROBLEMS_LISTED:,} more."]
    for opened in store.opened.members:
        try:
            findings_in(opened)
        except DamageError as error:
            problems.append(str(error))
    return {
        "title": title_of(store),
        "catalog": store.catalog,
        "selection": store,
        "totals": totals(store.catalog),
        "problems": [without_paths(problem, store) for problem in problems],
        "checks": CHECKS,
        "meanings": {name: check.meaning for name, check in CHECKS.items()},
        "duplicates": duplicate_sets(store),
        "flat": [
            {"check": finding.check, "finding": finding, "group": group}
            for group in group_results(store)
            for finding in group.findings
        ],
        "lags": lags_of(store),
    }
