"""export."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from epireel.cli.options import selected, selecting
from epireel.schema.errors import UsageError

if TYPE_CHECKING:
    from epireel.export.rows import Split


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
@click.option(
    "--split",
    type=click.Choice(["train", "test", "all"]),
    default="train",
    show_default=True,
    help="The side of the source's own split, where it has one.",
)
@selecting
def export(
    store: str,
    lerobot: Path,
    lerobot_version: str,
    link: bool,
    split: "Split",
    episodes: tuple[str, ...],
    where: tuple[str, ...],
) -> None:
    """Write a selection as a LeRobot dataset. Each clean segment becomes an episode."""
    from epireel.common.progress import Progress
    from epireel.export.run import export_lerobot

    if link and lerobot_version == "2.1":
        raise UsageError(
            "--link cannot go with --lerobot-version 2.1, whose loaders read only their own files. Leave one out."
        )
    flags = [f"--episodes={glob}" for glob in episodes] + [f"--where={condition}" for condition in where]
    chosen = selected(store, episodes, where)
    click.echo(export_lerobot(chosen, lerobot, Progress(), lerobot_version, link, flags, split))
