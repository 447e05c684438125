"""HTML in which every plain string is escaped, so that text from recordings stays text."""

import base64
import html
import json
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import resources
from typing import Any

from ..common.text import printable

_VOID = {"img", "input", "link", "meta"}


class Html(str):
    """Markup of our own, which is not escaped again."""

    __slots__ = ()


def joined(*children: object) -> Html:
    """Lists and generators are flattened, and None is left out."""
    return Html("".join(map(_markup, children)))


def _markup(child: object) -> str:
    if isinstance(child, Html):
        return child
    if isinstance(child, Iterable) and not isinstance(child, str):
        return joined(*child)
    return "" if child is None else html.escape(printable(str(child)))


def tag(selector: str, /, *children: object, **attributes: object) -> Html:
    """`selector` is a name and its classes, as in "div.card". `data_row=3` gives data-row="3"."""
    name, *classes = selector.split(".")
    pairs = {"class": " ".join(classes) or None} | attributes
    opening = "".join(
        f' {key.replace("_", "-")}="{"" if value is True else _markup(value)}"'
        for key, value in pairs.items()
        if value is not None and value is not False
    )
    return Html(f"<{name}{opening}>" + ("" if name in _VOID else f"{joined(*children)}</{name}>"))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[int] = ()) -> Html:
    """`numbers` are the columns to set flush right. With no rows there is no table."""

    def line(cell: str, values: Sequence[object]) -> Html:
        return tag("tr", (tag(f"{cell}.number" if n in numbers else cell, value) for n, value in enumerate(values)))

    body = [line("td", row) for row in rows]
    return tag("table", tag("thead", line("th", header)), tag("tbody", body)) if body else Html()


def facts(values: dict[str, object]) -> Html:
    return tag("dl.facts", (tag("div", tag("dt", k), tag("dd", v)) for k, v in values.items() if v is not None))


def json_script(name: str, value: Any) -> Html:
    """Data for a page's script. With no `<` in it, nothing can end the element."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return tag("script", Html(text), type="application/json", id=name)


def data_uri(media_type: str, data: bytes) -> Html:
    return Html(f"data:{media_type};base64,{base64.b64encode(data).decode()}")


@cache
def asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def notebook_output(*children: object) -> Html:
    """The two classes keep MathJax from reading `$` in a task as mathematics."""
    return tag("div.epireel.tex2jax_ignore.mathjax_ignore", tag("style", Html(asset("common.css"))), children)


class NotebookOutput:
    """Something for a notebook to display, with a line of text for everywhere else."""

    def __init__(self, markup: Html, text: str) -> None:
        self._markup, self._text = markup, text

    def _repr_html_(self) -> str:
        return str(self._markup)

    def __repr__(self) -> str:
        return printable(self._text)
