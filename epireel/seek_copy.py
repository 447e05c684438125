"""A seek copy: a folder with a store's slow video encoded again, as the `seek` profile does, to read in its place.

It holds only pictures. Rows, labels and versions still come from the store, so a copy cannot be out of date. Each file
stands in for one chunk, and is named after its episode and that chunk's checksum. So stores, ranks and programs can
share a folder, and only what is new is encoded.
"""

import fcntl
import os
import random
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from epireel.common.machine import usable_cores
from epireel.common.progress import Progress
from epireel.common.text import counted
from epireel.readers.cursor import SHORT_GOP, Cursor
from epireel.readers.episode import Episode, Packets
from epireel.schema import layout
from epireel.schema.errors import DamageError, StoreError, UndecodableError, UsageError
from epireel.schema.storage import Location
from epireel.schema.storage.local import LocalStorage
from epireel.schema.video.chunk import ChunkIndex, box_size, decode_index
from epireel.schema.video.encoder import encoded_coding, lossless_coding, seek_chunk

_Size = tuple[int, int] | None
_TAIL_BYTES = 64


class SeekCopy:
    def __init__(self, folder: Location, size: _Size = None) -> None:
        """With `size`, it also has the streams that are larger than that, at that size."""
        if not isinstance(folder, str | os.PathLike) or not str(folder) or "://" in str(folder):
            raise UsageError(f"A seek copy needs the path of a folder on this machine, not {folder!r}.")
        self.folder, self._size = Path(folder).expanduser().resolve(), size
        if store := next(
            (each for each in (self.folder, *self.folder.parents) if (each / layout.MARKER).exists()), None
        ):
            raise UsageError(f"A seek copy cannot be in the store {store}. Give it a folder of its own.")
        self._storage = LocalStorage(str(self.folder))

    def complete(self, streams: Iterable[tuple[Episode, Collection[str]]]) -> None:
        """Encode the chunks of these streams that the folder lacks. Programs that do so at once share the work."""
        chunks = {
            name: (episode, stream, number)
            for episode, names in streams
            for stream in names
            for number in range(len(episode.record.streams[stream].chunks))
            if (name := self._name(episode, stream, number)) and not (self.folder / name).exists()
        }
        if not chunks:
            return
        progress, pool = Progress(), ThreadPoolExecutor(usable_cores())
        progress.say(f"Encoding {counted(len(chunks), 'chunk')} of video into the seek copy {self.folder}.")
        try:
            with progress.counting("seek copy", len(chunks), "chunk"):
                # In an order of its own, so that another program seldom waits for the same chunk.
                names = random.SystemRandom().sample(list(chunks), len(chunks))
                for _ in pool.map(lambda name: self._make(self.folder / name, *chunks[name]), names):
                    progress.advance()
        except OSError as error:
            raise StoreError(f"The seek copy {self.folder} cannot be written: {error}.") from None
        finally:
            pool.shutdown(cancel_futures=True)

    def packets(self, episode: Episode, stream: str, number: int) -> Packets | None:
        """None if the store's own chunk is to be read."""
        return episode.cached(
            ("seek copy", self.folder, self._size, stream, number),
            partial(self._read, episode, stream, number),
            lambda packets: packets.chunk.nbytes if packets else 200,
        )

    def _name(self, episode: Episode, stream: str, number: int) -> str | None:
        record = episode.record
        key, size = record.keys[stream], self._smaller(episode, stream)
        is_listed_as_long = record.streams[stream].keyframes
        if key.is_16_bit or not (size or is_listed_as_long or episode.chunk_index(stream, 0).longest_gop > SHORT_GOP):
            return None
        what = f"{record.files[record.chunk_path(stream, number)].sha256} {key.kind} {size}"
        return f"{layout.record_key(episode.id)}/{layout.checksum(what.encode())[:32]}.mp4"

    def _smaller(self, episode: Episode, stream: str) -> _Size:
        height, width = episode.record.keys[stream].shape[:2]
        return self._size if self._size and self._size[0] * self._size[1] < height * width else None

    def _make(self, path: Path, episode: Episode, stream: str, number: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (unfinished := path.with_suffix(layout.UNFINISHED_SUFFIX)).open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists():
                unfinished.unlink(missing_ok=True)
                return
            file.truncate(0)
            file.write(self._encoded(episode, stream, number))
            file.flush()
            os.fsync(file)
            unfinished.replace(path)

    def _encoded(self, episode: Episode, stream: str, number: int) -> bytes:
        """Empty if a frame does not decode. The chunk is then read from the store, so that frame is still an error."""
        index, first = episode.chunk_index(stream, number), number * episode.record.streams[stream].chunk_rows
        shown, is_tactile = index.frames[index.rows], episode.key_info[stream].kind == "tactile"
        frames, places = np.unique(shown, return_index=True)
        coding = (lossless_coding if is_tactile else encoded_coding)(index.coding, self._smaller(episode, stream))
        rows = (first + places).tolist()
        try:
            with closing(Cursor(episode, stream, [rows])) as cursor:
                return seek_chunk(map(cursor.picture, rows), frames, shown, coding, episode.row["fps"], is_tactile).data
        except UndecodableError:
            return b""

    def _read(self, episode: Episode, stream: str, number: int) -> Packets | None:
        if (name := self._name(episode, stream, number)) is None:
            return None
        try:
            index = self._index(name)
        except (OSError, StoreError) as error:
            raise self._explained(episode, name, error) from None
        fetch, explained = partial(self._storage.get, name), partial(self._explained, episode, name)
        return Packets(index, fetch, explained, is_remote=False) if index else None

    def _index(self, name: str) -> ChunkIndex | None:
        if not (size := (self.folder / name).stat().st_size):
            return None
        box = box_size(self._storage.get(name, max(0, size - _TAIL_BYTES)))
        return decode_index(self._storage.get(name, max(0, size - box)))

    def _explained(self, episode: Episode, name: str, error: Exception) -> StoreError:
        cause = f"is damaged: {error}. Delete it" if isinstance(error, DamageError) else "cannot be read"
        return StoreError(
            f"{episode.id}: {self.folder / name} of the seek copy {cause}. The next start encodes what the copy lacks.",
            episode=episode.id,
        )
