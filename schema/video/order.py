"""The order of frames whose times do not tell it.

A bare stream that was copied into a container, and Xvid's, has times that count up in decoding order, B-frames or not.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import av

from epireel.schema.video.bitstream import is_disposable
from epireel.schema.video.decoder import make_packet


def has_disposable_frames(stream: Any) -> bool:
    """B-frames are, so a stream that has none need not be decoded to learn its order."""
    codec = stream.codec_context.codec.canonical_name
    return any(is_disposable(codec, memoryview(packet)) for packet in stream.container.demux(stream) if packet.size)


def order_of_output(context: Any, packets: Iterable[Any]) -> list[int]:
    """The numbers of the packets, as their frames come out. A damaged one may be missing."""
    numbers = []
    for number, packet in enumerate(packets):
        with suppress(av.InvalidDataError):
            numbers += [frame.pts for frame in context.decode(make_packet(bytes(packet), number))]
    return numbers + [frame.pts for frame in context.decode(None)]
