"""A stream's pictures: whether they all decode, and whether they match the reference decode.

Conversion copies packets without decoding them, so a video that was corrupt in the recording is corrupt in the store,
under a correct checksum. `decode_all` finds that, unless the damage breaks neither a checksum nor the codec's syntax.

Pictures are compared bit for bit, including the frames that are kept although no row shows them. A lossy or resized
stream is compared within a tolerance. That catches a wrong frame where the scene moves, but not where it is still.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import cv2
import numpy as np

from epireel.common.text import counted
from epireel.readers.cursor import PIECE_BYTES
from epireel.readers.episode import Episode
from epireel.readers.stream import each_frame
from epireel.schema.errors import DamageError
from epireel.schema.spans import Array, runs
from epireel.schema.video import bitstream
from epireel.schema.video.chunk import HIDDEN, PacketFeed
from epireel.schema.video.decoder import Decoder
from epireel.schema.video.pixels import PixelConverter

_BLOCK = 4
_MOST_LEVELS = 12.0
_CLEARLY_NEARER_LEVELS = 2.0
TOLERANCE = (
    f"Lossy pictures were compared as means of {_BLOCK}x{_BLOCK} blocks: within {_MOST_LEVELS:g} of 255 levels (RMS) "
    "of their source frame, and not clearly nearer to the frame before or after it."
)
_LACKS_SETS = "was stored without the parameter sets that its frames need to be read out of order"


@dataclass(frozen=True)
class Compared:
    differences: list[str]
    not_kept: list[str]


def decode_all(episode: Episode, stream: str) -> tuple[int, list[str]]:
    """How many frames decode, and a problem for each chunk in which some do not."""
    stored, decoded, problems = episode.record.streams[stream], 0, []
    if _lacks_parameter_sets(episode, stream):
        return 0, [f"{episode.id}: {stream} {_LACKS_SETS}. `epireel convert SRC --out STORE --repair` fixes it."]
    for chunk in range(len(stored.chunks)):
        index, feed = episode.chunk_index(stream, chunk), _feed(episode, stream, chunk)
        decoder, failed, causes = Decoder(index.coding), np.zeros(len(index.sizes), bool), []
        for packet in np.argsort(index.frames, kind="stable").tolist():
            if index.frames[packet] == HIDDEN:
                continue
            try:
                decoder.picture(index, packet, feed)
                decoded += 1
            except DamageError as error:
                causes.append(str(error))
                failed[packet] = True
        if causes:
            rows = np.zeros(episode.frames, bool)
            rows[chunk * stored.chunk_rows + np.flatnonzero(failed[index.rows])] = True
            where = episode.storage.where(episode.record.chunk_path(stream, chunk))
            effect = f"This damages {_rows_text(rows)}" if rows.any() else "No row shows it"
            problems.append(
                f"{episode.id}: {where}: {causes[0]}. {effect}. The file has not changed since it was written, so "
                f"the damage is in {stored.source_file}. Convert an intact copy with --overwrite, or exclude the rows "
                "from training with `epireel label --bad`."
            )
    return decoded, problems


def compare_stream(
    shown: Sequence[tuple[Episode, Sequence[int]]], name: str, frames: Iterator[Array | None]
) -> Compared:
    """`shown` has one episode, or the cuts of one in their order, each with the frame that each row should show."""
    source, kept, differences = _SourceFrames(frames), set[int](), []
    for episode, rows in shown:
        if _lacks_parameter_sets(episode, name):
            return Compared([f"{name} {_LACKS_SETS}"], [])
        title = f"in {episode.id}, " if len(shown) > 1 else ""
        differences += [title + each for each in _wrong_pixels(episode, name, rows, source, kept)]
    source.finish()
    stored = shown[0][0].record.streams[name]
    if len(source.exists) != stored.source_frames:
        differences.append(f"{stored.source_file} has {len(source.exists)} frames, but had {stored.source_frames}")
    dropped = np.array([exists and frame not in kept for frame, exists in enumerate(source.exists)], bool)
    item = f"{stored.source_file}: {counted(int(dropped.sum()), 'frame')} that no row shows ({ranges(dropped)})"
    return Compared(differences, [item] if dropped.any() else [])


def _wrong_pixels(
    episode: Episode, name: str, rows: Sequence[int], source: "_SourceFrames", kept: set[int]
) -> Iterator[str]:
    """Adds the frames that the episode has to `kept`."""
    # Rows come through the reader that training uses. A row of -1 is a frame that no row shows.
    shown = ((rows[row], row, pixels) for row, pixels in enumerate(each_frame(episode, name, range(episode.frames))))
    others = ((frame, -1, pixels) for frame, pixels in _unshown_frames(episode, name, set(rows)))
    wrong_rows, wrong_others = np.zeros(episode.frames, bool), []
    for frame, row, pixels in heapq.merge(shown, others, key=lambda item: item[0]):
        original, neighbours = source.around(frame)
        kept.add(frame)
        if original is None:
            fits = False
        elif not episode.record.streams[name].lossy:
            fits = np.array_equal(pixels, original)
        elif pixels.ndim == 2:
            fits = _is_resized_depth(pixels, original, "from_store" in episode.record.decisions)
        else:
            fits = _is_close(pixels, original, neighbours)
        if not fits and row >= 0:
            wrong_rows[row] = True
        elif not fits:
            wrong_others.append(frame)
    if wrong_rows.any():
        yield f"the pixels of {name} in {_rows_text(wrong_rows)}"
    if wrong_others:
        frames = counted(len(wrong_others), "frame")
        yield f"the pixels of {name} in {frames} that no row shows, from frame {wrong_others[0]}"


class _SourceFrames:
    """One pass over the reference decode, which keeps the frames around the last one asked for."""

    def __init__(self, frames: Iterator[Array | None]) -> None:
        self._frames = frames
        self._recent: dict[int, Array | None] = {}
        self.exists: list[bool] = []

    def around(self, number: int) -> tuple[Array | None, list[Array]]:
        while len(self.exists) <= number + 1 and self._advance():
            pass
        neighbours = [self._recent.get(number - 1), self._recent.get(number + 1)]
        return self._recent.get(number), [frame for frame in neighbours if frame is not None]

    def finish(self) -> None:
        while self._advance():
            pass

    def _advance(self) -> bool:
        for frame in self._frames:
            self._recent[len(self.exists)] = frame
            self._recent.pop(len(self.exists) - 3, None)
            self.exists.append(frame is not None)
            return True
        return False


def _unshown_frames(episode: Episode, stream: str, shown: set[int]) -> Iterator[tuple[int, Array]]:
    """The source frames that were kept although no row shows them, in their order, with their pixels."""
    places: dict[int, tuple[int, int]] = {}
    for chunk in range(len(episode.record.streams[stream].chunks)):
        for packet, frame in enumerate(episode.chunk_index(stream, chunk).frames.tolist()):
            if frame != HIDDEN and frame not in shown:
                places.setdefault(frame, (chunk, packet))
    converter = PixelConverter()
    for chunk, frames in groupby(sorted(places), key=lambda frame: places[frame][0]):
        index, feed = episode.chunk_index(stream, chunk), _feed(episode, stream, chunk)
        decoder = Decoder(index.coding)
        for frame in frames:
            pixels = np.empty(index.coding.shape, index.coding.dtype)
            with episode.explaining_errors(episode.record.chunk_path(stream, chunk)):
                converter.convert(decoder.picture(index, places[frame][1], feed), index.coding, pixels)
            yield frame, pixels


def _is_close(pixels: Array, original: Array, neighbours: list[Array]) -> bool:
    size = [max(1, min(ours, theirs) // _BLOCK) for ours, theirs in zip(pixels.shape, original.shape, strict=True)]

    def coarse(picture: Array) -> Array:
        shrunk = cv2.resize(np.ascontiguousarray(picture), (size[1], size[0]), interpolation=cv2.INTER_AREA)
        return np.asarray(shrunk, np.float32)

    blocks = coarse(pixels)
    own, *others = (float(np.sqrt(np.mean((coarse(frame) - blocks) ** 2))) for frame in (original, *neighbours))
    return own <= _MOST_LEVELS and not any(own > max(2 * other, other + _CLEARLY_NEARER_LEVELS) for other in others)


def _is_resized_depth(pixels: Array, original: Array, may_be_resized_twice: bool) -> bool:
    """Depth is never blended: each pixel is the source's at its centre."""
    centres = [
        [(2 * place + 1) * theirs // (2 * ours) for place in range(ours)]
        for ours, theirs in zip(pixels.shape, original.shape, strict=True)
    ]
    if np.array_equal(pixels, original[np.ix_(*centres)]):
        return True
    return may_be_resized_twice and bool(np.isin(pixels, original).all())


def _lacks_parameter_sets(episode: Episode, stream: str) -> bool:
    """Whether they change, though the index does not say so. Its frames then depend on what was read before."""
    stored, coding = episode.record.streams[stream], episode.chunk_index(stream, 0).coding
    if coding.codec not in bitstream.CODECS or coding.parameters_vary:
        return False
    sets = bitstream.ParameterSets(coding.codec, coding.extradata)
    for chunk in range(len(stored.chunks)):
        feed = _feed(episode, stream, chunk)
        with episode.explaining_errors(episode.record.chunk_path(stream, chunk)):
            for packet, start in enumerate(episode.chunk_index(stream, chunk).starts.tolist()):
                sets.follow(feed[packet], start == packet)
    return sets.vary


def _feed(episode: Episode, stream: str, chunk: int) -> PacketFeed:
    index, fetch = (
        episode.chunk_index(stream, chunk),
        partial(episode.storage.get, episode.record.chunk_path(stream, chunk)),
    )
    return PacketFeed(index, [(0, len(index.sizes))], fetch, 16 * PIECE_BYTES)


def _rows_text(mask: Array) -> str:
    return f"{counted(int(mask.sum()), 'row')} ({ranges(mask)})"


def ranges(mask: Array, most: int = 5) -> str:
    """Its true runs, half-open as `epireel label --bad` takes them."""
    found = runs(mask).tolist()
    return ", ".join(f"{start}:{stop}" for start, stop in found[:most]) + (", ..." if len(found) > most else "")
