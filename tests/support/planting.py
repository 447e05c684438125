"""Tiny recordings, and the places in them where somebody might have left a remark."""

import base64
import io
import json
import os
import re
import struct
import zipfile
import zlib
from fractions import Fraction

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from mcap.writer import CompressionType, Writer

from epireel.converters.ph2d import sample as ph2d

from . import lerobot_datasets as lerobot
from . import recordings as made

TEXT = "K7qZw2Lx9Rv4Tn8Bc3Hy6Md5"
MARK = TEXT.encode()
KEY = f"{made.NEW}/episode_000"
EPISODE, TASK = "20260602/episode_101500_0a1b2c3d", "data/motherboard"
VIDEO, MCAP, META = (f"{EPISODE}/{name}" for name in ("camera_top-images-rgb.mp4", "left.mcap", "session_meta.json"))
DEPTH, TABLE = f"{TASK}/depth/{KEY}/depth_left.mkv", f"{TASK}/meta/{KEY}.parquet"
HDF5, JPEGS = "001-grasp/processed_episode_0.hdf5", "observation.image.left"
ROWS, SHARED_VIDEO = f"set/data/{lerobot.FIRST}.parquet", f"set/videos/{lerobot.CAMERA}/{lerobot.FIRST}.mp4"
SIZE = (16, 16)


def write_karma(root):
    folder = made.karma_episode(root, seconds=0.1, size=SIZE)
    for pattern in ("camera_left*", "camera_right*", "right.mcap", "molmo*"):
        for path in folder.glob(pattern):
            path.unlink()


def write_react(root):
    made.react_task(root, {KEY: (3, {})}, depth=True, size=SIZE, marker=True)
    for name in made.DEPTH_STREAMS[1:]:
        (root / DEPTH).with_stem(name).unlink()


def write_ph2d(root):
    made.ph2d_file(root, frames=3, size=SIZE)
    ph2d.write_metadata(root, {"001-grasp": "human_zed"})


def write_lerobot(root, **options):
    lerobot.dataset(root / "set", "v3.0", (2, 2), clips=lambda number, n: lerobot.clip_of(number, n, SIZE), **options)


WRITERS = {"karma": write_karma, "react": write_react, "ph2d": write_ph2d, "lerobot": write_lerobot}


def content_of(store):
    """All that plain tools get out of it: the files' bytes, the archives' members and the tables' values."""
    found = []
    for path in filter(os.path.isfile, store.rglob("*")):
        found.append(path.read_bytes())
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                found += map(archive.read, archive.namelist())
        elif path.suffix == ".parquet":
            chunks = (chunk for column in pq.ParquetFile(path).read().columns for chunk in column.chunks)
            found += (buffer.to_pybytes() for chunk in chunks for buffer in chunk.buffers() if buffer)
    content = b"".join(found)
    # Arrow writes its schema, with the fields' metadata, into a Parquet footer as base64.
    schemas = re.findall(rb"ARROW:schema.{2,4}?(/////(?:[\w+/]{3})(?:[\w+/]{4})*)", content, re.DOTALL)
    return content + b"".join(map(base64.b64decode, schemas))


def write(path, data=MARK):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def append(path, data=MARK):
    path.write_bytes(path.read_bytes() + data)


def comment(path):
    path.write_bytes(b"// " + MARK + b"\n" + path.read_bytes())


def box(kind, body):
    return struct.pack(">I4s", 8 + len(body), kind) + body


def into_mdat(path):
    """After the last packet. Its place in the file stays, whether the `moov` comes before or after."""
    data = path.read_bytes()
    start = data.index(b"mdat") - 4
    stop = start + int.from_bytes(data[start : start + 4])
    path.write_bytes(data[:start] + box(b"mdat", data[start + 8 : stop] + MARK) + data[stop:])


def remux(path, before=None, each=None, **options):
    with av.open(io.BytesIO(path.read_bytes())) as source, av.open(str(path), "w", options=options) as out:
        stream = out.add_stream_from_template(source.streams.video[0], opaque=True)
        later = before and before(out, stream)
        for number, packet in enumerate(packet for packet in source.demux(video=0) if packet.size):
            packet = (each and each(number, packet)) or packet
            packet.stream = stream
            out.mux(packet)
        if later:
            later()


def tag(path, **options):
    remux(path, lambda out, stream: out.metadata.update(comment=TEXT), **options)


def with_sound(path):
    def add(out, stream):
        sound = out.add_stream("pcm_s16le", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.frombuffer(MARK, "<i2")[None], "s16", "mono")
        frame.sample_rate, frame.pts, frame.time_base = 8000, 0, Fraction(1, 8000)
        return lambda: out.mux(sound.encode(frame))

    remux(path, add)


def with_sei(path):
    """H.264's user data, in front of the second frame."""

    def add(number, packet):
        unit = b"\x06\x05" + bytes([16 + len(MARK)]) + b"u" * 16 + MARK + b"\x80"
        longer = av.Packet(struct.pack(">I", len(unit)) + unit + bytes(packet))
        longer.pts, longer.dts, longer.time_base = packet.pts, packet.dts, packet.time_base
        longer.duration, longer.is_keyframe = packet.duration, packet.is_keyframe
        return longer if number == 1 else None

    remux(path, each=add)


def late_frame(number, packet):
    packet.pts = packet.dts = packet.pts + 12 * (number == 1)


def element(kind, body):
    return kind + (1 << 56 | len(body)).to_bytes(8) + body


def into_cluster(path):
    """A Void element before the first block. The segment's length becomes unknown, as a live recorder's is."""
    data = path.read_bytes()
    segment, start = data.index(b"\x18\x53\x80\x67") + 4, data.index(cluster := b"\x1f\x43\xb6\x75")
    width = 9 - data[start + 4].bit_length()
    body = start + 4 + width
    stop = body + int.from_bytes(data[start + 4 : body]) - (1 << 7 * width)
    longer = element(cluster, data[body:stop] + element(b"\xec", MARK))
    path.write_bytes(data[:segment] + b"\x01" + b"\xff" * 7 + data[segment + 8 : start] + longer + data[stop:])


def mcap(path, topic="/left/joint_state", schema=b"{}", metadata=None, library="", more=None, each=None, **options):
    with path.open("wb") as file:
        (writer := Writer(file, **options)).start(library=library)
        channel = writer.register_channel(
            topic, "json", writer.register_schema("s", "jsonschema", schema), metadata or {}
        )
        for number in range(4):
            time, data = int((made.START + number / 30) * 1e9), json.dumps(made.arm_message("left", number)).encode()
            writer.add_message(channel, time, data, **{"publish_time": time} | (each(number) if each else {}))
        if more:
            more(writer)
        writer.finish()


def private_record(path, in_chunk):
    mcap(path, compression=CompressionType.NONE, enable_crcs=False)
    data, record = path.read_bytes(), struct.pack("<BQ", 0x80, len(MARK)) + MARK
    start = 17 + int.from_bytes(data[9:17], "little")  # the chunk follows the header
    stop = start + 9 + int.from_bytes(data[start + 1 : start + 9], "little")
    records = data[start + 49 : stop] + record * in_chunk
    chunk = data[start + 9 : start + 25] + struct.pack("<QIIQ", len(records), 0, 0, len(records)) + records
    path.write_bytes(data[:start] + record * (not in_chunk) + struct.pack("<BQ", 6, len(chunk)) + chunk + data[stop:])


def into_message_index(path):
    mcap(path, enable_crcs=False)
    data = path.read_bytes()
    start = data.index(struct.pack("<BQHI", 7, 6 + 4 * 16, 1, 4 * 16)) + 15
    path.write_bytes(data[:start] + MARK + data[start + len(MARK) :])


def other_topic(topic):
    def add(writer):
        writer.add_message(writer.register_channel(topic, "json", 0), 1, json.dumps({"x": TEXT}).encode(), 1)

    return add


def npy_header(path):
    data = path.read_bytes()
    path.write_bytes(data.replace(b"}" + b" " * (len(MARK) + 2), b"} #" + MARK, 1))


def parquet(path, change, **options):
    pq.write_table(change(pq.read_table(path)), path, **options)


def field_metadata(table):
    return table.cast(table.schema.set(0, table.field(0).with_metadata({"unit": TEXT})))


def before_footer(path):
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    path.write_bytes(data[:start] + MARK + data[start:])


def hdf5(path, change):
    with h5py.File(path, "r+") as file:
        change(file)


def rewrite_hdf5(path, user_block=0, change=None, **options):
    with h5py.File(path, "r") as file:
        datasets, attributes = {name: file[name][()] for name in file}, dict(file.attrs)
    with h5py.File(path, "w", userblock_size=user_block or None) as file:
        file.attrs.update(attributes)
        for name, values in datasets.items():
            if not (change and change(file, name, values)):
                file.create_dataset(name, data=values, **options)
    with path.open("r+b") as file:
        file.write(MARK * bool(user_block))


def commented_jpegs(file, name, rows, ragged=False):
    if name != JPEGS:
        return False
    remark = b"\xff\xd8\xff\xfe" + struct.pack(">H", 2 + len(MARK)) + MARK
    jpegs = [np.frombuffer(remark + row[2:].tobytes(), np.uint8) for row in rows]
    dataset = file.create_dataset(name, (len(rows),), h5py.vlen_dtype(np.uint8)) if ragged else None
    for number, jpeg in enumerate(jpegs if ragged else ()):
        dataset[number] = jpeg
    return ragged or bool(file.create_dataset(name, data=np.stack(jpegs)))


def deleted_dataset(file):
    file["gone"], file["later"] = np.frombuffer(MARK * 100, np.uint8), h5py.SoftLink("/action")
    file.create_group("after").attrs["keeps the file long"] = np.zeros(2000)
    del file["gone"]


def with_images(root, frames, change=lambda image: image):
    def rows(episode, length):
        return {"observation.images.still": pa.array(map(change, lerobot.images(frames[:length]).to_pylist()))}

    write_lerobot(root, rows=rows, features={"observation.images.still": {"dtype": "image", "shape": [*SIZE, 3]}})


def depth_tiff():
    """Depth as LeRobot has Pillow write it. Its last pixels are 0."""
    pixels = np.arange(SIZE[0] * SIZE[1], dtype="<u2")[::-1].tobytes()
    tags = [(256, 4, SIZE[1]), (257, 4, SIZE[0]), (258, 3, 16), (259, 3, 1), (262, 3, 1), (273, 4, 122)]
    tags += [(278, 4, SIZE[0]), (279, 4, len(pixels)), (284, 3, 1)]
    directory = b"".join(struct.pack("<HHII", number, kind, 1, value) for number, kind, value in tags)
    return b"II*\0\x08\0\0\0\x09\0" + directory + bytes(4) + pixels


def png_text(image):
    text = b"tEXtComment\0" + MARK
    chunk = struct.pack(">I", len(text) - 4) + text + struct.pack(">I", zlib.crc32(text))
    return image | {"bytes": image["bytes"][:33] + chunk + image["bytes"][33:]}
