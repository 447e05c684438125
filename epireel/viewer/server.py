"""Running the viewer until it is told to stop."""

import asyncio
import os
import signal
import warnings
from collections.abc import Callable

from aiohttp import web

from epireel.common.text import counted
from epireel.readers.replay.saved import saved_actions
from epireel.schema.errors import EpireelError
from epireel.schema.spans import Array
from epireel.viewer.app import Viewer
from epireel.viewer.guard import new_token
from epireel.viewer.live import LiveStore
from epireel.viewer.pages import Pages, compile_templates

_HOST = "127.0.0.1"
_STOPPING = (signal.SIGINT, signal.SIGTERM)


def serve(location: str, port: int, read_only: bool, replies: str | None, say: Callable[[str], object]) -> None:
    store = LiveStore(location)
    pages = Pages(read_only, None if replies is None else _replies(replies, store))
    warnings.filterwarnings("ignore", "An episode is left out")  # the overview says so, and the terminal has once
    compile_templates()
    asyncio.run(_run(Viewer(store, pages), port, say))


def _replies(path: str, store: LiveStore) -> dict[str, dict[int, Array]]:
    saved = saved_actions(path)
    if all(store.last.selection.number_of(episode) is None for episode in saved):
        warnings.warn(f"{path} has no actions for any episode of this store.", stacklevel=1)
    return saved


async def _run(viewer: Viewer, port: int, say: Callable[[str], object]) -> None:
    token, stop, loop = new_token(), asyncio.Event(), asyncio.get_running_loop()
    for number in _STOPPING:
        loop.add_signal_handler(number, stop.set)
    # Cancelling drops the previews that a page asked for before it was left.
    runner = web.AppRunner(viewer.application(token), access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        await _listen(runner, port)
        say(f"Open http://{_HOST}:{runner.addresses[0][1]}/{token}/")
        say("Whoever has this address on this machine can use the viewer. Ctrl-C stops it.")
        await stop.wait()
        for number in _STOPPING:  # a store survives a writer's sudden end
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
        if viewer.unsaved:
            say(f"Still saving {counted(len(viewer.unsaved), 'edit')}. Ctrl-C again gives that up.")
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
