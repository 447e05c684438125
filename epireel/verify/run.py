"""One verification, from the cheap checks to the expensive ones, and its report.

Every episode is checked, whatever is wrong with another. A *problem* makes the exit status 1. A *note* is about
something that readers do not depend on, such as a lost catalog. Status 0 does not mean that the originals may be
deleted: only the last line of the report says that.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa

from epireel.common.progress import Progress
from epireel.common.text import as_lines, counted
from epireel.converters.pipeline.discovery import discover
from epireel.converters.recording.commit import uncommitted
from epireel.converters.writing import retention
from epireel.converters.writing.side_files import readable_records, removed_episodes, trimmed
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import catalog, files, findings, history, layout, past
from epireel.schema.errors import DamageError, MissingFileError, StoreError
from epireel.schema.files import file_problems
from epireel.schema.snapshot import Snapshot, read_record, take_snapshot
from epireel.schema.storage import Storage

if TYPE_CHECKING:
    from epireel.verify.originals import Comparison

_REPAIR = "`epireel convert SRC --out STORE --repair`"
_RESTORE = f"Restore it from a copy, or run {_REPAIR}."
_REWRITE_CATALOG = f"Delete the catalog, and run {_REPAIR} to write it again."


@dataclass
class Report:
    store: str
    episodes: int
    files: int = 0
    decoded: int | None = None
    """The number of frames, with `--deep`."""
    comparison: "Comparison | None" = None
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
        if compared and compared.not_kept:
            lines += ["The store does not hold:", *(f"  {item}" for item in compared.not_kept)]
        lines += [f"Problem: {problem}" for problem in self.problems]
        lines.append(f"{counted(len(self.problems), 'problem')}." if self.problems else "No problems.")
        if compared:
            lines.append(compared.conclusion(has_problems=bool(self.problems)))
        return as_lines(lines)


def verify(store: Store, deep: bool, against: tuple[str, ...], is_whole: bool, progress: Progress) -> Report:
    """`is_whole` is false for a selection, which need not have every recording under `against`."""
    storage = store.storage
    discovery = discover(against, storage)  # first, so that a mistyped SRC fails at once
    report = Report(storage.name, len(store), decoded=0 if deep else None, notices=list(discovery.revisions))
    damaged, archives = set[int](), set[str]()
    _check_store(storage, is_whole, report)
    with progress.counting("Checking", len(store), "episode"):
        for number in range(len(store)):
            episode = store.episode(number)
            if not _check_episode(episode, report) or (deep and not _check_frames(episode, report)):
                damaged.add(number)
            _check_side_files(episode, archives, report)
            progress.advance(f"decoded {episode.id}" if deep else None)
    if is_whole:
        with suppress(StoreError):  # `_check_store` has noted a store that cannot be listed
            _note_unused_archives(storage, archives, report)
        with suppress(StoreError):
            _note_unfinished_removals(storage, report)
    if against:
        from epireel.verify.originals import Originals

        report.comparison = Originals(store, damaged, is_whole).compare(against, discovery, progress)
        report.problems += report.comparison.problems
        report.notices += report.comparison.notices
    return report


def _check_store(storage: Storage, is_whole: bool, report: Report) -> None:
    """What belongs to no episode of the catalog: the marker, the catalog itself, and other files."""
    try:
        snapshot = take_snapshot(storage, check_records=True)
        kept = retention.replaced_records(storage, snapshot)
        unused = retention.unused_data(storage, snapshot, kept, retention.unreferenced(storage, snapshot))
    except StoreError as error:
        report.notices.append(f"verify could not look for records and files that the catalog lacks. {error}")
        return
    for fault in snapshot.unreadable.values():
        advice = f". {_RESTORE}" if isinstance(fault, DamageError) else ""
        (report.problems if is_whole else report.notices).append(f"An episode cannot be read: {fault}{advice}")
    _check_catalog(storage, snapshot, report)
    report.notices += uncommitted(storage)
    if is_whole:
        _check_tags(storage, snapshot, report)
        _check_findings(storage, snapshot, report)
        for path in layout.newest_records(retention.orphans(snapshot, kept)).values():
            report.problems.append(
                f"An episode's record is lost. {storage.where(layout.in_history(path))} is an earlier one. Restore the "
                "record from a copy, or convert the episode again."
            )
    if unused:
        report.notices.append(
            f"No episode uses {_first_few(sorted(unused), 3)}. Such files are from a conversion that is running or was "
            "stopped, or from an episode whose record is lost."
        )


def _check_tags(storage: Storage, snapshot: Snapshot, report: Report) -> None:
    """Only that they open. `--at` checks the files of one."""
    for name in history.tag_names(storage):
        try:
            then = past.snapshot_of(storage, snapshot, *past.state_at(storage, snapshot, name))
            for error in then.unreadable.values():
                raise error
            findings.read_findings(storage, findings.number_at(storage, then.version))
        except StoreError as error:
            report.problems.append(f"The tag {name} is not whole: {error}")


def _check_findings(storage: Storage, snapshot: Snapshot, report: Report) -> None:
    try:
        findings.read_findings(storage, findings.newest_number(storage, snapshot.marker))
    except StoreError as error:
        report.problems.append(f"The findings cannot be read: {error}. Run `epireel check` again.")


def _check_catalog(storage: Storage, snapshot: Snapshot, report: Report) -> None:
    if snapshot.marker and (call := snapshot.marker.call):
        report.notices.append(f"A `{call.kind}` is running, or was stopped. If so, the next call that writes ends it.")
        return
    advice = f"Readers use the records instead. {_REPAIR} writes it again."
    if snapshot.marker is None:
        report.notices.append(f"{storage.where(layout.MARKER)} is lost or damaged. {advice}")
        return
    where = storage.where(layout.CATALOG)
    try:
        is_trusted = layout.checksum(storage.get(layout.CATALOG)) == snapshot.marker.catalog
    except MissingFileError:
        is_trusted = False
    if not is_trusted:
        report.notices.append(f"{where} is lost, damaged or out of date. {advice}")
        return
    seen = take_snapshot(storage).catalog["record"].to_pylist()
    if unseen := sorted(set(snapshot.catalog["record"].to_pylist()) - set(seen)):
        report.problems.append(
            f"{where} is out of date, but looks current. So readers miss {counted(len(unseen), 'newer record')}, "
            f"such as {unseen[0]}. {_REWRITE_CATALOG}"
        )


def _check_episode(episode: Episode, report: Report) -> bool:
    """Whether its record, its files and its row of the catalog are intact."""
    storage, path = episode.storage, episode.row["record"]
    try:
        record = episode.record
    except StoreError as error:
        report.problems.append(str(error))
        return False
    problems = [f"{episode.id}: {damage}. {_RESTORE}" for damage in file_problems(storage, record)]
    (expected,) = pa.Table.from_pylist([catalog.row_of(record, path)], catalog.SCHEMA).to_pylist()
    if episode.row["dismissed_checks"] is None:  # an old catalog does not say
        del expected["dismissed_checks"]
    if (wrong := [name for name, value in expected.items() if episode.row[name] != value]) and _exists(storage, path):
        where = storage.where(layout.CATALOG)
        problems.append(f"{episode.id}: {where} disagrees with {path} on {', '.join(wrong)}. {_REWRITE_CATALOG}")
    report.files += len(record.files)
    report.problems += problems
    return not problems


def _exists(storage: Storage, record_path: str) -> bool:
    """False once a relabel has replaced the record that the catalog row was made from."""
    try:
        read_record(storage, record_path)
    except MissingFileError:
        return False
    return True


def _check_frames(episode: Episode, report: Report) -> bool:
    """Whether all of its frames decode."""
    from epireel.verify.pictures import decode_all

    before = len(report.problems)
    for stream in episode.record.streams:
        try:
            count, problems = decode_all(episode, stream)
        except StoreError as error:
            count, problems = 0, [str(episode.explained(error))]
        report.decoded = (report.decoded or 0) + count
        report.problems += problems
    return len(report.problems) == before


def _check_side_files(episode: Episode, checked: set[str], report: Report) -> None:
    """Episodes share archives, so it skips those in `checked`, and adds the others."""
    with suppress(StoreError):  # an unreadable record has been reported
        for path in sorted(episode.record.side_files.keys() - checked):
            checked.add(path)
            report.files += 1
            try:
                files.read_archive(episode.storage, path)
            except StoreError as error:
                names = ", ".join(episode.record.side_files[path])
                report.problems.append(f"{episode.id}: {error}. It holds {names}. {_RESTORE}")


def _note_unused_archives(storage: Storage, used: set[str], report: Report) -> None:
    now = take_snapshot(storage, check_records=True)
    kept = retention.replaced_records(storage, now)
    if unused := retention.unused_archives(storage, now, kept, lambda path, _: path not in used):
        report.notices.append(
            f"No episode uses {_first_few(unused, 1)}. Such side files are from a conversion that is running or was "
            "stopped, or from an episode that was replaced or whose record is lost."
        )


def _note_unfinished_removals(storage: Storage, report: Report) -> None:
    snapshot = take_snapshot(storage)
    gone = removed_episodes(storage, snapshot.removed.values())
    if gone and trimmed(storage, readable_records(storage, snapshot.catalog["record"].to_pylist()), gone):
        report.notices.append(
            "Side files still have entries of removed episodes. `epireel remove STORE --finish` deletes those entries."
        )


def _first_few(names: list[str], count: int) -> str:
    return ", ".join(names[:count]) + (f" and {len(names) - count} more" if len(names) > count else "")
