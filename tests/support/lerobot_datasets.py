"""LeRobot datasets of every version, written with pyarrow and PyAV. Frames and states carry their own numbers."""

import json
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .recordings import SIZE, number_of, numbered, tag_of, write_once

LENGTHS = (12, 9, 10)
FPS = 30
CAMERA = "observation.images.top"
NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
FIRST = NUMBERED.format(chunk_index=0, file_index=0)
TASKS = ["pick the cube", "place the cube", "valid"]
H264 = ("libx264", "yuv420p", {"crf": "18", "g": "2", "bf": "0"})


def write_video(path, clips, coding=H264, rate=FPS, times=None):
    """Each clip is encoded alone and their packets are joined, as LeRobot does. `times` are frames' numbers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    codec, pixel_format, options = coding

    def encode(piece, clip):
        with av.open(str(piece), "w") as container:
            stream = container.add_stream(codec, rate, options=dict(options))
            context = stream.codec_context
            (context.height, context.width), context.pix_fmt = clip[0].shape[:2], pixel_format
            for count, pixels in enumerate(clip):
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else pixel_format)
                frame.pts, frame.time_base = times[count] if times else count, Fraction(1, rate)
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))

    with av.open(str(path), "w", options={"movflags": "faststart"}) as out:
        joined, done = None, 0
        for number, clip in enumerate(clips):
            write_once(piece := path.with_name(f".{number}.mp4"), clip, (coding, rate, times), encode)
            with av.open(str(piece)) as container:
                stream = container.streams.video[0]
                joined = joined or out.add_stream_from_template(stream, opaque=True)
                offset = int(done / Fraction(rate) / stream.time_base)
                for packet in filter(lambda packet: packet.size, container.demux(stream)):
                    packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, joined
                    out.mux(packet)
            piece.unlink()
            done += len(clip)


def clip_of(episode, length, size=SIZE):
    return [numbered(row, episode % 16, size) for row in range(length)]


def rows_of(episode, length, first_index=0):
    """The state is (episode, row, 0.5), and the action that plus one."""
    rows = np.arange(length)
    state = np.stack([np.full(length, episode), rows, np.full(length, 0.5)], axis=1)
    vectors = {"observation.state": state, "action": state + 1}
    return {
        **{key: pa.array(values.tolist(), pa.list_(pa.float32(), 3)) for key, values in vectors.items()},
        "timestamp": (rows / FPS).astype(np.float32),
        "frame_index": rows,
        "episode_index": np.full(length, episode),
        "index": first_index + rows,
        "task_index": np.zeros(length, np.int64),
    }


def images(frames, suffix=".png"):
    """As LeRobot embeds them: standard files, so OpenCV is given BGR."""
    encoded = [cv2.imencode(suffix, frame[..., ::-1] if frame.ndim == 3 else frame)[1].tobytes() for frame in frames]
    return pa.array([{"bytes": data, "path": f"frame{suffix}"} for data in encoded])


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def table_path(root, episode):
    return root / f"data/chunk-000/episode_{episode:06d}.parquet"


def video_path(root, episode=None, key=CAMERA):
    """An episode's own file, or with None the shared one."""
    return root / (
        f"videos/{key}/{FIRST}.mp4" if episode is None else f"videos/chunk-000/{key}/episode_{episode:06d}.mp4"
    )


def edit_entries(root, change):
    """Of a v3 dataset. `change` gets the list of episodes."""
    entries = pq.read_table(path := root / f"meta/episodes/{FIRST}.parquet").to_pylist()
    change(entries)
    pq.write_table(pa.Table.from_pylist(entries), path)


def dataset(root, version="v2.1", lengths=LENGTHS, rows=None, clips=None, features=None, coding=H264, **info):
    """`rows(episode, length)` gives columns to add, or as None to leave out. So does `features`, as a mapping.

    `clips(episode, length)` gives the frames of each video feature.
    """
    root, clips = Path(root), clips or clip_of
    (root / "meta").mkdir(parents=True, exist_ok=True)
    vector = {"dtype": "float32", "shape": [3], "names": ["episode", "row", "half"]}
    declared = {"observation.state": vector, "action": vector, CAMERA: {"dtype": "video", "shape": [*SIZE, 3]}}
    declared = {key: value for key, value in (declared | (features or {})).items() if value is not None}
    cameras = [key for key, feature in declared.items() if feature["dtype"] == "video"]
    tables, entries = [], []
    for episode, length in enumerate(lengths):
        columns = rows_of(episode, length, sum(lengths[:episode])) | (rows(episode, length) if rows else {})
        tables.append(pa.table({key: values for key, values in columns.items() if values is not None}))
        entries.append({"episode_index": episode, "tasks": [TASKS[0], "valid"], "length": length})
    frames = [clips(episode, length) for episode, length in enumerate(lengths)] if cameras else []
    if version == "v3.0":
        paths = {"data_path": f"data/{NUMBERED}.parquet", "video_path": f"videos/{{video_key}}/{NUMBERED}.mp4"}
        write_table(root / f"data/{FIRST}.parquet", pa.concat_tables(tables))
        ends = np.cumsum([0, *(len(clip) / FPS for clip in frames)]).tolist()
        for episode, entry in enumerate(entries):
            entry |= {"data/chunk_index": 0, "data/file_index": 0, "dataset_from_index": sum(lengths[:episode])}
            for key in cameras:
                where = {
                    "chunk_index": 0,
                    "file_index": 0,
                    "from_timestamp": ends[episode],
                    "to_timestamp": ends[episode + 1],
                }
                entry |= {f"videos/{key}/{name}": value for name, value in where.items()}
        for key in cameras:
            write_video(video_path(root, None, key), frames, coding)
        write_table(root / f"meta/episodes/{FIRST}.parquet", pa.Table.from_pylist(entries))
        write_table(root / "meta/tasks.parquet", pa.table({"task_index": range(3), "__index_level_0__": TASKS}))
    else:
        paths = {
            "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
            "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        }
        for episode, table in enumerate(tables):
            write_table(table_path(root, episode), table)
            for key in cameras:
                write_video(video_path(root, episode, key), [frames[episode]], coding)
        write_lines(root / "meta/episodes.jsonl", entries)
        write_lines(root / "meta/tasks.jsonl", [{"task_index": n, "task": task} for n, task in enumerate(TASKS)])
    content = {"codebase_version": version, "fps": FPS, "robot_type": "arm", "chunks_size": 1000, "features": declared}
    content |= {"total_episodes": len(lengths), "splits": {"train": f"0:{len(lengths)}"}} | paths | info
    (root / "meta/info.json").write_text(json.dumps(content))
    return root


def drop_frames(path, numbers):
    """Take whole GOPs out of a video without B-frames. The other frames keep their times."""
    with av.open(str(path)) as source, av.open(str(copy := path.with_name("copy.mp4")), "w") as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(source.demux()):
            if packet.size and number not in numbers:
                packet.stream = stream
                out.mux(packet)
    copy.replace(path)


def assert_numbered(store, lengths=LENGTHS):
    """That a converted `dataset` has its own values, and shows the frames that were numbered for it."""
    assert store.catalog["id"].to_pylist() == [f"lerobot/cubes/episode_{n:06d}" for n in range(len(lengths))]
    for number, (episode, length) in enumerate(zip(store, lengths, strict=True)):
        assert episode["state"].tolist() == [[number, row, 0.5] for row in range(length)]
        assert (episode["action"] == episode["state"] + 1).all() and episode["action_valid"].all()
        frames = episode["top"][:]
        assert number_of(frames) == list(range(length)) and set(tag_of(frames)) == {number}
        assert not episode["bad"].any()
