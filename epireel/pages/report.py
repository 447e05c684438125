"""`epireel report`: static pages that open from disk or from any web server, and name no path of this machine.

An episode's pictures are scaled, lossy tiles of H.264 videos that have a frame for every row. So every stream of every
episode is decoded once. A later run into the same folder makes only what changed: the page after a label or a check,
and the videos too after a shift. It also continues an interrupted run.
"""

import os
import re
from collections.abc import Callable, Collection, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from epireel.checks.known import Known, known_by_episode
from epireel.common.machine import usable_cores
from epireel.common.progress import Progress
from epireel.common.text import as_lines, counted
from epireel.converters.pipeline.executors import run_in_processes
from epireel.pages.episode import MOSAIC_WIDTHS, Page, damaged_page, episode_page, page_mosaic
from epireel.pages.first_page import overview_context
from epireel.pages.listing import LISTING, listing_script
from epireel.pages.overview import page_name, without_paths
from epireel.pages.pictures import Mosaic, encode_movie, thumbnail
from epireel.pages.templating import assets, design_hash, plotly_name, plotly_script, report_page
from epireel.readers.episode import Episode, parse_keys
from epireel.readers.opened import OpenStore
from epireel.readers.store import Store
from epireel.schema import VERSION, catalog
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.layout import checksum
from epireel.schema.migrations.saved_files import FORMER_REPORT_FILES
from epireel.schema.storage import Storage

_INDEX, _EPISODES = "index.html", "episodes"
_MARKER, _STAMPS = "epireel-report.txt", "stamps.json"
_MARKER_TEXT = f"`epireel report` wrote this folder, and brings it up to date when run again. Open {_INDEX}.\n"
_EPISODE_FILE = re.compile(r"\w+-[0-9a-f]+(\.[0-9a-f]+)?\.(html|mp4|jpg|js)")
_PLOTLY_FILE = re.compile(r"plotly-\d[\w.+]*\.js")
_UNFINISHED = ".tmp"
_LEFT_BY_FILE_MANAGERS = (".DS_Store", "Thumbs.db", "desktop.ini")

_VIDEO_ROWS = 1800
"""A longer episode has several videos, so that a page loads only what it shows."""
_MOST_BYTES = 40_000_000
_VIDEO_RATE = 30
_GOP = 15

_PAGES_WORTH_A_WORKER = 30


def write_report(store: Store, out: Path, progress: Progress, workers: int | None = None) -> Path:
    """Returns the first page. A damaged episode gets a page that says so, and StoreError is raised at the end."""
    present, earlier = _prepare_folder(out), _read_stamps(out)
    known, folder = known_by_episode(store), out.absolute() / _EPISODES
    jobs = {each.id: PageJob(each.storage, each.row, known[each.id], folder) for each in store}
    failed = dict[str, str]()
    done = {
        episode_id: stamp
        for episode_id, job in jobs.items()
        if (stamp := earlier.get(episode_id, "")).startswith(job.stamp) and present.issuperset(job.files(stamp))
    }
    outdated = [job for episode_id, job in jobs.items() if episode_id not in done]
    _write_stamps(out, done)  # if this run is killed, no old stamp may remain for a page that it replaced
    try:
        with (
            progress.counting("Reporting", len(outdated), "episode"),
            closing(_run(outdated, present, workers)) as outcomes,
        ):
            for episode_id, cause, stamp in outcomes:
                if cause is None:
                    done[episode_id] = stamp
                else:
                    failed[episode_id] = cause
                    jobs[episode_id].write_damaged(without_paths(cause, store))
                progress.advance(episode_id if cause is None else f"failed {episode_id}")
    finally:
        _write_stamps(out, done)
    causes = [failed[episode_id] for episode_id in sorted(failed)]
    versions = {episode_id: stamp[:8] for episode_id, stamp in done.items()}
    _write_atomically(out / LISTING, listing_script(store.catalog, versions, failed, known))
    _write_atomically(out / _INDEX, report_page("overview", **overview_context(store, causes)))
    files = (name for episode_id, stamp in done.items() for name in jobs[episode_id].files(stamp))
    _delete_outdated(out, {*files, *(job.page for job in jobs.values())})
    if len(outdated) < len(jobs):
        progress.say(f"{counted(len(jobs) - len(outdated), 'episode')} had not changed.")
    if failed:
        heading = f"{counted(len(failed), 'episode')} could not be read. The report of the others is {out / _INDEX}."
        raise StoreError(as_lines([heading, *(f"  {cause}" for cause in causes)]))
    return out / _INDEX


class Outcome(NamedTuple):
    id: str
    cause: str | None = None
    """Why the episode could not be read."""
    stamp: str = ""
    """The job's, and then how many scripts with further values the page has."""


@dataclass(frozen=True)
class PageJob:
    """Writes the files of one episode. It may run in another process."""

    storage: Storage
    row: dict[str, Any]
    known: Known
    folder: Path
    is_alone: bool = True
    """No other job runs beside it, so it may use every core."""

    @property
    def id(self) -> str:
        return str(self.row["id"])

    @property
    def stamp(self) -> str:
        """A hash of everything that the page is made from. Fields that only other episodes have do not count."""
        values = [self.row[name] for name in catalog.SCHEMA.names]
        return checksum(repr((design_hash(), values, self.known, self.videos)).encode())[:16]

    @property
    def videos(self) -> list[str]:
        """The names depend on the content, so a label keeps the videos, and a shift gives new ones."""
        if not any(key.is_picture for key in parse_keys(self.row["keys"]).values()):
            return []
        made_from = VERSION, self.row["arrays"], MOSAIC_WIDTHS, _VIDEO_ROWS
        parts = ((*made_from, start) for start in range(0, self.row["frames"], _VIDEO_ROWS))
        return [self._named(f"{checksum(repr(part).encode())[:12]}.mp4") for part in parts]

    @property
    def pictures(self) -> list[str]:
        return [self._named("jpg"), *videos] if (videos := self.videos) else []

    @property
    def page(self) -> str:
        return self._named("html")

    def files(self, stamp: str) -> list[str]:
        """All that the run which gave this stamp has written."""
        count = stamp.partition("+")[2]
        blocks = range(1, 1 + int(count)) if count.isdecimal() else ()
        return [self.page, *self.pictures, *(self._block(stamp, block) for block in blocks)]

    def execute(self) -> Outcome:
        episode = self._episode()
        try:
            mosaic = page_mosaic(episode)
            page = episode_page(episode, mosaic, self.known)
            if mosaic:
                self._write_pictures(episode, mosaic)
        except StoreError as error:
            return self.failed(str(error))
        return Outcome(self.id, stamp=self._write_page(page))

    def failed(self, cause: str) -> Outcome:
        return Outcome(self.id, cause if cause.startswith(self.id) else f"{self.id}: {cause}")

    def probe(self) -> Callable[[], bool]:
        return self.folder.is_dir

    def write_damaged(self, cause: str) -> None:
        self._write_page(damaged_page(self._episode(), cause))

    def _write_page(self, page: Page) -> str:
        stamp = f"{self.stamp}+{len(page.series.blocks) - 1}"
        for block in range(1, len(page.series.blocks)):
            _write_atomically(self.folder / self._block(stamp, block), page.series.script(block))
        videos = {"names": self.videos, "rows": _VIDEO_ROWS, "rate": _VIDEO_RATE}
        context = page.finished(partial(self._block, stamp), videos=videos)
        _write_atomically(self.folder / self.page, report_page("episode", **context))
        return stamp

    def _block(self, stamp: str, block: int) -> str:
        return self._named(f"{stamp[:12]}{block:x}.js")

    def _episode(self) -> Episode:
        return Episode(OpenStore(self.storage, {}), self.row)

    def _named(self, suffix: str) -> str:
        return f"{page_name(self.row['record'])}.{suffix}"

    def _write_pictures(self, episode: Episode, mosaic: Mosaic) -> None:
        if not all((self.folder / name).exists() for name in self.pictures):
            _write_atomically(self.folder / self._named("jpg"), thumbnail(episode, episode.frames // 2))
        for start, name in zip(range(0, episode.frames, _VIDEO_ROWS), self.videos, strict=True):
            if not (self.folder / name).exists():
                count, rate = min(_VIDEO_ROWS, episode.frames - start), Fraction(_VIDEO_RATE)
                with closing(mosaic.pictures(slice(start, start + count), self.is_alone)) as pictures:
                    movie = encode_movie(pictures, count, mosaic.size, rate, _MOST_BYTES, _GOP, self.is_alone)
                _write_atomically(self.folder / name, movie)


def _run(jobs: list[PageJob], present: set[str], workers: int | None) -> Generator[Outcome, None, None]:
    """Starting a worker costs more than a few pages whose videos exist already."""
    with_videos = sum(not present.issuperset(job.pictures) for job in jobs)
    count = max(1, min(workers or usable_cores(), with_videos + len(jobs) // _PAGES_WORTH_A_WORKER))
    longest_first = sorted(jobs, key=lambda job: -job.row["frames"])
    return run_in_processes([replace(job, is_alone=count == 1) for job in longest_first], count)


def _write_atomically(path: Path, content: bytes) -> None:
    """An interrupted run must not leave half of a file, which the next run would keep."""
    unfinished = path.with_name(path.name + _UNFINISHED)
    unfinished.write_bytes(content)
    os.replace(unfinished, path)


def _prepare_folder(out: Path) -> set[str]:
    """Writes the shared files. Returns the names of the episodes' files that an earlier report left."""
    if out.parts and re.fullmatch(r"[a-z][a-z0-9]+:", out.parts[0]):
        raise UsageError("--out must be a folder on this machine. Write the report there, and then upload it.")
    earlier = _earlier_report(out)
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).write_text(_MARKER_TEXT, "utf-8")  # first, so that an interrupted run can be continued
    (out / _EPISODES).mkdir(exist_ok=True)
    for name, content in assets().items():
        _write_atomically(out / name, content)
    if not (out / plotly_name()).exists():
        _write_atomically(out / plotly_name(), plotly_script())
    return {path.name for path in earlier if path.parent.name == _EPISODES and path.parent != out}


def _read_stamps(out: Path) -> dict[str, str]:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode((out / _STAMPS).read_bytes(), type=dict[str, str])
    return {}


def _write_stamps(out: Path, stamps: dict[str, str]) -> None:
    _write_atomically(out / _STAMPS, msgspec.json.encode(stamps, order="sorted"))


def _delete_outdated(out: Path, kept: Collection[str]) -> None:
    """Deletes the episodes' files, except these."""
    for name in os.listdir(out / _EPISODES):
        if name not in kept and _EPISODE_FILE.fullmatch(name.removesuffix(_UNFINISHED)):
            (out / _EPISODES / name).unlink()
    for name in {*FORMER_REPORT_FILES, *filter(_PLOTLY_FILE.fullmatch, os.listdir(out))} - {plotly_name()}:
        (out / name).unlink(missing_ok=True)


def _earlier_report(out: Path) -> list[Path]:
    """The files of an earlier report. A folder with any other file is refused."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a new or empty folder as --out.")
    folder, known_names = out / _EPISODES, {_MARKER, _STAMPS, _INDEX, LISTING, *assets(), *FORMER_REPORT_FILES}
    found = [path for path in out.glob("*") if path.name not in _LEFT_BY_FILE_MANAGERS]
    is_report = (out / _MARKER).is_file()
    if is_report and folder.is_dir() and not folder.is_symlink():
        found.remove(folder)
        found += [path for path in folder.iterdir() if path.name not in _LEFT_BY_FILE_MANAGERS]
    for path in sorted(found):
        name = path.name.removesuffix(_UNFINISHED)
        is_shared = name in known_names or _PLOTLY_FILE.fullmatch(name)
        is_known = _EPISODE_FILE.fullmatch(name) if path.parent == folder else is_shared
        if not (is_report and is_known and path.is_file() and not path.is_symlink()):
            raise UsageError(
                f"{out} contains {path.relative_to(out)}, which is not part of a report. Give a new or empty folder as "
                "--out, or one with only an earlier report."
            )
    return found
