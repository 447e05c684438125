"""What a check found, as tables."""

from typing import Any

import pyarrow as pa

from epireel.checks.advice import as_text
from epireel.checks.kinds import UNITS, Finding
from epireel.checks.pooling import Group
from epireel.readers.episode import Episode
from epireel.schema import spans

_FINDINGS = pa.schema(
    {
        **dict.fromkeys(("episode", "check", "key"), pa.string()),
        **dict.fromkeys(("start", "stop"), pa.int64()),
        "spoils": pa.bool_(),
        **dict.fromkeys(("value", "limit"), pa.float64()),
        **dict.fromkeys(("detail", "group"), pa.string()),
        "masked": pa.bool_(),
        "unit": pa.string(),
    }
)
_PART = pa.struct(
    {"frames": pa.float64(), "interval": pa.list_(pa.float64()), "wrong": pa.bool_(), "episodes": pa.list_(pa.string())}
)
_LAGS = pa.schema(
    {
        **dict.fromkeys(("key", "against", "group"), pa.string()),
        "episodes": pa.int64(),
        "frames": pa.float64(),
        "interval": pa.list_(pa.float64()),
        "why": pa.string(),
        **dict.fromkeys(("correlation", "limit"), pa.float64()),
        "wrong": pa.bool_(),
        "curve": pa.list_(pa.float64()),
        "parts": pa.list_(_PART),
    }
)
_NOT_RUN = pa.schema({**dict.fromkeys(("check", "key", "why"), pa.string()), "episodes": pa.int64()})


def finding_row(data: Episode | None, group: Group | str, finding: Finding) -> dict[str, Any]:
    """Without an episode, it is about all those of a space."""
    row = {name: getattr(finding, name) for name in finding.__struct_fields__}
    row |= {
        "value": float(f"{finding.value:.4g}"),
        "limit": float(f"{finding.limit:.4g}"),
        "spoils": bool(finding.spoils),
        "unit": UNITS[finding.check],
    }
    if data is None or isinstance(group, str):
        return row | {"episode": None, "start": None, "stop": None, "group": group, "masked": False}
    is_masked = not len(spans.gaps(data.bad_rows, finding.start, finding.stop))
    return row | {"episode": data.id, "group": group.name, "masked": is_masked}


class CheckSummary:
    """What `epireel.check` found. Printed, it is a short account, worst first, with what to do.

        summary = epireel.check("store")
        summary.findings.to_pandas()

    Attributes:
        findings: an Arrow table. `episode`, `check`, `key` and the rows from `start` up to `stop` say where. `spoils`
            is true if those rows are wrong to learn from, and `masked` if they are bad already. `value` is what was
            measured against `limit`, both in `unit`, and `detail` names elements or another stream. A finding about all
            episodes of a space has that as its `group`, and no episode or rows.
        lags: an Arrow table. `frames` is how much later `key` shows an event than `against` does, within `interval`,
            over the `episodes` of a `group`. It is null, with a `why`, where the data cannot say. `wrong` is true if it
            surely passes `limit`. `curve` has the `correlation` at each lag from -45 to 45. Where the episodes do not
            share one lag, `parts` has each that was found: its `frames`, `interval`, `wrong`, and the ids of the
            `episodes` that surely have it.
        not_run: an Arrow table. Each `check` that could not run, with its `key` if that is only for one, `why`, and in
            how many `episodes`. `ok` says nothing about these.
        failed: from each episode that could not be read to the cause.
        marked: the episodes whose mask this run changed.
        ok: true unless an episode failed, a lag is wrong, or a finding spoils rows that are not masked.
    """

    def __init__(
        self,
        store: str,
        episodes: int,
        decoded: int,
        findings: list[dict[str, Any]],
        lags: list[dict[str, Any]],
        not_run: list[dict[str, Any]],
        failed: dict[str, str],
    ) -> None:
        self._store, self._episodes, self._decoded, self._lags = store, episodes, decoded, lags
        self.findings: pa.Table = pa.Table.from_pylist(findings, _FINDINGS)
        self.lags: pa.Table = pa.Table.from_pylist([row | {"group": row["group"].name} for row in lags], _LAGS)
        self.not_run: pa.Table = pa.Table.from_pylist(not_run, _NOT_RUN)
        self.failed, self.marked = failed, list[str]()

    @property
    def ok(self) -> bool:
        """True unless an episode failed, a lag is wrong, or a finding spoils rows that are not masked.

        is_fit_to_train_on = epireel.check("store").ok
        """
        spoils, masked = (self.findings[name].to_pylist() for name in ("spoils", "masked"))
        is_spoilt = any(each and not is_masked for each, is_masked in zip(spoils, masked, strict=True))
        return not (self.failed or is_spoilt or any(row["wrong"] for row in self._lags))

    def __str__(self) -> str:
        tables = self.findings.to_pylist(), self._lags, self.not_run.to_pylist()
        return as_text(self._store, self._episodes, self._decoded, *tables, self.failed, len(self.marked))

    __repr__ = __str__
