"""`epireel report`: static pages that open from disk, with no server and no network."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from epireel.checks.cache import load_survey
from epireel.checks.remembered import remembered_lags
from epireel.common.machine import usable_cores
from epireel.common.progress import Progress
from epireel.common.text import as_lines, counted
from epireel.converters.pipeline.executors.processes import run_in_processes
from epireel.display import report_folder
from epireel.display.listing import LISTING, listing_script, without_paths
from epireel.display.overview_page import overview_context
from epireel.display.report_folder import EPISODES, INDEX, write_whole
from epireel.display.report_job import Outcome, PageJob
from epireel.display.templating import report_page
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema.errors import StoreError

_PAGES_WORTH_A_WORKER = 30


def write_report(store: Store, out: Path, progress: Progress, workers: int | None = None) -> Path:
    """Gives the first page. A damaged episode gets a page that says so, and StoreError is raised at the end."""
    present, earlier = report_folder.prepare(out), report_folder.read_stamps(out)
    jobs = {data.id: _job(data, out) for data in store}
    stamps, failed = {episode: job.stamp for episode, job in jobs.items()}, dict[str, str]()
    done = {
        episode: stamps[episode]
        for episode, job in jobs.items()
        if earlier.get(episode) == stamps[episode] and present.issuperset([job.page, *job.pictures])
    }
    due = [job for episode, job in jobs.items() if episode not in done]
    report_folder.write_stamps(out, done)  # so that none vouches for a page that a killed run has replaced
    try:
        with progress.counting("Reporting", len(due), "episode"), closing(_run(due, present, workers)) as outcomes:
            for episode, cause in outcomes:
                if cause is None:
                    done[episode] = stamps[episode]
                else:
                    failed[episode] = cause
                    jobs[episode].write_damaged(without_paths(cause, store))
                progress.advance(episode if cause is None else f"failed {episode}")
    finally:
        report_folder.write_stamps(out, done)
    causes = [failed[episode] for episode in sorted(failed)]
    write_whole(out / LISTING, listing_script(store.catalog, {name: s[:8] for name, s in done.items()}, failed))
    write_whole(out / INDEX, report_page("overview", **overview_context(store, causes, remembered_lags(store))))
    pictures = (name for episode in done for name in jobs[episode].pictures)
    report_folder.tidy(out, {*pictures, *(job.page for job in jobs.values())})
    if len(due) < len(jobs):
        progress.say(f"{counted(len(jobs) - len(due), 'episode')} had not changed.")
    if failed:
        opening = f"{counted(len(failed), 'episode')} could not be read. The rest is in {out / INDEX}."
        raise StoreError(as_lines([opening, *(f"  {cause}" for cause in causes)]))
    return out / INDEX


def _job(data: Episode, out: Path) -> PageJob:
    survey = load_survey(data)
    return PageJob(data.store.storage, data.row, survey.findings if survey else [], out.absolute() / EPISODES)


def _run(jobs: list[PageJob], present: set[str], workers: int | None) -> Generator[Outcome, None, None]:
    """Starting a worker costs more than a few pages whose videos are there."""
    filming = sum(not present.issuperset(job.pictures) for job in jobs)
    count = max(1, min(workers or usable_cores(), filming + len(jobs) // _PAGES_WORTH_A_WORKER))
    longest_first = sorted(jobs, key=lambda job: -job.row["frames"])
    return run_in_processes([replace(job, is_alone=count == 1) for job in longest_first], count)
