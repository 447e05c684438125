"""The manual's own examples, for tests to run."""

import re

from support.shared import REPOSITORY


def blocks_of(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (REPOSITORY / f"docs/{page}.md").read_text())
