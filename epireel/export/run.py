"""A selection as a LeRobot dataset or a link, written without LeRobot."""

import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from epireel.common.machine import usable_cores
from epireel.common.progress import Progress
from epireel.common.text import as_lines, counted, printable
from epireel.export.columns import times_of
from epireel.export.dataset import Dataset
from epireel.export.features import Camera, Form
from epireel.export.layouts import LinkLayout, Version2, Version3, sampled
from epireel.export.packets import Obstacle
from epireel.export.pictures import Images, Video
from epireel.export.plan import Plan, make_plan
from epireel.export.rows import Split, side_of
from epireel.export.side_files import copy_side_files
from epireel.export.staging import require_free, staged
from epireel.export.tasks import NO_TASK, Tasks
from epireel.export.videos import StreamImages, StreamVideos, joining_of
from epireel.readers.store import Store
from epireel.schema.errors import UsageError

# MERGED from notices.py: What a user should know about the tasks and pictures as they were written.


class PictureNotices:
    def __init__(self, cameras: dict[str, Camera]) -> None:
        self._cameras = cameras
        self._encoded = Counter[tuple[str, bool, Obstacle]]()
        self._at_cuts = Counter[tuple[str, bool]]()
        self._as_png, self._slow = Counter[str](), Counter[str]()

    def add(self, pictures: dict[str, Video | Images]) -> None:
        for key, each in pictures.items():
            name = self._cameras[key].name
            if isinstance(each, Images):
                self._as_png[name] += not each.are_copied
            elif each.why_encoded:
                self._encoded[name, each.is_lossless, each.why_encoded] += 1
            else:
                self._at_cuts[name, each.is_lossless] += each.encoded_frames
                self._slow[name] += each.hides_keyframes

    def sentences(self, dataset: Dataset) -> list[str]:
        episodes = counted(dataset.episodes, "episode")
        told = [
            f"{name} was re-encoded, {_loss(is_lossless)}, in {count:,} of {episodes}: {obstacle}."
            for (name, is_lossless, obstacle), count in sorted(self._encoded.items())
        ]
        told += [
            f"{name} has {counted(count, 'frame')} encoded anew, {_loss(is_lossless)}, where a cut falls inside a GOP."
            for (name, is_lossless), count in (+self._at_cuts).items()
        ]
        told += [
            f"{name} is PNG images of the store's pixels, without loss, in {count:,} of {episodes}."
            for name, count in (+self._as_png).items()
        ]
        told += [
            f"{name} has open GOPs in {count:,} of {episodes}. LeRobot would seek past frames, so their keyframes are "
            "not marked, and random reads are slow."
            for name, count in (+self._slow).items()
        ]
        for key, formats in dataset.formats.items():
            if len(kinds := sorted({f"{each.codec} {each.pixel_format}" for each in formats})) > 1:
                told.append(f"The files of {key} are {' and '.join(kinds)}. meta/info.json names the commonest.")
        return told


def _loss(is_lossless: bool) -> str:
    return "without loss" if is_lossless else "with some loss"


def task_notices(tasks: Tasks) -> list[str]:
    told = []
    if tasks.episodes_without:
        told.append(
            f'The task is "{NO_TASK}" for {counted(len(tasks.episodes_without), "episode")} of the store. Set one with '
            "`epireel label --set-task`, and export again."
        )
    if tasks.fillers:
        told.append(f"The table of tasks has {counted(tasks.fillers, 'filler')}, so that the original indices hold.")
    return told


# MERGED from gops.py: Whether a store suits a trainer that draws its rows uniformly at random.


def long_gop_warning(store: Store, numbers: Collection[int], streams: Collection[str]) -> str | None:
    """Of those episodes and streams. The catalog lists keyframes only where GOPs are long."""
    lengths = [
        np.diff([*each["rows"], row["frames"]]).max()
        for row in store.catalog.select(["frames", "keyframes"]).take(sorted(numbers)).to_pylist()
        for each in row["keyframes"]
        if each["stream"] in streams
    ]
    if not lengths:
        return None
    command = shlex.join(["epireel", "convert", store.storage.name, "--out", "fast", "--profile", "seek"])
    return (
        f"The store's video has up to {max(lengths):,} rows to a keyframe, and LeRobot reads rows at random, so "
        f"training will be slow. Make a copy with short GOPs, and link that: {command}"
    )


# MERGED from lerobot.py: A selection as a LeRobot dataset or a link, written without LeRobot.


_ACCOUNT = "meta/epireel.txt"
_HOW_TO_TRAIN = "Give lerobot-train --dataset.discover_packages_path=epireel.integrations.lerobot."


@dataclass(frozen=True)
class ExportSummary:
    out: Path
    is_link: bool
    episodes: int
    frames: int
    fps: float
    notices: list[str]
    left_out: list[str]

    def account(self) -> str:
        lines = [*(f"Note: {notice}" for notice in self.notices), "Left out:", *(f"  {x}" for x in self.left_out)]
        return as_lines(lines)

    def __str__(self) -> str:
        size = f"{counted(self.episodes, 'episode')}, {counted(self.frames, 'frame')} at {self.fps} fps"
        done = f"Linked {size}, in {self.out}. {_HOW_TO_TRAIN}" if self.is_link else f"Wrote {size}, to {self.out}."
        return f"{printable(done)}\n{self.account()}"


def export_lerobot(
    store: Store,
    out: Path,
    progress: Progress,
    version: str,
    link: bool,
    selection: Sequence[str],
    split: Split = "train",
) -> ExportSummary:
    """`selection` has the flags that chose the episodes, which a stale link repeats."""
    out = out.expanduser()
    require_free(out)
    selected, store = len(store), side_of(store, split)
    on_other_side = selected - len(store)
    is_excluded = store.catalog["excluded"].to_numpy()
    store, excluded = store.where(~is_excluded), store.where(is_excluded).catalog["id"].to_pylist()
    if excluded and not len(store):
        raise UsageError("Every episode of the selection is excluded. `epireel label --include` takes one back.")
    plan = make_plan(store, is_version_2 := version == "2.1", split)
    if on_other_side:
        why = "without test rows" if split == "test" else "that the source holds out, for `--split test`"
        plan.left_out.insert(0, f"{counted(on_other_side, 'episode')} {why}")
    if excluded:  # in the account, which stays with the dataset
        plan.left_out.insert(0, counted(len(excluded), "excluded episode"))
    with staged(out) as root, ExitStack() as cleanup:
        if link:
            dataset = Dataset(LinkLayout(root, plan, cleanup, store, out, selection, excluded))
        else:
            dataset = Dataset((Version2 if is_version_2 else Version3)(root, plan, cleanup))
        cleanup.callback((threads := ThreadPoolExecutor(usable_cores())).shutdown, cancel_futures=True)
        told = _write_episodes(store, plan, dataset, link, threads, progress)
        if not link:
            plan.left_out += copy_side_files(store, plan, root)
        notices = plan.notices + dataset.finish() + task_notices(dataset.tasks)
        notices += _link_notices(store, plan) if link else told.sentences(dataset)
        summary = ExportSummary(out, link, dataset.episodes, dataset.frames, plan.fps, notices, plan.left_out)
        (root / _ACCOUNT).write_text(summary.account() + "\n", encoding="utf-8")
    return summary


def _link_notices(store: Store, plan: Plan) -> list[str]:
    warning = long_gop_warning(store, plan.segments, [camera.name for camera in plan.features.cameras.values()])
    return [warning] if warning else []


def _write_episodes(
    store: Store, plan: Plan, dataset: Dataset, link: bool, threads: Executor, progress: Progress
) -> PictureNotices:
    notices, cameras = PictureNotices(plan.features.cameras), plan.features.cameras.items()
    as_video = [] if link else [(key, each) for key, each in cameras if each.form is Form.VIDEO]
    joinings = {key: joining_of(store, plan.segments, each.name) for key, each in as_video}
    with progress.counting("Exporting", sum(map(len, plan.segments.values())), "segment"):
        for number, segments in plan.segments.items():
            data = store.episode(number)
            videos = {key: StreamVideos(data, each, plan.fps, joinings[key]) for key, each in as_video}
            images = {key: StreamImages(data, each) for key, each in cameras if key not in videos}
            for start, stop in segments:
                times = times_of(data, start, stop, plan.clock)
                jobs: dict[str, Future[Video | Images]] = {}
                for key, camera in cameras:
                    if link:
                        jobs[key] = threads.submit(sampled, data, camera, start, stop)
                    elif key in videos:
                        jobs[key] = threads.submit(videos[key].write, dataset.video_path(key), start, stop)
                    else:
                        jobs[key] = threads.submit(images[key].collect, start, stop)
                pictures = {key: job.result() for key, job in jobs.items()}
                dataset.add(data, start, stop, times, pictures)
                notices.add(pictures)
                progress.advance(f"exported rows {start}:{stop} of {data.id}")
    return notices
