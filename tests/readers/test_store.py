"""Stores and episodes: selecting, errors, warnings and pickling."""

import pickle
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest

import epireel
from epireel.compat import ReactVideoDataset
from epireel.schema import layout
from support.recordings import OLD, number_of

REACT = f"react/motherboard/{OLD}/episode_000"


@pytest.mark.pins
def test_selecting(store):
    def count(*expression, **conditions):
        return len(store.select(*expression, **conditions))

    assert [count(source="react"), count(source=["react", "ph2d"]), count(outcome=None), count(is_robot=False)] == [
        2,
        4,
        4,
        3,
    ]
    assert [count(pc.field("frames") > 100), count(episodes="*/2026-*"), count(episodes=[]), count(task="none")] == [
        2,
        2,
        0,
        0,
    ]
    assert [count(has="depth_left"), count(has=["action", "image_left"]), count(has="action")] == [2, 2, 4]
    assert store[-2].id == store[REACT].id == REACT and REACT in store and len(store[::2]) == 3
    assert len(store.select(task="none").windows(4, keys=["state"])) == 0


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda s: s.select(sourse="react"), KeyError, "Did you mean 'source'"),
        (lambda s: s.select(frames="many"), ValueError, "int64"),
        (lambda s: s.select(pc.field("nope") > 1), ValueError, "does not fit"),
        (lambda s: s[[0, 1]], ValueError, "select"),
        (lambda s: s[::-1], ValueError, "negative"),
        (lambda s: s.windows(1, offsets=[0, 1]), ValueError, "mapping"),
        (lambda s: s.windows(1, transform=[abs]), ValueError, "transform"),
        (lambda s: s[6], IndexError, "has 6"),
        (lambda s: s[REACT[:-1]], KeyError, "Did you mean"),
        (lambda s: s[REACT]["tactile_lft"], KeyError, "Did you mean 'tactile_left'"),
        (lambda s: s[REACT]["view_left"][300], IndexError, "300 rows"),
        (lambda s: s[REACT]["view_left"][[0, -301]], IndexError, "no row -301"),
        (lambda s: s[REACT]["view_left"][0.5], IndexError, "whole numbers"),
        (lambda s: s.windows(0), ValueError, "at least 1"),
        (lambda s: s.windows(4, mode="segments"), ValueError, "mode"),
        (lambda s: s.windows(4)[10**6], IndexError, "no window"),
        (lambda s: s.windows(4, keys=["camera_top"]), ValueError, r"has no camera_top.*select\(has="),
        (lambda s: s.select(source=["karma", "react"]).windows(4, keys=["state"]), ValueError, r"select\(state_space="),
        (lambda s: s.windows(4, keys=["stat"]), KeyError, "Did you mean 'state'"),
        (lambda s: s.windows(4, keys=["bad"], offsets={"action": [0]}), KeyError, "offsets names 'action'"),
        (lambda s: s.windows(4, keys=["state"], pad_to={"state": 14}), ValueError, "padded to 14"),
        (lambda s: s.windows(4, keys=["state"], pad_to={"state": 10**12}), ValueError, "4 GiB"),
        (lambda s: s.windows(4, keys=["bad"], offsets={"bad": range(10**20)}), ValueError, "10,000,000"),
        (lambda s: s.windows(4, keys=["bad"], seconds={"bad": range(10**9)}), ValueError, "10,000,000"),
        (lambda s: s[:1].stats("action", offsets=range(10**9)), ValueError, "10,000,000"),
    ],
)
@pytest.mark.pins
def test_errors_are_ours_and_say_what_to_do(store, call, kind, words):
    with pytest.raises(epireel.EpireelError, match=words) as caught:
        call(store)
    assert isinstance(caught.value, kind)


@pytest.mark.pins
def test_select_names_the_ids_that_the_store_lacks(store):
    first, second = store[0].id, store[1].id
    for ids in ([second, first], np.array([first, second]), store[:2].catalog["id"], iter([first, second])):
        assert [episode.id for episode in store.select(id=ids)] == [first, second]
    assert [episode.id for episode in store[1:].select(id=[first, second])] == [second] and not store.select(id=[])
    for chosen, ids in ((store, [first, "lab/x", "lab/y"]), (store[1:], ("lab/x", "lab/y", first))):
        with pytest.raises(epireel.UsageError, match=r"lacks 2 episodes .*: 'lab/x', 'lab/y'\."):
            chosen.select(id=ids)
    with pytest.raises(epireel.UsageError, match="'lab/x'"):
        store.select(id="lab/x")


def test_what_a_user_sets_on_an_episode_reaches_no_other_reader(store):
    for episode in (store[0], store[store[0].id], next(iter(store))):
        episode.frames, episode.row = episode["camera_top"][:2], None
    store[0].metadata["decisions"].clear()
    assert len(store[0]) == store.catalog["frames"][0].as_py() and store[0].metadata["decisions"]
    assert store[:1].windows(1, keys=["frame_index"])[5]["frame_index"].tolist() == [5]


def test_what_a_user_holds_pickles_without_its_cache(store):
    episode = store[REACT]
    held = store, episode, episode["view_left"], episode.signals, episode.side_files, store.windows(2)
    before = len(pickle.dumps(held))
    assert number_of(episode["view_left"][7]) == 7 and len(episode.table) == 300
    assert len(pickle.dumps(held)) == before
    copies = pickle.loads(pickle.dumps(held))
    assert list(map(len, copies)) == list(map(len, held)) and number_of(copies[2][7]) == 7


def test_dir_lists_only_members_that_exist_and_are_documented(store):
    for held in (store, store[0], store.windows(1)):
        assert all(getattr(type(held), name).__doc__ for name in dir(held))


@pytest.fixture(scope="module")
def troubled(store_path, tmp_path_factory):
    """A store with an excluded episode, and one whose record is damaged."""
    path = shutil.copytree(store_path, tmp_path_factory.mktemp("troubled") / "store")
    epireel.label(path, episodes=REACT, exclude=True)
    store = epireel.open(path)
    (path / store.catalog["record"][2].as_py()).write_text("damaged")
    (path / layout.CATALOG).unlink()
    return path, store.select(source=["karma", "react"])


WARNING_CALLS = {
    "open": lambda path, store: epireel.open(path),
    "open several": lambda path, store: epireel.open([path]),
    "select": lambda path, store: store.select(date="1/2/2026"),
    "windows": lambda path, store: store.windows(1),
    "skip_bad": lambda path, store: store[:1].windows(1, skip_bad=["unknown"]),
    "stats": lambda path, store: store.stats("frame_index"),
    "split": lambda path, store: store.split(0.001),
    "shuffled": lambda path, store: store[:1].windows(290).shuffled(rank=0, world_size=2),
    "compat": lambda path, store: ReactVideoDataset(store),
}


@pytest.mark.parametrize("name", WARNING_CALLS)
def test_a_warning_points_at_the_users_line(troubled, name):
    with pytest.warns(UserWarning) as caught:
        WARNING_CALLS[name](*troubled)
    assert {each.filename for each in caught} == {__file__}


def test_each_repr_is_a_plain_str(store):
    summaries = epireel.ShiftSummary(), epireel.ReplaySummary("ws://server"), epireel.ConvertSummary("store")
    shown = store, store[0], store[0]["camera_top"], store.windows(1, keys=["state"], pad_to={"state": 128}), *summaries
    assert {type(repr(each)) for each in shown} == {str}
