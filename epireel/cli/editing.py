"""The commands that change episodes: label, shift, add-column and remove."""

import pkgutil
import runpy
import sys
from contextlib import nullcontext, redirect_stderr
from typing import TYPE_CHECKING, Any

import click

from epireel.cli.options import assignments, selected, selecting
from epireel.common.text import byte_size, counted, printable
from epireel.schema.errors import UsageError

if TYPE_CHECKING:
    from epireel.readers.store import Store


def _set_value(name: str, text: str) -> str | float | bool:
    from epireel.edits.request import parse_value

    if len(text) > 2 and text[0] == text[-1] == '"':
        return text[1:-1]
    if isinstance(value := parse_value(text), float) and str(value) != text.strip():
        click.echo(printable(f"""Note: {name} is the number {value}. For text: --set '{name}="{text}"'"""), err=True)
    return value


def _explicit_selection(store: str, episodes: tuple[str, ...], where: tuple[str, ...]) -> "Store":
    if not episodes and not where:
        raise UsageError("Say which episodes, with --episodes or --where. For all of them: --episodes '*'.")
    return selected(store, episodes, where)


@click.command(
    epilog="""ROWS is START:STOP, without STOP itself. An end may be open (120:), or both in seconds (4.5s:6s).

A sheet for --from needs the column id. It may have task, outcome and excluded, and start and stop with a text (a span)
or a reason (bad rows). Keep as_exported as it is. Other columns of the catalog are ignored, and new ones become fields.

\b
Examples:
  epireel label store --episodes 'karma/20260602/*' --set-outcome failure --set operator=A
  epireel label store --episodes '*/episode_101500_*' --bad 120:150 --reason 'hand in view'
  epireel label store --episodes '*/episode_101500_*' --span 10:50 --text reach --span 50: --text grasp
  epireel label store --where 'frames<30' --exclude
  epireel label store --from labels.csv
  epireel label store --undo"""
)
@click.argument("store")
@click.option("--set-task", "task", metavar="TEXT", help="The task, such as 'stack the cubes'.")
@click.option("--set-outcome", "outcome", metavar="TEXT", help="How it went, such as success or failure.")
@click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="A field of your own. Repeatable.")
@click.option("--unset", multiple=True, metavar="NAME", help="Delete a field or a derived column. Repeatable.")
@click.option("--exclude", is_flag=True, help="Leave out of windows, statistics, splits, replay and export.")
@click.option("--include", is_flag=True, help="Stop excluding them.")
@click.option("--bad", multiple=True, metavar="ROWS", help="Mark these rows bad. Repeatable.")
@click.option(
    "--reason", multiple=True, metavar="TEXT", help="One for all --bad, or one for each. With --unmark: which marks."
)
@click.option(
    "--unmark", multiple=True, metavar="ROWS", help="Delete your marks on these rows, and dismiss the checks' marks."
)
@click.option("--span", multiple=True, metavar="ROWS", help="Name these rows. Repeatable.")
@click.option("--text", multiple=True, metavar="TEXT", help="The name: one for all --span, or one for each.")
@click.option("--unspan", multiple=True, metavar="ROWS", help="Delete the name of these rows.")
@click.option(
    "--dismiss",
    multiple=True,
    metavar="CHECK[:KEY][@ROWS]",
    help="Stop reporting and marking this check, or doubtful_pairing.",
)
@click.option("--from", "from_csv", metavar="FILE.csv", help="Take labels from a sheet, as `info --csv` writes it.")
@click.option("--undo", is_flag=True, help="Take back the newest call. With a selection: the newest that changed it.")
@click.option("--redo", is_flag=True, help="Take back the newest undo.")
@selecting
def label(store: str, episodes: tuple[str, ...], where: tuple[str, ...], **change: Any) -> None:
    """Label, mark or exclude episodes. No video is rewritten."""
    from epireel.edits.labels import label

    pairs = [
        (name.strip(), _set_value(name, text))
        for name, text in assignments("--set", "NAME=VALUE", change.pop("settings"))
    ]
    fields = dict(given := [*pairs, *((name, None) for name in change.pop("unset"))])
    exclude, include = change.pop("exclude"), change.pop("include")
    if (exclude and include) or any(fields[name] != value for name, value in given):
        raise UsageError("Two options give one label different values. Leave one of them out.")
    needs_selection = not (change["undo"] or change["redo"] or change["from_csv"])
    chosen = (_explicit_selection if needs_selection else selected)(store, episodes, where)
    change |= {"episodes": "*" if episodes or where else None, "exclude": exclude if exclude or include else None}
    with redirect_stderr(sys.stdout) if change["undo"] or change["redo"] else nullcontext():  # it names the call
        changed = label(chosen, fields=fields, **change)
    if changed or not (change["undo"] or change["redo"]):  # a check's findings are taken back without any episode
        click.echo(f"Changed {len(changed)} of {counted(len(chosen), 'episode')}.")


@click.command(
    epilog="""\b
Examples:
  epireel shift store --where date=2026-05-10 --key tactile_left --key tactile_right --frames 15
  epireel shift store --key tactile_left --key tactile_right --total 0"""
)
@click.argument("store")
@click.option("--key", "keys", multiple=True, required=True, metavar="NAME", help="A stream or a column. Repeatable.")
@click.option("--frames", type=int, metavar="N", help="Row i then shows what row i + N did. -N undoes that.")
@click.option("--total", type=int, metavar="N", help="Or set the total shift since the conversion.")
@click.option("--reason", metavar="TEXT", help="Why. It is stored with the shift.")
@selecting
def shift(store: str, keys: tuple[str, ...], episodes: tuple[str, ...], where: tuple[str, ...], **amount: Any) -> None:
    """Remove a lag that `epireel check` has measured.

    Without --episodes or --where, every episode is shifted. Nothing is encoded again, and nothing is lost. The store
    needs room for a second copy of the chosen episodes.
    """
    from epireel.edits.shifts import shift

    click.echo(shift(selected(store, episodes, where), keys, **amount))


@click.command(epilog="\b\nExample:\n  epireel add-column store reward rewards.py:sparse")
@click.argument("store")
@click.argument("name")
@click.argument("function")
@selecting
def add_column(store: str, name: str, function: str, episodes: tuple[str, ...], where: tuple[str, ...]) -> None:
    """Store a column that FUNCTION, as FILE.py:NAME or MODULE:NAME, computes from each episode."""
    from epireel.edits.columns import add_column

    chosen, (place, _, member) = selected(store, episodes, where), function.rpartition(":")
    try:
        found = runpy.run_path(place).get(member) if place.endswith(".py") else pkgutil.resolve_name(function)
    except (OSError, ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{function} cannot be loaded: {error}.") from error
    if not callable(found):
        raise UsageError(f"{function} is not a function. Name one as FILE.py:NAME or MODULE:NAME.")
    click.echo(f"Changed {len(add_column(chosen, name, found))} of {counted(len(chosen), 'episode')}.")


@click.command(epilog="\b\nExample:\n  epireel remove store --where outcome=discard")
@click.argument("store")
@click.option("--yes", is_flag=True, help="Do not ask.")
@click.option(
    "--finish", is_flag=True, help="Only cut the episodes that earlier releases removed out of the side files."
)
@selecting
def remove(store: str, yes: bool, finish: bool, episodes: tuple[str, ...], where: tuple[str, ...]) -> None:
    """Delete episodes permanently, from every version. A later convert leaves them out, unless --restore names them."""
    from epireel.common.progress import Progress
    from epireel.edits.removal import finish_killed_removal, remove, remove_chosen
    from epireel.schema.history import tag_names
    from epireel.schema.storage import open_storage

    if finish and (episodes or where):
        raise UsageError("--finish cannot go with --episodes or --where, since it removes no episode.")
    if finish:
        remove_chosen(open_storage(store), [], Progress())
        click.echo("The earlier removals are finished.")
        return
    finished = finish_killed_removal(open_storage(store), episodes) if episodes or where else []
    if finished:
        click.echo(f"Finished the earlier removal of {counted(len(finished), 'episode')}.")
    try:
        chosen = _explicit_selection(store, episodes, where)
    except UsageError:
        if finished:  # it is the same command again
            return
        raise
    rows = chosen.catalog.select(["id", "frames", "bytes"]).to_pylist()
    for row in rows:
        click.echo(printable(f"{row['id']}  ({counted(row['frames'], 'row')}, {byte_size(row['bytes'])})"))
    what = f"{counted(len(rows), 'episode')} ({byte_size(sum(row['bytes'] for row in rows))})"
    try:
        if not yes:
            also = ", from tagged versions too" if tag_names(chosen.storage) else ""
            click.confirm(f"Delete {what} with all labels{also}? This cannot be undone.", abort=True)
    except click.Abort:
        raise UsageError("Nothing was removed. Answer yes, or add --yes.") from None
    remove(chosen)
    click.echo(f"Removed {what}.")
