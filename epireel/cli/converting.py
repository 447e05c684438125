"""The commands that bring data in: inspect, convert and sample."""

import gc
import importlib
import json
import os
from pathlib import Path
from typing import Any

import click

from epireel.cli.options import Pair, at_option, executing, selected, selecting
from epireel.common.text import as_lines, printable
from epireel.schema import limits
from epireel.schema.errors import SourceError, UsageError

OWN_PROCESS = "own process"
"""The `obj` of the context, unless the command runs inside another program."""


def _load_in_own_process() -> None:
    gc.disable()  # imports make many objects, and no garbage
    try:
        from epireel.converters.pipeline.process import tune_process
        from epireel.converters.pipeline.sources import has_plug_ins

        importlib.import_module("epireel.converting")
        tune_process(has_plug_ins())
    finally:
        gc.enable()


class _WithOptionsOfSources(click.Command):
    """The sources are loaded only once this command is used, so that the others start quickly."""

    _is_loaded = False

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if not self._is_loaded:
            if ctx.obj == OWN_PROCESS:
                _load_in_own_process()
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
    epilog="\b\nExamples:\n  epireel inspect recordings\n  epireel inspect recordings --mapping draft.yaml",
)
@click.argument("src", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the range of each element.")
@click.option(
    "--mapping", metavar="FILE", type=click.Path(path_type=Path), help="Write a draft of a mapping to this new file."
)
@click.option(
    "--recorded-fps",
    type=click.FloatRange(limits.LOWEST_FPS, limits.HIGHEST_FPS),
    metavar="RATE",
    help="The rate of recordings that have no clock.",
)
def inspect(
    src: tuple[str, ...], as_json: bool, mapping: Path | None, recorded_fps: float | None, **given: Any
) -> None:
    """Show what recordings or stores hold: keys, names, rates and ranges, and what differs between them.

    It groups them by shape, and reads only a few of each dataset.
    """
    from epireel.converters.pipeline.sources import checked
    from epireel.converters.pipeline.summary import failure_lines
    from epireel.converting import find_recordings
    from epireel.inspection import draft, groups, report

    if mapping and os.path.lexists(mapping := mapping.expanduser()):
        raise UsageError(f"{mapping} exists, and a draft would replace it. Give --mapping a new file.")
    discovery, _ = find_recordings(list(src), None, options := checked(given))
    for notice in discovery.notices:
        click.echo(f"Note: {printable(notice)}", err=True)
    found = groups.groups_of(discovery, options, recorded_fps)
    if as_json or found:
        click.echo(
            json.dumps(report.as_json(found, discovery.failures), indent=1) if as_json else report.as_text(found)
        )
    if mapping and found:
        with mapping.open("x", encoding="utf-8") as file:
            file.write(draft.draft_mapping(found, recorded_fps))
        click.echo(printable(f"Wrote a draft to {mapping}."), err=True)
    if discovery.failures:
        raise SourceError(as_lines(["These cannot be read:", *failure_lines(discovery.failures)]))


@click.command(
    cls=_WithOptionsOfSources,
    epilog="""\b
Examples:
  epireel convert recordings_fail/20260602 --out store --outcome failure
  epireel convert React/data PH2D --out s3://lab/store
  epireel convert store --out fast --profile seek --resize 240x320
  epireel convert arm_a arm_b --out store --mapping robot.yaml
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
@click.option(
    "--mapping", metavar="FILE", help="A YAML file that says what the values mean. `epireel inspect` drafts one."
)
@click.option(
    "--state", multiple=True, metavar="KEY", help="Without a file: this key is the state. Repeat it to join keys."
)
@click.option("--action", multiple=True, metavar="KEY", help="The same for the action.")
@click.option("--fps", type=float, metavar="RATE", help="Put the rows on a grid of this rate.")
@click.option("--recorded-fps", type=float, metavar="RATE", help="The rate of recordings that have no clock.")
@click.option("--task", help="Label the episodes with this task.")
@click.option("--outcome", help="Label them with this outcome, such as success or failure.")
@click.option("--id-prefix", metavar="TEXT", help="Put this before each id, to keep recordings of one name apart.")
@click.option("--overwrite", is_flag=True, help="Replace episodes whose files, options or mapping have changed.")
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

    are_stores = all(is_store(open_storage(each)) for each in src)
    if (where or at is not None) and not are_stores:
        raise UsageError("--where and --at select from a store. For recordings, use --episodes, or name their folders.")
    is_selected = are_stores and bool(episodes or where or at is not None)
    chosen = [selected(each, episodes, where, at) for each in src] if is_selected else src
    try:
        summary = convert(chosen, episodes=() if is_selected else episodes, **options)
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
