"""The manual's own examples, for tests to run."""

import re
import shlex

from support.shared import REPOSITORY

PAGES = {path.stem: path for path in (REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md")))}


def blocks(text):
    """The language and the code of each."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)


def blocks_of(page, language):
    return [code for kind, code in blocks(PAGES[page].read_text()) if kind == language]


def commands_in(code):
    """The arguments of each line that calls epireel."""
    lines = re.findall(r"(?m)^(?:\.venv/bin/)?epireel (.*)", code.replace("\\\n", " "))
    return [shlex.split(line, comments=True) for line in lines]


def example(words):
    """The one block of the manual that has these words."""
    (code,) = [code for path in PAGES.values() for _, code in blocks(path.read_text()) if words in code]
    return code
