"""`--against`: every recording under SRC against its episode, and what is left over."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ..common.progress import Progress
from ..common.text import counted
from ..converters.formats.paths import on_disk
from ..converters.formats.plain import Original, PlainEpisode
from ..converters.pipeline.discovery import Found
from ..converters.pipeline.fingerprint import file_sum
from ..converters.sources import part_of
from ..converters.writing.options import Options
from ..converters.writing.spec import Candidate
from ..readers.episode import EpisodeReader
from ..readers.store import Selection
from ..schema.errors import EpireelError, SourceError, StoreError
from .leftovers import Leftovers, identity
from .pairing import converted_files, original_of, pairs
from .pixels import TOLERANCE, compare_stream
from .values import compare_values
from .verdict import Comparison, Verdict

_ADVICE = "If the original is the right one, convert it again with --overwrite."


class Originals:
    def __init__(self, store: Selection, damaged: set[int], is_whole: bool, verdict: Verdict) -> None:
        self._store, self._damaged, self._is_whole, self._verdict = store, damaged, is_whole, verdict
        self._result = verdict.comparison = Comparison()
        self._by_source: dict[str, list[Original]] = defaultdict(list)
        self._known_files: set[str] = set()

    def compare(self, sources: tuple[str, ...], found: Found, progress: Progress) -> None:
        verdict, unpaired = self._verdict, set(range(len(self._store)))
        verdict.problems += [" ".join(failure.split("\n")) for failure in found.failures.values()]
        with progress.counting("Comparing", len(found.candidates), "recording"):
            for candidate, numbers in pairs(self._store, found.candidates):
                for number in numbers:
                    self._compare(candidate, number)
                if not numbers:
                    self._pass_over(candidate)
                unpaired -= set(numbers)
                progress.advance(f"compared {candidate.id}" if numbers else None)
        self._list_the_rest(sources)
        if unpaired:
            example = self._store.catalog["id"][min(unpaired)].as_py()
            verdict.notices.append(f"SRC has no original for {counted(len(unpaired), 'episode')}, such as {example}.")
        if self._result.lossy:
            verdict.notices.append(TOLERANCE)
        if not self._result.episodes:
            verdict.problems.append("Nothing was compared. Give --against the folder that was converted.")

    def _pass_over(self, candidate: Candidate) -> None:
        with suppress(EpireelError):  # its files then show as unknown ones
            self._known_files |= set(map(identity, candidate.prepare(Options()).files.values()))
        if self._is_whole:
            self._verdict.problems.append(
                f"The store lacks {candidate.origin}. Add it with `epireel convert`; its id would be {candidate.id}."
            )
        else:
            self._result.passed_over += 1

    def _compare(self, candidate: Candidate, number: int) -> None:
        data, problems = self._store.episode(number), self._verdict.problems
        try:
            original = original_of(candidate, data.record)
            self._known_files |= set(map(identity, original.recording.files.values()))
            self._by_source[original.record.source].append(original)
            if number in self._damaged:
                return
            with on_disk(original.recording.files) as paths:
                differences = self._differences(data, original, paths, candidate.origin)
        except StoreError as error:
            problems += [] if number in self._damaged else [str(error)]
        except Exception as error:  # a plain reader has no guards, and one recording must not stop the rest
            cause = str(error) if isinstance(error, SourceError) else f"{type(error).__name__}: {error}"
            problems.append(
                f"{data.id}: {candidate.origin} cannot be compared: {cause.rstrip('.')}. Try a sound copy of it."
            )
        else:
            self._result.episodes += 1
            self._result.rows += data.frames
            self._result.lossy += original.record.lossy
            if differences:
                problems.append(f"{data.id} differs from {candidate.origin}: {'; '.join(differences)}. {_ADVICE}")

    def _differences(self, data: EpisodeReader, original: Original, paths: dict[str, Path], origin: str) -> list[str]:
        record, then = original.record, converted_files(original.record)
        plain: PlainEpisode = part_of(record.source, "plain").read(original, paths)
        if (rows := len(plain.common["timestamp_ns"])) != data.frames:
            return [f"{rows} rows in the original, {data.frames} in the store"]
        # Whole files that the converter passed over are found by the walk, for as long as they are there.
        unheld = [item for item in record.not_kept if ": " in item or item in paths] + plain.unheld
        differences = compare_values(data, plain)
        for name, stream in plain.streams.items():
            if name in record.streams:  # otherwise its column of source frames has been reported
                result = compare_stream(data, name, stream)
                differences += result.differences
                unheld += result.unheld
        own_name = f"{origin.rpartition('/')[2]}: "
        self._result.unheld += [f"{origin}: {item.removeprefix(own_name)}" for item in dict.fromkeys(unheld)]
        changed = [original.recording.files[name].name for name in paths if file_sum(paths[name]) != then.get(name)]
        if changed and not differences:
            self._verdict.notices.append(
                f"{data.id}: the bytes of {', '.join(changed)} are not those that were converted, but all values match."
            )
        return differences

    def _list_the_rest(self, sources: tuple[str, ...]) -> None:
        shared = [file for name, each in self._by_source.items() for file in part_of(name, "plain").shared_files(each)]
        known = self._known_files | {identity(file.place) for file in shared}
        walks = {source: Leftovers(source, known, self._store.storage) for source in sources}
        for file in shared:
            if file.differing:
                self._verdict.problems.append(
                    f"{file.place} differs from the store in {', '.join(file.differing)}. {_ADVICE}"
                )
            if file.unheld and any(identity(file.place) in walk.files for walk in walks.values()):
                more = f" and {len(file.unheld) - 10} more" if len(file.unheld) > 10 else ""
                self._result.unheld.append(f"{file.place}: {', '.join(file.unheld[:10])}{more}")
        self._result.unheld += dict.fromkeys(item for walk in walks.values() for item in walk.unknown)
        self._result.stores_inside = [source for source, walk in walks.items() if walk.has_store]
