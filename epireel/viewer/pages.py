"""The viewer's pages: the report's, with tools to edit."""

from dataclasses import dataclass
from typing import Any

import msgspec

from epireel.checks.kinds import MEANINGS, Finding
from epireel.checks.remembered import remembered_findings, remembered_lags
from epireel.display.episode_page import damaged_context, page_context
from epireel.display.listing import title_of, without_paths
from epireel.display.overview_page import overview_context
from epireel.display.templating import assets, with_templates_of
from epireel.display.timeline import unmasked
from epireel.readers.episode import Episode
from epireel.schema.errors import StoreError
from epireel.schema.record import doubted_stream
from epireel.schema.spans import Array
from epireel.viewer.editing import Seen
from epireel.viewer.history import last_edit
from epireel.viewer.live import Opened
from epireel.viewer.replies import reply_panels
from epireel.viewer.stills import BLOCK_ROWS, mosaic_of

_JINJA = with_templates_of(__package__)
_PLAYING = ("neighbours.js", "stills.js", "player.js", "tracks.js", "refresh.js", "full_size.js")
_EDITING = ("saving.js", "editing.js", "shifting.js")


@dataclass(frozen=True)
class Pages:
    is_read_only: bool
    replies: dict[str, dict[int, Array]] | None

    def static_files(self) -> dict[str, bytes]:
        """An episode's scripts go as one, since each request delays the first picture."""
        files, scripts = assets() | assets(__package__), _PLAYING if self.is_read_only else _PLAYING + _EDITING
        return files | {"episode.js": b"\n".join(files[name] for name in scripts)}

    def overview(self, store: Opened) -> bytes:
        """The lags have a page of their own, since finding them takes a look at every episode."""
        context = overview_context(store.selection, [], [])
        return _render("overview", **context, is_read_only=self.is_read_only, replied=self._replied(store))

    def lags(self, store: Opened) -> bytes:
        return _render("lags", title=title_of(store.selection), lags=remembered_lags(store.selection))

    def episode(self, store: Opened, page: str) -> bytes:
        data = store.episode(page)
        try:
            findings, doubts, last = unmasked(data, remembered_findings(data)), _doubts(data), last_edit(data)
            context = page_context(data, mosaic_of(data), findings)
            context["replies"] = None if self.replies is None else reply_panels(data, self.replies.get(data.id, {}))
        except StoreError as error:
            context = damaged_context(data, without_paths(str(error), store.selection))
            findings, doubts, last = [], [], None
        context["script_data"] |= {"seen": msgspec.to_builtins(Seen.of(data)), "blockRows": BLOCK_ROWS}
        context["script_data"] |= {"excluded": data.row["excluded"], "lastEdit": last and last.at}
        listed = [*map(_finding, findings), *doubts]
        context |= {"findings": sorted(listed, key=lambda each: (each["start"], each["stop"]))}
        context |= {"outcomes": store.outcomes, "shiftable": _shiftable(data), "last_edit": last}
        return _render("episode", **context, is_read_only=self.is_read_only)

    def _replied(self, store: Opened) -> list[str] | None:
        return None if self.replies is None else [e for e in self.replies if store.selection.number_of(e) is not None]


def compile_templates() -> None:
    """So that the first click does not wait for it."""
    for name in ("viewer/overview", "viewer/episode", "parts"):
        _JINJA.get_template(f"{name}.html")
    for name in ("base", "overview", "episode", "chart", "frames", "offsets", "decisions"):
        _JINJA.get_template(f"report/{name}.html")


def _render(name: str, **context: object) -> bytes:
    return _JINJA.get_template(f"viewer/{name}.html").render(context).encode()


def _finding(finding: Finding) -> dict[str, Any]:
    reason = finding.check + f":{finding.key}" * bool(finding.key)
    return msgspec.structs.asdict(finding) | {"reason": reason, "meaning": MEANINGS[finding.check]}


def _doubts(data: Episode) -> list[dict[str, Any]]:
    """Their rows are bad already. One that a user has marked for the same reason is settled."""
    meaning = {"meaning": "these rows may show another row's picture, and are bad until that is dismissed"}
    doubts = [span for span in data.record.open_findings if doubted_stream(span)]
    return [msgspec.structs.asdict(span) | meaning for span in doubts if span not in data.record.labels.marks]


def _shiftable(data: Episode) -> list[list[str]]:
    """The streams of one kind share a lag more often than not, so they are offered together too."""
    kinds = [
        [name for name, key in data.key_info.items() if key.kind == kind]
        for kind in ("tactile", "rgb", "depth", "grey16")
    ]
    return [choice for names in kinds for choice in [names] * (len(names) > 1) + [[name] for name in names]]
