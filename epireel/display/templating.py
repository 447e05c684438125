"""HTML from the Jinja templates, in which text from recordings stays text."""

import base64
import re
from importlib import resources

from jinja2 import Environment, FunctionLoader, StrictUndefined

from ..common.text import byte_size, counted, printable
from ..schema.layout import record_key
from .timeline import bad_lanes, finding_lanes, reasons_at, segment_lane


def asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _load(name: str) -> str:
    """Without its line breaks and indentation, which would show as gaps between inline elements."""
    return re.sub(r"\n *", "", asset(f"templates/{name}"))


def _finalize(value: object) -> object:
    if hasattr(value, "__html__"):
        return value
    return "" if value is None else printable(str(value))


def _data_uri(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def share(part: int, whole: int) -> str:
    """One bad row in a long episode must not read as none."""
    if not part:
        return "0%"
    return f"{part / whole:.1%}" if part / whole >= 0.001 else "<0.1%"


_JINJA = Environment(loader=FunctionLoader(_load), autoescape=True, undefined=StrictUndefined, finalize=_finalize)
_JINJA.add_extension("jinja2.ext.do")
_JINJA.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
_JINJA.filters.update(byte_size=byte_size, counted=counted, duration=duration, share=share, thousands="{:,}".format)
_JINJA.filters.update(data_uri=_data_uri, record_key=record_key)
_JINJA.globals.update(asset=asset, bad_lanes=bad_lanes, segment_lane=segment_lane, reasons_at=reasons_at)
_JINJA.globals.update(finding_lanes=finding_lanes)


def report_page(name: str, /, **context: object) -> bytes:
    return _JINJA.get_template(f"report/{name}.html").render(context).encode()


def notebook_html(name: str, title: str, kind: str | None = None, **context: object) -> str:
    return _JINJA.get_template("notebook/base.html").render(context, content=name, title=title, kind=kind)


class NotebookOutput:
    """Something for a notebook to display, with a line of text for everywhere else."""

    def __init__(self, html: str, text: str) -> None:
        self._html, self._text = html, text

    def _repr_html_(self) -> str:
        return self._html

    def __repr__(self) -> str:
        return printable(self._text)
