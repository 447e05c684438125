"""Videos that are damaged, mirrored, or joined from parts that were encoded in different ways."""

import io
import struct
from fractions import Fraction

import av
import numpy as np

from .recordings import SIZE, numbered

X265 = "log-level=none:pools=none:frame-threads=1:scenecut=0:b-adapt=0"


def grainy(count, size=SIZE, first=0):
    """With noise that moves, so that each frame needs bytes of its own and much of its references."""
    noise = np.random.default_rng(0).integers(50, size=(*size, 1), dtype=np.uint8)
    return [numbered(n, 0, size) // 5 * 4 + np.roll(noise, n, axis=1) for n in range(first, first + count)]


def encoded(frames, codec, pixel_format="yuv420p", **options):
    """The bytes of a QuickTime or MP4 file."""
    with av.open(file := io.BytesIO(), "w", format="mov" if codec in ("png", "prores") else "mp4") as container:
        stream = container.add_stream(codec, 30, options={"threads": "1"} | options)
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = frames[0].shape[:2], pixel_format
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def packets_of(data):
    """The bytes and the frame number of each, in decoding order."""
    with av.open(io.BytesIO(data)) as container:
        return [(bytes(p), round(p.pts * p.time_base * 30)) for p in container.demux(video=0) if p.size]


def altered(data, frame, place=0.5, length=1):
    """With bytes changed at that share of the frame's packet."""
    packet = next(packet for packet, number in packets_of(data) if number == frame)
    at = data.index(packet) + int(len(packet) * place)
    return data[:at] + bytes(byte ^ 0x5A for byte in data[at : at + length]) + data[at + length :]


def with_matrix(mp4, a, b, c, d):
    at = mp4.rindex(b"tkhd") + 44
    return mp4[:at] + struct.pack(">5i", *(round(entry * 65536) for entry in (a, b, 0, c, d))) + mp4[at + 20 :]


def _parameter_sets(stream):
    """As a packet holds them. FFmpeg's own filters take them out of the extradata."""
    name = stream.codec_context.name
    if name not in ("h264", "hevc"):
        return stream.codec_context.extradata if name == "mpeg4" else b""
    first = next(stream.container.demux(stream))
    units = bytes(av.BitStreamFilterContext(f"{name}_mp4toannexb", stream).filter(first)[0]).split(b"\0\0\1")[1:]
    kinds = [unit[0] & 31 in (7, 8) if name == "h264" else unit[0] >> 1 in (32, 33, 34) for unit in units]
    sets = [unit.rstrip(b"\0") for unit, is_set in zip(units, kinds, strict=True) if is_set]
    return b"".join(len(unit).to_bytes(4) + unit for unit in sets)


def join(path, parts, in_band=True):
    """Each later part's parameter sets come once: in its first packet, or as a sample description of their own."""
    with av.open(str(path), "w") as out:
        joined, done = None, 0
        for part in parts:
            with av.open(io.BytesIO(part)) as container:
                extradata = container.streams.video[0].codec_context.extradata
                sets = _parameter_sets(container.streams.video[0]) if done and in_band else b""
            with av.open(io.BytesIO(part)) as container:
                joined = joined or out.add_stream_from_template(container.streams.video[0], opaque=True)
                for number, old in enumerate(packets := [p for p in container.demux(video=0) if p.size]):
                    packet = av.Packet(len(data := sets * (not number) + bytes(old)))
                    packet.update(data)
                    packet.pts, packet.dts = done + round(old.pts * old.time_base * 30), done + number - 2
                    packet.time_base, packet.duration = Fraction(1, 30), 1
                    packet.is_keyframe, packet.stream = old.is_keyframe, joined
                    if done and not number and not in_band:
                        _describe_anew(packet, extradata)
                    out.mux(packet)
            done += len(packets)
    return path


def _describe_anew(packet, extradata):
    side = av.packet.PacketSideData(av.packet.packet_sidedata_type_from_literal("new_extradata"), len(extradata))
    side.update(extradata)
    packet.set_sidedata(side)


def rewritten(path, mp4, packets):
    """A file with that MP4's stream, of (bytes, frame number, whether a keyframe) in decoding order."""
    with av.open(io.BytesIO(mp4)) as container, av.open(str(path), "w") as out:
        stream = out.add_stream_from_template(container.streams.video[0], opaque=True)
        delay = max(number - time for number, (_, time, _) in enumerate(packets))
        for number, (data, time, is_keyframe) in enumerate(packets):
            packet = av.Packet(len(data))
            packet.update(data)
            packet.pts, packet.dts, packet.time_base, packet.duration = time, number - delay, Fraction(1, 30), 1
            packet.is_keyframe, packet.stream = is_keyframe, stream
            out.mux(packet)
    return path
