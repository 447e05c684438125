"""The commands that look at a store: info, check, view, report and verify."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from epireel.cli.options import assignments, at_option, executing, selected, selecting, stepping
from epireel.common.text import printable
from epireel.schema.errors import UsageError


@click.command(epilog="\b\nExamples:\n  epireel info store\n  epireel info store --where source=react --json")
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every episode.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, to edit in a spreadsheet for `label --from`.")
@at_option
@selecting
def info(
    store: str, as_json: bool, as_csv: bool, at: str | None, episodes: tuple[str, ...], where: tuple[str, ...]
) -> None:
    """Show a store's episodes, streams, sizes, bad frames by reason, version and tags."""
    from epireel.pages.overview import as_text, overview

    if as_json and as_csv:
        raise UsageError("Give --json or --csv, not both.")
    chosen = selected(store, episodes, where, at)
    if as_csv:
        from epireel.edits.sheets import sheet_of

        text = sheet_of(chosen)
        if sys.stdout.isatty():
            text = printable(text.replace("\r\n", "\n"), keep_lines=True)
        # Without a byte order mark, Excel takes UTF-8 for its own code page.
        click.echo(text.encode("utf-8" if text.isascii() else "utf-8-sig"), nl=False)
        return
    facts = overview(chosen)
    click.echo(json.dumps(facts, indent=1) if as_json else as_text(facts))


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

Exit status: 1 if invalid rows are not marked as bad, a lag is over its limit, or an episode cannot be read.""",
)
@click.argument("store")
@click.option("--mark", is_flag=True, help="Mark the invalid rows as bad.")
@click.option("--trim-idle", is_flag=True, help="Mark the idle rows at each end as bad.")
@click.option("--read-only", is_flag=True, help="Write nothing to the store. The findings stay on this machine.")
@click.option(
    "--by", metavar="COLUMN", help="Measure one lag for each of its values.  [default: a source and a date or folder]"
)
@click.option(
    "--limit", "limits", multiple=True, metavar="NAME=NUMBER", help="Change one of the limits below. Repeatable."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every finding and lag.")
@executing
@at_option
@selecting
def check(
    store: str,
    limits: tuple[str, ...],
    as_json: bool,
    at: str | None,
    episodes: tuple[str, ...],
    where: tuple[str, ...],
    **options: Any,
) -> None:
    """Find faults in pictures, touch, values and times, and measure how far each stream lags.

    The findings and lags are kept in the store. Its pages show them, and an export stops at invalid rows until they are
    marked or dismissed.
    """
    from epireel.checks.run import check

    try:
        numbers = {name.replace("-", "_"): float(text) for name, text in assignments("--limit", "NAME=NUMBER", limits)}
    except ValueError:
        raise UsageError(f"--limit takes NAME=NUMBER, such as black=20.5, not {' '.join(limits)}.") from None
    summary = check(selected(store, episodes, where, at), limits=numbers, **options)
    tables = {name: getattr(summary, name).to_pylist() for name in ("findings", "lags", "not_run")}
    click.echo(json.dumps(tables | {"failed": summary.failed, "marked": summary.marked}) if as_json else summary)
    raise click.exceptions.Exit(0 if summary.ok else 1)


@click.command(
    epilog="""\b
Examples:
  epireel view store
  epireel view s3://bucket/store --read-only
  epireel view store --replies before.parquet --replies after.parquet"""
)
@click.argument("store")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1.  [default: a free one]")
@click.option("--read-only", is_flag=True, help="Do not allow edits.")
@click.option(
    "--replies",
    multiple=True,
    metavar="FILE",
    help="Plot the replies in a file of `replay --save` over the recorded actions. Give it twice to compare two runs.",
)
@stepping
@at_option
def view(store: str, port: int, read_only: bool, replies: tuple[str, ...], at: str | None, **steps: Any) -> None:
    """Look through a store in a browser, and label what you see.

    Press ? on a page for its keys. If the store is on another machine, run it there with --port, and use `ssh -L`.
    """
    from epireel.pages.viewer.server import serve
    from epireel.readers.replay.steps import StepOptions

    if (options := StepOptions.checked(**steps)) != StepOptions() and not replies:
        raise UsageError("--policy-fps and --relative-to describe the policy of --replies, so they need that.")
    serve(store, at, port, read_only or at is not None, replies, options, lambda line: click.echo(printable(line)))


@click.command(epilog="\b\nExample:\n  epireel report store --out report")
@click.argument("store")
@click.option("--out", required=True, metavar="DIR", type=click.Path(path_type=Path), help="The folder for the pages.")
@click.option("--workers", type=click.IntRange(1), help="Episodes at once.  [default: the cores]")
@at_option
@selecting
def report(
    store: str, out: Path, workers: int | None, at: str | None, episodes: tuple[str, ...], where: tuple[str, ...]
) -> None:
    """Write static pages that show each episode, its bad rows and its alignment. A second run remakes what changed.

    DIR must be new, empty or an earlier report. Every stream is decoded, so choose some episodes of a large store. The
    browser must be able to play H.264.
    """
    from epireel.common.progress import Progress
    from epireel.pages.report import write_report

    click.echo(printable(f"Open {write_report(selected(store, episodes, where, at), out, Progress(), workers)}"))


@click.command(
    epilog="""\b
Examples:
  epireel verify store --deep
  epireel verify store --against recordings

Exit status 0 does not mean that the originals are safe to delete. Only the last line of --against says that."""
)
@click.argument("store")
@click.option("--deep", is_flag=True, help="Also decode every frame.")
@click.option("--against", multiple=True, metavar="SRC", help="Also compare every row with the originals. Repeatable.")
@at_option
@selecting
def verify(
    store: str, deep: bool, against: tuple[str, ...], at: str | None, episodes: tuple[str, ...], where: tuple[str, ...]
) -> None:
    """Check every file against its record, and say whether the originals are safe to delete."""
    from epireel.common.progress import Progress
    from epireel.verify.run import verify

    result = verify(selected(store, episodes, where, at), deep, against, not (episodes or where), Progress())
    click.echo(result.text())
    raise click.exceptions.Exit(1 if result.problems else 0)
