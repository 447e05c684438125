"""convert and sample."""

from pathlib import Path
from typing import Any

import click

from ..common.text import printable
from ..schema.errors import UsageError
from .options import Pair, selected, selecting


def _latency(context: click.Context, parameter: click.Parameter, value: str) -> int | str:
    if value != "auto" and not value.isdecimal():
        raise click.BadParameter(f"{value!r} is neither auto nor a number of frames.")
    return value if value == "auto" else int(value)


@click.command(
    epilog="""\b
Examples:
  epireel convert recordings_fail/20260602 --out store --outcome failure
  epireel convert React/data PH2D --out s3://lab/store
  epireel convert store --out fast --profile seek --resize 240x320
  epireel convert recordings --out store --repair"""
)
@click.argument("src", nargs=-1, required=True)
@click.option("--out", required=True, metavar="STORE", help="The store to make or add to: a folder, s3:// or gs://.")
@click.option("--profile", type=click.Choice(["exact", "seek", "raw"]), help="[default: exact; seek with --resize]")
@click.option("--resize", type=Pair("HxW", "xX"), help="Scale every picture, height first.")
@click.option("--task", help="Label the episodes with this task.")
@click.option("--outcome", help="Label them with this outcome, such as success or failure.")
@click.option(
    "--align", type=click.Choice(["time", "index"]), default="time", show_default=True, help="karma's cameras."
)
@click.option(
    "--tactile-latency", default="auto", show_default=True, metavar="auto|N", callback=_latency, help="React's lag."
)
@click.option("--force-latency", is_flag=True, help="Shift even where the data seems corrected already.")
@click.option("--salvage", is_flag=True, help="Convert what a crashed karma recorder left.")
@click.option("--id-prefix", metavar="TEXT", help="Put this before each id, to keep recordings of one name apart.")
@click.option("--overwrite", is_flag=True, help="Replace episodes whose files or options have changed.")
@click.option("--repair", is_flag=True, help="Convert damaged episodes again, with their recorded options.")
@click.option("--workers", type=click.IntRange(1), help="Episodes at once.  [default: the cores]")
@click.option("--executor", type=click.Choice(["processes", "ray"]), default="processes", show_default=True)
@click.option("--ray-address", metavar="ADDRESS", help="The Ray cluster.  [default: Ray's own]")
@selecting
def convert(src: tuple[str, ...], episodes: tuple[str, ...], where: tuple[str, ...], **options: Any) -> None:
    """Add the recordings at or under each SRC to a store. SRC may be a store too, to select from."""
    from ..public.converting import convert
    from ..public.stores import Store
    from ..schema.snapshot import is_store
    from ..schema.storage import open_storage

    if (episodes or where) and not all(is_store(open_storage(each)) for each in src):
        raise UsageError("--episodes and --where select from a store. For recordings, name their folders as SRC.")
    chosen = [Store(selected(each, episodes, where)) for each in src] if episodes or where else src
    click.echo(convert(chosen, **options))


@click.command(epilog="\b\nExample:\n  epireel sample recordings")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def sample(folder: Path) -> None:
    """Write small synthetic recordings of all three sources, in their real formats."""
    from ..converters.pipeline.samples import write_samples

    write_samples(folder)
    click.echo(printable(f"Wrote karma, React and PH2D samples to {folder}"))
