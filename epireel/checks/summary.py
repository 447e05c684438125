"""What a check found: as tables, and as text for the terminal, worst first, with what to do about it."""

import shlex
import textwrap
from collections import defaultdict
from glob import escape
from typing import Any

import pyarrow as pa

from epireel.checks.kinds import CHECKS
from epireel.checks.lags import Group
from epireel.common.text import as_repr, counted
from epireel.readers.episode import Episode
from epireel.schema import spans
from epireel.schema.findings import DUPLICATE, Finding

Rows = list[dict[str, Any]]
_MOST_LISTED = 3
_MOST_GROUPS = 8
_MOST_IN_A_COMMAND = 50
_WIDEST_DETAIL = 240
_TO_MARK = "To mark them as bad: epireel check {store} --mark"
_TO_RELABEL = "To correct an outcome: epireel label {store} --episodes {episode} --set-outcome OUTCOME"
_TO_DISMISS = "If one is not a fault: epireel label {store} --episodes {episode} --dismiss {reason}"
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


class CheckSummary:
    """What `epireel.check` found. Printed, it is a short account, worst first, with what to do.

        summary = epireel.check("store")
        summary.findings.to_pandas()

    Attributes:
        findings: an Arrow table. `episode`, `check`, `key` and the rows from `start` up to `stop` say where. `spoils`
            is true if those rows are invalid for training, and `masked` if they are bad already. `value` is what was
            measured against `limit`, both in `unit`, and `detail` names elements or another stream. A finding about all
            episodes of a space has that as its `group`, and no episode or rows.
        lags: an Arrow table. `frames` is how much later `key` shows an event than `against` does, within `interval`,
            over the `episodes` of a `group`. It is null, with a `why`, where the data cannot say. `wrong` is true if
            the whole interval is beyond `limit`. `curve` has the `correlation` at each lag from -45 to 45. Where the
            episodes do not share one lag, `parts` has each that was found: its `frames`, `interval`, `wrong`, and the
            ids of the `episodes` that clearly have it.
        not_run: an Arrow table. Each `check` that could not run, with its `key` if that is only for one, `why`, and in
            how many `episodes`. `ok` says nothing about these.
        failed: from each episode that could not be read to the cause.
        marked: the episodes whose mask this run changed.
        ok: true unless an episode failed, a lag is wrong, or invalid rows are not masked.
    """

    def __init__(
        self,
        store: str,
        flags: list[str],
        episodes: int,
        decoded: int,
        findings: list[dict[str, Any]],
        lags: list[dict[str, Any]],
        not_run: list[dict[str, Any]],
        failed: dict[str, str],
    ) -> None:
        self._store, self._episodes, self._decoded, self._lags = store, episodes, decoded, lags
        self._flags = flags
        self.findings: pa.Table = pa.Table.from_pylist(findings, _FINDINGS)
        self.lags: pa.Table = pa.Table.from_pylist([row | {"group": row["group"].name} for row in lags], _LAGS)
        self.not_run: pa.Table = pa.Table.from_pylist(not_run, _NOT_RUN)
        self.failed, self.marked = failed, list[str]()

    @property
    def ok(self) -> bool:
        """True unless an episode failed, a lag is wrong, or invalid rows are not masked.

        is_fit_to_train_on = epireel.check("store").ok
        """
        spoils, masked = (self.findings[name].to_pylist() for name in ("spoils", "masked"))
        has_invalid_rows = any(each and not is_masked for each, is_masked in zip(spoils, masked, strict=True))
        return not (self.failed or has_invalid_rows or any(row["wrong"] for row in self._lags))

    def __str__(self) -> str:
        tables = self.findings.to_pylist(), self._lags, self.not_run.to_pylist()
        return _as_text(self._store, self._flags, self._episodes, self._decoded, *tables, self.failed, len(self.marked))

    __repr__ = __str__


def finding_row(episode: Episode | None, group: Group | str, finding: Finding) -> dict[str, Any]:
    """Without an episode, it is about all those of a space."""
    row = {name: getattr(finding, name) for name in finding.__struct_fields__}
    row["unit"] = CHECKS[finding.check].unit
    if episode is None or isinstance(group, str):
        return row | {"episode": None, "start": None, "stop": None, "group": group, "masked": False}
    is_masked = not len(spans.gaps(episode.bad_rows, finding.start, finding.stop))
    return row | {"episode": episode.id, "group": group.name, "masked": is_masked}


def _as_text(
    store: str,
    flags: list[str],
    episodes: int,
    decoded: int,
    findings: Rows,
    lags: Rows,
    not_run: Rows,
    failed: dict[str, str],
    marked: int,
) -> str:
    if invalid := {row["episode"] for row in findings if row["spoils"] and not row["masked"]}:
        verdict = f"Invalid rows need to be marked as bad in {counted(len(invalid), 'episode')}."
    elif not_run:
        verdict = "Some checks could not run. The others found no rows to mark as bad."
    else:
        verdict = "No rows need to be marked as bad."
    lines = [f"{store}: {counted(episodes, 'episode')} checked, {decoded:,} of them decoded now. {verdict}"]
    if marked:
        lines.append(f"The bad rows changed in {counted(marked, 'episode')}.")
    if failed:
        lines += ["", f"Not checked: {counted(len(failed), 'episode')}"]
        lines += [
            f"  {cause if episode in cause else f'{episode}: {cause}'}"
            for episode, cause in list(failed.items())[:_MOST_LISTED]
        ]
    lines += _not_run_lines(not_run)
    kinds: dict[tuple[int, str], Rows] = defaultdict(list)
    for row in findings:
        kinds[2 if row["masked"] else 0 if row["spoils"] else 1, row["check"]].append(row)
    ordered = sorted(kinds, key=lambda kind: (kind[0], list(CHECKS).index(kind[1])))
    wrong = _lag_lines(store, [row for row in lags if row["wrong"]], "LAGS, in frames")
    lines += [line for kind in ordered if kind[0] == 0 for line in _kind_lines(store, flags, kinds[kind])] + wrong
    lines += [line for kind in ordered if kind[0] == 1 for line in _kind_lines(store, flags, kinds[kind])]
    lines += _lag_lines(
        store, [row for row in lags if not row["wrong"]], "Other lags, in frames" if wrong else "Lags, in frames"
    )
    if masked := [f"{check} ({len(kinds[rank, check]):,})" for rank, check in ordered if rank == 2]:
        lines += ["", f"Marked as bad: {', '.join(masked)}."]
    # Marks hide them from training, but only a person can say which outcome is right.
    conflicts = [row for row in kinds.get((2, DUPLICATE), []) if row["spoils"]]
    lines += [f"  {row['episode']} is a duplicate: {row['detail']}." for row in conflicts[:_MOST_LISTED]]
    return as_repr(lines)


def _not_run_lines(rows: Rows) -> list[str]:
    checks: dict[tuple[str, int], list[str]] = defaultdict(list)
    for row in rows:
        checks[row["why"], row["episodes"]].append(_reason(row))
    lines = [f"  In {counted(count, 'episode')}, {why}: {', '.join(own)}" for (why, count), own in checks.items()]
    return ["", "Could not run:", *lines] if lines else []


def _reason(row: dict[str, Any]) -> str:
    return ":".join(filter(None, [row["check"], row["key"]]))


def _kind_lines(store: str, flags: list[str], rows: Rows) -> list[str]:
    """With `flags`, another check finds the same."""
    rows = sorted(rows, key=lambda row: (row["start"] or 0) - (row["stop"] or 0))
    first, episodes = rows[0], {row["episode"] for row in rows} - {None}
    size = f" ({counted(len(rows), 'finding')} in {counted(len(episodes), 'episode')})" if episodes else ""
    lines = ["", f"{'INVALID' if first['spoils'] else 'Note'} {first['check']}: {CHECKS[first['check']].meaning}{size}"]
    for row in rows[:_MOST_LISTED]:
        place = f"{row['episode']} rows {row['start']}:{row['stop']}" if row["episode"] else row["group"]
        figures = f"{row['value']:g} {row['unit']} against a limit of {row['limit']:g}" if row["limit"] else ""
        detail = textwrap.shorten(row["detail"] or "", _WIDEST_DETAIL, placeholder=" ... (--json has all)")
        lines.append(f"  {', '.join(filter(None, [place, row['key'], detail, figures]))}")
    words = {
        "store": shlex.quote(store),
        "episode": shlex.quote(escape(first["episode"] or "")),
        "reason": shlex.quote(_reason(first)),
        "stop": first["stop"],
    }
    advice = [_TO_MARK, _TO_DISMISS] if first["spoils"] else [CHECKS[first["check"]].advice]
    if first["spoils"] and first["check"] == DUPLICATE:
        advice.insert(0, _TO_RELABEL)
    return lines + [
        " ".join(["", "", each.format(**words), *map(shlex.quote, flags if "epireel check" in each else [])])
        for each in advice
    ]


def _lag_lines(store: str, lags: Rows, title: str) -> list[str]:
    groups: dict[Any, Rows] = defaultdict(list)
    for row in lags:
        groups[row["group"]].append(row)
    lines = ["", f"{title}. With a positive lag, the stream shows an event later."] if groups else []
    for group, rows in list(groups.items())[:_MOST_GROUPS]:
        lines.append(f"  {group.name}, {counted(max(row['episodes'] for row in rows), 'episode')}")
        by_key: dict[str, Rows] = defaultdict(list)
        for row in sorted(rows, key=lambda row: (row["against"] != "state", -(row["correlation"] or 0))):
            by_key[row["key"]].append(row)
        unknown = []
        for key, own in by_key.items():
            if measured := [row for row in own if row["frames"] is not None]:
                lines += _measured_lines(store, measured)
            if divided := [row for row in own if row["parts"]]:
                lines += _divided_lines(store, divided[0])
            if not measured and not divided:
                unknown.append(key)
        if unknown:
            why = by_key[unknown[0]][0]["why"]
            lines.append(f"    Cannot be measured: {', '.join(unknown)}. For {unknown[0]}, {why}.")
    if len(groups) > _MOST_GROUPS:
        lines.append(f"  and {counted(len(groups) - _MOST_GROUPS, 'more group')}: see --json.")
    return lines


def _measured_lines(store: str, rows: Rows) -> list[str]:
    best, *others = rows
    also = "".join(f"; {row['frames']:+g} against {row['against']}" for row in others[:2])
    role = ", which is the controller's delay and not a fault" if best["key"] == "state" else ""
    line = f"    {best['key']}: {_figures(best)} against {best['against']}{also}{role}"
    return [line, *_shift_command(store, best)]


def _divided_lines(store: str, row: dict[str, Any]) -> list[str]:
    lines = [f"    {row['key']} against {row['against']}: {row['why']}."]
    for part in row["parts"]:
        ids = part["episodes"]
        more = f" and {len(ids) - _MOST_LISTED:,} more (--json has all)" if len(ids) > _MOST_LISTED else ""
        lines.append(f"      {_figures(part)}: {', '.join(ids[:_MOST_LISTED])}{more}")
        lines += _shift_command(store, part)
    if rest := row["episodes"] - sum(len(part["episodes"]) for part in row["parts"]):
        lines.append(f"      The lag is not known for {counted(rest, 'episode')}.")
    return lines


def _figures(lag: dict[str, Any]) -> str:
    return "{:+g} ({:+g} to {:+g})".format(lag["frames"], *lag["interval"])


def _shift_command(store: str, lag: dict[str, Any]) -> list[str]:
    if not (flags := lag.get("shift_flags")):
        return []
    if flags.count("--episodes") > _MOST_IN_A_COMMAND:
        return ["      The command that removes it names each episode. It is on the viewer's page of lags."]
    return [f"      To remove it: {shlex.join(['epireel', 'shift', store, *flags])}"]
