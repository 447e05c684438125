"""What a verification found, and what follows for the originals."""

from collections import Counter
from dataclasses import dataclass, field

from epireel.common.text import as_lines, counted
from epireel.schema.spans import Array, runs


@dataclass
class Comparison:
    """The part that comes from `--against`."""

    episodes: int = 0
    rows: int = 0
    lossy: int = 0
    passed_over: int = 0
    """Recordings under SRC that lie outside the selection."""
    unvouched: Counter[str] = field(default_factory=Counter)
    """By source, the episodes that it has no plain reading of."""
    unheld: list[str] = field(default_factory=list)
    unheld_paths: list[str] = field(default_factory=list)
    """Of recordings, where the store lacks a name under SRC."""
    unheld_tops: set[str] = field(default_factory=set)
    """The names of SRC itself that it lacks."""
    stores_inside: list[str] = field(default_factory=list)


@dataclass
class Verdict:
    store: str
    episodes: int = 0
    files: int = 0
    decoded: int | None = None
    comparison: Comparison | None = None
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def text(self) -> str:
        lines = [f"Checked {counted(self.files, 'file')} of {counted(self.episodes, 'episode')} in {self.store}."]
        if self.decoded is not None:
            lines.append(f"Decoded {counted(self.decoded, 'frame')}.")
        if compared := self.comparison:
            rows, episodes = counted(compared.rows, "row"), counted(compared.episodes, "episode")
            lines.append(f"Compared {rows} of {episodes} with the originals.")
        lines += [f"Note: {notice}" for notice in self.notices]
        if compared and compared.unheld:
            lines += ["The store does not hold:", *(f"  {item}" for item in compared.unheld)]
        lines += [f"Problem: {problem}" for problem in self.problems]
        lines.append(f"{counted(len(self.problems), 'problem')}." if self.problems else "No problems.")
        if compared:
            lines.append(self._on_deleting(compared))
        return as_lines(lines)

    def _on_deleting(self, compared: Comparison) -> str:
        paths = compared.unheld_paths
        example = min(paths, default="")
        obstacles = {
            "there are problems": self.problems,
            f"the store is lossy, with changed pixels in {counted(compared.lossy, 'episode')}": compared.lossy,
            f"the selection leaves out {counted(compared.passed_over, 'recording')} under SRC": compared.passed_over,
            f"the store lacks the folder or file names of {counted(len(paths), 'recording')}, such as {example}": paths,
            f"verify cannot vouch for those of {', '.join(compared.unvouched)}": compared.unvouched,
        }
        if reasons := [reason for reason, applies in obstacles.items() if applies]:
            return f"The originals are not safe to delete: {'; '.join(reasons)}."
        spare = "".join(f" The store lies inside {source}: move it out first." for source in compared.stores_inside)
        if compared.unheld_tops:
            spare += (
                f" The store lacks SRC's own name ({', '.join(sorted(compared.unheld_tops))}), which --repair adds."
            )
        if compared.unheld:
            return f"The originals are not safe to delete until you have saved what is listed above.{spare}"
        return f"The originals are safe to delete: every row matches, and the store holds all that is in them.{spare}"


def ranges_text(mask: Array, most: int = 5) -> str:
    """The true places, half-open as `epireel label --bad` takes them."""
    found = runs(mask).tolist()
    return ", ".join(f"{start}:{stop}" for start, stop in found[:most]) + (", ..." if len(found) > most else "")
