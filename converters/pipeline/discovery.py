"""The walk that finds recordings at or under each SRC, whatever their source."""

import json
import posixpath
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from epireel.common.text import normal_name, valid_text
from epireel.converters.api import Candidate, Recording, Source, installed_sources
from epireel.converters.formats.paths import Folder, SourcePath, locate
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline import sources as source_options
from epireel.converters.pipeline.unclaimed import Unclaimed
from epireel.converters.writing.revisions import Versions
from epireel.converters.writing.spec import Options
from epireel.schema import layout
from epireel.schema.errors import EpireelError, SourceError, UsageError
from epireel.schema.record import Labels
from epireel.schema.snapshot import is_store, take_snapshot
from epireel.schema.storage import Location, Revision, Storage, open_storage

# MERGED from revisions.py: Which revision of a dataset is read, on the Hub or in its cache, where SRC names none. It
# is the first of a source's `revisions` that holds recordings of that source, or else `main`. But a store stays with
# the revision that most of its episodes were made from, so that it never mixes two.


_MAIN = "main"
_LONGEST_COMMIT = 256


class Revisions:
    def __init__(self, store: Storage | None, walk: Callable[[Folder], Iterable[Folder]]) -> None:
        self._store, self._walk = store, walk
        self._readers = {name: source for name, source in installed_sources().items() if source.revisions}
        self._names = list(dict.fromkeys([*(n for source in self._readers.values() for n in source.revisions), _MAIN]))
        self.notices: list[str] = []

    def chosen(self, location: Location) -> Location:
        """SRC, with the revision in it where that is not `main`."""
        revisions = open_storage(location).revisions(self._names)
        if not (taken := self._choose(str(location), revisions)):
            return location
        is_main = any(each.name == _MAIN and each.commit == taken.commit for each in revisions)
        return location if is_main else taken.location

    def leave_other_snapshots(self, folder: Folder) -> None:
        """A Hugging Face cache may hold several revisions of a dataset, which would get the same ids."""
        dataset = folder.path.parent
        if folder.path.name != "snapshots" or not dataset.name.startswith("datasets--") or len(folder.folders) < 2:
            return
        refs, revisions = (dataset / "refs").listing().files, []
        for name in [name for name in self._names if name in refs]:
            with suppress(OSError), refs[name].open() as opened:
                commit = opened.read(_LONGEST_COMMIT).decode(errors="replace").strip()
                if commit in folder.folders:
                    revisions.append(Revision(name, commit, str(folder.folders[commit])))
        if taken := self._choose(str(dataset), revisions):
            for commit in folder.folders.keys() - {taken.commit}:
                del folder.folders[commit]

    def _choose(self, dataset: str, revisions: list[Revision]) -> Revision | None:
        """`revisions` are those that exist, best first."""
        by_commit: dict[str, list[Revision]] = {}
        for each in revisions:
            by_commit.setdefault(each.commit, []).append(each)
        main = next((each for each in revisions if each.name == _MAIN), None)
        choices = [
            first
            for first, *_ in by_commit.values()
            if (main and first.commit == main.commit) or any(self._candidates(first))
        ]
        if not choices:
            return None
        taken = max(choices, key=self._episodes_in_store) if len(choices) > 1 and self._stamps else choices[0]
        names = " and ".join(each.name for each in by_commit[taken.commit])
        why = "" if taken is choices[0] else ", which the store's episodes were made from"
        others = [f" For {each.name}, which differs, give {each.location}." for each in choices if each is not taken]
        self.notices.append(f"{dataset} is read at {names} (commit {taken.commit[:7]}){why}.{''.join(others)}")
        return taken

    def _candidates(self, revision: Revision) -> Iterator[tuple[str, Candidate]]:
        """A server's fault is raised, since it must not decide which revision is read."""
        sources = {
            name: source() for name, source in self._readers.items() if revision.name in (*source.revisions, _MAIN)
        }
        with suppress(UsageError):  # SRC may name a folder that this revision lacks
            for folder in self._walk(locate(revision.location)):
                for name, source in sources.items():
                    with suppress(SourceError):
                        yield from ((name, each) for each in source.find(folder) if isinstance(each, Candidate))

    @cached_property
    def _stamps(self) -> dict[str, set[str]]:
        """Those of the store's episodes, by the options that they were converted with."""
        stamps: dict[str, set[str]] = {}
        if self._store and is_store(self._store):
            for row in take_snapshot(self._store).catalog.select(["options", "stamp"]).to_pylist():
                stamps.setdefault(row["options"], set()).add(row["stamp"])
        return stamps

    def _episodes_in_store(self, revision: Revision) -> int:
        count = 0
        for source, candidate in self._candidates(revision):
            for recorded, stamps in self._stamps.items():
                options = Options.from_recorded(json.loads(recorded))
                with suppress(SourceError):
                    recording = candidate.prepare(source_options.of_source(source, options.of_sources))
                    count += any(fingerprint.stamp(view, options) in stamps for view in fingerprint.views_of(recording))
        return count


# MERGED from discovery.py: The walk that finds recordings at or under each SRC, whatever their source.


@dataclass(frozen=True)
class Stored:
    """What a recording brings that is an episode of another store."""

    labels: Labels
    versions: Versions
    lineage: list[str]
    options: dict[str, Any]
    frames: int
    fps: float
    lossy: bool
    storage: Storage
    kept: dict[str, list[str]]
    """Its archives of side files there."""
    trimmed: Callable[[], Mapping[str, bytes]]
    """Those that have entries of episodes which are not copied, without them."""


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A recording that will be the episode `id`."""

    id: str
    source: str
    origin: SourcePath
    prepare: Callable[[Mapping[str, Any]], Recording]
    """Takes the values of all sources' options."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """Its own task and outcome, which count like those of the run."""
    stored: Stored | None = None
    prefix: str = ""
    source_path: str | None = None
    """Under SRC, with SRC's own name in front."""
    parents: str = ""
    """The folders that its id has in front of its name, to tell it from a namesake. Each ends in `/`."""

    @property
    def is_from_memory(self) -> bool:
        return self.source_path is None and self.stored is None

    def defaults(self, recording: Recording) -> dict[str, str]:
        """For what its EpisodeSpec does not say."""
        above = self.origin.parent
        named = recording.source_folder and self.parents + recording.source_folder
        defaults = {
            "source": self.source,
            "recording": self.id.removeprefix(self.prefix),
            "source_folder": valid_text(named or "/".join(filter(None, [above.parent.name, above.name]))),
        }
        return defaults | ({"source_path": self.source_path} if self.source_path else {})

    def possible_parents(self) -> list[str]:
        """What its id may have in front of its name beside a namesake: nothing, its parent folder, two of them, ..."""
        if self.source_path is None or self.stored:
            return [""]
        first = self.id.removeprefix(f"{self.prefix}{self.source}/").partition("/")[0]
        folders = normal_name(self.origin.key).strip("/").split("/")
        above = folders[: len(folders) - 1 - folders[::-1].index(first)] if first in folders else folders[:-1]
        return ["".join(f"{folder}/" for folder in above[start:]) for start in range(len(above), -1, -1)]

    def id_with(self, parents: str) -> str:
        start = f"{self.prefix}{self.source}/"
        return start + parents + self.id.removeprefix(start) if parents else self.id

    def under(self, parents: str) -> "Claim":
        return replace(self, id=self.id_with(parents), parents=parents) if parents else self


@dataclass
class Found:
    claims: list[Claim] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    revisions: list[str] = field(default_factory=list)
    """Those of the notices that say which revision of a dataset is read."""


def discover(locations: Iterable[Location], store: Storage | None = None) -> Found:
    """`store` is the one that they go into or are compared with."""
    found, sources = Found(), {name: source() for name, source in installed_sources().items()}
    distinct: dict[tuple[str, str], Claim] = {}
    revisions = Revisions(store, lambda root: (folder for folder, _ in _walk(root, Found())))
    for root in [locate(revisions.chosen(location)) for location in locations]:
        unclaimed, any_found, failed_before = Unclaimed(), False, len(found.failures)
        for folder, walked in _walk(root, found):
            if layout.MARKER in folder.files:
                unclaimed.look_at(folder, [])
                continue
            revisions.leave_other_snapshots(folder)
            claims = [claim for name, source in sources.items() for claim in _claims(name, source, folder, found)]
            for claim in claims:
                path, seen = _path_of(claim.origin, folder, walked), distinct.get((claim.id, str(claim.origin)))
                distinct[claim.id, str(claim.origin)] = replace(
                    claim, source_path=fuller_path(seen.source_path if seen else None, path)
                )
            any_found |= bool(claims)
            unclaimed.look_at(folder, [claim.origin for claim in claims])
        if any_found or len(found.failures) > failed_before:
            found.failures |= unclaimed.refused
            found.notices += unclaimed.notices()
        else:
            name = str(next(iter(root.files.values())) if root.partial else root.path)
            found.failures[name] = unclaimed.nothing_found(root, sources)
    found.claims, found.revisions = list(distinct.values()), revisions.notices
    found.notices = list(dict.fromkeys(found.revisions + found.notices))
    return found


def _path_of(origin: SourcePath, folder: Folder, walked: str) -> str:
    """By way of the links that led there. A source may also name a place beside SRC."""
    path = posixpath.normpath(posixpath.join(walked, posixpath.relpath(f"/{origin.key}", f"/{folder.path.key}")))
    return normal_name("/".join(part for part in path.split("/") if part != ".."))


def fuller_path(known: str | None, seen: str) -> str:
    """A run with a SRC further down sees less of a path, and must not make the store forget the rest."""
    return known if known and known.endswith(f"/{seen}") else seen


def _claims(name: str, source: Source, folder: Folder, found: Found) -> list[Claim]:
    claims = []
    try:
        for item in source.find(folder):
            if isinstance(item, str):
                found.notices.append(item)
            else:
                prepare = partial(_prepare, name, item)
                claims.append(Claim(id=f"{name}/{item.name}", source=name, origin=item.origin, prepare=prepare))
    except EpireelError as error:
        found.failures[str(folder.path)] = str(error)
    except Exception as error:  # a broken plug-in must not fail the recordings of others
        found.notices.append(f"The source {name} failed while it looked for recordings: {_described(error)}")
    return claims


def _prepare(source: str, candidate: Candidate, values: Mapping[str, Any]) -> Recording:
    try:
        return candidate.prepare(source_options.of_source(source, values))
    except EpireelError:
        raise
    except Exception as error:
        raise SourceError(f"The source {source} failed on {candidate.origin}: {_described(error)}") from error


def _described(error: Exception) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r} in {last.filename}, line {last.lineno}."


def _walk(root: Folder, found: Found) -> Iterator[tuple[Folder, str]]:
    """Each folder with its path under SRC, from SRC's own name on. A store is not entered."""
    waiting, seen = [(root, root.path.name_without_revision)], {root.path.key}
    while waiting:
        folder, walked = waiting.pop()
        yield folder, walked
        if layout.MARKER in folder.files:
            continue
        for path in reversed(folder.folders.values()):
            real = path.resolved()
            # A link back up would bring in everything beside SRC.
            if real.key not in seen and not root.path.key.startswith(real.key.rstrip("/") + "/"):
                seen.add(real.key)
                try:
                    waiting.append((real.listing(), posixpath.join(walked, path.name)))
                except SourceError as error:
                    found.failures[str(path)] = str(error)
