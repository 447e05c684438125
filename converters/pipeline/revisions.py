"""Which revision of a dataset is read, on the Hub or in its cache, where SRC names none.

It is the first of a source's `revisions` that holds recordings of that source, or else `main`. But a store stays with
the revision that most of its episodes were made from, so that it never mixes two.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from epireel.converters.api import Candidate, installed_sources
from epireel.converters.formats.paths import Folder, locate
from epireel.converters.pipeline import fingerprint, source_options
from epireel.converters.writing.options import Options
from epireel.schema.errors import SourceError, UsageError
from epireel.schema.snapshot import is_store, take_snapshot
from epireel.schema.storage import Location, Revision, Storage, open_storage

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
