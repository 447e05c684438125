"""A selection as a LeRobot dataset or a link, written without LeRobot."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from epireel.common.machine import usable_cores
from epireel.common.progress import Progress
from epireel.common.text import as_lines, counted, printable
from epireel.export.dataset import Dataset
from epireel.export.features import Form
from epireel.export.gops import long_gop_warning
from epireel.export.images import StreamImages
from epireel.export.layout_link import LinkLayout, sampled
from epireel.export.layout_v2 import Version2
from epireel.export.layout_v3 import Version3
from epireel.export.notices import PictureNotices, task_notices
from epireel.export.pictures import Images, Video
from epireel.export.plan import Plan, make_plan
from epireel.export.rows import Split, side_of
from epireel.export.side_files import copy_side_files
from epireel.export.staging import require_free, staged
from epireel.export.times import times_of
from epireel.export.videos import StreamVideos, joining_of
from epireel.readers.store import Store
from epireel.schema.errors import UsageError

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
