"""Every frame that a stream's chunks hold, whether a row shows it or not."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby

import numpy as np

from epireel.common.text import counted
from epireel.readers.cursor import PIECE_BYTES
from epireel.readers.episode import Episode
from epireel.schema.errors import DamageError
from epireel.schema.spans import Array
from epireel.schema.video import parameters
from epireel.schema.video.decoder import Decoder
from epireel.schema.video.index import HIDDEN
from epireel.schema.video.packets import PacketFeed
from epireel.schema.video.pixels import PixelConverter
from epireel.verify.verdict import ranges_text

LACKS_SETS = "was stored without the parameter sets that its frames need to be read out of order"


def _feed(data: Episode, stream: str, chunk: int) -> PacketFeed:
    index, fetch = data.index(stream, chunk), partial(data.store.storage.get, data.record.chunk_path(stream, chunk))
    return PacketFeed(index, [(0, len(index.sizes))], fetch, 16 * PIECE_BYTES)


def lacks_parameter_sets(data: Episode, stream: str) -> bool:
    """Whether they change in a stream that 1.0.0 copied, whose frames then depend on what was read before them."""
    stored, coding = data.record.streams[stream], data.index(stream, 0).coding
    if coding.codec not in parameters.CODECS or coding.parameters_vary:
        return False
    sets = parameters.ParameterSets(coding.codec, coding.extradata)
    for chunk in range(len(stored.chunks)):
        feed = _feed(data, stream, chunk)
        with data.explaining_errors(data.record.chunk_path(stream, chunk)):
            for packet, start in enumerate(data.index(stream, chunk).starts.tolist()):
                sets.follow(feed[packet], start == packet)
    return sets.vary


def decode_all(data: Episode, stream: str) -> tuple[int, list[str]]:
    """How many frames decode, and a problem for each chunk in which some do not."""
    stored, decoded, problems = data.record.streams[stream], 0, []
    if lacks_parameter_sets(data, stream):
        return 0, [f"{data.id}: {stream} {LACKS_SETS}. `epireel convert SRC --out STORE --repair` mends it."]
    for chunk in range(len(stored.chunks)):
        index, feed = data.index(stream, chunk), _feed(data, stream, chunk)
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
            rows = np.zeros(data.frames, bool)
            rows[chunk * stored.chunk_rows + np.flatnonzero(failed[index.rows])] = True
            where = data.store.storage.where(data.record.chunk_path(stream, chunk))
            effect = f"That spoils {counted(int(rows.sum()), 'row')} ({ranges_text(rows)})" if rows.any() else None
            problems.append(
                f"{data.id}: {where}: {causes[0]}. {effect or 'No row shows it'}. The file is as it was written, so "
                f"the fault came with {stored.source_file}. Convert a sound copy with --overwrite, or keep the rows "
                "from training with `epireel label --bad`."
            )
    return decoded, problems


def unshown_frames(data: Episode, stream: str, shown: set[int]) -> Iterator[tuple[int, Array]]:
    """The source frames that were kept although no row shows them, in their order, with their pixels."""
    places: dict[int, tuple[int, int]] = {}
    for chunk in range(len(data.record.streams[stream].chunks)):
        for packet, frame in enumerate(data.index(stream, chunk).frames.tolist()):
            if frame != HIDDEN and frame not in shown:
                places.setdefault(frame, (chunk, packet))
    converter = PixelConverter()
    for chunk, frames in groupby(sorted(places), key=lambda frame: places[frame][0]):
        index, feed = data.index(stream, chunk), _feed(data, stream, chunk)
        decoder = Decoder(index.coding)
        for frame in frames:
            pixels = np.empty(index.coding.shape, index.coding.dtype)
            with data.explaining_errors(data.record.chunk_path(stream, chunk)):
                converter.convert(decoder.picture(index, places[frame][1], feed), index.coding, pixels)
            yield frame, pixels
