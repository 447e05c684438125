"""The viewer's web server.

It listens only on 127.0.0.1, and every path begins with a random token that is new at each start. A request is refused
if its host is not a loopback name, or if it comes from another origin. No path names a file. To use it from another
machine, forward the port with SSH.

Everything that reads the store runs on a thread, so that a slow read delays nothing else.
"""

import asyncio
import mimetypes
import os
import re
import secrets
import signal
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple

import msgspec
from aiohttp import MultipartWriter, web
from aiohttp.typedefs import Handler, Middleware

from epireel.common.text import counted
from epireel.pages.listing import LISTING
from epireel.pages.overview import without_paths
from epireel.pages.templating import plotly_name, plotly_script
from epireel.pages.viewer import bulk, editing, lists, undoing
from epireel.pages.viewer.live_store import ConflictError, LiveStore
from epireel.pages.viewer.pages import Pages, compile_templates
from epireel.pages.viewer.replies import Replies
from epireel.pages.viewer.stills import Stills
from epireel.readers.episode import Episode
from epireel.readers.replay.steps import StepOptions
from epireel.readers.store import LeftOutWarning
from epireel.schema.errors import EpireelError, StoreError, UnknownKeyError, UsageError

# Any port, since a tunnel may use another one. Other names are refused, since anyone can point a name at this machine.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.ASCII | re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_KEPT = {"Cache-Control": "max-age=86400"}  # the next start has another address

_MOST_BODY_BYTES = 64 << 10
_MOST_TILES = 200
_THUMBNAILS_AT_ONCE = 2
_EDIT = msgspec.json.Decoder(editing.Request)

_HOST = "127.0.0.1"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(
    location: str,
    at: str | None,
    port: int,
    read_only: bool,
    replies: Sequence[str],
    steps: StepOptions,
    say: Callable[[str], object],
) -> None:
    store = LiveStore(location, at)
    pages = Pages(read_only, _load_replies(replies, steps, store) if replies else None)
    # The overview lists these episodes, and the terminal has shown them once.
    warnings.simplefilter("ignore", LeftOutWarning)
    compile_templates()
    asyncio.run(_run(_Viewer(store, pages), port, say))


def _load_replies(paths: Sequence[str], steps: StepOptions, store: LiveStore) -> Replies:
    replies = Replies(paths, steps)
    for saved in replies.saved:
        if all(store.last.selection.number_of(episode) is None for episode in saved.requests):
            warnings.warn(f"{saved.path} has no replies for any episode of this store.", stacklevel=1)
    return replies


async def _run(viewer: "_Viewer", port: int, say: Callable[[str], object]) -> None:
    token = secrets.token_hex(16)  # in the path, since a cookie would also go to other servers on this machine
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop.set)
    # Cancelling drops the previews that a page asked for before it was left.
    runner = web.AppRunner(viewer.application(token), access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        await _listen(runner, port)
        say(f"Open http://{_HOST}:{runner.addresses[0][1]}/{token}/")
        say("Anyone on this machine who has this address can use the viewer. Press Ctrl-C to stop it.")
        await stop.wait()
        for number in _STOP_SIGNALS:  # a second signal kills the process, which is safe for the store
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
        if viewer.unsaved:
            say(f"Still saving {counted(len(viewer.unsaved), 'edit')}. Press Ctrl-C again to stop without saving.")
            await asyncio.wait(viewer.unsaved)
    finally:
        await runner.cleanup()
        viewer.close()


async def _listen(runner: web.AppRunner, port: int) -> None:
    try:
        await web.TCPSite(runner, _HOST, port).start()
    except OSError as error:
        raise EpireelError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from None


def _guard(token: str) -> Middleware:
    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host):
            raise web.HTTPForbidden(text="The viewer can only be opened as 127.0.0.1 or localhost.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="The viewer accepts requests only from its own pages.")
        given = request.rel_url.raw_path.removeprefix("/").partition("/")[0]
        if not (given.isascii() and secrets.compare_digest(given, token)):
            raise web.HTTPForbidden(text="Open the address that `epireel view` printed. It changes at each start.")
        return await handler(request)

    return guarded


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)


class _Tile(NamedTuple):
    stream: str
    row: int
    width: Annotated[int, msgspec.Meta(ge=1)] | None
    """In the screen's pixels. None asks for the exact picture."""


_TILES = msgspec.json.Decoder(Annotated[list[_Tile], msgspec.Meta(max_length=_MOST_TILES)])


class _Viewer:
    def __init__(self, store: LiveStore, pages: Pages) -> None:
        self._store, self._pages, self._stills = store, pages, Stills()
        self._static = pages.static_files()
        self._thumbnails = asyncio.Semaphore(_THUMBNAILS_AT_ONCE)  # or a click would wait behind fifty of them
        self._saver = ThreadPoolExecutor(1, "epireel-save")
        self.unsaved: set[asyncio.Future[object]] = set()

    def application(self, token: str) -> web.Application:
        app = web.Application(middlewares=[_guard(token), self.error_responses], client_max_size=_MOST_BODY_BYTES)
        app.on_response_prepare.append(_add_headers)
        root, store, pages = f"/{token}", self._store, self._pages
        episode = root + r"/episodes/{page:[\w-]+}"
        app.add_routes(
            [
                web.get(root, self.to_overview),
                web.get(
                    f"{root}/",
                    overview := _handler(
                        "text/html", lambda: lists.overview_page(store.current(), pages.is_read_only, pages.replies)
                    ),
                ),
                web.get(f"{root}/index.html", overview),
                web.get(f"{root}/lags.html", _handler("text/html", lambda: lists.lags_page(store.current()))),
                web.get(f"{root}/{LISTING}", _handler("text/javascript", store.listing)),
                web.get(f"{episode}.html", self.episode),
                web.get(f"{episode}.jpg", self.thumbnail),
                web.get(f"{episode}/pictures", self.pictures),
                web.get(episode + r"/series/{version:\w+}/{block:[0-9]{1,9}}", self.series),
                web.get(f"{root}/{plotly_name()}", self.plotly),
                web.post(f"{episode}/edits", self.edit),
                web.post(f"{root}/edits", self.edit_several),
                *(web.get(f"{root}/{name}", self.asset) for name in self._static),
            ]
        )
        return app

    def close(self) -> None:
        self._saver.shutdown()

    @web.middleware
    async def error_responses(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (EpireelError, OSError, msgspec.DecodeError) as error:
            statuses = {ConflictError: 409, UnknownKeyError: 404, UsageError: 400, msgspec.DecodeError: 400}
            status = next((status for kind, status in statuses.items() if isinstance(error, kind)), 500)
            return web.Response(status=status, text=self._message(error))

    def _message(self, error: Exception) -> str:
        return without_paths(str(error), self._store.last.selection)

    async def to_overview(self, request: web.Request) -> web.Response:
        raise web.HTTPFound(f"{request.path}/")

    async def asset(self, request: web.Request) -> web.Response:
        name = request.url.name
        media_type = mimetypes.types_map[name[name.rindex(".") :]]
        return web.Response(body=self._static[name], content_type=media_type, charset="utf-8", headers=_KEPT)

    async def plotly(self, _: web.Request) -> web.Response:
        body = await asyncio.to_thread(plotly_script)
        return web.Response(body=body, content_type="text/javascript", charset="utf-8", headers=_KEPT)

    async def series(self, request: web.Request) -> web.Response:
        store, named = await asyncio.to_thread(self._store.current), request.match_info
        body = await asyncio.to_thread(self._pages.series, store, named["page"], named["version"], int(named["block"]))
        return web.Response(body=body, content_type="text/javascript")

    async def episode(self, request: web.Request) -> web.Response:
        store, page = await asyncio.to_thread(self._store.current), request.match_info["page"]
        body = await asyncio.to_thread(self._pages.episode, store, page)
        # The first pictures are made while the browser lays out the page.
        asyncio.get_running_loop().run_in_executor(None, self._stills.prepare_start, store.episode(page))
        return web.Response(body=body, content_type="text/html", charset="utf-8")

    async def thumbnail(self, request: web.Request) -> web.Response:
        async with self._thumbnails:
            jpeg = await asyncio.to_thread(self._stills.thumbnail, self._store.last.episode(request.match_info["page"]))
        return web.Response(body=jpeg, content_type="image/jpeg")

    async def pictures(self, request: web.Request) -> web.Response:
        """A form with a part for each tile: its picture, or why there is none."""
        page, arrays = request.match_info["page"], request.query.get("arrays")
        tiles, episode = _TILES.decode(request.query.get("tiles", "")), self._store.last.episode(page)
        decoding = asyncio.gather(*(asyncio.to_thread(self._picture, episode, tile) for tile in tiles))
        found, now = await asyncio.gather(decoding, asyncio.to_thread(self._store.current))
        if {episode.row["arrays"], now.episode(page).row["arrays"]} != {arrays}:
            raise ConflictError("The episode was shifted or replaced since this page was loaded.")
        form = MultipartWriter("form-data")
        for each in found:
            names = {"name": "tile"} if isinstance(each, str) else {"name": "tile", "filename": "picture"}
            form.append(each).set_content_disposition("form-data", **names)  # type: ignore[arg-type]
        return web.Response(body=form)

    def _picture(self, episode: Episode, tile: _Tile) -> bytes | str:
        try:
            if tile.width is None:
                return self._stills.full_size(episode, tile.stream, tile.row)
            return self._stills.preview(episode, tile.stream, tile.row, tile.width)
        except StoreError as error:
            return self._message(error)

    async def edit_several(self, request: web.Request) -> web.Response:
        if self._pages.is_read_only:
            raise web.HTTPForbidden(text="This viewer was started with --read-only.")
        edit = bulk.parse(await request.clone(client_max_size=bulk.MOST_BODY_BYTES).read())
        save = undoing.save if isinstance(edit, undoing.TakeBack) else bulk.save
        return await self.answer_when_saved(save, self._store, edit)

    async def edit(self, request: web.Request) -> web.Response:
        if self._pages.is_read_only:
            raise web.HTTPForbidden(text="This viewer was started with --read-only.")
        arguments = self._store, request.match_info["page"], _EDIT.decode(await request.read())
        return await self.answer_when_saved(editing.save, *arguments)

    async def answer_when_saved(self, save: Callable[..., object], *arguments: object) -> web.Response:
        saving = asyncio.wrap_future(self._saver.submit(save, *arguments))
        self.unsaved.add(saving)
        saving.add_done_callback(self.unsaved.discard)
        # An edit that has come this far is saved, even if its tab is closed.
        return web.Response(body=msgspec.json.encode(await asyncio.shield(saving)), content_type="application/json")


def _handler(media_type: str, make: Callable[[], bytes]) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return web.Response(body=await asyncio.to_thread(make), content_type=media_type, charset="utf-8")

    return handle
