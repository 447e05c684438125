"""What the last check on this machine found, for plots and reports. Nothing is decoded."""

from typing import Any

from epireel.checks import cache
from epireel.checks.kinds import Finding
from epireel.checks.marks import current
from epireel.checks.pooling import Pools, group_namer
from epireel.readers.episode import Episode
from epireel.readers.store import Store


def remembered_findings(data: Episode) -> list[Finding]:
    survey = cache.load_survey(data)
    return list(current(data, survey.findings)) if survey else []


def remembered_lags(store: Store) -> list[dict[str, Any]]:
    pools, group_of, limits = Pools(), group_namer(store, None), None
    for data in store:
        if survey := cache.load_survey(data):
            pools.add(group_of(data.row), data.row, survey)
            limits = survey.limits
    return list(pools.rows(limits)) if limits else []
