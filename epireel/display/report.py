"""`epireel report`: static pages that open from disk, with no server and no network."""

import re
from pathlib import Path, PurePosixPath

from ..common.progress import Progress
from ..common.text import counted, printable
from ..readers.store import Selection
from ..schema.errors import StoreError, UsageError
from ..schema.layout import record_key
from .episode_page import episode_files
from .overview_page import overview_page
from .templating import asset, report_page

INDEX, EPISODES = "index.html", "episodes"
_ASSETS = ("common.css", "report.css", "overview.js", "episode.js")
_EPISODE_FILE = re.compile(r"\w+-[0-9a-f]+\.(html|mp4|jpg)")
_MARKER = "epireel-report.txt"
_MARKER_TEXT = f"`epireel report` wrote this folder, and replaces it when run again. Open {INDEX}.\n"
_OWN_NAMES = (_MARKER, INDEX, *_ASSETS)
_LEFT_BY_FILE_MANAGERS = (".DS_Store", "Thumbs.db", "desktop.ini")
_MOST_PROBLEMS_LISTED = 20


def write_report(store: Selection, out: Path, progress: Progress) -> Path:
    """Gives the first page. A damaged episode gets a page that says so, and StoreError is raised at the end."""
    _prepare(out)
    ids, failed = store.catalog["id"].to_pylist(), dict[str, str]()
    with progress.counting("Reporting", len(ids), "episode"):
        for episode, before, after in zip(store, [None, *ids], [*ids[1:], None], strict=False):
            try:
                files = episode_files(episode, (before, after))
            except StoreError as error:
                failed[episode.id] = str(error)
                files = {"html": report_page("damaged", data=episode, neighbours=(before, after), cause=error)}
            for suffix, content in files.items():
                (out / EPISODES / f"{record_key(episode.id)}.{suffix}").write_bytes(content)
            progress.advance(f"failed {episode.id}" if episode.id in failed else episode.id)
    problems = [*failed.values(), *(f"An episode is left out: {error}" for error in store.opened.unreadable.values())]
    if len(problems) > _MOST_PROBLEMS_LISTED:
        problems[_MOST_PROBLEMS_LISTED:] = [f"And {len(problems) - _MOST_PROBLEMS_LISTED:,} more."]
    # A report gets handed on, so its title leaves out the folders above the store.
    title = " + ".join(PurePosixPath(each.storage.name).name or "store" for each in store.by_store())
    (out / INDEX).write_bytes(overview_page(title, store, failed, problems))
    if failed:
        opening = f"{counted(len(failed), 'episode')} could not be read. The rest is in {printable(str(out / INDEX))}."
        raise StoreError("\n".join([opening, *(f"  {cause}" for cause in failed.values())]))
    return out / INDEX


def _prepare(out: Path) -> None:
    """Leave `out` with the shared files and no page."""
    if out.parts and re.fullmatch(r"[a-z][a-z0-9]+:", out.parts[0]):
        raise UsageError("A report is written to a folder on this machine. Give one as --out, and upload it then.")
    for path in _earlier_report(out):
        path.unlink()
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).write_text(_MARKER_TEXT, "utf-8")  # first, so that a run that is cut off can be run again
    (out / EPISODES).mkdir(exist_ok=True)
    for name in _ASSETS:
        (out / name).write_text(asset(name), "utf-8")


def _earlier_report(out: Path) -> list[Path]:
    """The files to replace. Nothing is touched unless all in the folder is ours."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a new or empty folder as --out.")
    folder = out / EPISODES
    found = [path for path in out.glob("*") if path.name not in _LEFT_BY_FILE_MANAGERS]
    is_report = (out / _MARKER).is_file()
    if is_report and folder.is_dir() and not folder.is_symlink():
        found.remove(folder)
        found += [path for path in folder.iterdir() if path.name not in _LEFT_BY_FILE_MANAGERS]
    for path in sorted(found):
        is_named_so = _EPISODE_FILE.fullmatch(path.name) if path.parent == folder else path.name in _OWN_NAMES
        if not (is_report and is_named_so and path.is_file() and not path.is_symlink()):
            raise UsageError(
                f"{out} holds {path.relative_to(out)}, which is no part of a report. Give a new or empty folder as "
                "--out, or one with only an earlier report."
            )
    return [path for path in found if path.name != _MARKER]
