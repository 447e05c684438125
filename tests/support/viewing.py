"""`epireel view` in a process and on a port of its own."""

import http.client
import os
import subprocess
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from epireel.schema.layout import record_key

from .commands import EPIREEL


class Viewer:
    def __init__(self, process):
        self.process, line = process, process.stdout.readline()
        assert line.startswith("Open http://"), line + process.stdout.read()
        self.url = line.split()[1]
        self.port, self.root = urlsplit(self.url).port, urlsplit(self.url).path

    def page(self, episode_id, after=""):
        return f"{self.url}episodes/{record_key(episode_id)}.html{after}"

    def request(self, path, body=None, **headers):
        """The path goes as it is given, below the token unless it begins with a slash."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            target = path if path.startswith("/") else self.root + path
            connection.request("GET" if body is None else "POST", target, body, headers)
            response = connection.getresponse()
            response.body = response.read()
            return response


@contextmanager
def viewing(store, *flags, cache=None):
    """`cache` is the folder in which a check left its findings."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cache or os.devnull)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*EPIREEL, "view", str(store), *map(str, flags)], env=environment, **pipes) as process:
        try:
            yield Viewer(process)
            process.terminate()
            said = process.communicate(timeout=60)[0]
            assert process.returncode == 0 and "Traceback" not in said, said
        finally:
            process.kill()
