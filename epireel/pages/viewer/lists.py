"""The viewer's pages about the whole store: the list of episodes, and the lags."""

from collections.abc import Iterable

from epireel.checks.known import group_results
from epireel.pages.overview import overview_context, title_of
from epireel.pages.viewer.editing import StoreSnapshot
from epireel.pages.viewer.pages import render


def overview_page(store: StoreSnapshot, is_read_only: bool, with_replies: Iterable[str] | None) -> bytes:
    replied = None if with_replies is None else [e for e in with_replies if store.selection.number_of(e) is not None]
    return render("overview", **overview_context(store.selection, []), is_read_only=is_read_only, replied=replied)


def lags_page(store: StoreSnapshot) -> bytes:
    lags = [lag for each in group_results(store.selection) for lag in each.lags]
    return render("lags", title=title_of(store.selection), lags=lags)
