"""The command line. Commands import their work when they run, so that --help stays quick."""

import gc
import os
import sys
import warnings
from itertools import chain
from typing import Any

import click

from epireel.cli import converting, editing, history, inspecting, sending
from epireel.common.text import as_lines, printable
from epireel.schema import VERSION
from epireel.schema.errors import EpireelError, UsageError, require_pyarrow

GROUPS: dict[str, list[click.Command]] = {
    "Bring data in": [converting.inspect, converting.convert, converting.sample],
    "Look and check": [inspecting.info, inspecting.check, inspecting.view, inspecting.report, inspecting.verify],
    "Edit": [editing.label, editing.shift, editing.add_column, editing.remove],
    "Keep versions": [history.log, history.tag, history.diff, history.prune],
    "Send data out": [sending.export, sending.replay, sending.score, sending.serve],
}
"""The commands by task, as `--help` and the reference list them."""

_EXAMPLES = """\b
Examples:
  epireel sample recordings
  epireel convert recordings --out store
  epireel info store
  epireel check store
  epireel view store
  epireel replay store --where source=karma --check

Exit status: 0 if all was done, 1 if something failed, 2 if an argument is wrong, 130 after Ctrl-C."""


def _set_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    context.meta["debug"] = value or context.meta.get("debug", False)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)


class _Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:{width}}", each.get_short_help_str(120)) for each in commands])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", UserWarning)
                warnings.showwarning = _show_warning
                try:
                    return super().invoke(ctx)
                except ImportError:
                    require_pyarrow()
                    raise
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError) as error:
            if type(error) is click.UsageError:  # it repeats an extra argument as it is, which a glob may have given
                raise click.UsageError(printable(error.message), error.ctx) from None
            raise
        except KeyboardInterrupt:
            click.echo("\nInterrupted. What was finished is kept.", err=True)
            ctx.exit(130)
        except Exception as error:
            if ctx.meta.get("debug"):
                raise
            is_expected = isinstance(error, EpireelError | OSError)
            cause = str(error) if is_expected else f"{type(error).__name__}: {error}. Add --debug for the traceback."
            click.echo(f"Error: {as_lines([cause, *getattr(error, '__notes__', [])])}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)


@click.group(cls=_Commands, epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="epireel")
def cli() -> None:
    """Convert robot recordings into one store. Then check, label, export or replay it."""


for _command in chain(*GROUPS.values()):
    cli.add_command(_command)
for _command in (cli, *cli.commands.values()):
    click.option("--debug", is_flag=True, expose_value=False, callback=_set_debug, help="Show tracebacks.")(_command)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads cost start-up time, and nothing here uses them
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        cli(prog_name="epireel", obj=converting.OWN_PROCESS)
    finally:
        gc.freeze()  # or the interpreter would search all objects for garbage on its way out
