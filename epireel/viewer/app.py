"""The viewer's addresses. Whatever reads the store runs on a thread, so that a slow read holds up nothing else."""

import asyncio
import mimetypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple

import msgspec
from aiohttp import MultipartWriter, web
from aiohttp.typedefs import Handler

from epireel.display.listing import LISTING, without_paths
from epireel.readers.episode import Episode
from epireel.schema.errors import EpireelError, StoreError, UnknownKeyError, UsageError
from epireel.viewer import editing
from epireel.viewer.guard import add_headers, guard
from epireel.viewer.live import LiveStore
from epireel.viewer.pages import Pages
from epireel.viewer.stills import Stills

_MOST_BODY_BYTES = 64 << 10
_MOST_TILES = 200
_THUMBNAILS_AT_ONCE = 2


class Tile(NamedTuple):
    stream: str
    row: int
    is_full_size: bool


_TILES = msgspec.json.Decoder(Annotated[list[Tile], msgspec.Meta(max_length=_MOST_TILES)])
_EDIT = msgspec.json.Decoder(editing.Request)


class Viewer:
    def __init__(self, store: LiveStore, pages: Pages) -> None:
        self._store, self._pages, self._stills = store, pages, Stills()
        self._static = pages.static_files()
        self._thumbnails = asyncio.Semaphore(_THUMBNAILS_AT_ONCE)  # or a click would wait behind fifty of them
        self._saver = ThreadPoolExecutor(1, "epireel-save")
        self.unsaved: set[asyncio.Future[editing.Saved]] = set()

    def application(self, token: str) -> web.Application:
        app = web.Application(middlewares=[guard(token), self.explaining], client_max_size=_MOST_BODY_BYTES)
        app.on_response_prepare.append(add_headers)
        root, store, pages = f"/{token}", self._store, self._pages
        episode = root + r"/episodes/{page:[\w-]+}"
        app.add_routes(
            [
                web.get(root, self.to_overview),
                web.get(f"{root}/", overview := _serving("text/html", lambda: pages.overview(store.current()))),
                web.get(f"{root}/index.html", overview),
                web.get(f"{root}/lags.html", _serving("text/html", lambda: pages.lags(store.current()))),
                web.get(f"{root}/{LISTING}", _serving("text/javascript", lambda: store.current().listing)),
                web.get(f"{episode}.html", self.episode),
                web.get(f"{episode}.jpg", self.thumbnail),
                web.get(f"{episode}/pictures", self.pictures),
                web.post(f"{episode}/edits", self.edit),
                *(web.get(f"{root}/{name}", self.asset) for name in self._static),
            ]
        )
        return app

    def close(self) -> None:
        self._saver.shutdown()

    @web.middleware
    async def explaining(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (EpireelError, OSError, msgspec.DecodeError) as error:
            statuses = {editing.ConflictError: 409, UnknownKeyError: 404, UsageError: 400, msgspec.DecodeError: 400}
            status = next((status for kind, status in statuses.items() if isinstance(error, kind)), 500)
            return web.Response(status=status, text=self._told(error))

    def _told(self, error: Exception) -> str:
        return without_paths(str(error), self._store.last.selection)

    async def to_overview(self, request: web.Request) -> web.Response:
        raise web.HTTPFound(f"{request.path}/")

    async def asset(self, request: web.Request) -> web.Response:
        name, kept = request.url.name, {"Cache-Control": "max-age=86400"}  # the next start has another address
        media_type = mimetypes.types_map[name[name.rindex(".") :]]
        return web.Response(body=self._static[name], content_type=media_type, charset="utf-8", headers=kept)

    async def episode(self, request: web.Request) -> web.Response:
        store, page = await asyncio.to_thread(self._store.current), request.match_info["page"]
        body = await asyncio.to_thread(self._pages.episode, store, page)
        # While the browser lays the page out.
        asyncio.get_running_loop().run_in_executor(None, self._stills.prepare_start, store.episode(page))
        return web.Response(body=body, content_type="text/html", charset="utf-8")

    async def thumbnail(self, request: web.Request) -> web.Response:
        async with self._thumbnails:
            jpeg = await asyncio.to_thread(self._stills.thumbnail, self._store.last.episode(request.match_info["page"]))
        return web.Response(body=jpeg, content_type="image/jpeg")

    async def pictures(self, request: web.Request) -> web.Response:
        """A form with a part for each tile: its picture, or why there is none."""
        page, arrays = request.match_info["page"], request.query.get("arrays")
        tiles, data = _TILES.decode(request.query.get("tiles", "")), self._store.last.episode(page)
        found = await asyncio.gather(*(asyncio.to_thread(self._picture, data, tile) for tile in tiles))
        if any(isinstance(each, str) for each in found):  # a shift deletes the files that were being read
            data = (await asyncio.to_thread(self._store.current)).episode(page)
        if data.row["arrays"] != arrays:
            raise editing.ConflictError("The episode was shifted or replaced since this page was made.")
        form = MultipartWriter("form-data")
        for each in found:
            names = {"name": "tile"} if isinstance(each, str) else {"name": "tile", "filename": "picture"}
            form.append(each).set_content_disposition("form-data", **names)  # type: ignore[arg-type]
        return web.Response(body=form)

    def _picture(self, data: Episode, tile: Tile) -> bytes | str:
        try:
            return (self._stills.full_size if tile.is_full_size else self._stills.preview)(data, tile.stream, tile.row)
        except StoreError as error:
            return self._told(error)

    async def edit(self, request: web.Request) -> web.Response:
        if self._pages.is_read_only:
            raise web.HTTPForbidden(text="This viewer was started with --read-only.")
        arguments = self._store, request.match_info["page"], _EDIT.decode(await request.read())
        saving = asyncio.wrap_future(self._saver.submit(editing.save, *arguments))
        self.unsaved.add(saving)
        saving.add_done_callback(self.unsaved.discard)
        # An edit that has come this far is saved, even if its tab is closed.
        return web.Response(body=msgspec.json.encode(await asyncio.shield(saving)), content_type="application/json")


def _serving(media_type: str, make: Callable[[], bytes]) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return web.Response(body=await asyncio.to_thread(make), content_type=media_type, charset="utf-8")

    return handle
