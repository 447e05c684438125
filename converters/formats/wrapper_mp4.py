"""An MP4's payload is the content of its `mdat` boxes."""

from collections.abc import Iterator
from typing import BinaryIO

from epireel.common.text import counted
from epireel.converters.formats.payload import Held, Range, gaps, packet_key, read_at
from epireel.schema.video.versions import open_input

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide")


def fits(file: BinaryIO, size: int) -> bool:
    return read_at(file, 4, 4) in _FIRST_BOXES


def payload(file: BinaryIO, size: int) -> Iterator[Range]:
    start = 0
    while start + 8 <= size:
        head = read_at(file, start, 16)
        length, header = int.from_bytes(head[:4]) or size - start, 8  # 0 means up to the end
        if length == 1:
            length, header = int.from_bytes(head[8:]), 16
        if length < header:
            return
        if head[4:8] == b"mdat" and start + header < size:
            yield start + header, min(start + length, size)
        start += length


def unheld(file: BinaryIO, size: int, held: Held) -> Iterator[str]:
    explained, keys, others = gaps(payload(file, size), size), [], set()
    file.seek(0)
    # The edit list would hide the packets that it leaves out.
    with open_input(file, {"ignore_editlist": "1"}, "mp4") as container:
        for packet in container.demux():
            if packet.size and packet.pos is not None:
                explained.append((packet.pos, packet.pos + packet.size))
                if packet.stream.type == "video":
                    keys.append(packet_key(packet))
                else:
                    others.add(f"its {packet.stream.type} track")
    yield from sorted(others)
    yield from held.lacking_packets(keys)
    if stray := sum(stop - start for start, stop in gaps(explained, size)):
        yield f"{counted(stray, 'byte')} among its packets"
