"""A check's account for the terminal: worst first, each kind with the command that deals with it."""

import shlex
import textwrap
from collections import defaultdict
from glob import escape
from typing import Any

from ..common.text import as_lines, counted
from .kinds import MEANINGS

Rows = list[dict[str, Any]]
_MOST_LISTED = 3
_MOST_GROUPS = 8
_WIDEST_DETAIL = 160
_LOOK = "epireel report {store} --episodes {episode} --out report"
_ADVICE = {
    "idle": "To mask them: epireel check {store} --trim-idle",
    "duplicate": "To mask one: epireel label {store} --episodes {episode} --bad 0:{stop} --reason duplicate",
    "length": f"To look: {_LOOK}",
    "narrow": 'Scale it with epireel.Normalizer, or by "min_max". Other scaling by quantiles divides by 0.',
    "constant": "epireel.Normalizer leaves it unscaled. Other scaling may divide by 0.",
    "copied_action": "If it is the same row's, a policy learns to stand still: take the action with offsets from 1.",
    "rate": "Choose rows by time, with windows(seconds=...).",
}
_TO_MARK = "To mask them: epireel check {store} --mark"
_TO_DISMISS = "If one is no fault: epireel label {store} --episodes {episode} --dismiss {reason}"


def as_text(
    store: str, episodes: int, decoded: int, findings: Rows, lags: Rows, failed: dict[str, str], marked: int
) -> str:
    spoiling = [row for row in findings if row["spoils"] and not row["masked"]]
    verdict = (
        f"Rows are spoilt in {counted(len({row['episode'] for row in spoiling}), 'episode')}."
        if spoiling
        else "No spoilt row is left unmasked."
    )
    lines = [f"{store}: {counted(episodes, 'episode')} checked, {decoded:,} of them decoded now. {verdict}"]
    lines += [f"The mask changed in {counted(marked, 'episode')}."] * bool(marked)
    if failed:
        lines += ["", f"Not checked: {counted(len(failed), 'episode')}"]
        lines += [
            f"  {cause if episode in cause else f'{episode}: {cause}'}"
            for episode, cause in list(failed.items())[:_MOST_LISTED]
        ]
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


def _kind_lines(store: str, rows: Rows) -> list[str]:
    rows = sorted(rows, key=lambda row: (row["start"] or 0) - (row["stop"] or 0))
    first, episodes = rows[0], {row["episode"] for row in rows} - {None}
    size = f" ({counted(len(rows), 'finding')} in {counted(len(episodes), 'episode')})" * bool(episodes)
    lines = ["", f"{'SPOILS' if first['spoils'] else 'Note'} {first['check']}: {MEANINGS[first['check']]}{size}"]
    for row in rows[:_MOST_LISTED]:
        place = f"{row['episode']} rows {row['start']}:{row['stop']}" if row["episode"] else row["group"]
        figures = f"{row['value']:g} against a limit of {row['limit']:g}" * bool(row["limit"])
        detail = textwrap.shorten(row["detail"] or "", _WIDEST_DETAIL, placeholder=" ... (--json has all)")
        lines.append(f"  {', '.join(filter(None, [place, row['key'], detail, figures]))}")
    words = {
        "store": shlex.quote(store),
        "episode": shlex.quote(escape(first["episode"] or "")),
        "reason": shlex.quote(":".join(filter(None, [first["check"], first["key"]]))),
        "stop": first["stop"],
    }
    advice = [_TO_MARK, _TO_DISMISS] if first["spoils"] else [_ADVICE.get(first["check"], f"To look: {_LOOK}")]
    return lines + [f"  {each.format(**words)}" for each in advice]


def _lag_lines(store: str, lags: Rows, title: str) -> list[str]:
    groups: dict[Any, Rows] = defaultdict(list)
    for row in lags:
        groups[row["group"]].append(row)
    lines = ["", f"{title}. A positive one shows an event later."] * bool(groups)
    for group, rows in list(groups.items())[:_MOST_GROUPS]:
        lines.append(f"  {group.name}, {counted(max(row['episodes'] for row in rows), 'episode')}")
        by_key: dict[str, Rows] = defaultdict(list)
        for row in sorted(rows, key=lambda row: (row["against"] != "state", -(row["correlation"] or 0))):
            by_key[row["key"]] += [row] * (row["frames"] is not None)
        for key, (best, *others) in ((key, own) for key, own in by_key.items() if own):
            also = "".join(f"; {row['frames']:+g} against {row['against']}" for row in others[:2])
            role = ", which is the controller's delay and no fault" * (key == "state")
            low, high = best["interval"]
            lines.append(
                f"    {key}: {best['frames']:+g} ({low:+g} to {high:+g}) against {best['against']}{also}{role}"
            )
            # Against another stream, it may as well be that one which is off.
            if best["wrong"] and best["against"] == "state":
                where = [part for name, value in group.where for part in ("--where", f"{name}={escape(str(value))}")]
                flags = [*where, "--key", key, "--frames", str(round(best["frames"]))]
                lines.append(f"      To remove it: {shlex.join(['epireel', 'shift', store, *flags])}")
        if unknown := [key for key, own in by_key.items() if not own]:
            why = next(row["why"] for row in rows if row["key"] == unknown[0])
            lines.append(f"    Cannot be measured: {', '.join(unknown)}. For {unknown[0]}, {why}.")
    return lines + [f"  and {counted(len(groups) - _MOST_GROUPS, 'more group')}: see --json."] * (
        len(groups) > _MOST_GROUPS
    )
