"""A check's account for the terminal: worst first, each kind with the command that deals with it."""

import shlex
import textwrap
from collections import defaultdict
from glob import escape
from typing import Any

from epireel.checks.kinds import MEANINGS
from epireel.common.text import as_lines, counted

Rows = list[dict[str, Any]]
_MOST_LISTED = 3
_MOST_GROUPS = 8
_MOST_IN_A_COMMAND = 50
_WIDEST_DETAIL = 160
_LOOK = "epireel report {store} --episodes {episode} --out report"
_ADVICE = {
    "idle": "To mask them: epireel check {store} --trim-idle",
    "duplicate": "To mask one: epireel label {store} --episodes {episode} --bad 0:{stop} --reason duplicate",
    "length": f"To look: {_LOOK}",
    "narrow": 'Scale it with epireel.Normalizer, or by "min_max". Other scaling by quantiles divides by 0.',
    "constant": "epireel.Normalizer leaves it unscaled. Other scaling may divide by 0.",
    "copied_action": "If it is the same row's, a policy learns to stand still: take the action with offsets from 1.",
    "rate": "Choose rows by time, with windows(seconds=...). A stored rate that is wrong needs convert --repair, or "
    "writing again with nanoseconds.",
}
_TO_MARK = "To mask them: epireel check {store} --mark"
_TO_DISMISS = "If one is no fault: epireel label {store} --episodes {episode} --dismiss {reason}"


def as_text(
    store: str,
    episodes: int,
    decoded: int,
    findings: Rows,
    lags: Rows,
    not_run: Rows,
    failed: dict[str, str],
    marked: int,
) -> str:
    if spoilt := {row["episode"] for row in findings if row["spoils"] and not row["masked"]}:
        verdict = f"Rows are spoilt in {counted(len(spoilt), 'episode')}."
    elif not_run:
        verdict = "Some checks could not run. The others leave no spoilt row unmasked."
    else:
        verdict = "No spoilt row is left unmasked."
    lines = [f"{store}: {counted(episodes, 'episode')} checked, {decoded:,} of them decoded now. {verdict}"]
    if marked:
        lines.append(f"The mask changed in {counted(marked, 'episode')}.")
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
    ordered = sorted(kinds, key=lambda kind: (kind[0], list(MEANINGS).index(kind[1])))
    wrong = _lag_lines(store, [row for row in lags if row["wrong"]], "LAGS, in frames")
    lines += [line for kind in ordered if kind[0] == 0 for line in _kind_lines(store, kinds[kind])] + wrong
    lines += [line for kind in ordered if kind[0] == 1 for line in _kind_lines(store, kinds[kind])]
    lines += _lag_lines(
        store, [row for row in lags if not row["wrong"]], "Other lags, in frames" if wrong else "Lags, in frames"
    )
    if masked := [f"{check} ({len(kinds[rank, check]):,})" for rank, check in ordered if rank == 2]:
        lines += ["", f"Masked already: {', '.join(masked)}."]
    return as_lines(lines)


def _not_run_lines(rows: Rows) -> list[str]:
    checks: dict[tuple[str, int], list[str]] = defaultdict(list)
    for row in rows:
        checks[row["why"], row["episodes"]].append(_reason(row))
    lines = [f"  In {counted(count, 'episode')}, {why}: {', '.join(own)}" for (why, count), own in checks.items()]
    return ["", "Could not run:", *lines] if lines else []


def _reason(row: dict[str, Any]) -> str:
    return ":".join(filter(None, [row["check"], row["key"]]))


def _kind_lines(store: str, rows: Rows) -> list[str]:
    rows = sorted(rows, key=lambda row: (row["start"] or 0) - (row["stop"] or 0))
    first, episodes = rows[0], {row["episode"] for row in rows} - {None}
    size = f" ({counted(len(rows), 'finding')} in {counted(len(episodes), 'episode')})" if episodes else ""
    lines = ["", f"{'SPOILS' if first['spoils'] else 'Note'} {first['check']}: {MEANINGS[first['check']]}{size}"]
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
    advice = [_TO_MARK, _TO_DISMISS] if first["spoils"] else [_ADVICE.get(first["check"], f"To look: {_LOOK}")]
    return lines + [f"  {each.format(**words)}" for each in advice]


def _lag_lines(store: str, lags: Rows, title: str) -> list[str]:
    groups: dict[Any, Rows] = defaultdict(list)
    for row in lags:
        groups[row["group"]].append(row)
    lines = ["", f"{title}. A positive one shows an event later."] if groups else []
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
    role = ", which is the controller's delay and no fault" if best["key"] == "state" else ""
    where = [part for name, value in best["group"].where for part in ("--where", f"{name}={escape(str(value))}")]
    line = f"    {best['key']}: {_figures(best)} against {best['against']}{also}{role}"
    return [line, *_removal(store, best, best, where)]


def _divided_lines(store: str, row: dict[str, Any]) -> list[str]:
    lines = [f"    {row['key']} against {row['against']}: {row['why']}."]
    for part in row["parts"]:
        ids = part["episodes"]
        more = f" and {len(ids) - _MOST_LISTED:,} more (--json has all)" if len(ids) > _MOST_LISTED else ""
        lines.append(f"      {_figures(part)}: {', '.join(ids[:_MOST_LISTED])}{more}")
        if len(ids) <= _MOST_IN_A_COMMAND:
            lines += _removal(store, row, part, [word for each in ids for word in ("--episodes", escape(each))])
    if rest := row["episodes"] - sum(len(part["episodes"]) for part in row["parts"]):
        lines.append(f"      It cannot be told for {counted(rest, 'episode')}.")
    return lines


def _figures(lag: dict[str, Any]) -> str:
    return "{:+g} ({:+g} to {:+g})".format(lag["frames"], *lag["interval"])


def _removal(store: str, row: dict[str, Any], lag: dict[str, Any], selecting: list[str]) -> list[str]:
    # Against another stream, it may as well be that one which is off.
    if not lag["wrong"] or row["against"] != "state":
        return []
    flags = [*selecting, "--key", row["key"], "--frames", str(round(lag["frames"]))]
    return [f"      To remove it: {shlex.join(['epireel', 'shift', store, *flags])}"]
