"""The commands for a store's history: log, tag, diff and prune."""

import json

import click

from epireel.common.text import as_lines, byte_size
from epireel.schema.errors import UsageError


@click.command(epilog="\b\nExample:\n  epireel log store --limit 20")
@click.argument("store")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the newest N calls.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every episode.")
def log(store: str, limit: int | None, as_json: bool) -> None:
    """List the calls that have changed a store, newest first, each with the version that it made."""
    from epireel.history.versions import log, log_as_text

    calls = log(store, limit=limit)
    click.echo(json.dumps(calls, indent=1) if as_json else log_as_text(calls))


@click.command(epilog="\b\nExamples:\n  epireel tag store run-17\n  epireel tag store")
@click.argument("store")
@click.argument("name", required=False)
@click.option("--at", metavar="VERSION", help="Tag this version, and not the present one.")
@click.option("--move", is_flag=True, help="Take the name from the version that has it.")
@click.option("--delete", is_flag=True, help="Delete the tag.")
def tag(store: str, name: str | None, at: str | None, move: bool, delete: bool) -> None:
    """Name the store as it is now, and keep that version. Without NAME, list the tags."""
    from epireel.history.versions import tag, tags

    if name is not None:
        version = tag(store, name, at=at, move=move, delete=delete)
        click.echo(f"Deleted the tag {name}, of version {version}." if delete else f"{name} is version {version}.")
    elif at or move or delete:
        raise UsageError("Give the tag's NAME.")
    else:
        click.echo(as_lines([f"{name}  {version}" for name, version in tags(store).items()] or ["There are no tags."]))


@click.command(epilog="\b\nExample:\n  epireel diff store run-17")
@click.argument("store")
@click.argument("old")
@click.argument("new", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every episode.")
def diff(store: str, old: str, new: str | None, as_json: bool) -> None:
    """Show what has changed since a tag or a version, or between two."""
    from epireel.history.differences import compare
    from epireel.schema.storage import open_storage

    found = compare(open_storage(store), old, new)
    click.echo(json.dumps(found.as_json(), indent=1) if as_json else found)


@click.command(epilog="\b\nExample:\n  epireel prune store")
@click.argument("store")
def prune(store: str) -> None:
    """Free the space of earlier versions that have no tag.

    `epireel info` says how much that is. Tag a version first if a training run still has it open.
    """
    from epireel.history.versions import prune

    click.echo(f"Freed {byte_size(prune(store))}.")
