"""Renders the Jinja templates. All text from recordings is escaped."""

import base64
import re
from functools import cache
from importlib import metadata, resources

from jinja2 import ChoiceLoader, Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from epireel.common.text import byte_size, counted, printable
from epireel.pages.overview import duration, fields_of, share
from epireel.pages.panels import bad_lanes, lanes_of, reasons_at, span_lanes
from epireel.schema import VERSION
from epireel.schema.layout import checksum, record_key


@cache
def assets(package: str = __package__) -> dict[str, bytes]:
    """A package's scripts and style sheets, by name."""
    return {file.name: file.read_bytes() for file in resources.files(package).joinpath("static").iterdir()}


def episode_scripts(pictures: str) -> list[str]:
    """In the order in which they must run. `pictures` is the script that gets the frames."""
    before, after = (
        ("neighbours", "side_list", "series", "layout"),
        ("player", "findings", "zoom", "tracks", "legend", "plots"),
    )
    return [f"{name}.js" for name in (*before, pictures, *after)]


@cache
def plotly_name() -> str:
    return f"plotly-{metadata.version('plotly')}.js"


@cache
def plotly_script() -> bytes:
    """From Plotly's wheel, so the pages need no network."""
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs()).encode()


@cache
def design_hash() -> str:
    """A hash of the templates, scripts and styles, so that no browser or later report keeps outdated pages."""
    templates = resources.files(__package__).joinpath("templates")
    files = [templates.joinpath("parts.html"), *templates.joinpath("report").iterdir()]
    contents = sorted([*assets().values(), *(file.read_bytes() for file in files)])
    return checksum(b"".join([VERSION.encode(), plotly_name().encode(), *contents]))[:8]


def _loader(package: str) -> FunctionLoader:
    def load(name: str) -> str | None:
        """Removes line breaks and indentation, which would show as gaps between inline elements."""
        file = resources.files(package).joinpath(f"templates/{name}")
        return re.sub(r"\n *", "", file.read_text("utf-8")) if file.is_file() else None

    return FunctionLoader(load)


def _finalize(value: object) -> object:
    if hasattr(value, "__html__"):
        return value
    return "" if value is None else printable(str(value))


def _data_uri(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _breakable(name: str) -> Markup:
    """Lets a long name wrap between its words."""
    return Markup("<wbr>").join(re.split(r"(?<=[_:/.])(?=\S)", printable(name)))


_JINJA = Environment(loader=_loader(__package__), autoescape=True, undefined=StrictUndefined, finalize=_finalize)
_JINJA.add_extension("jinja2.ext.do")
_JINJA.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
_JINJA.filters.update(byte_size=byte_size, counted=counted, duration=duration, share=share, thousands="{:,}".format)
_JINJA.filters.update(data_uri=_data_uri, record_key=record_key, breakable=_breakable)
_JINJA.globals.update(assets=assets, design_hash=design_hash, fields_of=fields_of)
_JINJA.globals.update(bad_lanes=bad_lanes, lanes_of=lanes_of, reasons_at=reasons_at, span_lanes=span_lanes)
_JINJA.globals.update(episode_scripts=episode_scripts)


def report_page(name: str, /, **context: object) -> bytes:
    return _JINJA.get_template(f"report/{name}.html").render(context).encode()


def with_templates_of(package: str) -> Environment:
    """The environment for a package whose templates extend these."""
    return _JINJA.overlay(loader=ChoiceLoader([_loader(package), _loader(__package__)]))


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
