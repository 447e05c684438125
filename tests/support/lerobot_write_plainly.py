"""Small LeRobot v2.1 datasets written with pyarrow and PyAV, and a plain reading of any v2 dataset."""

import json

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support import recordings as made
from support.lerobot_cases import info_of, pixels_of

FRONT, WRIST, RANGE, NEAR = (f"observation.images.{name}" for name in ("front", "wrist", "range", "near"))
SIZE = (64, 96)
TASKS = ["valid", "open", "close"]
_QUIET = "log-level=none:pools=none:frame-threads=1"
CODECS = {
    "av1": ("libsvtav1", {"g": "2", "preset": "12"}),
    "h264": ("libx264", {"g": "8", "bf": "3", "b_strategy": "0"}),
    "hevc": ("libx265", {"x265-params": f"keyint=8:open-gop=0:{_QUIET}"}),
    "hevc, open GOPs": ("libx265", {"x265-params": f"keyint=8:b-adapt=0:{_QUIET}"}),
    "mpeg4": ("mpeg4", {"g": "8", "qmax": "2"}),
    "vp9": ("libvpx-vp9", {"g": "8", "cpu-used": "8"}),
}
_DEPTH_CODEC = ("libx265", {"x265-params": f"keyint=2:lossless=1:{_QUIET}"})
_DEPTH_INFO = {"is_depth_map": True, "depth_unit": "m", "video.depth_min": 0.0, "video.depth_max": 4.095}
_DEPTH_INFO |= {"video.use_log": False, "video.codec": "hevc", "video.pix_fmt": "gray12le"}
"""A code is a millimetre."""


def write_video(path, codec, frames, fps):
    path.parent.mkdir(parents=True, exist_ok=True)
    is_depth = frames[0].ndim == 2
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec[0], fps, options=dict(codec[1]))
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *SIZE, "gray12le" if is_depth else "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray12le" if is_depth else "rgb24")))
        container.mux(stream.encode(None))


def depth_of(row):
    return (500 + 9 * row + np.arange(SIZE[0] * SIZE[1]).reshape(SIZE) // 4).astype(np.uint16)


def every_kind(episode, length):
    """Columns by key. The task changes in episode 1."""
    rows, random = np.arange(length), np.random.default_rng(episode)
    tasks = 1 + episode * (rows > 5)

    def images(suffix, frames):
        return pa.array([{"bytes": cv2.imencode(suffix, frame)[1].tobytes(), "path": None} for frame in frames])

    return {
        "observation.state": pa.array(random.random((length, 3)).tolist()),
        "action": pa.array(rows / 7, pa.float32()),
        "observation.touch": pa.array(random.integers(9, size=(length, 2, 3)).tolist(), pa.list_(pa.list_(pa.int16()))),
        "force": pa.array(np.where(rows % 3, rows, np.nan), pa.float32()),
        "bad": pa.array(rows % 2 > 0),
        "remark": pa.array([f"row {row}" for row in rows]),
        "annotation.task": pa.array(tasks),
        "annotation.validity": pa.array(0 * rows),
        "task_index": pa.array(tasks),
        WRIST: images(".jpg", [made.numbered(row, 1, SIZE)[..., ::-1] for row in rows]),
        NEAR: images(".tiff", [depth_of(row).astype(np.float32) / 1000 + 0.0002 for row in rows]),
    }


def vectors(episode, length):
    values = pa.array([[episode, row] for row in range(length)], pa.list_(pa.float32()))
    return {"observation.state": values, "action": values}


def _declared(key, column):
    if pa.types.is_struct(column.type):
        depth = {"shape": [*SIZE, 1], "info": {"is_depth_map": True, "depth_unit": "m"}} if key == NEAR else {}
        return {"dtype": "image", "shape": [*SIZE, 3], "names": ["height", "width", "channels"]} | depth
    shape = list(np.shape(column[0].as_py())) or [1]
    while pa.types.is_list(column.type):
        column = column.flatten()
    dtype = "string" if column.type == pa.string() else column.to_numpy(zero_copy_only=False).dtype.name
    return {"dtype": dtype, "shape": shape, "names": {"motors": list("abc")[: shape[0]]} if shape[0] > 1 else None}


def write_dataset(root, lengths=(12,), columns=vectors, videos=None, fps=10, tasks=TASKS, times=None):
    """`videos` has a name of CODECS for each key, or "depth". `times` makes timestamps of the rows' numbers."""
    videos, features, entries = {FRONT: "h264"} if videos is None else videos, {}, []
    for episode, length in enumerate(lengths):
        rows = np.arange(length)
        own = {"timestamp": times(rows) if times else (rows / fps).astype(np.float32), "frame_index": rows}
        own |= {"episode_index": 0 * rows + episode, "index": sum(lengths[:episode]) + rows, "task_index": 0 * rows + 1}
        table = pa.table(own | columns(episode, length))
        (root / "data").mkdir(parents=True, exist_ok=True)
        pq.write_table(table, root / f"data/{episode}.parquet")
        features = {key: _declared(key, table[key].combine_chunks()) for key in table.column_names}
        for key, name in videos.items():
            frames = [depth_of(row) if name == "depth" else made.numbered(row, episode, SIZE) for row in rows]
            write_video(root / f"videos/{key}/{episode}.mp4", CODECS.get(name, _DEPTH_CODEC), frames, fps)
            info = _DEPTH_INFO if name == "depth" else {"video.codec": name.partition(",")[0], "video.g": 8}
            shape = [*SIZE, 1 if name == "depth" else 3]
            features[key] = {"dtype": "video", "shape": shape, "names": None, "info": {"video.height": SIZE[0], **info}}
        named = [tasks[index] for index in dict.fromkeys(table["task_index"].to_pylist())]
        entries.append({"episode_index": episode, "tasks": [*named, tasks[0]], "length": length})
    info = {"codebase_version": "v2.1", "robot_type": "arm", "fps": fps, "features": features}
    info |= {"data_path": "data/{episode_index}.parquet", "video_path": "videos/{video_key}/{episode_index}.mp4"}
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info))
    listed = [{"task_index": index, "task": task} for index, task in enumerate(tasks)]
    for name, lines in (("episodes", entries), ("tasks", listed)):
        (root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return root


def read_dataset(root, episodes):
    """A value for each row, by key. A row's frame is the one of its number."""
    info, rows = info_of(root), []
    tasks = [json.loads(line)["task"] for line in (root / "meta/tasks.jsonl").read_text().splitlines()]
    for episode in episodes:
        numbers = {"episode_index": episode, "episode_chunk": 0}
        own = pq.read_table(root / info["data_path"].format(**numbers)).to_pylist()
        for key in info["features"]:
            if (path := root / info["video_path"].format(video_key=key, **numbers)).exists():
                with av.open(str(path)) as container:
                    for row, frame in zip(own, container.decode(video=0), strict=True):
                        row[key] = pixels_of(frame)
        rows += [row | {"task": tasks[row["task_index"]]} for row in own]
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}
