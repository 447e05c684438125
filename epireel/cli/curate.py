"""label, shift and export."""

from pathlib import Path
from typing import Any

import click

from ..common.text import counted
from ..schema.errors import UsageError
from .options import Pair, selected, selecting

_ROWS = Pair("START:STOP", ":")


@click.command(
    epilog="""\b
Examples:
  epireel label store --episodes 'karma/20260602/*' --set-outcome failure
  epireel label store --episodes '*/episode_101500_*' --bad 120:150 --reason 'hand in view'
  epireel label store --episodes '*/episode_101500_*' --unmark 120:150"""
)
@click.argument("store")
@click.option("--set-task", "task", metavar="TEXT")
@click.option("--set-outcome", "outcome", metavar="TEXT")
@click.option("--bad", type=_ROWS, help="Mark these rows bad. STOP is not included.")
@click.option("--reason", metavar="TEXT", help="Why; with --unmark, which marks.")
@click.option("--unmark", type=_ROWS, help="Take back your marks in these rows, and dismiss the checks'.")
@click.option("--dismiss", multiple=True, metavar="CHECK[:KEY]", help="Never report or mark this again. Repeatable.")
@selecting
def label(store: str, episodes: tuple[str, ...], where: tuple[str, ...], **change: Any) -> None:
    """Set the task or outcome of episodes, or mark rows bad. No video is rewritten."""
    from ..public.labelling import label
    from ..public.stores import Store

    if not episodes and not where:
        raise UsageError("Say which episodes, with --episodes or --where. For all of them: --episodes '*'.")
    chosen = selected(store, episodes, where)
    click.echo(f"Changed {len(label(Store(chosen), **change))} of {counted(len(chosen), 'episode')}.")


@click.command(
    epilog="""\b
Examples:
  epireel shift store --where date=2026-05-10 --key tactile_left --key tactile_right --frames 15
  epireel shift store --key tactile_left --key tactile_right --total 0"""
)
@click.argument("store")
@click.option("--key", "keys", multiple=True, required=True, metavar="NAME", help="A stream or a column. Repeatable.")
@click.option("--frames", type=int, metavar="N", help="Row i then shows what row i + N did. -N takes it back.")
@click.option("--total", type=int, metavar="N", help="Instead, end up N frames from the conversion.")
@click.option("--reason", metavar="TEXT", help="Why, for the record.")
@selecting
def shift(store: str, keys: tuple[str, ...], episodes: tuple[str, ...], where: tuple[str, ...], **amount: Any) -> None:
    """Remove a lag that `epireel check` has measured. Nothing is encoded again, and nothing is lost."""
    from ..public.shifting import shift
    from ..public.stores import Store

    click.echo(shift(Store(selected(store, episodes, where)), keys, **amount))


@click.command(
    epilog="""\b
Examples:
  epireel export store --where source=karma --lerobot dataset
  epireel export store --lerobot dataset --lerobot-version 2.1
  epireel export store --lerobot view --link"""
)
@click.argument("store")
@click.option("--lerobot", required=True, metavar="DIR", type=click.Path(path_type=Path), help="A new folder for it.")
@click.option(
    "--lerobot-version",
    type=click.Choice(["3.0", "2.1"]),
    default="3.0",
    show_default=True,
    help="2.1 is for openpi and GR00T.",
)
@click.option("--link", is_flag=True, help="Write only meta/. LeRobot then reads the rows from the store.")
@selecting
def export(
    store: str, lerobot: Path, lerobot_version: str, link: bool, episodes: tuple[str, ...], where: tuple[str, ...]
) -> None:
    """Write a selection as a LeRobot dataset. Each clean segment becomes an episode."""
    from ..common.progress import Progress
    from ..export.lerobot import export_lerobot

    if link and lerobot_version == "2.1":
        raise UsageError(
            "--link cannot go with --lerobot-version 2.1, whose loaders read only their own files. Leave one out."
        )
    flags = [f"--episodes={glob}" for glob in episodes] + [f"--where={condition}" for condition in where]
    click.echo(export_lerobot(selected(store, episodes, where), lerobot, Progress(), lerobot_version, link, flags))
