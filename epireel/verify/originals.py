"""`--against`: every recording under SRC against its episode, and what is left over."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import PurePosixPath

import msgspec

from epireel.common.progress import Progress
from epireel.common.text import counted
from epireel.converters.api import Original, PlainEpisode, Recording, SourcePath, installed_sources
from epireel.converters.formats.video_part import forgetting
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.discovery import Claim, Found
from epireel.converters.pipeline.fingerprint import on_disk
from epireel.converters.pipeline.side_files import keepsakes
from epireel.converters.pipeline.sources import of_source
from epireel.converters.writing.spec import Options
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import layout
from epireel.schema.errors import EpireelError, SourceError, StoreError
from epireel.schema.record import FileSum, Record, to_fields
from epireel.schema.snapshot import take_snapshot
from epireel.verify.files import Accounts, Leftovers, identity
from epireel.verify.pictures import TOLERANCE, compare_stream
from epireel.verify.values import compare_values, shifted
from epireel.verify.verdict import Comparison, Verdict

# MERGED from pairing.py: Which stored episodes were made from which recording.


def original_of(claim: Claim, record: Record) -> Original:
    options = record.decisions.get("from_store", {}).get("options", record.options)
    return Original(claim.origin, claim.prepare(options), to_fields(record), of_source(claim.source, options))


def converted_files(record: Record) -> dict[str, FileSum]:
    """The originals as they were at the first conversion."""
    if "from_store" in record.decisions:
        return msgspec.convert(record.decisions["from_store"]["files"], dict[str, FileSum])
    return record.fingerprint.files


def pairs(store: Store, claims: list[Claim], removed: Collection[str]) -> Iterator[tuple[Claim, list[int]]]:
    """Each recording with the numbers of its episodes. An id may have any prefix, so several may fit."""
    numbers, lengthened = defaultdict(list), defaultdict(list)
    for number, row in enumerate(store.catalog.select(["id", "source"]).to_pylist()):
        for match in re.finditer(re.escape(f"{row['source']}/"), row["id"]):
            numbers[row["id"][match.start() :]].append(number)
            # Beside a namesake, an id has the folders that its recording then lay in.
            parts = row["id"][match.end() :].split("/")
            for start in range(1, len(parts)):
                lengthened["/".join([row["source"], *parts[start:]])].append(number)
    namesakes = Counter(claim.id for claim in claims)
    for claim in claims:
        named = [number for each in claim.possible_parents() for number in numbers.get(claim.id_with(each), [])]
        fitting, is_gone = list(dict.fromkeys([*named, *lengthened[claim.id]])), was_removed(claim, removed)
        if fitting and (len(fitting) > 1 or namesakes[claim.id] > 1 or is_gone or not named):
            shares = {number: _unchanged_share(store, number, claim) for number in fitting}
            if (best := max(shares.values())) < 1:
                is_taken = is_gone or namesakes[claim.id] > len(fitting)
                fitting = [] if is_taken else named
                best = max((shares[number] for number in fitting), default=0)
            fitting = [number for number in fitting if shares[number] == best]
        yield claim, fitting


def was_removed(claim: Claim, removed: Collection[str]) -> bool:
    """`removed` are the keys of records."""
    return any(layout.record_key(claim.id_with(each)) in removed for each in claim.possible_parents())


def holds_path(record: Record, path: str) -> bool:
    """Whether the episode has these folders' names, and that of its recording, in this order."""
    name = PurePosixPath(path)
    known = [record.source_path, record.id, record.id + name.suffix, f"{record.source_folder}/{name.name}"]
    return any(f"/{each}".endswith(f"/{path}") for each in known if each)


def _unchanged_share(store: Store, number: int, claim: Claim) -> float:
    try:
        record = store.episode(number).record
        then = converted_files(record)
        with on_disk(original_of(claim, record).recording) as (_, sums):
            return sum(now == then.get(name) for name, now in sums.items()) / len({*then, *sums})
    except (EpireelError, OSError):
        return 0.0


# MERGED from originals.py: `--against`: every recording under SRC against its episode, and what is left over.


_ADVICE = "If the original is the right one, convert it again with --overwrite."
_INDEX_ADVICE = "If the file is the right one, convert it again with --overwrite --repair."
_MEND = "The recording has not changed. `epireel convert SRC --out STORE --repair` mends the episode."
_KEEP = (
    "The store lacks side files or wrappers as they are now. `epireel convert SRC --out STORE --repair` adds them to "
    "unchanged episodes, and leaves their pictures alone."
)
_KEEP_CHANGED = (
    "The store lacks side files or wrappers of recordings that have changed. "
    "`epireel convert SRC --out STORE --overwrite` takes those as they are now."
)
_KEEP_FIRST = (
    "The store lacks side files or wrappers of episodes that came from another store. Add them to that one with "
    "`epireel convert SRC --out STORE --repair`, and convert it into this one again with --repair."
)
_PATH = (
    "The store lacks the names of folders or files under SRC. `epireel convert SRC --out STORE --repair` adds each "
    "recording's path to unchanged episodes, and leaves their pictures alone."
)
_PATH_FIRST = (
    "The store lacks the paths under SRC of episodes that came from another store. Add them to that one with "
    "`epireel convert SRC --out STORE --repair`, and convert it into this one again with --repair."
)
_MEND_FIRST = (
    "It came from another store. Mend that one with `epireel convert SRC --out STORE --repair`, and convert it into "
    "this one again with --repair --overwrite."
)


def _is_unchanged(original: Original, record: Record, sums: dict[str, FileSum]) -> bool:
    if "from_store" in record.decisions:
        return all(sums.get(name) == then for name, then in converted_files(record).items())
    options = Options.from_recorded(record.options)
    return fingerprint.view_that_made(record.fingerprint.content, original.recording, options, sums) is not None


def _item_of(claim: Claim, item: str) -> str:
    """A recording that is one file is named once."""
    return f"{claim.origin}: {item.removeprefix(f'{claim.origin.name}: ')}"


class Originals:
    def __init__(self, store: Store, damaged: set[int], is_whole: bool, verdict: Verdict) -> None:
        self._store, self._damaged, self._is_whole, self._verdict = store, damaged, is_whole, verdict
        self._result = verdict.comparison = Comparison()
        self._by_source: dict[str, list[Original]] = defaultdict(list)
        self._sources = {name: source() for name, source in installed_sources().items()}
        self._known_files: dict[str, SourcePath] = {}
        self._accounts = Accounts()
        self._removed = take_snapshot(store.storage).removed

    def compare(self, sources: tuple[str, ...], found: Found, progress: Progress) -> None:
        verdict, unpaired = self._verdict, set(range(len(self._store)))
        verdict.problems += [" ".join(failure.split("\n")) for failure in found.failures.values()]
        with progress.counting("Comparing", len(found.claims), "recording"), forgetting():
            for claim, numbers in pairs(self._store, found.claims, self._removed):
                for number in numbers:
                    self._compare(claim, number)
                if numbers:
                    self._compare_path(claim, numbers)
                else:
                    self._pass_over(claim)
                unpaired -= set(numbers)
                progress.advance(f"compared {claim.id}" if numbers else None)
        self._list_the_rest(sources)
        if unpaired:
            example = self._store.catalog["id"][min(unpaired)].as_py()
            verdict.notices.append(f"SRC has no original for {counted(len(unpaired), 'episode')}, such as {example}.")
        verdict.notices += sorted(self._accounts.advice)
        if self._result.lossy:
            verdict.notices.append(TOLERANCE)
        for source, count in self._result.unvouched.items():
            verdict.notices.append(
                f"verify cannot vouch for {counted(count, 'episode')} of {source}: that source has no plain reading. "
                "Their files were only compared with those that were converted."
            )
        if not self._result.episodes and not self._result.unvouched:
            verdict.problems.append("Nothing was compared. Give --against the folder that was converted.")

    def _know(self, recording: Recording) -> None:
        self._known_files |= {str(each.file): each.file for each in keepsakes(recording)}

    def _pass_over(self, claim: Claim) -> None:
        if was_removed(claim, self._removed):
            # Its files stay unknown, and are listed: not all of them lie at its origin.
            self._result.unheld.append(f"{claim.origin}, whose episode was removed from the store")
            return
        with suppress(EpireelError):  # its files then show as unknown ones
            self._know(claim.prepare({}))
        if self._is_whole:
            self._verdict.problems.append(
                f"The store lacks {claim.origin}. Add it with `epireel convert`; its id would be {claim.id}."
            )
        else:
            self._result.passed_over += 1

    def _compare_path(self, claim: Claim, numbers: list[int]) -> None:
        """An outcome or an operator is often told by a folder's name alone."""
        with suppress(StoreError):  # it is among the problems
            records, path = [self._store.episode(number).record for number in numbers], claim.source_path or ""
            top, _, below = path.partition("/")
            if any(holds_path(record, path) for record in records):
                return
            if not below or any(holds_path(record, below) for record in records):
                self._result.unheld_tops.add(top)
            else:
                self._result.unheld_paths.append(path)
                self._accounts.advice.add(_PATH_FIRST if "from_store" in records[0].decisions else _PATH)

    def _compare(self, claim: Claim, number: int) -> None:
        data, problems = self._store.episode(number), self._verdict.problems
        try:
            original = original_of(claim, data.record)
            self._know(original.recording)
            self._by_source[claim.source].append(original)
            if number in self._damaged:
                return
            with on_disk(original.recording) as (paths, sums):
                then = converted_files(data.record)
                changed = [name for name, now in sums.items() if now != then.get(name)]
                is_unchanged = _is_unchanged(original, data.record, sums)
                if changed:  # the converter's limits and refusals guard the plain reading, which has none
                    original.recording.describe(paths)
                plain = self._sources[claim.source].read_plainly(original, paths)
                differences = [] if plain is None else self._differences(data, plain, claim)
                is_copy = "from_store" in data.record.decisions
                if plain is not None:
                    advice = _KEEP_CHANGED if not is_unchanged else _KEEP_FIRST if is_copy else _KEEP
                    unheld = self._accounts.of_episode(data, original.recording, paths, plain, advice)
                    self._result.unheld += [_item_of(claim, item) for item in unheld]
        except StoreError as error:
            problems += [] if number in self._damaged else [str(error)]
        except Exception as error:  # a plain reader has no guards, and one recording must not stop the rest
            cause = str(error) if isinstance(error, SourceError) else f"{type(error).__name__}: {error}"
            problems.append(
                f"{data.id}: {claim.origin} cannot be compared: {cause.rstrip('.')}. Try a sound copy of it."
            )
        else:
            names = ", ".join(
                original.recording.files[name].name if name in original.recording.files else name for name in changed
            )
            if plain is None:
                self._result.unvouched[claim.source] += 1
                differences = [f"the bytes of {names}"] if changed else []
            else:
                self._result.episodes += 1
                self._result.rows += data.frames
                self._result.lossy += data.record.lossy
            if differences:
                advice = _ADVICE if not is_unchanged else _MEND_FIRST if is_copy else _MEND
                problems.append(f"{data.id} differs from {claim.origin}: {'; '.join(differences)}. {advice}")
            elif changed:
                self._verdict.notices.append(
                    f"{data.id}: the bytes of {names} are not those that were converted, but all values match."
                )
            elif not is_unchanged:
                self._verdict.notices.append(
                    f"{data.id} was converted with another index or calibration than SRC has now. {_INDEX_ADVICE}"
                )

    def _differences(self, data: Episode, plain: PlainEpisode, claim: Claim) -> list[str]:
        if (rows := len(plain.common["timestamp_ns"])) != data.frames:
            return [f"{rows} rows in the original, {data.frames} in the store"]
        unheld, served = list(plain.unheld), shifted(plain, data.record)
        differences = compare_values(data, plain, served)
        for name, stream in served.streams.items():
            if name in data.record.streams:  # otherwise its column of source frames has been reported
                result = compare_stream(data, name, stream)
                differences += result.differences
                unheld += result.unheld
        self._result.unheld += [f"{claim.origin}: {item}" for item in dict.fromkeys(unheld)]
        return differences

    def _list_the_rest(self, sources: tuple[str, ...]) -> None:
        shared = [file for name, each in self._by_source.items() for file in self._sources[name].shared_files(each)]
        # What a link leads to is held as well as the link is, as in a Hugging Face cache.
        known = {name for file in self._known_files.values() for name in (identity(file), str(file.resolved()))}
        expected = {identity(file.path) for file in shared}
        walks = {source: Leftovers(source, known, expected, self._store.storage) for source in sources}
        for file in shared:
            if file.differing:
                self._verdict.problems.append(
                    f"{file.path} differs from the store in {', '.join(file.differing)}. {_INDEX_ADVICE}"
                )
        present = {name for walk in walks.values() for name in walk.files}
        unknown = (item for walk in walks.values() for item in walk.unknown)
        self._result.unheld = list(
            dict.fromkeys([*self._result.unheld, *self._accounts.of_shared(shared, present), *unknown])
        )
        self._result.stores_inside = [source for source, walk in walks.items() if walk.has_store]
