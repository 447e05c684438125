"""view and report."""

from pathlib import Path

import click

from epireel.cli.options import selected, selecting
from epireel.common.text import printable


@click.command(
    epilog="""\b
Examples:
  epireel view store
  epireel view s3://bucket/store --read-only
  epireel view store --replies replies.parquet"""
)
@click.argument("store")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1.  [default: a free one]")
@click.option("--read-only", is_flag=True, help="Offer no edits.")
@click.option("--replies", metavar="FILE", help="Plot the actions that `replay --save` kept over the recorded ones.")
def view(store: str, port: int, read_only: bool, replies: str | None) -> None:
    """Look through a store in a browser, and label what you see."""
    from epireel.viewer.server import serve

    serve(store, port, read_only, replies, lambda line: click.echo(printable(line)))


@click.command(epilog="\b\nExample:\n  epireel report store --out report")
@click.argument("store")
@click.option("--out", required=True, metavar="DIR", type=click.Path(path_type=Path), help="Where the pages go.")
@click.option("--workers", type=click.IntRange(1), help="Episodes at once.  [default: the cores]")
@selecting
def report(store: str, out: Path, workers: int | None, episodes: tuple[str, ...], where: tuple[str, ...]) -> None:
    """Write static pages that show each episode, its masks and its alignment. A second run remakes what changed."""
    from epireel.common.progress import Progress
    from epireel.display.report import write_report

    click.echo(printable(f"Open {write_report(selected(store, episodes, where), out, Progress(), workers)}"))
