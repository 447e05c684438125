"""What the last check on this machine found, for plots and reports. Nothing is decoded."""

from typing import Any

from ..readers.episode import EpisodeReader
from ..readers.store import Selection
from . import cache
from .kinds import Finding
from .marks import current
from .pooling import Pools, group_namer


def remembered_findings(data: EpisodeReader) -> list[Finding]:
    survey = cache.load_survey(data)
    return list(current(data, survey.findings)) if survey else []


def remembered_lags(store: Selection) -> list[dict[str, Any]]:
    pools, group_of, limits = Pools(), group_namer(store, None), None
    for data in store:
        if survey := cache.load_survey(data):
            pools.add(group_of(data.row), data.row, survey)
            limits = survey.limits
    return list(pools.rows(limits)) if limits else []
