"""Gives each episode of a run its archives: its own, those that it shares, and what it had before."""

from collections.abc import Callable, Hashable
from functools import partial

from ...schema import side_files
from ...schema.storage import Storage
from ..writing.archives import Archives
from ..writing.transaction import Transaction
from .discovery import Stored
from .job import Job
from .keeping import Keepsake, Packed, is_shared, keepsakes, packed

Kept = dict[str, list[str]]
"""A record's `side_files`."""


class Keeper:
    def __init__(self, writing: Transaction, note: Callable[[str, str], None]) -> None:
        self._archives, self._note = Archives(writing), note
        self._shared: dict[Hashable, str | None] = {}

    def keep(self, job: Job, own: Packed, stored: Stored | None, before: Kept) -> Kept:
        """What SRC no longer has stays from `before`, since the store's may be the only copy."""
        kept = {self._archives.put_own(job.id, own.data, before): own.names} if own.names else {}
        left_out = [*own.left_out, *list(job.recording.side_files)[side_files.MOST_FILES :][:1]]
        for each in keepsakes(job.recording):
            if is_shared(each, job.recording, job.own_parts):
                if path := self._once((each.name, str(each.file)), partial(self._put, each)):
                    kept[path] = [each.name]
                elif each.is_whole:
                    left_out.append(each.name)
        if stored:
            kept |= {self._copy(job.id, stored.storage, path, before): names for path, names in stored.kept.items()}
        if left_out:
            self._note(
                job.id,
                f"not kept byte for byte: {', '.join(left_out)}. A side file must be readable and at most "
                f"{side_files.MOST_BYTES >> 20} MiB, and an episode keeps {side_files.MOST_FILES}.",
            )
        present = {name for names in kept.values() for name in names}
        for path, names in before.items():
            if (gone := [name for name in names if name not in present]) and self._archives.is_sound(path):
                kept[path] = [*kept.get(path, []), *gone]
            elif gone:
                self._note(job.id, f"its side files {', '.join(gone)} were damaged, and SRC lacks them. They are lost.")
        return kept

    def _once(self, key: Hashable, put: Callable[[], str | None]) -> str | None:
        if key not in self._shared:
            self._shared[key] = put()
        return self._shared[key]

    def _put(self, keepsake: Keepsake) -> str | None:
        archive = packed([keepsake])
        return self._archives.put_shared(archive.data) if archive.names else None

    def _copy(self, episode_id: str, storage: Storage, path: str, before: Kept) -> str:
        read = partial(side_files.read_archive, storage, path)
        if (archive := side_files.archive_at(path)) and archive.owner:
            return self._archives.put_own(episode_id, read(), before)
        return str(self._once(storage.where(path), lambda: self._archives.put_shared(read())))
