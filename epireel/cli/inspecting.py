"""info and verify."""

import json
import sys

import click

from epireel.cli.options import selected, selecting
from epireel.common.text import printable
from epireel.schema.errors import UsageError


@click.command(epilog="\b\nExamples:\n  epireel info store\n  epireel info store --where source=react --json")
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="For programs, with every episode.")
@click.option("--csv", "as_csv", is_flag=True, help="For a spreadsheet, and for `label --from` after it.")
@selecting
def info(store: str, as_json: bool, as_csv: bool, episodes: tuple[str, ...], where: tuple[str, ...]) -> None:
    """Show a store's episodes, streams, sizes, and bad frames by reason."""
    from epireel.pages.overview import as_text, overview

    if as_json and as_csv:
        raise UsageError("Give --json or --csv, not both.")
    chosen = selected(store, episodes, where)
    if as_csv:
        from epireel.edits.sheets import sheet_of

        text = sheet_of(chosen)
        if sys.stdout.isatty():
            text = printable(text.replace("\r\n", "\n"), keep_lines=True)
        # Without the mark, Excel takes UTF-8 for its own code page.
        click.echo(text.encode("utf-8" if text.isascii() else "utf-8-sig"), nl=False)
        return
    facts = overview(chosen)
    click.echo(json.dumps(facts, indent=1) if as_json else as_text(facts))


@click.command(epilog="\b\nExamples:\n  epireel verify store --deep\n  epireel verify store --against recordings")
@click.argument("store")
@click.option("--deep", is_flag=True, help="Also decode every frame.")
@click.option("--against", multiple=True, metavar="SRC", help="Also compare every row with the originals. Repeatable.")
@selecting
def verify(store: str, deep: bool, against: tuple[str, ...], episodes: tuple[str, ...], where: tuple[str, ...]) -> None:
    """Check every file against its record, and say whether the originals are safe to delete."""
    from epireel.common.progress import Progress
    from epireel.verify.run import verify

    verdict = verify(selected(store, episodes, where), deep, against, not (episodes or where), Progress())
    click.echo(verdict.text())
    raise click.exceptions.Exit(1 if verdict.problems else 0)
