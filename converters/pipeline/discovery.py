"""Finding the recordings at or under each SRC, by showing every folder to every installed source.

Hidden names, unrelated files and stores inside SRC are passed over, and nothing under SRC is written to. Links to
folders are followed, and ids take the real folders' names. A linked file keeps its link's name, as a Hugging Face cache
needs.
"""

import json
import posixpath
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

from epireel.common.text import normal_name, valid_text
from epireel.converters.api import Candidate, Recording, Source, installed_sources
from epireel.converters.formats.paths import Folder, SourcePath, locate
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.sources import of_source
from epireel.converters.pipeline.unrecognized import Unrecognized
from epireel.converters.writing.edit_log import ColumnFiles
from epireel.converters.writing.spec import Options
from epireel.schema import layout
from epireel.schema.errors import EpireelError, SourceError, UsageError
from epireel.schema.findings import Findings
from epireel.schema.migrations.conversions import fingerprint_of_copy, with_earlier_inputs
from epireel.schema.record import Record
from epireel.schema.snapshot import is_store, take_snapshot
from epireel.schema.storage import Location, Revision, Storage, open_storage

_MAIN = "main"
_LONGEST_COMMIT = 256


@dataclass(frozen=True)
class SourceEpisode:
    """An episode of another store that is given as SRC."""

    storage: Storage
    record: Record
    """With its whole log of edits."""
    column_files: ColumnFiles
    trimmed: Callable[[], Mapping[str, bytes]]
    """By path, those of its archives that mention episodes which are not copied, without their entries."""
    as_it_reads: Callable[[], Recording]
    """For a mapping."""
    findings: Findings | None

    def descends_from(self, *fingerprints: str) -> bool:
        """True if it has, has replaced, or was copied from an episode with one of these fingerprints."""
        record = self.record
        return any(
            each in record.lineage or fingerprint_of_copy(each, record.options) == record.fingerprint.content
            for each in fingerprints
        )


@dataclass(frozen=True, kw_only=True)
class FoundRecording:
    """A recording that is to become the episode `id`."""

    id: str
    source: str
    origin: SourcePath
    prepare: Callable[[Mapping[str, Any]], Recording]
    """Takes the values of all sources' options."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """Its own task and outcome, which count like those of the run."""
    from_store: SourceEpisode | None = None
    prefix: str = ""
    source_path: str | None = None
    """Under SRC, with SRC's own name in front."""
    parents: str = ""
    """The folders that were put into its id, to tell it from another of the same name. Each ends in `/`."""

    @property
    def is_from_memory(self) -> bool:
        return self.source_path is None and self.from_store is None

    def recording_for(self, options: Options) -> Recording:
        return (
            self.from_store.as_it_reads() if self.from_store and options.mapping else self.prepare(options.of_sources)
        )

    def defaults(self, recording: Recording) -> dict[str, str]:
        """For the fields that its EpisodeSpec leaves out."""
        above = self.origin.parent
        named = recording.source_folder and self.parents + recording.source_folder
        defaults = {
            "source": self.source,
            "recording": self.id.removeprefix(self.prefix),
            "source_folder": valid_text(named or "/".join(filter(None, [above.parent.name, above.name]))),
        }
        return defaults | ({"source_path": self.source_path} if self.source_path else {})

    def possible_parents(self) -> list[str]:
        """The values that `parents` may take: nothing, its parent folder, two parent folders, and so on."""
        if self.source_path is None or self.from_store:
            return [""]
        first = self.id.removeprefix(f"{self.prefix}{self.source}/").partition("/")[0]
        folders = normal_name(self.origin.key).strip("/").split("/")
        above = folders[: len(folders) - 1 - folders[::-1].index(first)] if first in folders else folders[:-1]
        return ["".join(f"{folder}/" for folder in above[start:]) for start in range(len(above), -1, -1)]

    def id_with(self, parents: str) -> str:
        start = f"{self.prefix}{self.source}/"
        return start + parents + self.id.removeprefix(start) if parents else self.id

    def with_parents(self, parents: str) -> Self:
        return replace(self, id=self.id_with(parents), parents=parents) if parents else self


@dataclass
class Discovery:
    recordings: list[FoundRecording] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    revisions: list[str] = field(default_factory=list)
    """Those of the notices that say which revision of a dataset is read."""

    def add_prefix(self, prefix: str) -> None:
        prefix = normal_name(prefix) + ("/" if prefix[-1].isalnum() else "")
        self.recordings = [replace(each, id=prefix + each.id, prefix=prefix) for each in self.recordings]


def discover(locations: Iterable[Location], store: Storage | None = None) -> Discovery:
    """`store` is the one that the recordings go into, or are compared with."""
    discovery, sources = Discovery(), {name: source() for name, source in installed_sources().items()}
    distinct: dict[tuple[str, str], FoundRecording] = {}
    revisions = _Revisions(store)
    for root in [locate(revisions.choose_for(location)) for location in locations]:
        for found, path in _search(root, sources, revisions, discovery):
            seen = distinct.get(key := (found.id, str(found.origin)))
            distinct[key] = replace(found, source_path=fuller_path(seen.source_path if seen else None, path))
    discovery.recordings, discovery.revisions = list(distinct.values()), revisions.notices
    discovery.notices = list(dict.fromkeys(discovery.revisions + discovery.notices))
    return discovery


def fuller_path(known: str | None, seen: str) -> str:
    """A run with a SRC further down sees less of a path, and must not make the store forget the rest."""
    return known if known and known.endswith(f"/{seen}") else seen


def _search(
    root: Folder, sources: Mapping[str, Source], revisions: "_Revisions", discovery: Discovery
) -> list[tuple[FoundRecording, str]]:
    """The recordings of one SRC, each with its path under it. Notices and failures go into `discovery`."""
    unrecognized, recordings, failed_before = Unrecognized(), [], len(discovery.failures)
    for folder, walked in _walk(root, discovery.failures):
        if layout.MARKER in folder.files:
            unrecognized.look_at(folder, [])
            continue
        revisions.drop_other_snapshots(folder)
        here: list[FoundRecording] = []
        for name, source in sorted(sources.items(), key=lambda pair: pair[1].is_fallback):
            if not source.is_fallback:
                here += _find(name, source, folder, discovery)
            elif str(folder.path) not in discovery.failures and all(each.origin != folder.path for each in here):
                taken = {each.origin for each in here}
                left = {key: file for key, file in folder.files.items() if file not in taken}
                here += _find(name, source, replace(folder, files=left), discovery)
        recordings += [(found, _path_of(found.origin, folder, walked)) for found in here]
        if str(folder.path) not in discovery.failures:
            unrecognized.look_at(folder, [found.origin for found in here])
    if recordings or len(discovery.failures) > failed_before:
        discovery.failures |= unrecognized.refused
        discovery.notices += unrecognized.notices()
    else:
        path = next(iter(root.files.values())) if root.partial else root.path
        discovery.failures[str(path)] = unrecognized.nothing_found(path, sources)
    return recordings


def _path_of(origin: SourcePath, folder: Folder, walked: str) -> str:
    """By way of the links that led there. A source may also name a place beside SRC."""
    path = posixpath.normpath(posixpath.join(walked, posixpath.relpath(f"/{origin.key}", f"/{folder.path.key}")))
    return normal_name("/".join(part for part in path.split("/") if part != ".."))


def _find(name: str, source: Source, folder: Folder, discovery: Discovery) -> list[FoundRecording]:
    found = []
    try:
        for item in source.find(folder):
            if isinstance(item, str):
                discovery.notices.append(item)
            else:
                prepare = partial(_prepare, name, item)
                found.append(FoundRecording(id=f"{name}/{item.name}", source=name, origin=item.origin, prepare=prepare))
    except EpireelError as error:
        discovery.failures[str(folder.path)] = str(error)
    except Exception as error:  # a broken plug-in must not fail the recordings of others
        discovery.notices.append(f"The source {name} failed while it looked for recordings: {_with_place(error)}")
    return found


def _prepare(source: str, candidate: Candidate, values: Mapping[str, Any]) -> Recording:
    try:
        return with_earlier_inputs(source, candidate.prepare(of_source(source, values)))
    except EpireelError:
        raise
    except Exception as error:
        raise SourceError(f"The source {source} failed on {candidate.origin}: {_with_place(error)}") from error


def _with_place(error: Exception) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r} in {last.filename}, line {last.lineno}."


def _walk(root: Folder, failures: dict[str, str]) -> Iterator[tuple[Folder, str]]:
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
                    failures[str(path)] = str(error)


class _Revisions:
    """Chooses the revision of a dataset on the Hub or in its cache, where SRC names none.

    It is the first of a source's `revisions` that holds recordings of that source, or else `main`. But a store stays
    with the revision that most of its episodes were made from, so that it never mixes two.
    """

    def __init__(self, store: Storage | None) -> None:
        self._store = store
        self._sources = {name: source for name, source in installed_sources().items() if source.revisions}
        self._names = list(dict.fromkeys([*(n for source in self._sources.values() for n in source.revisions), _MAIN]))
        self.notices: list[str] = []

    def choose_for(self, location: Location) -> Location:
        """SRC, with the revision in it where that is not `main`."""
        revisions = open_storage(location).revisions(self._names)
        if not (chosen := self._choose(str(location), revisions)):
            return location
        is_main = any(each.name == _MAIN and each.commit == chosen.commit for each in revisions)
        return location if is_main else chosen.location

    def drop_other_snapshots(self, folder: Folder) -> None:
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
        if chosen := self._choose(str(dataset), revisions):
            for commit in folder.folders.keys() - {chosen.commit}:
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
        chosen = max(choices, key=self._episodes_in_store) if len(choices) > 1 and self._stamps else choices[0]
        names = " and ".join(each.name for each in by_commit[chosen.commit])
        why = "" if chosen is choices[0] else ", which the store's episodes were made from"
        others = [f" For {each.name}, which differs, give {each.location}." for each in choices if each is not chosen]
        self.notices.append(f"{dataset} is read at {names} (commit {chosen.commit[:7]}){why}.{''.join(others)}")
        return chosen

    def _candidates(self, revision: Revision) -> Iterator[tuple[str, Candidate]]:
        """A server's error is raised, since it must not decide which revision is read."""
        sources = {
            name: source() for name, source in self._sources.items() if revision.name in (*source.revisions, _MAIN)
        }
        with suppress(UsageError):  # SRC may name a folder that this revision lacks
            for folder, _ in _walk(locate(revision.location), {}):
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
                    recording = _prepare(source, candidate, options.of_sources)
                    count += not stamps.isdisjoint(fingerprint.possible_stamps(recording, options))
        return count
