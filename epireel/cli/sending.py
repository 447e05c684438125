"""The commands that send data out: export and replay, with score for its replies and serve to try it on."""

import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from epireel.cli.options import F, assignments, at_option, selected, selecting, stepping
from epireel.common.defaults import DEFAULT_STRIDE, DEFAULT_TIMEOUT_S, DEFAULT_URI
from epireel.common.text import printable
from epireel.schema.errors import UsageError

if TYPE_CHECKING:
    from epireel.readers.store import Store
    from epireel.readers.training.splits import Split


def _splitting(default: str | None) -> Callable[[F], F]:
    options = [
        click.option(
            "--split",
            type=click.Choice(["train", "validation", "test", "all"]),
            default=default,
            help="train or test of the source's own split, if it has one; validation needs --validation.  "
            f"[default: {default or 'all; train with --validation'}]",
        ),
        click.option(
            "--validation",
            type=click.FloatRange(0, 1),
            metavar="SHARE",
            help="Hold this share of the recordings out of train, as store.split() does.",
        ),
        click.option("--seed", type=click.IntRange(0), help="The seed of --validation.  [default: 0]"),
    ]
    return lambda command: options[0](options[1](options[2](command)))


def _side(store: "Store", split: str, validation: float | None, seed: int | None) -> tuple["Store", "Split", list[str]]:
    """The side of a split by recording, that of the source's split which goes with it, and the flags of the first."""
    if validation is None:
        if split == "validation" or seed is not None:
            raise UsageError("--split validation and --seed need the share to hold out, such as --validation 0.1.")
        return store, cast("Split", split), []
    if split not in ("train", "validation"):
        raise UsageError(f"--validation goes with --split train or --split validation, not with --split {split}.")
    if not len(side := store.split(validation, seed=seed or 0)[split == "validation"]):
        raise UsageError(f"No episode is on the {split} side. Choose another --validation or --seed.")
    return side, "train", [f"--validation={validation}", f"--seed={seed or 0}", f"--split={split}"]


@click.command(
    epilog="""\b
Examples:
  epireel export store --where source=karma --lerobot dataset
  epireel export store --lerobot dataset --lerobot-version 2.1
  epireel export store --lerobot held_out --validation 0.5 --split validation
  epireel export store --lerobot view --link"""
)
@click.argument("store")
@click.option(
    "--lerobot", required=True, metavar="DIR", type=click.Path(path_type=Path), help="The new folder for the dataset."
)
@click.option(
    "--lerobot-version",
    type=click.Choice(["3.0", "2.1"]),
    default="3.0",
    show_default=True,
    help="2.1 is for openpi and GR00T.",
)
@click.option(
    "--link",
    is_flag=True,
    help="Write only meta/. LeRobot 0.7 then reads the rows from the store, if epireel is installed beside it.",
)
@click.option(
    "--seek-copy",
    metavar="DIR",
    help="With --link, read video with long GOPs from this folder, where it is encoded once for quick random reads, "
    "with some loss.",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in DIR, if it differs.")
@click.option(
    "--decode-all",
    is_flag=True,
    help="Decode every frame, for exact statistics of pictures, and to find frames that were damaged in the recording.",
)
@click.option(
    "--ignore-findings",
    is_flag=True,
    help="Also export rows that `epireel check` has found invalid, and that are neither marked nor dismissed.",
)
@_splitting("train")
@at_option
@selecting
def export(
    store: str,
    lerobot: Path,
    lerobot_version: str,
    link: bool,
    seek_copy: str | None,
    overwrite: bool,
    decode_all: bool,
    ignore_findings: bool,
    split: str,
    validation: float | None,
    seed: int | None,
    at: str | None,
    episodes: tuple[str, ...],
    where: tuple[str, ...],
) -> None:
    """Write a selection as a LeRobot dataset. Each clean segment becomes an episode.

    Bad rows, rows without a valid action and excluded episodes are left out, and listed in meta/epireel.txt. The
    store's version is in meta/epireel-store.json. Video is copied where possible, and keeps its codec and keyframes.
    For quick random reads, or if the trainer cannot decode that codec, export from a store with --profile seek.
    From 1,000 rows on, the statistics of pictures come from a sample.

    DIR must be on this machine, and new or empty unless it holds an earlier export. That is left alone if nothing has
    changed. The dataset appears only when it is complete. A killed export leaves a hidden folder .epireel-export-*,
    which you can delete.
    """
    from epireel.common.progress import Progress
    from epireel.export.run import export_lerobot

    flags = [f"--episodes={glob}" for glob in episodes] + [f"--where={condition}" for condition in where]
    chosen, side, more = _side(selected(store, episodes, where, at), split, validation, seed)
    flags += more
    click.echo(
        export_lerobot(
            chosen,
            lerobot,
            Progress(),
            lerobot_version,
            link,
            flags,
            side,
            overwrite,
            decode_all,
            seek_copy,
            ignore_findings,
        )
    )


@click.command(
    epilog="""\b
Examples:
  epireel replay store --where outcome=failure --uri ws://127.0.0.1:8112
  epireel replay store --where source=karma --check --stats demo/meta/stats.json
  epireel replay store --where source=react --window 16 --map depth=depth_middle

An API key, if the server needs one, comes from EPIREEL_API_KEY."""
)
@click.argument("store")
@click.option("--uri", default=DEFAULT_URI, show_default=True, help="The policy server.")
@click.option("--stride", type=click.IntRange(1), default=DEFAULT_STRIDE, show_default=True, help="Send every Nth row.")
@click.option("--task", help="The task to send.  [default: the episode's, or else its source's default]")
@click.option("--window", type=click.IntRange(1), metavar="N", help="Send N rows a request, on a leading time axis.")
@click.option(
    "--map", "renames", multiple=True, metavar="NAME=KEY", help="Send KEY as NAME; NAME= drops it. Repeatable."
)
@click.option("--include-bad", is_flag=True, help="Send bad rows too.")
@click.option("--mix", is_flag=True, help="Allow several sources, outcomes or alignments.")
@click.option("--allow-resized", is_flag=True, help="Send the pictures of a store that was made with --resize.")
@click.option("--check", is_flag=True, help="Send nothing: show the request and the state's range.")
@click.option("--stats", metavar="FILE", help="With --check, a LeRobot stats.json to compare the state with.")
@click.option(
    "--timeout", type=float, default=DEFAULT_TIMEOUT_S, show_default=True, help="Seconds to wait for a reply."
)
@click.option("--keep-going", is_flag=True, help="Continue after a failed episode.")
@click.option("--resume", is_flag=True, help="Skip recordings that were sent to this address, and append to --save.")
@click.option("--again", is_flag=True, help="Send recordings that were sent to this address before.")
@click.option("--log", metavar="DIR", help="The log of what was sent.  [default: $XDG_STATE_HOME/epireel/replay]")
@click.option("--yes", is_flag=True, help="Do not ask if the last replay to this address had another outcome.")
@click.option("--save", metavar="FILE.parquet", help="Save each request's latency and reply, for `score`.")
@stepping
@_splitting(None)
@at_option
@selecting
def replay(
    store: str,
    split: str | None,
    validation: float | None,
    seed: int | None,
    at: str | None,
    episodes: tuple[str, ...],
    where: tuple[str, ...],
    renames: tuple[str, ...],
    log: str | None,
    yes: bool,
    **options: Any,
) -> None:
    """Send episodes to a policy server, one connection each. It must speak the prefix server's protocol."""
    from epireel.readers.replay.log import default_folder
    from epireel.readers.replay.run import replay
    from epireel.readers.training.splits import side_of

    names = dict(assignments("--map", "NAME=KEY", renames))
    options["confirm"] = _ask if not yes and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() else None
    split = split or ("all" if validation is None else "train")
    chosen, side, _ = _side(selected(store, episodes, where, at), split, validation, seed)
    summary = replay(side_of(chosen, side), map=names, log=log or default_folder(), **options)
    if not options["check"]:
        click.echo(summary)


def _ask(_warning: str) -> bool:
    """The warning has just been shown."""
    try:
        return click.confirm("Send them there?", err=True)
    except click.Abort:
        return False


@click.command(
    epilog="""\b
Examples:
  epireel score store replies.parquet
  epireel score store a.parquet b.parquet --where outcome=failure
  epireel score store replies.parquet --policy-fps 15 --relative-to state --dims '*joint*'"""
)
@click.argument("store")
@click.argument("replies")
@click.argument("other", required=False)
@click.option("--json", "is_json", is_flag=True, help="Print every figure, as JSON.")
@stepping
@at_option
@selecting
def score(
    store: str,
    replies: str,
    other: str | None,
    is_json: bool,
    at: str | None,
    episodes: tuple[str, ...],
    where: tuple[str, ...],
    **options: Any,
) -> None:
    """Score a policy's replies against the recorded actions, or compare two runs.

    REPLIES and OTHER are files of `replay --save`. The error is the mean absolute difference between step k of a reply
    and the recorded action k rows later. Invalid actions and bad rows count for nothing. Two runs are compared on the
    requests and steps that both have. --policy-fps, --relative-to and --dims default to what each replay was given.
    """
    from epireel import scoring

    summary = scoring.score(selected(store, episodes, where, at), replies, other, **options)
    click.echo(scoring.as_json(summary) if is_json else summary)


@click.command(epilog="\b\nExample:\n  epireel serve --port 8112 --out requests")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8112, show_default=True, help="0 takes a free one.")
@click.option("--out", metavar="DIR", type=click.Path(path_type=Path), help="Save each request here, unchanged.")
@click.option("--max-mib", type=click.IntRange(1), default=128, show_default=True, help="The largest request.")
def serve(host: str, port: int, out: Path | None, max_mib: int) -> None:
    """Run a test server for replay. It speaks the prefix server's protocol, and runs no model."""
    from epireel.readers.replay.server import stand_in

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with stand_in(host, port, out, max_mib << 20, lambda line: click.echo(printable(line))) as address:
        click.echo(f"Listening on {address} as a stand-in for the prefix server. It runs no model. Ctrl-C stops it.")
        while not stop.wait(0.2):
            pass
