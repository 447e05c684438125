"""The checks that compare episodes with each other."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from epireel.checks.episode import EpisodeResult
from epireel.checks.kinds import Limits
from epireel.schema.findings import DUPLICATE, Finding
from epireel.schema.spans import Array

_SAME_PICTURE_LEVELS = 4
_PICTURE_CONTRAST = 10
_LEAST_OF_A_TASK = 5
_OUTLYING_SPREADS = 4
_TAIL = 0.01


def repeat_of(other: str, frames: int, apart: float) -> Finding:
    return Finding(DUPLICATE, None, 0, frames, False, apart, _SAME_PICTURE_LEVELS, other)


class Comparison:
    """Takes the episodes one by one, and keeps little of each."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._firsts: dict[tuple[Any, ...], list[tuple[str, Array]]] = defaultdict(list)
        self._lengths: dict[tuple[str, str | None], list[dict[str, Any]]] = defaultdict(list)
        self._spreads: dict[tuple[str, str], tuple[list[str], list[Array]]] = {}
        self.members: dict[tuple[str, str], list[str]] = defaultdict(list)
        """The episodes whose values are compared, by the vector's key and its space."""
        self.telling: set[str] = set()
        """The episodes that show enough to be called duplicates."""

    def add(self, row: dict[str, Any], result: EpisodeResult) -> Iterator[Finding]:
        """Gives a finding if it repeats an earlier one."""
        self._lengths[row["source"], row["task"]].append({"id": row["id"], "frames": row["frames"], "fps": result.fps})
        for key, (names, spread) in result.spreads.items():
            if (space := row[f"{key}_space"]) and len(self._spreads.setdefault((key, space), (names, []))[0]) == len(
                names
            ):
                self._spreads[key, space][1].append(spread)
                self.members[key, space].append(row["id"])
        pictures = np.concatenate(
            [np.zeros(0, np.uint8), *(each.ravel() for _, each in sorted(result.signatures.items()))]
        )
        if result.digest or (len(pictures) and np.ptp(pictures) > _PICTURE_CONTRAST):
            self.telling.add(row["id"])
            earlier = self._firsts[result.digest, row["frames"], len(pictures)]
            for other, theirs in earlier:
                apart = float(np.abs(pictures.astype(int) - theirs).max(initial=0))
                if apart <= _SAME_PICTURE_LEVELS:
                    yield repeat_of(other, row["frames"], apart)
                    return
            earlier.append((row["id"], pictures))

    def lengths(self) -> Iterator[tuple[str, Finding]]:
        for rows in self._lengths.values():
            seconds = np.array([row["frames"] / row["fps"] for row in rows])
            away = np.abs(np.log(seconds / np.median(seconds)))
            # A task whose episodes differ widely anyway gets a wider limit.
            limit = max(self._limits.length, float(np.exp(_OUTLYING_SPREADS * 1.48 * np.median(away))))
            for row, ratio, own in zip(rows, np.exp(away).tolist(), seconds, strict=True):
                if len(rows) >= _LEAST_OF_A_TASK and ratio > limit:
                    detail = f"{own:.1f} s, where the median is {np.median(seconds):.1f} s"
                    yield row["id"], Finding("length", None, 0, row["frames"], False, ratio, limit, detail)

    def flat_values(self) -> Iterator[tuple[str, Finding]]:
        """By space, since that is what statistics are pooled over."""
        for (key, space), (names, spreads) in self._spreads.items():
            counts, least, medians, greatest, below, above = np.stack(spreads, axis=1)
            found: dict[str, list[tuple[str, float]]] = defaultdict(list)
            for element, name in enumerate(names):
                if not (has := counts[:, element] > 0).any():
                    continue
                own, median = counts[has, element], medians[has, element]
                order = np.argsort(median)
                usual = median[order][np.searchsorted(np.cumsum(own[order]), own.sum() / 2)]
                # Of an episode with another median, every row counts as off the usual value.
                tails = [
                    np.where(median == usual, side[has, element], own * is_off).sum()
                    for side, is_off in ((below, median < usual), (above, median > usual))
                ]
                if (extent := float(greatest[has, element].max() - least[has, element].min())) == 0:
                    found["constant"].append((name, 0.0))
                elif max(tails) <= _TAIL * (own.sum() - 1):
                    found["narrow"].append((name, extent))
            for check, elements in found.items():
                named = ", ".join(name for name, _ in elements)
                yield space, Finding(check, key, 0, 0, False, max(extent for _, extent in elements), 0, named)
