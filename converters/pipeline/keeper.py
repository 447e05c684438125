"""Gives each episode of a run its archives: its own, those that it shares, and what it had before."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial

from msgspec.structs import replace

from epireel.converters.pipeline.discovery import Stored
from epireel.converters.pipeline.job import Job
from epireel.converters.pipeline.side_files import Keepsake, Packed, is_shared, keepsakes, packed
from epireel.converters.writing.side_files import Archives, Gone, readable_records, removed_from, trimmed
from epireel.converters.writing.transaction import Transaction
from epireel.schema import files
from epireel.schema.record import Record

Kept = dict[str, list[str]]
"""A record's `side_files`."""


class Keeper:
    def __init__(self, writing: Transaction, note: Callable[[str, str], None]) -> None:
        self._writing, self._archives, self._note = writing, Archives(writing), note
        self._shared: dict[Hashable, str | None] = {}
        self._is_clean: dict[str, bool] = {}
        self._waiting: dict[str, Kept] = {}

    def keep(self, job: Job, own: Packed, stored: Stored | None, before: Kept, new: Record | None) -> Kept:
        """`new` is the record to be, unless the stored one stays.

        What may tell of a removed episode waits for `close`, when it is known what the others need of it.
        """
        wanted, record = self._wanted(job, own, stored, before), new or job.to_recheck
        clean = self._clean_part(replace(record, side_files=wanted)) if record else wanted
        whole, lost = self._completed(wanted, before)
        if lost:
            self._note(job.id, f"its side files {', '.join(lost)} were damaged, and SRC lacks them. They are lost.")
        if clean != wanted:
            self._waiting[job.id] = whole
        self._archives.write(clean)
        return self._completed(clean, before)[0]

    def close(self) -> None:
        """Give the episodes that wait their files, without the entries of removed ones."""
        writing = self._writing
        waiting = [name for name in self._waiting if writing.holds(name)]
        if not waiting:
            return
        sources = {writing.stored(name, "source") for name in waiting}
        ids = dict.fromkeys([*writing.before.catalog["id"].to_pylist(), *waiting])
        paths = (writing.stored(name, "record") for name in ids if writing.stored(name, "source") in sources)
        staying = [
            replace(record, side_files=self._waiting.get(record.id, record.side_files))
            for record in readable_records(writing.storage, paths)
        ]
        gone = [each for each in self._removed if not writing.holds(each.id)]
        self._archives.commit(staying, trimmed(writing.storage, staying, gone, self._archives.unwritten))

    @cached_property
    def _removed(self) -> list[Gone]:
        return removed_from(self._writing.storage, self._writing.before.removed.values())

    def _clean_part(self, record: Record) -> Kept:
        """The archives that would stay as they are, even if no other episode needed anything of them."""
        wanted, shared = record.side_files, set(filter(files.is_shared, record.side_files))
        if not shared or not self._removed:
            return wanted
        known = shared if shared <= self._is_clean.keys() else set()
        record = replace(record, side_files={path: names for path, names in wanted.items() if path not in known})
        changed = trimmed(self._writing.storage, [record], self._removed, self._archives.unwritten)
        self._is_clean = {path: path not in changed for path in shared - known} | self._is_clean
        return {path: names for path, names in wanted.items() if self._is_clean.get(path, path not in changed)}

    def _wanted(self, job: Job, own: Packed, stored: Stored | None, before: Kept) -> Kept:
        kept = {self._archives.put_own(job.id, own.data, before): own.names} if own.names else {}
        left_out = [*own.left_out, *list(job.recording.side_files)[files.MOST_FILES :][:1]]
        for each in keepsakes(job.recording):
            if is_shared(each, job.recording, job.own_parts):
                if path := self._once((each.name, str(each.file)), partial(self._put, each)):
                    kept[path] = [each.name]
                elif each.is_whole:
                    left_out.append(each.name)
        if stored:
            kept |= {self._copy(job.id, stored, path, before): names for path, names in stored.kept.items()}
        if left_out:
            self._note(
                job.id,
                f"not kept byte for byte: {', '.join(left_out)}. A side file must be readable and at most "
                f"{files.MOST_BYTES >> 20} MiB, and an episode keeps {files.MOST_FILES}.",
            )
        return kept

    def _completed(self, kept: Kept, before: Kept) -> tuple[Kept, list[str]]:
        """What SRC no longer has stays from `before`, since the store's may be the only copy. Also gives the lost."""
        kept, lost = dict(kept), []
        present = {name for names in kept.values() for name in names}
        for path, names in before.items():
            if (gone := [name for name in names if name not in present]) and self._archives.is_sound(path):
                kept[path] = [*kept.get(path, []), *gone]
            else:
                lost += gone
        return kept, lost

    def _once(self, key: Hashable, put: Callable[[], str | None]) -> str | None:
        if key not in self._shared:
            self._shared[key] = put()
        return self._shared[key]

    def _put(self, keepsake: Keepsake) -> str | None:
        archive = packed([keepsake])
        return self._archives.put_shared(archive.data) if archive.names else None

    def _copy(self, episode_id: str, stored: Stored, path: str, before: Kept) -> str:
        def read() -> bytes:
            return stored.trimmed().get(path) or files.read_archive(stored.storage, path)

        if not files.is_shared(path):
            return self._archives.put_own(episode_id, read(), before)
        return str(self._once((stored.trimmed, path), lambda: self._archives.put_shared(read())))
