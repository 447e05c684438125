"""The viewer's pages about the whole store: the list of episodes, and the lags."""

from collections.abc import Iterable

from epireel.pages.first_page import overview_context
from epireel.pages.lags import lags_of
from epireel.pages.overview import title_of
from epireel.pages.viewer.bulk import MOST_EPISODES
from epireel.pages.viewer.live_store import StoreSnapshot
from epireel.pages.viewer.pages import render


def overview_page(store: StoreSnapshot, is_read_only: bool, with_replies: Iterable[str] | None) -> bytes:
    replied = None if with_replies is None else [e for e in with_replies if store.selection.number_of(e) is not None]
    context = overview_context(store.selection, [])
    return render("overview", **context, is_read_only=is_read_only, replied=replied, most_chosen=MOST_EPISODES)


def lags_page(store: StoreSnapshot) -> bytes:
    return render("lags", title=title_of(store.selection), lags=lags_of(store.selection))
