"""`--against`: every recording under SRC against its episode, and whether the originals are safe to delete.

Recordings are found by their ids under any `--id-prefix`, and by their content if several have one id. A store that was
made from another store is compared with the first one's originals. An outcome or an operator may be known only from a
folder's name, so the store must also have each recording's path under SRC.

These are problems: a difference, an original that cannot be read or that `convert` would now refuse, a recording that
the store lacks, and nothing compared at all.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from epireel.common.progress import Progress
from epireel.common.text import counted
from epireel.converters.api import Original, PlainEpisode, Recording, SourcePath, installed_sources
from epireel.converters.formats.parts import clearing_remembered
from epireel.converters.mapping.source_rows import as_unmapped
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.discovery import Discovery, FoundRecording
from epireel.converters.pipeline.fingerprint import on_disk
from epireel.converters.pipeline.job import draft_of
from epireel.converters.pipeline.side_files import side_files_of
from epireel.converters.pipeline.sources import of_source
from epireel.converters.writing.side_files import readable_removals, removed_by_users
from epireel.converters.writing.spec import Options
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import layout
from epireel.schema.errors import EpireelError, SourceError, StoreError
from epireel.schema.past import snapshot_at
from epireel.schema.record import FileSum, Record, to_fields
from epireel.verify.files import Coverage, Walk, identity
from epireel.verify.mapped import compare_mapped, compare_mapped_rows
from epireel.verify.pictures import TOLERANCE, Compared, compare_stream
from epireel.verify.values import compare_values, shifted

_REPAIR = "`epireel convert SRC --out STORE --repair`"
_OVERWRITE = "If the original is the right one, convert it again with --overwrite."
_OVERWRITE_INDEX = "If the file is the right one, convert it again with --overwrite --repair."
_ADD_PATHS = (
    f"The store lacks the names of folders or files under SRC. {_REPAIR} adds each recording's path to unchanged "
    "episodes, and writes no pictures."
)
_ADD_PATHS_TO_COPY = (
    f"The store lacks the paths under SRC of episodes that came from another store. Add them to that store with "
    f"{_REPAIR}. Then convert that store into this one again with --repair."
)


class _Advice(NamedTuple):
    """What to do about a difference, and about side files that the store lacks."""

    on_difference: str
    on_side_files: str


_IF_CHANGED = _Advice(
    _OVERWRITE,
    "The store lacks side files or wrappers of recordings that have changed. "
    "`epireel convert SRC --out STORE --overwrite` converts those again.",
)
_IF_UNCHANGED = _Advice(
    f"The recording has not changed. {_REPAIR} fixes the episode.",
    f"The store lacks the current side files or wrappers. {_REPAIR} adds them to unchanged episodes, and writes no "
    "pictures.",
)
_IF_COPIED = _Advice(
    f"It came from another store. Fix that store with {_REPAIR}. Then convert that store into this one again with "
    "--repair --overwrite.",
    f"The store lacks side files or wrappers of episodes that came from another store. Add them to that store with "
    f"{_REPAIR}. Then convert that store into this one again with --repair.",
)


@dataclass
class Comparison:
    episodes: int = 0
    rows: int = 0
    lossy: int = 0
    """The number of episodes with changed pixels."""
    unselected: int = 0
    """The number of recordings under SRC that are outside the selection."""
    without_reference: Counter[str] = field(default_factory=Counter)
    """For each source that has no reference reading, the number of its episodes."""
    not_kept: list[str] = field(default_factory=list)
    missing_paths: list[str] = field(default_factory=list)
    """The recordings whose path under SRC the store lacks."""
    missing_source_names: set[str] = field(default_factory=set)
    """The names of SRC itself that the store lacks."""
    sources_with_store: list[str] = field(default_factory=list)
    at: str | None = None
    """The tag or the version that was compared, if it is not the present one."""
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def conclusion(self, has_problems: bool) -> str:
        """Whether the originals are safe to delete."""
        reasons = ["there are problems"] if has_problems else []
        if self.at:
            reasons.append(f"only {self.at} was compared, whose files may be pruned")
        if self.lossy:
            reasons.append(f"the store is lossy, with changed pixels in {counted(self.lossy, 'episode')}")
        if self.unselected:
            reasons.append(f"the selection leaves out {counted(self.unselected, 'recording')} under SRC")
        if paths := self.missing_paths:
            recordings = counted(len(paths), "recording")
            reasons.append(f"the store lacks the folder or file names of {recordings}, such as {min(paths)}")
        if self.without_reference:
            reasons.append(f"verify cannot check the values from {', '.join(self.without_reference)}")
        if reasons:
            return f"The originals are not safe to delete: {'; '.join(reasons)}."
        more = "".join(f" The store is inside {source}: move it out first." for source in self.sources_with_store)
        if names := ", ".join(sorted(self.missing_source_names)):
            more += f" The store lacks SRC's own name ({names}), which --repair adds."
        if self.not_kept:
            return f"The originals are not safe to delete until you have saved what is listed above.{more}"
        return f"The originals are safe to delete: every row matches, and the store holds all that is in them.{more}"


class Originals:
    """One comparison. `damaged` are the numbers of the episodes that have a problem already, and are not compared."""

    def __init__(self, store: Store, damaged: set[int], is_whole: bool) -> None:
        self._store, self._damaged, self._is_whole = store, damaged, is_whole
        self._result = Comparison(at=store.opened.members[0].at)
        self._by_source: dict[str, list[Original]] = defaultdict(list)
        self._sources = {name: source() for name, source in installed_sources().items()}
        self._known_files: dict[str, SourcePath] = {}
        self._coverage, self._mapped_from_a_store = Coverage(), 0
        removed = removed_by_users(store.storage, snapshot_at(store.storage, self._result.at).removed)
        wholes = (layout.uncut_id(each.id) for each in readable_removals(store.storage, removed.values()))
        self._removed = {*removed, *map(layout.record_key, wholes)}
        self._cuts: dict[str, list[int]] = defaultdict(list)
        """By the id of a whole recording, the numbers of its episodes. Only a mapping makes several."""
        for number, episode_id in enumerate(store.catalog["id"].to_pylist()):
            self._cuts[layout.uncut_id(episode_id)].append(number)

    def compare(self, sources: tuple[str, ...], discovery: Discovery, progress: Progress) -> Comparison:
        result, unpaired = self._result, set(range(len(self._store)))
        result.problems += [failure.replace("\n", " ") for failure in discovery.failures.values()]
        with progress.counting("Comparing", len(discovery.recordings), "recording"), clearing_remembered():
            cuts = {numbers[0]: numbers for numbers in self._cuts.values()}
            for found, firsts in _pairs(self._store, cuts, discovery.recordings, self._removed):
                numbers = [number for first in firsts for number in cuts[first]]
                for first in firsts:
                    self._try_to_compare(found, cuts[first])
                if numbers:
                    self._compare_path(found, numbers)
                else:
                    self._report_without_episode(found)
                unpaired -= set(numbers)
                progress.advance(f"compared {found.id}" if numbers else None)
        self._list_the_rest(sources)
        if unpaired:
            example = self._store.catalog["id"][min(unpaired)].as_py()
            result.notices.append(f"SRC has no original for {counted(len(unpaired), 'episode')}, such as {example}.")
        result.notices += sorted(self._coverage.advice)
        if self._mapped_from_a_store:
            result.notices.append(
                f"For {counted(self._mapped_from_a_store, 'episode')} mapped from another store, the source's own "
                "values and every picture were compared, but the mapped rows were not computed again."
            )
        if result.lossy:
            result.notices.append(TOLERANCE)
        for source, count in result.without_reference.items():
            result.notices.append(
                f"verify cannot check the values of {counted(count, 'episode')} of {source}: that source has no "
                "reference reading. It only checked that their files have not changed since the conversion."
            )
        if not result.episodes and not result.without_reference:
            result.problems.append("Nothing was compared. Give --against the folder that was converted.")
        return result

    def _try_to_compare(self, found: FoundRecording, numbers: list[int]) -> None:
        episodes, problems = list(map(self._store.episode, numbers)), self._result.problems
        episode, is_intact = episodes[0], self._damaged.isdisjoint(numbers)
        try:
            original = _original_of(found, episode.record)
            self._add_known_files(original.recording)
            self._by_source[found.source].append(original)
            if is_intact:
                with on_disk(original.recording) as (paths, sums):
                    self._compare(
                        found, sorted(episodes, key=lambda each: each.record.source_rows), original, paths, sums
                    )
        except StoreError as error:
            if is_intact:
                problems.append(str(error))
        except Exception as error:  # a reference reading checks no input, and one recording must not stop the rest
            cause = str(error) if isinstance(error, SourceError) else f"{type(error).__name__}: {error}"
            problems.append(
                f"{episode.id}: {found.origin} cannot be compared: {cause.rstrip('.')}. Try an intact copy of it."
            )

    def _compare(
        self,
        found: FoundRecording,
        cuts: list[Episode],
        original: Original,
        paths: dict[str, Path],
        sums: dict[str, FileSum],
    ) -> None:
        result, record, recording = self._result, cuts[0].record, original.recording
        name = layout.uncut_id(record.id)
        converted = _converted_files(record)
        changed = [key for key, now in sums.items() if now != converted.get(key)]
        names = ", ".join(recording.files[key].name if key in recording.files else key for key in changed)
        advice = _advice_for(recording, record, sums)
        if changed:  # the reference reading has no limits of its own, so the converter checks them first
            recording.describe(paths)
        reference = self._sources[found.source].read_plainly(original, paths)
        if reference is None:
            differences = [f"the bytes of {names}"] if changed else []
            result.without_reference[found.source] += len(cuts)
        else:
            compared = compare_mapped(cuts, reference) if record.mapping else _compare_plain(cuts[0], reference)
            differences = compared.differences or self._of_mapped_rows(found, cuts, recording, paths)
            result.not_kept += [f"{found.origin}: {item}" for item in (*reference.unheld, *compared.not_kept)]
            for item in self._coverage.of_recording(cuts, recording, paths, reference, advice.on_side_files):
                # A recording that is one file is named only once.
                result.not_kept.append(f"{found.origin}: {item.removeprefix(f'{found.origin.name}: ')}")
            result.episodes += len(cuts)
            result.rows += sum(each.frames for each in cuts)
            result.lossy += sum(each.record.lossy for each in cuts)
        if differences:
            listed = "; ".join(differences)
            result.problems.append(f"{name} differs from {found.origin}: {listed}. {advice.on_difference}")
        elif changed:
            result.notices.append(f"{name}: the bytes of {names} have changed, but all values match.")
        elif advice is _IF_CHANGED:
            result.notices.append(
                f"{name} was converted with another index or calibration than SRC has now. {_OVERWRITE_INDEX}"
            )

    def _of_mapped_rows(
        self, found: FoundRecording, cuts: list[Episode], recording: Recording, paths: dict[str, Path]
    ) -> list[str]:
        if not (record := cuts[0].record).mapping:
            return []
        if "from_store" in record.decisions:  # that store's marks and shifts have shaped them
            self._mapped_from_a_store += len(cuts)
            return []
        rate = record.mapping_steps[0]["rule"].get("recorded_fps")
        draft = draft_of(recording, paths, layout.uncut_id(record.id), found.defaults(recording), rate)
        return list(compare_mapped_rows(cuts, draft))

    def _compare_path(self, found: FoundRecording, numbers: list[int]) -> None:
        with suppress(StoreError):  # an unreadable record has been reported
            records, path = [self._store.episode(number).record for number in numbers], found.source_path or ""
            top, _, below = path.partition("/")
            if any(_has_path(record, path) for record in records):
                return
            if not below or any(_has_path(record, below) for record in records):
                self._result.missing_source_names.add(top)
            else:
                self._result.missing_paths.append(path)
                self._coverage.advice.add(_ADD_PATHS_TO_COPY if "from_store" in records[0].decisions else _ADD_PATHS)

    def _report_without_episode(self, found: FoundRecording) -> None:
        if _was_removed(found, self._removed):
            # Its files stay unknown, so that each is listed. Not all of them are at its origin.
            self._result.not_kept.append(f"{found.origin}, whose episode was removed from the store")
            return
        with suppress(EpireelError):  # its files are then listed as unknown
            self._add_known_files(found.prepare({}))
        if self._is_whole:
            self._result.problems.append(
                f"The store lacks {found.origin}. Add it with `epireel convert`. Its id would be {found.id}."
            )
        else:
            self._result.unselected += 1

    def _add_known_files(self, recording: Recording) -> None:
        self._known_files |= {str(each.file): each.file for each in side_files_of(recording)}

    def _list_the_rest(self, sources: tuple[str, ...]) -> None:
        """The files that episodes share, and those of no recording."""
        result = self._result
        shared = [file for name, each in self._by_source.items() for file in self._sources[name].shared_files(each)]
        # The target of a known link is known too, as in a Hugging Face cache.
        known = {name for file in self._known_files.values() for name in (identity(file), str(file.resolved()))}
        expected = {identity(file.path) for file in shared}
        walks = {source: Walk(source, known, expected, self._store.storage) for source in sources}
        result.problems += [
            f"{file.path} differs from the store in {', '.join(file.differing)}. {_OVERWRITE_INDEX}"
            for file in shared
            if file.differing
        ]
        present = {name for walk in walks.values() for name in walk.files}
        unknown = (item for walk in walks.values() for item in walk.unknown)
        result.not_kept = list(dict.fromkeys([*result.not_kept, *self._coverage.of_shared(shared, present), *unknown]))
        result.sources_with_store = [source for source, walk in walks.items() if walk.has_store]


def _compare_plain(episode: Episode, reference: PlainEpisode) -> Compared:
    if (rows := len(reference.common["timestamp_ns"])) != episode.frames:
        return Compared([f"{rows} rows in the original, {episode.frames} in the store"], [])
    served = shifted(reference, episode.record)
    differences, not_kept = compare_values(episode, reference, served), []
    for name, stream in served.streams.items():
        if name in episode.record.streams:  # otherwise its column of source frames has been reported
            result = compare_stream([(episode, stream.rows)], name, stream.frames())
            differences += result.differences
            not_kept += result.not_kept
    return Compared(differences, not_kept)


def _advice_for(recording: Recording, record: Record, sums: dict[str, FileSum]) -> _Advice:
    """It depends on whether the recording has changed since the conversion."""
    if "from_store" in record.decisions:
        is_unchanged = all(sums.get(name) == then for name, then in _converted_files(record).items())
        return _IF_COPIED if is_unchanged else _IF_CHANGED
    view = fingerprint.view_that_made(
        record.fingerprint.content, recording, Options.from_recorded(record.options), sums
    )
    return _IF_CHANGED if view is None else _IF_UNCHANGED


def _pairs(
    store: Store, firsts: Collection[int], recordings: list[FoundRecording], removed: Collection[str]
) -> Iterator[tuple[FoundRecording, list[int]]]:
    """Each recording with those of `firsts` that are its episodes. An id may have any prefix, so several may fit."""
    numbers, lengthened = defaultdict(list), defaultdict(list)
    for number, row in enumerate(store.catalog.select(["id", "source"]).to_pylist()):
        whole_id = layout.uncut_id(row["id"]) if number in firsts else ""
        for match in re.finditer(re.escape(f"{row['source']}/"), whole_id):
            numbers[whole_id[match.start() :]].append(number)
            # If two recordings had one name, their ids also have the folders that they were in.
            parts = whole_id[match.end() :].split("/")
            for start in range(1, len(parts)):
                lengthened["/".join([row["source"], *parts[start:]])].append(number)
    id_counts = Counter(found.id for found in recordings)
    for found in recordings:
        named = [number for each in found.possible_parents() for number in numbers.get(found.id_with(each), [])]
        fitting, is_gone = list(dict.fromkeys([*named, *lengthened[found.id]])), _was_removed(found, removed)
        if fitting and (len(fitting) > 1 or id_counts[found.id] > 1 or is_gone or not named):
            shares = {number: _unchanged_share(store, number, found) for number in fitting}
            if (best := max(shares.values())) < 1:
                is_taken = is_gone or id_counts[found.id] > len(fitting)
                fitting = [] if is_taken else named
                best = max((shares[number] for number in fitting), default=0)
            fitting = [number for number in fitting if shares[number] == best]
        yield found, fitting


def _unchanged_share(store: Store, number: int, found: FoundRecording) -> float:
    """The fraction of the recording's files that are those that the episode was made from."""
    try:
        record = store.episode(number).record
        then = _converted_files(record)
        with on_disk(_original_of(found, record).recording) as (_, sums):
            return sum(now == then.get(name) for name, now in sums.items()) / len({*then, *sums})
    except (EpireelError, OSError):
        return 0.0


def _original_of(found: FoundRecording, record: Record) -> Original:
    options = record.decisions.get("from_store", {}).get("options", record.options)
    return Original(
        found.origin, found.prepare(options), as_unmapped(to_fields(record)), of_source(found.source, options)
    )


def _converted_files(record: Record) -> dict[str, FileSum]:
    """The originals as they were at the first conversion."""
    if "from_store" in record.decisions:
        return msgspec.convert(record.decisions["from_store"]["files"], dict[str, FileSum])
    return record.fingerprint.files


def _was_removed(found: FoundRecording, removed: Collection[str]) -> bool:
    """`removed` are the keys of records."""
    return any(layout.record_key(found.id_with(each)) in removed for each in found.possible_parents())


def _has_path(record: Record, path: str) -> bool:
    """Whether the episode has these folders' names, and that of its recording, in this order."""
    name = PurePosixPath(path)
    known = [record.source_path, record.id, record.id + name.suffix, f"{record.source_folder}/{name.name}"]
    return any(f"/{each}".endswith(f"/{path}") for each in known if each)
