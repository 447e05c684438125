"""One episode's files in a report. Its pictures are the tiles of a video, so they always show the same row."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from epireel.checks.kinds import Finding
from epireel.checks.marks import current
from epireel.display import previews
from epireel.display.episode_page import damaged_context, page_context, page_mosaic
from epireel.display.listing import page_name
from epireel.display.mosaic import Mosaic
from epireel.display.movie import encode_movie
from epireel.display.report_folder import write_whole
from epireel.display.templating import design, report_page
from epireel.readers.episode import Episode, OpenStore, parse_keys
from epireel.schema import VERSION, catalog
from epireel.schema.errors import StoreError
from epireel.schema.layout import checksum
from epireel.schema.storage import Storage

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
