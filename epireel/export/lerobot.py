"""A selection as a LeRobot v3 dataset, written without LeRobot."""

from collections import Counter
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ..common.machine import usable_cores
from ..common.progress import Progress
from ..common.text import counted, printable
from ..readers.store import Selection
from .dataset import Dataset, new_dataset
from .plan import Plan, make_plan
from .staging import require_free, staged
from .videos import StreamVideos

_ACCOUNT = "meta/epireel.txt"


@dataclass(frozen=True)
class ExportSummary:
    out: Path
    episodes: int
    frames: int
    fps: int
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
                encoded = _write_episodes(store, plan, dataset, threads, progress)
            finally:
                threads.shutdown(cancel_futures=True)
        notices = plan.notices + _encoding_notices(encoded, dataset.episodes)
        summary = ExportSummary(out, dataset.episodes, dataset.frames, plan.fps, notices, plan.left_out)
        (root / _ACCOUNT).write_text(summary.account() + "\n", encoding="utf-8")
    return summary


def _write_episodes(
    store: Selection, plan: Plan, dataset: Dataset, threads: Executor, progress: Progress
) -> Counter[tuple[str, str]]:
    """Gives how many videos were encoded again, by stream and reason."""
    encoded = Counter[tuple[str, str]]()
    with progress.counting("Exporting", sum(map(len, plan.segments.values())), "segment"):
        for number, segments in plan.segments.items():
            data = store.episode(number)
            streams = {name: StreamVideos(data, name, plan.fps) for name in plan.streams}
            for start, stop in segments:
                jobs = {
                    name: threads.submit(stream.write, dataset.video_path(name), start, stop)
                    for name, stream in streams.items()
                }
                videos = {name: job.result() for name, job in jobs.items()}
                dataset.add(data, start, stop, videos)
                encoded.update((name, video.why_encoded) for name, video in videos.items() if video.why_encoded)
                progress.advance(f"exported rows {start}:{stop} of {data.id}")
    return encoded


def _encoding_notices(encoded: Counter[tuple[str, str]], episodes: int) -> list[str]:
    return [
        f"{stream} was re-encoded, with some loss, in {count:,} of {counted(episodes, 'episode')}: {reason}."
        for (stream, reason), count in sorted(encoded.items())
    ]
