"""The system's Firefox, driven over WebDriver BiDi. Playwright needs a build of its own."""

import base64
import itertools
import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager

from websockets.sync.client import connect

from .browsers import pixels

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
_KEYS = {"Enter": "\ue007", "Escape": "\ue00c", "ArrowLeft": "\ue012", "ArrowRight": "\ue014"}
# With no names to look up, it reaches nothing but the test's server.
_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
}


def _eventually(find, what):
    deadline = time.monotonic() + 60
    while not (found := find()):
        assert time.monotonic() < deadline, what()
        time.sleep(0.05)
    return found


@contextmanager
def firefox(profile):
    profile.mkdir()
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in _PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    arguments = [FIREFOX, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(arguments, env=os.environ | {"HOME": str(profile)}, **quiet) as process:
        try:
            file = profile / "WebDriverBiDiServer.json"
            text = _eventually(lambda: file.exists() and file.read_text(), lambda: "Firefox did not start")
            with connect(f"ws://127.0.0.1:{json.loads(text)['ws_port']}/session", max_size=None, proxy=None) as socket:
                yield Tab(socket)
        finally:
            process.terminate()


class Tab:
    def __init__(self, socket):
        self._socket, self._numbers = socket, itertools.count()
        self._call("session.new", capabilities={})
        self._context = self._call("browsingContext.create", type="tab")["context"]
        self._call("browsingContext.setViewport", context=self._context, viewport={"width": 1400, "height": 1400})

    def _call(self, method, **params):
        self._socket.send(json.dumps({"id": (number := next(self._numbers)), "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv(60))).get("id") != number:
            pass
        if reply["type"] == "error":
            raise RuntimeError(reply["message"])
        return reply["result"]

    def _evaluate(self, expression):
        target = {"context": self._context}
        return self._call("script.evaluate", expression=expression, target=target, awaitPromise=False).get("result", {})

    def goto(self, url):
        self._call("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def press(self, *keys):
        values = [_KEYS.get(key, key) for key in keys]
        actions = [{"type": kind, "value": value} for value in values for kind in ("keyDown", "keyUp")]
        self._call(
            "input.performActions", context=self._context, actions=[{"type": "key", "id": "k", "actions": actions}]
        )

    def text(self, selector):
        try:
            return self._evaluate(f"document.querySelector({json.dumps(selector)})?.textContent").get("value") or ""
        except RuntimeError:  # between two pages
            return ""

    def wait_for_text(self, selector, text):
        _eventually(lambda: self.text(selector) == text, lambda: f"{selector} is {self.text(selector)!r}, not {text!r}")

    def seen(self, selector):
        node = self._evaluate(f"document.querySelector({json.dumps(selector)})")
        clip = {"type": "element", "element": {"sharedId": node["sharedId"]}}
        shot = self._call("browsingContext.captureScreenshot", context=self._context, origin="document", clip=clip)
        return pixels(base64.b64decode(shot["data"]))
