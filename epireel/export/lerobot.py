"""A selection as a LeRobot v3 dataset, written without LeRobot."""

from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ..common.machine import usable_cores
from ..common.progress import Progress
from ..common.text import counted, printable
from ..readers.store import Selection
from .dataset import Dataset, new_dataset
from .features import Form
from .images import StreamImages
from .notices import PictureNotices, task_notices
from .pictures import Images, Video
from .plan import Plan, make_plan
from .staging import require_free, staged
from .times import times_of
from .videos import StreamVideos

_ACCOUNT = "meta/epireel.txt"


@dataclass(frozen=True)
class ExportSummary:
    out: Path
    episodes: int
    frames: int
    fps: float
    notices: list[str]
    left_out: list[str]

    def account(self) -> str:
        lines = [*(f"Note: {notice}" for notice in self.notices), "Left out:", *(f"  {x}" for x in self.left_out)]
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        size = f"{counted(self.episodes, 'episode')}, {counted(self.frames, 'frame')} at {self.fps} fps"
        return f"{printable(f'Wrote {size}, to {self.out}.')}\n{self.account()}"


def export_lerobot(store: Selection, out: Path, progress: Progress) -> ExportSummary:
    out = out.expanduser()
    require_free(out)
    plan = make_plan(store)
    with staged(out) as root:
        with new_dataset(root, plan) as dataset:
            threads = ThreadPoolExecutor(usable_cores())
            try:
                told = _write_episodes(store, plan, dataset, threads, progress)
            finally:
                threads.shutdown(cancel_futures=True)
        notices = plan.notices + task_notices(dataset.tasks) + told.sentences(dataset)
        summary = ExportSummary(out, dataset.episodes, dataset.frames, plan.fps, notices, plan.left_out)
        (root / _ACCOUNT).write_text(summary.account() + "\n", encoding="utf-8")
    return summary


def _write_episodes(
    store: Selection, plan: Plan, dataset: Dataset, threads: Executor, progress: Progress
) -> PictureNotices:
    notices, cameras = PictureNotices(plan.features.cameras), plan.features.cameras.items()
    with progress.counting("Exporting", sum(map(len, plan.segments.values())), "segment"):
        for number, segments in plan.segments.items():
            data = store.episode(number)
            videos = {key: StreamVideos(data, camera, plan.fps) for key, camera in cameras if camera.form is Form.VIDEO}
            images = {key: StreamImages(data, camera) for key, camera in cameras if key not in videos}
            for start, stop in segments:
                times = times_of(data, start, stop, plan.fps, plan.features)
                jobs: dict[str, Future[Video | Images]] = {}
                for key, stream in videos.items():
                    jobs[key] = threads.submit(stream.write, dataset.video_path(key), start, stop, times.delay)
                for key, each in images.items():
                    jobs[key] = threads.submit(each.collect, start, stop)
                pictures = {key: job.result() for key, job in jobs.items()}
                dataset.add(data, start, stop, times, pictures)
                notices.add(pictures)
                progress.advance(f"exported rows {start}:{stop} of {data.id}")
    return notices
