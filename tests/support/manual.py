"""The manual's own examples, for tests to run."""

import re
import shlex

from support.shared import REPOSITORY

PAGES = {path.stem: path for path in (REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md")))}


def blocks(text):
    """The language and the code of each."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)


def example(words):
    """The one block of the manual that has these words."""
    (code,) = [code for path in PAGES.values() for _, code in blocks(path.read_text()) if words in code]
    return code


def commands_in(code):
    """The arguments of each line that calls epireel."""
    lines = re.findall(r"(?m)^ *(?:\.venv/bin/)?epireel ([a-z].*)", code.replace("\\\n", " "))
    return [shlex.split(line, comments=True) for line in lines]
