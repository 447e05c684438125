"""The commands that bring data in: convert and sample."""

from pathlib import Path
from typing import Any

import click

from epireel.cli.options import Pair, at_option, executing, selected, selecting
from epireel.common.text import printable
from epireel.schema.errors import UsageError


class _WithOptionsOfSources(click.Command):
    """The sources are loaded only once this command is used, so that the others start quickly."""

    _is_loaded = False

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if not self._is_loaded:
            from epireel.converters.pipeline.sources import declared, flag_of

            self._is_loaded = True
            for name, (source, option) in declared().items():
                is_switch = option.default is False
                kind = click.Choice(option.choices) if option.choices else click.UNPROCESSED if option.parse else None
                settings: dict[str, Any] = (
                    {"is_flag": True}
                    if is_switch
                    else {"default": option.default, "type": kind, "show_default": True, "metavar": option.metavar}
                )
                self.params.append(click.Option([flag_of(name), name], help=f"({source}) {option.help}", **settings))
        return super().get_params(ctx)


@click.command(
    cls=_WithOptionsOfSources,
    epilog="""\b
Examples:
  epireel convert recordings_fail/20260602 --out store --outcome failure
  epireel convert React/data PH2D --out s3://lab/store
  epireel convert store --out fast --profile seek --resize 240x320
  epireel convert recordings --out store --repair""",
)
@click.argument("src", nargs=-1, required=True)
@click.option("--out", required=True, metavar="STORE", help="The store to make or add to: a folder, s3:// or gs://.")
@click.option(
    "--profile",
    type=click.Choice(["exact", "seek", "raw"]),
    help="exact copies the video, seek encodes it for random access, and raw stores pixels.  "
    "[default: exact; seek with --resize]",
)
@click.option("--resize", type=Pair("HxW", "xX"), help="Scale every picture, height first.")
@click.option("--task", help="Label the episodes with this task.")
@click.option("--outcome", help="Label them with this outcome, such as success or failure.")
@click.option("--id-prefix", metavar="TEXT", help="Put this before each id, to keep recordings of one name apart.")
@click.option("--overwrite", is_flag=True, help="Replace episodes whose files or options have changed.")
@click.option("--keep-labels", is_flag=True, help="With --overwrite: keep the labels although the content has changed.")
@click.option(
    "--restore", multiple=True, metavar="GLOB", help="Bring back removed episodes with these ids. Repeatable."
)
@click.option(
    "--repair", is_flag=True, help="Convert damaged or misread episodes again, with their options and labels."
)
@click.option("--check", is_flag=True, help="Then run `epireel check --mark` on these episodes.")
@click.option("--trim-idle", is_flag=True, help="With --check, mark their idle ends too.")
@executing
@at_option
@selecting
def convert(
    src: tuple[str, ...], at: str | None, episodes: tuple[str, ...], where: tuple[str, ...], **options: Any
) -> None:
    """Add the recordings at or under each SRC to a store. SRC may also be a store, to copy episodes from."""
    from epireel.converters.pipeline.summary import ConvertError
    from epireel.converting import convert
    from epireel.schema.snapshot import is_store
    from epireel.schema.storage import open_storage

    is_selected = episodes or where or at is not None
    if is_selected and not all(is_store(open_storage(each)) for each in src):
        raise UsageError("--episodes, --where and --at select from a store. For recordings, name their folders as SRC.")
    chosen = [selected(each, episodes, where, at) for each in src] if is_selected else src
    try:
        summary = convert(chosen, **options)
    except ConvertError as error:
        if error.summary.checked:
            click.echo(error.summary.checked)
        raise
    click.echo(f"{summary}\n{summary.checked}" if summary.checked else summary)


@click.command(epilog="\b\nExample:\n  epireel sample recordings")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--source", "sources", multiple=True, metavar="NAME", help="Only of this source, such as a plug-in. Repeatable."
)
def sample(folder: Path, sources: tuple[str, ...]) -> None:
    """Write small synthetic recordings in the sources' real formats."""
    from epireel.converters.pipeline.sources import write_samples

    write_samples(folder, sources=sources)
    click.echo(printable(f"Wrote sample recordings to {folder}"))
