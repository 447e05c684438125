"""The pictures of a whole batch, from any episodes and streams, on the spare cores.

Python is slow just after a decoder has filled the CPU's cache, and a small frame decodes in less time than a Cursor
spends on it then. So for short GOPs, all rows are planned first, then all packets are read and checked, and then little
but the decoder runs. A stream that shows anything unusual is read again by a Cursor, which knows what to say.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from epireel.common import machine
from epireel.readers import cursor as decoders
from epireel.readers.cursor import Cursor, StandIn
from epireel.readers.episode import Episode, Packets
from epireel.schema.errors import StoreError
from epireel.schema.spans import Array
from epireel.schema.video.chunk import Coding, checked_packets
from epireel.schema.video.decoder import Decoder, is_plain, make_packet


class Request(NamedTuple):
    """Some windows of one stream: the rows of each, and the array that they go into."""

    episode: Episode
    stream: str
    rows: list[list[int]]
    outs: Sequence[Array] | Array


class _Run(NamedTuple):
    """Packets that are decoded in one go, from a keyframe on."""

    source: Packets
    first: int
    targets: dict[int, list[Array]]
    """The arrays that get each wanted packet's picture, in the packets' order."""


def gather(requests: list[Request], is_batch: bool, fast_color: bool = False, stand_in: StandIn | None = None) -> int:
    """Fill their arrays. Gives the most packets that a stream had to decode only to reach its first row.

    A read that is no batch always gets cursors, since those continue where the read before has stopped.
    """
    quick, slow = list[tuple[Request, list[_Run]]](), list[tuple[Request, Cursor]]()
    for request in requests:
        if is_batch and not request.episode.storage.remote and (runs := _runs(request, stand_in)):
            quick.append((request, runs))
        else:
            slow.append((request, Cursor(*request[:3], fast_color, stand_in=stand_in)))
    if remote := [cursor for request, cursor in slow if is_batch and request.episode.storage.remote]:
        list(machine.fetching.map(Cursor.fetch_start, remote))
    shares = min(len(quick), 2 * decoders.spare_threads() or 1)
    tasks = [partial(_fill, request, cursor) for request, cursor in slow]
    tasks += [partial(_fill_quickly, quick[share::shares], fast_color, stand_in) for share in range(shares)]
    decoders.run_all(tasks)
    return max((cursor.extra_decodes for _, cursor in slow), default=0)


def _fill(request: Request, cursor: Cursor) -> None:
    with closing(cursor):
        for out in request.outs:
            cursor.fill(out)


def _runs(request: Request, stand_in: StandIn | None) -> list[_Run]:
    """Empty unless all its chunks have short GOPs of plain packets."""
    episode, stream, rows, outs = request
    chunk_rows, wanted = episode.record.streams[stream].chunk_rows, dict[int, list[tuple[int, Array]]]()
    for window, own in enumerate(rows):
        for place, row in enumerate(own):
            wanted.setdefault(row // chunk_rows, []).append((row % chunk_rows, outs[window][place]))
    runs: list[_Run] = []
    for number, pairs in wanted.items():
        source = decoders.packets_of(episode, stream, number, stand_in)
        if (index := source.chunk).longest_gop > decoders.SHORT_GOP or not is_plain(index.coding):
            return []
        by_packet, reached = dict[int, list[Array]](), range(0)
        for row, out in pairs:
            by_packet.setdefault(index.rows.item(row), []).append(out)
        for packet in sorted(by_packet):
            if (start := index.starts.item(packet)) not in reached:
                runs.append(_Run(source, start, {}))
            runs[-1].targets[packet], reached = by_packet[packet], range(runs[-1].first, packet + 2)
    return runs


def _fill_quickly(work: list[tuple[Request, list[_Run]]], fast_color: bool, stand_in: StandIn | None) -> None:
    loaded = [[_read(run) for run in runs] for _, runs in work]
    in_use: dict[Coding, Decoder] = {}
    for (request, runs), packets in zip(work, loaded, strict=True):
        for run, own in zip(runs, packets, strict=True):
            if (coding := run.source.chunk.coding) not in in_use:
                in_use[coding] = decoders.take_decoder(run.source.chunk, run.first)
            if not _decode(in_use[coding], run, own, fast_color):
                _fill(request, Cursor(*request[:3], fast_color, stand_in=stand_in))
                break
    for decoder in in_use.values():
        decoders.return_decoder(decoder)


def _read(run: _Run) -> list[Any]:
    try:
        packets = checked_packets(run.source.chunk, run.source.fetch, run.first, max(run.targets) + 1)
    except StoreError as error:
        raise run.source.explained(error) from None
    return [make_packet(data, number) for number, data in enumerate(packets, run.first)]


def _decode(decoder: Decoder, run: _Run, packets: list[Any], fast_color: bool) -> bool:
    """Whether every frame came out intact."""
    done = 0
    for done, frame in enumerate(decoder.plain_frames(packets), 1):
        if outs := run.targets.get(run.first + done - 1):
            decoders.convert(frame, decoder.coding, outs[0], fast_color)
            for out in outs[1:]:
                out[...] = outs[0]
    return done == len(packets)
