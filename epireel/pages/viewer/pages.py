"""The viewer's page of an episode: the report's, with editing tools and a policy's replies."""

import msgspec

from epireel.checks.known import known_of
from epireel.pages.episode import Page, damaged_page, episode_page
from epireel.pages.overview import without_paths
from epireel.pages.plots import Series
from epireel.pages.templating import assets, episode_scripts, with_templates_of
from epireel.pages.viewer.editing import Seen
from epireel.pages.viewer.live_store import ConflictError, StoreSnapshot
from epireel.pages.viewer.replies import Replies
from epireel.pages.viewer.stills import BLOCK_ROWS, cached_mosaic
from epireel.readers.cache import Cache
from epireel.readers.episode import Episode
from epireel.schema.catalog import field_names
from epireel.schema.errors import StoreError, UnknownKeyError

_SERIES_BYTES = 512 << 20
_MOST_SUGGESTIONS = 200

_JINJA = with_templates_of(__package__)
_PLAYING = (*episode_scripts("stills"), "refresh.js")
_EDITING = ("undoing.js", "saving.js", "asking.js", "editing.js", "shifting.js")


class Pages:
    def __init__(self, is_read_only: bool, replies: Replies | None) -> None:
        self.is_read_only, self.replies = is_read_only, replies
        self._series = Cache(_SERIES_BYTES)

    def static_files(self) -> dict[str, bytes]:
        """An episode's scripts are joined, since each request delays the first picture."""
        files, scripts = assets() | assets(__package__), _PLAYING if self.is_read_only else _PLAYING + _EDITING
        return files | {"episode.js": b"\n".join(files[name] for name in scripts)}

    def episode(self, store: StoreSnapshot, page: str) -> bytes:
        episode = store.episode(page)
        try:
            made = self._page(episode)
        except StoreError as error:
            made = damaged_page(episode, without_paths(str(error), store.selection))
        version = made.context["stage_version"]
        if len(made.series.blocks) > 1:
            self._series.get(version, lambda: made.series, lambda series: series.nbytes)
        context = made.finished(
            lambda block: f"{page}/series/{version}/{block}",
            seen=msgspec.to_builtins(Seen.of(episode)),
            blockRows=BLOCK_ROWS,
            excluded=episode.row["excluded"],
            task=episode.row["task"],
        )
        context |= {"outcomes": store.outcomes, "shiftable": _shiftable(episode)}
        context |= {"tasks": store.used("task")[:_MOST_SUGGESTIONS], "fields": field_names(store.selection.catalog)}
        return render("episode", **context, is_read_only=self.is_read_only)

    def series(self, store: StoreSnapshot, page: str, version: str, block: int) -> bytes:
        """A further block of the values that a page plots."""

        def make() -> Series:
            made = self._page(store.episode(page))
            if made.context["stage_version"] != version:
                raise ConflictError("The episode's values have changed since this page was loaded.")
            return made.series

        series = self._series.get(version, make, lambda series: series.nbytes)
        if block >= len(series.blocks):
            raise UnknownKeyError(f"The page has no block {block} of values.")
        return series.script(block)

    def _page(self, episode: Episode) -> Page:
        replies = None if self.replies is None else self.replies.plots(episode)
        return episode_page(episode, cached_mosaic(episode), known_of(episode), replies)


def compile_templates() -> None:
    """Called at the start, so that the first click does not wait for it."""
    for name in ("viewer/overview", "viewer/episode", "parts"):
        _JINJA.get_template(f"{name}.html")
    for name in ("base", "overview", "episode", "findings", "frames", "tactile", "offsets", "decisions"):
        _JINJA.get_template(f"report/{name}.html")


def render(name: str, **context: object) -> bytes:
    return _JINJA.get_template(f"viewer/{name}.html").render(context).encode()


def _shiftable(episode: Episode) -> list[list[str]]:
    """The choices of streams to shift. Streams of one kind usually share a lag, so they are also offered together."""
    choices = []
    for kind in ("tactile", "rgb", "depth", "grey16"):
        names = [name for name, key in episode.key_info.items() if key.kind == kind]
        if len(names) > 1:
            choices.append(names)
        choices += [[name] for name in names]
    return choices
