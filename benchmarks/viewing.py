"""The viewer on many episodes, and the report's second run."""

import json
import os
import shutil
import statistics
import time
from contextlib import suppress
from pathlib import Path

import psutil

import epireel
from epireel.schema import layout
from epireel.schema.record_file import decode_fields, encode_record
from support.browsers import chromium, watched_page
from support.viewing import viewing

from .footage import EPISODE_ROWS
from .measure import EPIREEL, Bench, run

# When the page first holds such an element, by the clock that the benchmark reads too.
_WHEN = """(selector) => new Promise((resolve) => {
  const look = () => (document.querySelector(selector) ? resolve(Date.now() / 1000) : setTimeout(look, 5));
  look();
})"""


def _cloned(source: Path, out: Path, count: int) -> Path:
    """A whole store, whose episodes are the first of `source` under other names. Their files are links."""
    (first, *_) = epireel.open(source).catalog.to_pylist()
    text = json.dumps(decode_fields((source / first["record"]).read_bytes(), first["record"]))
    revision = first["arrays"].rpartition("/")[2]
    for folder in (layout.RECORDS, *layout.DATA_FOLDERS):
        (out / folder).mkdir(parents=True)
    own = [path for folder in layout.DATA_FOLDERS for path in (source / folder).glob(f"{revision}*")]
    for number in range(count):
        episode_id = f"bench/episode_{number:05d}"
        fresh = layout.new_revision(episode_id, "0" * 8)
        fields = json.loads(text.replace(revision, fresh)) | {"id": episode_id}
        (out / layout.record_path(episode_id, 1)).write_bytes(encode_record(fields))
        for path in own:
            os.symlink(path.absolute(), out / path.parent.name / path.name.replace(revision, fresh))
    run(*EPIREEL, "label", out, "--episodes", "bench/episode_00000", "--set-task", "look")  # which writes the catalog
    return out


def viewer(bench: Bench) -> None:
    source = bench.store(bench.footage.karma("karma-1", 1, EPISODE_ROWS), "karma-1")
    store, rounds = _cloned(source, bench.scratch("viewed"), 10_000), []
    with chromium() as browser:
        for number in range(bench.rounds):
            with watched_page(browser) as page:
                page.goto("data:text/html,")
                began = time.time()
                with viewing(store) as server:
                    rounds.append({"start": time.time() - began, **_visit(page, server.url, 7 * number + 3)})
    times = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    bench.tell("viewer, 10,000 episodes: from the command to its address, s", times["start"])
    bench.tell("from opening the address to the list, s", times["list"], f"{times['list CPU']:.2f} s of CPU", most=2)
    bench.tell("from a click to the first picture, s", times["picture"], f"{times['picture CPU']:.2f} s of CPU", most=1)
    bench.tell("from a key to the last row's picture, s", times["jump"])
    detail = f"{times['first outcome']:.2f} s the first time; {times['plots']:.2f} s to its first plot"
    bench.tell("from an outcome's key to the next episode's picture, s", times["outcome"], detail)


def _cpu_of_children() -> float:
    """The browser's, its driver's and the server's. Unlike the wall time, it hardly grows on a busy machine."""
    total = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


def _visit(page, url: str, line: int) -> dict[str, float]:
    """The server is new, so nothing is cached. The click comes while the thumbnails are still being made."""
    times, drawn = {}, "#frames figcaption output:not(:empty)"
    idle, began = _cpu_of_children(), time.time()
    page.goto(url, wait_until="commit")
    times["list"] = page.evaluate(_WHEN, "#list .open") - began
    listed = _cpu_of_children()
    with page.expect_navigation(wait_until="commit"):
        began = page.evaluate("n => (document.querySelectorAll('#list .open')[n].click(), Date.now() / 1000)", line)
    times["picture"] = page.evaluate(_WHEN, drawn) - began
    times |= {"list CPU": listed - idle, "picture CPU": _cpu_of_children() - listed}
    page.evaluate("document.getElementById('row').replaceChildren()")
    began = time.time()
    page.keyboard.press("End")
    times["jump"] = page.evaluate(_WHEN, "#row:not(:empty)") - began
    for name in ("first outcome", "outcome"):  # the first waits for the list and the plots' script too
        old = page.url.split("#")[0]
        with page.expect_navigation(wait_until="commit", url=lambda new, old=old: not new.startswith(old)):
            began = time.time()
            page.keyboard.press("2")
        times[name] = page.evaluate(_WHEN, drawn) - began
        times["plots"] = page.evaluate(_WHEN, ".plot svg.main-svg") - began
    return times


def report(bench: Bench) -> None:
    samples = bench.footage.made("samples", lambda folder: run(*EPIREEL, "sample", folder / "recordings"))
    store = _cloned(bench.store(samples / "recordings", "samples"), bench.scratch("reported"), 200)
    out = bench.scratch("report")
    first, numbers = run(*EPIREEL, "report", store, "--out", out), iter(range(200))

    def after_one_label() -> float:
        epireel.label(store, episodes=f"bench/episode_{next(numbers):05d}", bad=(10, 20), reason="blur")
        return run(*EPIREEL, "report", store, "--out", out).wall

    second = bench.medians({"second": after_one_label})["second"]
    detail = f"{first.wall:.1f} s, {second:.2f} s"
    bench.tell("report, 200 episodes: first run / a run after one label", first.wall / second, detail, 50)
    bench.tell("its first run, CPU s / wall s", first.cpu / first.wall)
    shutil.rmtree(out)
