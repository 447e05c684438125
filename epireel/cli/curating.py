"""label, remove, add-column and shift."""

import json
import pkgutil
import runpy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from epireel.cli.options import assignments, executing, selected, selecting
from epireel.common.text import byte_size, counted, printable
from epireel.schema.errors import UsageError

if TYPE_CHECKING:
    from epireel.readers.store import Store


# MERGED from curate.py: label, remove, add-column and shift.


def _set_value(name: str, text: str) -> str | float | bool:
    from epireel.edits.columns import typed

    if len(text) > 2 and text[0] == text[-1] == '"':
        return text[1:-1]
    if isinstance(value := typed(text), float) and str(value) != text.strip():
        click.echo(printable(f"""Note: {name} is the number {value}. For text: --set '{name}="{text}"'"""), err=True)
    return value


def _named(store: str, episodes: tuple[str, ...], where: tuple[str, ...]) -> "Store":
    if not episodes and not where:
        raise UsageError("Say which episodes, with --episodes or --where. For all of them: --episodes '*'.")
    return selected(store, episodes, where)


@click.command(
    epilog="""\b
ROWS is START:STOP, without STOP itself. An end may be open, as in 120:, or both in seconds, as in 4.5s:6s.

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
@click.option("--set-task", "task", metavar="TEXT")
@click.option("--set-outcome", "outcome", metavar="TEXT")
@click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="A field of your own. Repeatable.")
@click.option("--unset", multiple=True, metavar="NAME", help="Take away a field or a derived column. Repeatable.")
@click.option("--exclude", is_flag=True, help="Leave out of windows, statistics, splits, replay and export.")
@click.option("--include", is_flag=True, help="Take that back.")
@click.option("--bad", multiple=True, metavar="ROWS", help="Mark these rows bad. Repeatable.")
@click.option("--reason", multiple=True, metavar="TEXT", help="Why, for all or for each; with --unmark, which marks.")
@click.option("--unmark", multiple=True, metavar="ROWS", help="Take back your marks here, and dismiss the checks'.")
@click.option("--span", multiple=True, metavar="ROWS", help="Name these rows. Repeatable.")
@click.option("--text", multiple=True, metavar="TEXT", help="Their name, for all or for each.")
@click.option("--unspan", multiple=True, metavar="ROWS", help="Take the text from these rows.")
@click.option(
    "--dismiss",
    multiple=True,
    metavar="CHECK[:KEY][@ROWS]",
    help="A check to stop reporting and marking, or doubtful_pairing.",
)
@click.option("--from", "from_csv", metavar="FILE.csv", help="Take labels from a sheet, as `info --csv` writes it.")
@click.option("--undo", is_flag=True, help="Take back the last edit or shift.")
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
        raise UsageError("This says two things of one label. Leave one of them out.")
    chosen = (selected if change["undo"] or change["from_csv"] else _named)(store, episodes, where)
    changed = label(chosen, fields=fields, exclude=exclude if exclude or include else None, **change)
    if change["undo"]:
        which = changed[0] if len(changed) == 1 else counted(len(changed), "episode")
        click.echo(printable(f"Took back the last edit of {which}."))
    else:
        click.echo(f"Changed {len(changed)} of {counted(len(chosen), 'episode')}.")


@click.command(epilog="\b\nExample:\n  epireel remove store --where outcome=discard")
@click.argument("store")
@click.option("--yes", is_flag=True, help="Do not ask.")
@click.option("--finish", is_flag=True, help="Remove no episode, but what earlier removals have left behind.")
@selecting
def remove(store: str, yes: bool, finish: bool, episodes: tuple[str, ...], where: tuple[str, ...]) -> None:
    """Delete episodes for good. A later convert leaves them out, unless --restore names them."""
    from epireel.common.progress import Progress
    from epireel.edits.labels import remove
    from epireel.edits.removal import remove_chosen
    from epireel.schema.storage import open_storage

    if finish and (episodes or where):
        raise UsageError("--finish takes no selection, since it removes no episode.")
    if finish:
        remove_chosen(open_storage(store), [], Progress())
        click.echo("The earlier removals are finished.")
        return
    chosen = _named(store, episodes, where)
    rows = chosen.catalog.select(["id", "frames", "bytes"]).to_pylist()
    for row in rows:
        click.echo(printable(f"{row['id']}  ({counted(row['frames'], 'row')}, {byte_size(row['bytes'])})"))
    what = f"{counted(len(rows), 'episode')} ({byte_size(sum(row['bytes'] for row in rows))})"
    try:
        if not yes:
            click.confirm(f"Delete {what} with all labels? This cannot be undone.", abort=True)
    except click.Abort:
        raise UsageError("Nothing was removed. Answer yes, or add --yes.") from None
    remove(chosen)
    click.echo(f"Removed {what}.")


@click.command(epilog="\b\nExample:\n  epireel add-column store reward rewards.py:sparse")
@click.argument("store")
@click.argument("name")
@click.argument("function")
@selecting
def add_column(store: str, name: str, function: str, episodes: tuple[str, ...], where: tuple[str, ...]) -> None:
    """Store a column that FUNCTION, as FILE.py:NAME or MODULE:NAME, computes from each episode."""
    from epireel.edits.labels import add_column

    chosen, (place, _, member) = selected(store, episodes, where), function.rpartition(":")
    try:
        found = runpy.run_path(place).get(member) if place.endswith(".py") else pkgutil.resolve_name(function)
    except (OSError, ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{function} cannot be loaded: {error}.") from error
    if not callable(found):
        raise UsageError(f"{function} is no function. Name one as FILE.py:NAME or MODULE:NAME.")
    click.echo(f"Changed {len(add_column(chosen, name, found))} of {counted(len(chosen), 'episode')}.")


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
    from epireel.edits.shifts import shift

    click.echo(shift(selected(store, episodes, where), keys, **amount))


# MERGED from checking.py: check.


class _WithLimits(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from epireel.checks.kinds import described

        with formatter.section("Limits"):
            formatter.write_dl(described())
        super().format_epilog(ctx, formatter)


@click.command(
    cls=_WithLimits,
    epilog="""\b
Examples:
  epireel check store
  epireel check store --mark --trim-idle
  epireel check store --limit black=20 --by task --json

Exit status: 1 if spoilt rows are left unmasked, a lag passes its limit, or an episode cannot be read.""",
)
@click.argument("store")
@click.option("--mark", is_flag=True, help="Mask the rows that findings spoil.")
@click.option("--trim-idle", is_flag=True, help="Mask the idle rows at each end.")
@click.option("--by", metavar="COLUMN", help="Pool lags over its values.  [default: a source and a date or folder]")
@click.option("--limit", "limits", multiple=True, metavar="NAME=NUMBER", help="See below. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="For programs, with every finding and lag.")
@executing
@selecting
def check(
    store: str,
    limits: tuple[str, ...],
    as_json: bool,
    episodes: tuple[str, ...],
    where: tuple[str, ...],
    **options: Any,
) -> None:
    """Find faults in pictures, touch, values and times, and measure how far each stream lags."""
    from epireel.checks.run import check

    try:
        numbers = {name.replace("-", "_"): float(text) for name, text in assignments("--limit", "NAME=NUMBER", limits)}
    except ValueError:
        raise UsageError(f"--limit takes NAME=NUMBER, such as black=20.5, not {' '.join(limits)}.") from None
    summary = check(selected(store, episodes, where), limits=numbers, **options)
    tables = {name: getattr(summary, name).to_pylist() for name in ("findings", "lags", "not_run")}
    click.echo(json.dumps(tables | {"failed": summary.failed, "marked": summary.marked}) if as_json else summary)
    raise click.exceptions.Exit(0 if summary.ok else 1)


# MERGED from viewing.py: view and report.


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
    from epireel.pages.viewer.server import serve

    serve(store, port, read_only, replies, lambda line: click.echo(printable(line)))


@click.command(epilog="\b\nExample:\n  epireel report store --out report")
@click.argument("store")
@click.option("--out", required=True, metavar="DIR", type=click.Path(path_type=Path), help="Where the pages go.")
@click.option("--workers", type=click.IntRange(1), help="Episodes at once.  [default: the cores]")
@selecting
def report(store: str, out: Path, workers: int | None, episodes: tuple[str, ...], where: tuple[str, ...]) -> None:
    """Write static pages that show each episode, its masks and its alignment. A second run remakes what changed."""
    from epireel.common.progress import Progress
    from epireel.pages.report import write_report

    click.echo(printable(f"Open {write_report(selected(store, episodes, where), out, Progress(), workers)}"))
