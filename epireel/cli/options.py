"""Arguments that several commands share."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from epireel.schema.errors import UsageError

if TYPE_CHECKING:
    from epireel.readers.store import Store

F = TypeVar("F", bound=Callable[..., Any])


class Pair(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    """Two whole numbers, such as 480x640."""

    def __init__(self, name: str, separator: str) -> None:
        self.name, self._pattern = name, re.compile(rf"(\d+)[{separator}](\d+)")

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, int]:
        match = self._pattern.fullmatch(value)
        if match is None:
            self.fail(f"{value!r} is not {self.name}.", param, ctx)
        return int(match[1]), int(match[2])


def selecting(command: F) -> F:
    where = click.option(
        "--where",
        multiple=True,
        metavar="COLUMN=GLOB",
        help="Only episodes whose catalog column matches. Also with !=, and < > <= >= for numbers and dates. "
        "Repeatable: all must hold, but = conditions on one column are alternatives.",
    )
    episodes = click.option("--episodes", multiple=True, metavar="GLOB", help="Only these ids. Repeatable.")
    return episodes(where(command))


at_option = click.option("--at", metavar="TAG", help="Read the store as it was at this tag or version.")


def stepping(command: F) -> F:
    """Adds `policy_fps`, `relative_to` and `dims`: the arguments of `StepOptions.checked`."""
    for option in (
        click.option(
            "--dims",
            multiple=True,
            metavar="GLOB",
            callback=_dims,
            help="Only these values are relative: a glob of names, a number, or ACTION=STATE to pair two. Repeatable.",
        ),
        click.option(
            "--relative-to",
            type=click.Choice(["state", "previous", "none"]),
            help="The policy's steps are differences from the state at the request, or each from the step before.",
        ),
        click.option("--policy-fps", type=float, help="The policy's steps a second, if they are not the store's rows."),
    ):
        command = option(command)
    return command


def _dims(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> list[Any] | None:
    def element(text: str) -> int | str:
        return int(text) if re.fullmatch(r"-?[0-9]{1,9}", text) else text

    return [tuple(map(element, text.split("=", 1))) if "=" in text else element(text) for text in texts] or None


def executing(command: F) -> F:
    for option in (
        click.option("--ray-address", metavar="ADDRESS", help="The Ray cluster.  [default: Ray's own]"),
        click.option(
            "--executor",
            type=click.Choice(["processes", "ray"]),
            default="processes",
            show_default=True,
            help="Where the work runs.",
        ),
        click.option("--workers", type=click.IntRange(1), help="Episodes at once.  [default: the cores]"),
    ):
        command = option(command)
    return command


def assignments(flag: str, form: str, texts: tuple[str, ...]) -> list[tuple[str, str]]:
    for text in texts:
        if not text.partition("=")[0] or "=" not in text:
            raise UsageError(f"{flag} takes {form}, not {text!r}.")
    return [text.partition("=")[::2] for text in texts]


def selected(location: str, episodes: tuple[str, ...], where: tuple[str, ...], at: str | None = None) -> "Store":
    from epireel.readers.conditions import meeting
    from epireel.readers.store import open_store
    from epireel.schema.conditions import Condition, parse_condition

    conditions = [*map(parse_condition, where), *(Condition("id", "=", glob) for glob in episodes)]
    return meeting(open_store(location, at), conditions)
