"""`epireel report`: static pages that open from disk, with no server and no network."""

import os
import re
from collections.abc import Callable, Collection, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from epireel.checks.cache import load_survey, remembered_lags
from epireel.checks.kinds import Finding
from epireel.checks.marks import current
from epireel.common.machine import usable_cores
from epireel.common.progress import Progress
from epireel.common.text import as_lines, counted
from epireel.converters.pipeline.executors import run_in_processes
from epireel.pages import pictures as previews
from epireel.pages.episode import damaged_context, page_context, page_mosaic
from epireel.pages.overview import LISTING, listing_script, overview_context, page_name, without_paths
from epireel.pages.pictures import Mosaic, encode_movie
from epireel.pages.templating import assets, design, report_page
from epireel.readers.episode import Episode, OpenStore, parse_keys
from epireel.readers.store import Store
from epireel.schema import VERSION, catalog
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.layout import checksum
from epireel.schema.storage import Storage

# MERGED from report_folder.py: The folder of a report: which files in it are ours, and what its pages were made from.


INDEX, EPISODES = "index.html", "episodes"
_MARKER, _STAMPS = "epireel-report.txt", "stamps.json"
_MARKER_TEXT = f"`epireel report` wrote this folder, and brings it up to date when run again. Open {INDEX}.\n"
_OF_RELEASE_1 = ("episode.js",)
_EPISODE_FILE = re.compile(r"\w+-[0-9a-f]+(\.[0-9a-f]+)?\.(html|mp4|jpg)")
_UNFINISHED = ".tmp"
_LEFT_BY_FILE_MANAGERS = (".DS_Store", "Thumbs.db", "desktop.ini")


def write_whole(path: Path, content: bytes) -> None:
    """A run that is cut off must leave no half of a file, which the next would keep."""
    unfinished = path.with_name(path.name + _UNFINISHED)
    unfinished.write_bytes(content)
    os.replace(unfinished, path)


def prepare(out: Path) -> set[str]:
    """Write the shared files. Gives the names of the episodes' files that an earlier report left."""
    if out.parts and re.fullmatch(r"[a-z][a-z0-9]+:", out.parts[0]):
        raise UsageError("A report is written to a folder on this machine. Give one as --out, and upload it then.")
    earlier = _earlier_report(out)
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).write_text(_MARKER_TEXT, "utf-8")  # first, so that a run that is cut off can be run again
    (out / EPISODES).mkdir(exist_ok=True)
    for name, content in assets().items():
        write_whole(out / name, content)
    return {path.name for path in earlier if path.parent.name == EPISODES and path.parent != out}


def read_stamps(out: Path) -> dict[str, str]:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode((out / _STAMPS).read_bytes(), type=dict[str, str])
    return {}


def write_stamps(out: Path, stamps: dict[str, str]) -> None:
    write_whole(out / _STAMPS, msgspec.json.encode(stamps, order="sorted"))


def tidy(out: Path, kept: Collection[str]) -> None:
    """Delete every episode's file but these."""
    for name in os.listdir(out / EPISODES):
        if name not in kept and _EPISODE_FILE.fullmatch(name.removesuffix(_UNFINISHED)):
            (out / EPISODES / name).unlink()
    for name in _OF_RELEASE_1:
        (out / name).unlink(missing_ok=True)


def _earlier_report(out: Path) -> list[Path]:
    """Nothing is touched unless all in the folder is ours."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a new or empty folder as --out.")
    folder, own_names = out / EPISODES, {_MARKER, _STAMPS, INDEX, LISTING, *assets(), *_OF_RELEASE_1}
    found = [path for path in out.glob("*") if path.name not in _LEFT_BY_FILE_MANAGERS]
    is_report = (out / _MARKER).is_file()
    if is_report and folder.is_dir() and not folder.is_symlink():
        found.remove(folder)
        found += [path for path in folder.iterdir() if path.name not in _LEFT_BY_FILE_MANAGERS]
    for path in sorted(found):
        name = path.name.removesuffix(_UNFINISHED)
        is_named_so = _EPISODE_FILE.fullmatch(name) if path.parent == folder else name in own_names
        if not (is_report and is_named_so and path.is_file() and not path.is_symlink()):
            raise UsageError(
                f"{out} holds {path.relative_to(out)}, which is no part of a report. Give a new or empty folder as "
                "--out, or one with only an earlier report."
            )
    return found


# MERGED from report_job.py: One episode's files in a report. Its pictures are the tiles of a video, so they always
# show the same row.


VIDEO_ROWS = 1800
"""A longer episode has several videos, so that a page loads only what it shows."""
_MOST_BYTES = 20_000_000
_VIDEO_RATE = 30
_GOP = 15


class Outcome(NamedTuple):
    id: str
    cause: str | None = None
    """Why the episode could not be read."""


@dataclass(frozen=True)
class PageJob:
    storage: Storage
    row: dict[str, Any]
    findings: list[Finding]
    """As the last check gave them, with the dismissed ones."""
    folder: Path
    is_alone: bool = True
    """No other job runs beside it, so it may take every core."""

    @property
    def id(self) -> str:
        return str(self.row["id"])

    @property
    def stamp(self) -> str:
        """Of all that the page is made from. A field that only other episodes have is no part of it."""
        own = [self.row[name] for name in catalog.SCHEMA.names]
        return checksum(repr((design(), own, self.findings, self.videos)).encode())[:16]

    @property
    def videos(self) -> list[str]:
        """Named by what they show. So a label keeps them, and no page can meet the pictures of another shift."""
        if not any(key.is_picture for key in parse_keys(self.row["keys"]).values()):
            return []
        parts = ((VERSION, self.row["arrays"], start, VIDEO_ROWS) for start in range(0, self.row["frames"], VIDEO_ROWS))
        return [self._named(f"{checksum(repr(part).encode())[:12]}.mp4") for part in parts]

    @property
    def pictures(self) -> list[str]:
        return [self._named("jpg"), *videos] if (videos := self.videos) else []

    @property
    def page(self) -> str:
        return self._named("html")

    def execute(self) -> Outcome:
        data = self._reader()
        try:
            mosaic = page_mosaic(data)
            context = page_context(data, mosaic, list(current(data, self.findings)))
            if mosaic:
                self._write_pictures(data, mosaic)
        except StoreError as error:
            return self.failed(str(error))
        context["script_data"]["videos"] = {"names": self.videos, "rows": VIDEO_ROWS, "rate": _VIDEO_RATE}
        write_whole(self.folder / self.page, report_page("episode", **context))
        return Outcome(self.id)

    def failed(self, cause: str) -> Outcome:
        return Outcome(self.id, cause if cause.startswith(self.id) else f"{self.id}: {cause}")

    def probe(self) -> Callable[[], bool]:
        return self.folder.is_dir

    def write_damaged(self, cause: str) -> None:
        write_whole(self.folder / self.page, report_page("episode", **damaged_context(self._reader(), cause)))

    def _reader(self) -> Episode:
        return Episode(OpenStore(self.storage, {}), self.row)

    def _named(self, suffix: str) -> str:
        return f"{page_name(self.row['record'])}.{suffix}"

    def _write_pictures(self, data: Episode, mosaic: Mosaic) -> None:
        if not all((self.folder / name).exists() for name in self.pictures):
            write_whole(self.folder / self._named("jpg"), previews.thumbnail(data, data.frames // 2))
        for start, name in zip(range(0, data.frames, VIDEO_ROWS), self.videos, strict=True):
            if not (self.folder / name).exists():
                count, rate = min(VIDEO_ROWS, data.frames - start), Fraction(_VIDEO_RATE)
                with closing(mosaic.pictures(slice(start, start + count), self.is_alone)) as pictures:
                    movie = encode_movie(pictures, count, mosaic.size, rate, _MOST_BYTES, _GOP, self.is_alone)
                write_whole(self.folder / name, movie)


# MERGED from report.py: `epireel report`: static pages that open from disk, with no server and no network.


_PAGES_WORTH_A_WORKER = 30


def write_report(store: Store, out: Path, progress: Progress, workers: int | None = None) -> Path:
    """Gives the first page. A damaged episode gets a page that says so, and StoreError is raised at the end."""
    present, earlier = prepare(out), read_stamps(out)
    jobs = {data.id: _job(data, out) for data in store}
    stamps, failed = {episode: job.stamp for episode, job in jobs.items()}, dict[str, str]()
    done = {
        episode: stamps[episode]
        for episode, job in jobs.items()
        if earlier.get(episode) == stamps[episode] and present.issuperset([job.page, *job.pictures])
    }
    due = [job for episode, job in jobs.items() if episode not in done]
    write_stamps(out, done)  # so that none vouches for a page that a killed run has replaced
    try:
        with progress.counting("Reporting", len(due), "episode"), closing(_run(due, present, workers)) as outcomes:
            for episode, cause in outcomes:
                if cause is None:
                    done[episode] = stamps[episode]
                else:
                    failed[episode] = cause
                    jobs[episode].write_damaged(without_paths(cause, store))
                progress.advance(episode if cause is None else f"failed {episode}")
    finally:
        write_stamps(out, done)
    causes = [failed[episode] for episode in sorted(failed)]
    write_whole(out / LISTING, listing_script(store.catalog, {name: s[:8] for name, s in done.items()}, failed))
    write_whole(out / INDEX, report_page("overview", **overview_context(store, causes, remembered_lags(store))))
    pictures = (name for episode in done for name in jobs[episode].pictures)
    tidy(out, {*pictures, *(job.page for job in jobs.values())})
    if len(due) < len(jobs):
        progress.say(f"{counted(len(jobs) - len(due), 'episode')} had not changed.")
    if failed:
        opening = f"{counted(len(failed), 'episode')} could not be read. The rest is in {out / INDEX}."
        raise StoreError(as_lines([opening, *(f"  {cause}" for cause in causes)]))
    return out / INDEX


def _job(data: Episode, out: Path) -> PageJob:
    survey = load_survey(data)
    return PageJob(data.store.storage, data.row, survey.findings if survey else [], out.absolute() / EPISODES)


def _run(jobs: list[PageJob], present: set[str], workers: int | None) -> Generator[Outcome, None, None]:
    """Starting a worker costs more than a few pages whose videos are there."""
    filming = sum(not present.issuperset(job.pictures) for job in jobs)
    count = max(1, min(workers or usable_cores(), filming + len(jobs) // _PAGES_WORTH_A_WORKER))
    longest_first = sorted(jobs, key=lambda job: -job.row["frames"])
    return run_in_processes([replace(job, is_alone=count == 1) for job in longest_first], count)
