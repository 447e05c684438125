"""info and verify."""

import json

import click

from .options import selected, selecting


@click.command(epilog="\b\nExamples:\n  epireel info store\n  epireel info store --where source=react --json")
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="For programs, with every episode.")
@selecting
def info(store: str, as_json: bool, episodes: tuple[str, ...], where: tuple[str, ...]) -> None:
    """Show a store's episodes, streams, sizes, and bad frames by reason."""
    from ..display.overview import as_text, overview

    facts = overview(selected(store, episodes, where))
    click.echo(json.dumps(facts, indent=1) if as_json else as_text(facts))


@click.command(epilog="\b\nExamples:\n  epireel verify store --deep\n  epireel verify store --against recordings")
@click.argument("store")
@click.option("--deep", is_flag=True, help="Also decode every frame.")
@click.option("--against", multiple=True, metavar="SRC", help="Also compare every row with the originals. Repeatable.")
@selecting
def verify(store: str, deep: bool, against: tuple[str, ...], episodes: tuple[str, ...], where: tuple[str, ...]) -> None:
    """Check every file against its record, and say whether the originals are safe to delete."""
    from ..common.progress import Progress
    from ..verify.run import verify

    verdict = verify(selected(store, episodes, where), deep, against, not (episodes or where), Progress())
    click.echo(verdict.text())
    raise click.exceptions.Exit(1 if verdict.problems else 0)
