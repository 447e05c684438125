"""check."""

import json
from typing import Any

import click

from epireel.cli.options import assignments, executing, selected, selecting
from epireel.schema.errors import UsageError


class _WithLimits(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from epireel.checks.limits import described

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
    from epireel.public.checking import check

    try:
        numbers = {name.replace("-", "_"): float(text) for name, text in assignments("--limit", "NAME=NUMBER", limits)}
    except ValueError:
        raise UsageError(f"--limit takes NAME=NUMBER, such as black=20.5, not {' '.join(limits)}.") from None
    summary = check(selected(store, episodes, where), limits=numbers, **options)
    tables = {name: getattr(summary, name).to_pylist() for name in ("findings", "lags", "not_run")}
    click.echo(json.dumps(tables | {"failed": summary.failed, "marked": summary.marked}) if as_json else summary)
    raise click.exceptions.Exit(0 if summary.ok else 1)
