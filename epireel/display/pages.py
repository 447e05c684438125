"""What the report's pages share: their names, their files and their frame."""

import re

from ..schema import layout
from .markup import Html, tag

INDEX = "index.html"
EPISODES = "episodes"
ASSETS = ("common.css", "report.css", "overview.js", "episode.js")
EPISODE_FILE = re.compile(r"\w+-[0-9a-f]+\.(html|mp4|jpg)")


def page_name(episode_id: str) -> str:
    """Safe in a path and in a URL, and the same in every report, so that links to a page last."""
    return layout.record_key(episode_id)


def page(title: str, root: str, script: str | None, *body: object) -> bytes:
    """`root` leads from the page to the report's folder."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · epireel"),
        tag("link", rel="icon", href="data:,"),
        (tag("link", rel="stylesheet", href=root + name) for name in ASSETS if name.endswith(".css")),
        tag("script", src=root + script, defer=True) if script else None,
    )
    return f"<!doctype html>\n{tag('html', head, tag('body.epireel', body), lang='en')}\n".encode()


def card(title: str, *content: object, name: str | None = None) -> Html:
    return tag("section.card", tag("h2", title), content, id=name)
