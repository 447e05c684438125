"""What `seek` keeps of contact in real tactile video, and at what cost. The cameras' setting runs beside it."""

from functools import partial
from pathlib import Path

import av
import numpy as np

import epireel
from epireel.converters.api import Encoder
from epireel.schema.spans import Array

from .measure import Bench, cpu_of, one_core, size_of

_THRESHOLDS = (5, 8, 12, 20)
_SETTINGS = {"cameras' setting": (), "tactile setting": ("gel",)}
_READS = 200


def contact_masks(bench: Bench, videos: list[Path]) -> None:
    if not videos:
        print("Skipped: name real tactile video with --tactile-video.")
    for video in videos:
        folder = bench.scratch("touch")
        _compare(bench, f"{video.stem}, own packets", _remuxed(video, folder / "own.mp4"), None)
        recorded = _as_react_records(video, folder / "react.mp4")
        _compare(bench, f"{video.stem}, 640x480 4:4:4", recorded, None)
        _compare(bench, f"{video.stem}, resized to 224x224", recorded, (224, 224))


def _remuxed(video: Path, out: Path) -> Path:
    out.parent.mkdir(parents=True)
    with av.open(str(video)) as source, av.open(str(out), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    return out


def _as_react_records(video: Path, out: Path) -> Path:
    with av.open(str(video)) as source:
        frames = (frame.to_ndarray(width=640, height=480, format="rgb24") for frame in source.decode(video=0))
        Encoder("libx264", "yuv444p", (("crf", "18"),)).write(out, frames)
    return out


def _compare(bench: Bench, name: str, video: Path, size: tuple[int, int] | None) -> None:
    stores = {setting: video.with_name(f"{video.stem} {size} {setting}") for setting in ("exact", *_SETTINGS)}

    def write(setting: str) -> None:
        options = {"profile": "seek", "resize": size} if setting in _SETTINGS else {}
        stores[setting] = bench.scratch(f"touch/{stores[setting].name}")
        with epireel.writer(stores[setting], progress=False, **options) as writer:
            writer.add("lab/press", fps=30, streams={"gel": video}, tactile=_SETTINGS.get(setting, ()))

    write("exact")
    rows = len(epireel.open(stores["exact"])[0])
    source = _distances(epireel.open(stores["exact"]).windows(rows, size=size)[0]["gel"])
    with one_core():
        encoding = bench.medians({setting: partial(cpu_of, partial(write, setting)) for setting in _SETTINGS})
        reading = bench.medians({setting: partial(_random_row_cpu, stores[setting]) for setting in _SETTINGS})
    for setting, is_tactile in _SETTINGS.items():
        ours = _distances(epireel.open(stores[setting])[0]["gel"][:])
        overlaps = [_overlap(ours > threshold, source > threshold) for threshold in _THRESHOLDS]
        detail = ", ".join(f"{each:.2f} at {threshold}" for each, threshold in zip(overlaps, _THRESHOLDS, strict=True))
        bench.tell(f"{name}, {setting}: least IoU", min(overlaps), detail, least=0.9 if is_tactile else None)
        ours_kb, source_kb = (size_of(stores[each] / "arrays.zarr") / rows / 1e3 for each in (setting, "exact"))
        bench.tell(f"{name}, {setting}: kB a frame", ours_kb, f"source {source_kb:.1f}")
        bench.tell(f"{name}, {setting}: ms to convert a frame", 1000 * encoding[setting] / rows)
        bench.tell(f"{name}, {setting}: ms a random row", 1000 * reading[setting])


def _distances(frames: Array) -> Array:
    """Of each later pixel from the same one in the first frame, in RGB. Contact is where this passes a threshold."""
    return np.stack([np.linalg.norm(frame.astype(np.float32) - frames[0], axis=-1) for frame in frames[1:]])


def _overlap(ours: Array, theirs: Array) -> float:
    union = np.count_nonzero(ours | theirs)
    return np.count_nonzero(ours & theirs) / union if union else 1.0


def _random_row_cpu(store: Path) -> float:
    windows = epireel.open(store).windows(1, keys=["gel"])
    picks = np.random.default_rng(0).integers(len(windows), size=_READS).tolist()
    windows[0]
    return cpu_of(lambda: [windows[pick] for pick in picks]) / _READS
