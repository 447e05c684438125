"""The walk that finds recordings at or under each SRC, whatever their source."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ...schema import layout
from ...schema.errors import SourceError
from ...schema.storage import Location
from ..formats.paths import Folder, locate
from ..sources import new_finders
from ..writing.spec import Candidate, Finder


@dataclass
class Found:
    candidates: list[Candidate] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


def discover(sources: Iterable[Location]) -> Found:
    found, finders = Found(), new_finders()
    by_origin: dict[str, Candidate] = {}
    for root in [locate(source) for source in sources]:
        closest, any_found = (0, ""), False
        for folder in _walk(root, found):
            for finder in finders:
                try:
                    items = list(finder.find(folder))
                except SourceError as error:
                    found.failures[str(folder.place)], items = str(error), []
                found.notices += [item for item in items if isinstance(item, str)]
                candidates = [item for item in items if isinstance(item, Candidate)]
                by_origin |= {candidate.origin: candidate for candidate in candidates}
                any_found |= bool(candidates)
            if not any_found:
                closest = max(closest, _likeness(folder, finders))
        if not any_found:
            name = str(next(iter(root.files.values())) if root.partial else root.place)
            found.failures.setdefault(name, _nothing_found(name, finders, closest[1]))
    found.candidates = list(by_origin.values())
    return found


def _walk(root: Folder, found: Found) -> Iterator[Folder]:
    waiting, seen = [root], {root.place.path}
    while waiting:
        folder = waiting.pop()
        if layout.MARKER in folder.files:
            continue
        yield folder
        for place in reversed(folder.folders.values()):
            real = place.resolved()
            # A link back up would bring in everything beside SRC.
            if real.path not in seen and not root.place.path.startswith(real.path.rstrip("/") + "/"):
                seen.add(real.path)
                try:
                    waiting.append(real.listing())
                except SourceError as error:
                    found.failures[str(place)] = str(error)


def _likeness(folder: Folder, finders: list[Finder]) -> tuple[int, str]:
    suffixes = tuple(suffix for finder in finders for suffix in finder.suffixes)
    alike = [name for name in folder.files if name.lower().endswith(suffixes)]
    return len(alike), f"{folder.place}, with {', '.join(alike[:4])}" if alike else ""


def _nothing_found(name: str, finders: list[Finder], closest: str) -> str:
    lines = [f"No recording at or under {name}. Looked for:", *(f"  {finder.looks_for}" for finder in finders)]
    return "\n".join([*lines, f"What came closest: {closest or 'nothing; there is no file of those kinds'}."])
