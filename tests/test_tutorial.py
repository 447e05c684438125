"""The tutorial runs from top to bottom in one folder, on the real G1 dataset, and prints what the page shows."""

import re
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from support.commands import EPIREEL, command
from support.manual import PAGES, blocks, commands_in
from support.shared import shared
from support.viewing import viewing

pytestmark = pytest.mark.heavy

SHOWN_FOLDER, SHOWN_PORT = "/home/me", "8112"
SHOWN_ADDRESS = f"ws://127.0.0.1:{SHOWN_PORT}"
EPISODE = "lerobot/g1-v2.1/episode_000082"


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    # The link stands for the first step, which installs epireel and downloads these six episodes.
    (tmp_path / "g1-v2.1").symlink_to(shared("real/g1-v2.1"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("epireel.checks.cache.folder", lambda: tmp_path / "cache/epireel/checks")  # as the viewer has
    names, viewed, address, printed = {}, [], None, ""
    with ExitStack() as running:
        for language, code in blocks(PAGES["tutorial"].read_text()):
            if language == "console":
                for step in re.split(r"(?m)^\$ ", code)[1:]:
                    line, _, shown = step.partition("\n")
                    assert_shows(shown, run(line, address).replace(str(tmp_path), SHOWN_FOLDER))
            elif language == "python":
                exec(code, names)
                printed = capsys.readouterr().out
            elif language == "text":
                assert words_of(printed) == pytest.approx(words_of(code), abs=0.05), printed
            else:
                for name, *arguments in commands_in(code):
                    if name == "serve":
                        address = running.enter_context(serving(arguments))
                    else:
                        assert name == "view", "show other commands in a console block, with their output"
                        viewed.append(page_in_the_viewer(arguments, tmp_path / "cache"))
    before, after = viewed
    assert "stuck" in before and "thumb stuck" not in before and "thumb stuck" in after
    assert 'id="replies"' not in before and 'id="replies"' in after


def run(line, address):
    """`address` is that of the server which the test started, in place of the one that the page shows."""
    (arguments,) = commands_in(line)
    if arguments[0] != "replay":
        return command(*arguments)
    assert address and SHOWN_ADDRESS in arguments
    return command(*(address if each == SHOWN_ADDRESS else each for each in arguments)).replace(address, SHOWN_ADDRESS)


def assert_shows(shown, output):
    """A line of three dots stands for any lines."""
    pattern = "".join("(.*\n)*?" if line == "..." else f"{re.escape(line)}\n" for line in shown.splitlines())
    lines = (line for line in output.splitlines(keepends=True) if not re.match(r"\[\d+/\d+\] ", line))  # progress
    assert re.fullmatch(pattern, "".join(lines)), f"The page shows:\n{shown}\nThe command printed:\n{output}"


def words_of(text):
    """Decimals become numbers, because a loss differs a little between machines."""
    return [float(word) if re.fullmatch(r"\d+\.\d+", word) else word for word in text.split()]


@contextmanager
def serving(arguments):
    """On a free port."""
    assert arguments == ["--port", SHOWN_PORT]
    with subprocess.Popen([*EPIREEL, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"ws://[\d.:]+\d", server.stdout.readline())[0]
        finally:
            server.terminate()


def page_in_the_viewer(arguments, cache):
    with viewing(*arguments, cache=cache) as viewer:
        assert viewer.request("").status == 200
        response = viewer.request(viewer.page(EPISODE).removeprefix(viewer.url))
        assert response.status == 200
        return response.body.decode()
