"""Recordings made from a real clip, with each producer's encoder settings. They are kept between runs."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.converters.karma import sample as karma
from epireel.converters.ph2d import sample as ph2d
from epireel.converters.react import sample as react
from epireel.schema.spans import Array

CAMERAS = ("top", "left", "right")
REACT_STREAMS = ("view_left", "view_middle", "view_right", "tactile_left", "tactile_right")
REACT_KEY = "2026-05-10/episode_000"
EPISODE_ROWS, EPISODES, REACT_ROWS = 1750, 12, 6700
_MOST_CLIP_FRAMES = 1000


@dataclass
class Footage:
    clip: Path
    root: Path

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        folder = self.root / name
        if not (folder / ".made").exists():
            print(f"(making {name})", flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            make(folder)
            (folder / ".made").touch()
        return folder

    @cached_property
    def _pixels(self) -> list[Array]:
        with av.open(str(self.clip)) as container:
            frames = zip(container.decode(video=0), range(_MOST_CLIP_FRAMES), strict=False)
            return [frame.to_ndarray(width=640, height=480, format="rgb24") for frame, _ in frames]

    def frames(self, camera: int, count: int) -> Iterator[Array]:
        """The clip forward and back, so that it has no cut. Each camera starts elsewhere."""
        period = max(1, 2 * len(self._pixels) - 2)
        for number in range(count):
            place = (number + camera * period // 5) % period
            yield self._pixels[min(place, period - place)]

    def _videos(self) -> Path:
        def make(folder: Path) -> None:
            for number, camera in enumerate(CAMERAS):
                karma.ENCODER.write(folder / f"{camera}.mp4", self.frames(number, EPISODE_ROWS))

        return self.made("karma-videos", make)

    def karma(self, name: str, episodes: int, rows: int, rates: tuple[float, ...] = (30, 30, 30)) -> Path:
        """Episodes that share their files, through hard links."""

        def make(root: Path) -> None:
            first = root / "20260602" / "episode_100000_00000000"
            first.mkdir(parents=True)
            karma.write_meta(first, karma.START_S)
            for number, (camera, rate) in enumerate(zip(CAMERAS, rates, strict=True)):
                _repeat(self._videos() / f"{camera}.mp4", first / f"camera_{camera}-images-rgb.mp4", rows)
                np.save(
                    first / f"camera_{camera}-rgb-timestamp.npy",
                    karma.START_S + 0.004 * number + np.arange(rows) / rate,
                )
            _write_arms(first, rows / min(rates))
            for number in range(1, episodes):
                shutil.copytree(first, first.with_name(f"episode_100000_{number:08x}"), copy_function=os.link)

        return self.made(name, make)

    def react(self) -> Path:
        """A task folder with one uncorrected episode. Three GOPs of each stream are encoded, and then repeated."""

        def make(root: Path) -> None:
            task = root / "data" / "bench"
            (task / "videos" / REACT_KEY).mkdir(parents=True)
            for number, name in enumerate(REACT_STREAMS):
                react.ENCODER.write(root / "piece.mp4", self.frames(number, 750))
                react.ENCODER.write(root / "end.mp4", self.frames(number, REACT_ROWS % 750))
                _join(
                    [root / "piece.mp4"] * (REACT_ROWS // 750) + [root / "end.mp4"],
                    task / "videos" / REACT_KEY / f"{name}.mp4",
                )
            for name in ("piece.mp4", "end.mp4"):
                (root / name).unlink()
            random, rows = np.random.default_rng(0), np.arange(REACT_ROWS)
            table = {"frame_idx": rows.astype(np.int32), "timestamp": 1_778_400_000 + rows / 29.9}
            for side in ("left", "right"):
                table[f"sensor_{side}_pose"] = pa.array(list(random.random((REACT_ROWS, 7), np.float32)))
                table |= {
                    f"tactile_{side}_{n}": random.random(REACT_ROWS, np.float32) for n in ("intensity", "area", "mixed")
                }
            (task / "meta" / REACT_KEY).parent.mkdir(parents=True)
            pq.write_table(pa.table(table), task / "meta" / f"{REACT_KEY}.parquet")
            react.write_index(task, {REACT_KEY: (REACT_ROWS, {})})

        return self.made("react", make) / "data" / "bench"

    def ph2d(self) -> Path:
        def make(root: Path) -> None:
            values = np.random.default_rng(0).random((2, 600, 128), np.float32)
            datasets = {"observation.state": values[0], "action": values[1]}
            for number, side in enumerate(("left", "right")):
                datasets[f"observation.image.{side}"] = ph2d.padded_jpegs(self.frames(number, 600))
            ph2d.write_file(
                root / "001" / "processed_episode_0.hdf5", datasets, {"description": "bench", "embodiment": "h1"}
            )
            ph2d.write_metadata(root, {"001": "h1"})

        return self.made("ph2d", make)

    def small(self, episodes: int) -> Path:
        """Many karma episodes of one second and 64x48 pixels. Each has its own values, so none is a duplicate."""

        def make(root: Path) -> None:
            first = root / "20260101" / "episode_100000_00000000"
            first.mkdir(parents=True)
            karma.write_meta(first, karma.START_S)
            for number, camera in enumerate(CAMERAS):
                frames = (
                    cv2.resize(frame, (64, 48), interpolation=cv2.INTER_AREA) for frame in self.frames(number, 30)
                )
                karma.ENCODER.write(first / f"camera_{camera}-images-rgb.mp4", frames)
                np.save(first / f"camera_{camera}-rgb-timestamp.npy", karma.START_S + np.arange(30) / 30)
            for number in range(1, episodes):
                folder = root / f"2026{1 + number // 1000:02d}01" / f"episode_100000_{number:08x}"
                shutil.copytree(first, folder, copy_function=os.link)
                _write_arms(folder, 1.0, number)
            _write_arms(first, 1.0)

        return self.made(f"distinct-{episodes}", make)


def _write_arms(folder: Path, seconds: float, seed: int = 0) -> None:
    """Sensor noise in every value, as full-length decimals: the costly case for JSON."""
    random = np.random.default_rng(seed)

    def state() -> dict[str, list[float]]:
        parts = {"joint": 6, "gripper": 1}
        return {
            f"{part}_{kind}": random.normal(size=n).tolist()
            for part, n in parts.items()
            for kind in ("pos", "vel", "eff")
        }

    def stamps(period: float) -> list[int]:
        return [int((karma.START_S + t) * 1e9) for t in np.arange(0, seconds + 0.02, period)]

    for side in ("left", "right"):
        karma.write_mcap(folder / f"{side}.mcap", ((f"/{side}/joint_state", time, state()) for time in stamps(0.005)))
    commands = (
        (f"/molmoact2_policy/{side}_pos", time, {"joint_pos": random.normal(size=7).tolist()})
        for time in stamps(0.1)
        for side in ("left", "right")
    )
    karma.write_mcap(folder / "molmoact2_policy.mcap", commands)


def _repeat(source: Path, target: Path, frames: int) -> None:
    _join([source] * -(-frames // EPISODE_ROWS), target, frames)


def _join(sources: list[Path], target: Path, most: int | None = None) -> None:
    """Copy the packets of 30 fps videos end to end."""
    with av.open(str(target), "w") as out:
        stream, count = None, 0
        for source in sources:
            with av.open(str(source)) as container:
                video, before = container.streams.video[0], count
                stream = stream or out.add_stream_from_template(video, opaque=True)
                for packet in container.demux(video):
                    if packet.size and count != most:
                        shift = int(Fraction(before, 30) / video.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        out.mux(packet)
                        count += 1
