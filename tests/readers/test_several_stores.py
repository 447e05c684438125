"""Several stores read as one, against one store that has all their episodes."""

import json
import pickle
import shutil

import numpy as np
import pytest

import epireel
from epireel.common.progress import Progress
from epireel.pages.report import write_report
from epireel.readers.store import as_store
from epireel.verify.run import verify
from support.commands import converted, files_of
from support.recordings import OLD, number_of, react_task
from support.servers import prefix_server, web_folder


@pytest.fixture(scope="module")
def halves(store_path, tmp_path_factory):
    """Every other episode is in each. Not to be changed."""
    paths = [tmp_path_factory.mktemp("halves") / name for name in ("even", "odd")]
    for first, path in enumerate(paths):
        converted(epireel.open(store_path)[first::2], path)
    return paths


def ids(store):
    return [episode.id for episode in store]


@pytest.mark.filterwarnings("ignore:Split. there is no validation")
@pytest.mark.pins
def test_they_read_as_the_whole_does(store, halves):
    both = pickle.loads(pickle.dumps(epireel.open(halves[::-1])))
    assert ids(both) == ids(store) and both.catalog["store"].to_pylist() == [str(path) for path in halves] * 3
    assert ids(both.select(store=str(halves[1]))) == ids(store[1::2]) and both[store[3].id].id == store[3].id
    options = {"step": 20, "keys": {"image": ["camera_top", "view_middle", "image_left"], "task": "task"}}
    ours, whole = both.windows(2, **options), store.windows(2, **options)
    np.testing.assert_equal(list(ours.shuffled()), list(whole.shuffled()))
    np.testing.assert_equal(ours[-1], whole[-1])
    np.testing.assert_equal(both.stats("state", by="source"), store.stats("state", by="source"))
    assert list(map(ids, both.split(0.5, by="source"))) == list(map(ids, store.split(0.5, by="source")))
    assert list(map(ids, both.split(0.5, by="store"))) == list(map(ids, store.split(0.5)))
    assert ids(both[:1].select(id=ids(store))) == ids(store[:1])
    assert set(both.stats("bad", by="store")) == {each["store"] for each in both.windows(20, keys="store")}
    assert all(f"{halves[1]} + {halves[0]}" in text for text in (repr(both), both._repr_html_()))
    assert "0 episodes" in repr(both[:0]) and ids(epireel.open([both[:0]])) == []


def test_one_may_be_remote(store, halves):
    with web_folder(halves[1]) as url:
        options = {"step": 20, "keys": "camera_top", "seconds": {"camera_top": [0, 0.1]}, "signals": "left_joint_state"}
        ours, whole = (each[:2].windows(1, **options) for each in (epireel.open([halves[0], url]), store))
        np.testing.assert_equal(list(ours.shuffled()), list(whole.shuffled()))


def test_equal_ids_count_once_if_alike_and_are_refused_if_not(store, store_path, own_store):
    assert epireel.open([own_store, store_path, own_store]).catalog["store"].to_pylist() == [str(own_store)] * 6
    assert ids(epireel.open([store[3], store[:2], epireel.open([store[1:3]])])) == ids(store[:4])
    epireel.label(own_store, episodes=store[2].id, outcome="failure")
    with pytest.raises(epireel.UsageError, match=f"{store[2].id}.*outcome.*--id-prefix"):
        epireel.open([store_path, own_store])
    both = epireel.open([epireel.open(own_store)[2], store.select(source="karma")])
    assert both.catalog["outcome"][2].as_py() == "failure" and len(both) == 3
    for wrong, words in (([], "at least one"), ([store_path, 3], "not a int")):
        with pytest.raises(epireel.UsageError, match=words):
            epireel.open(wrong)


def test_what_a_source_holds_out_stays_held_out(store, tmp_path):
    task = react_task(tmp_path, {f"{OLD}/episode_007": (60, {})})
    entries = {f"{OLD}/episode_007": {"whole": None, "test": [[30, 59]], "guard": []}}
    (task / "splits.json").write_text(json.dumps({"episodes": entries}))
    whole = converted(task, tmp_path / "store")
    train, test = whole.source_split()
    for both in (epireel.open([train, store[:1]]), epireel.open([whole, store[:1]]).source_split()[0]):
        assert len(both) == 2 and both[1:].stats("frame_index")["max"] == 14
    for mixed in ([train, test], [train, whole], [test, store[:1]]):
        with pytest.raises(epireel.UsageError, match="source_split"):
            epireel.open(mixed)


def test_tools_that_read_take_them(store, halves, tmp_path):
    both = epireel.open(halves)
    with prefix_server() as server:
        epireel.replay(both[:2], server.uri, stride=50)
    assert [len(requests) for requests in server.connections] == [6, 2]
    merged = converted(both[1:3], tmp_path / "merged")
    assert ids(merged) == ids(store[1:3]) and number_of(merged[0]["camera_top"][:3]) == [0, 1, 2]
    with pytest.raises(epireel.UsageError, match="both SRC and --out"):
        converted(both, halves[1])
    page = write_report(as_store(both[2:4]), tmp_path / "report", Progress(False))
    assert "even + odd" in page.read_text()
    for name, each in (("ours", both), ("whole", store)):
        epireel.export(each[:2], tmp_path / name, progress=False)
    assert files_of(tmp_path / "ours" / "data") == files_of(tmp_path / "whole" / "data") != {}


def test_labelling_and_verifying_take_one_at_a_time(halves, tmp_path):
    paths = [shutil.copytree(path, tmp_path / path.name) for path in halves]
    both, before = epireel.open(paths), files_of(tmp_path)
    for call in (
        lambda: epireel.label(both, task="other"),
        lambda: verify(as_store(both), False, (), True, Progress(False)),
    ):
        with pytest.raises(epireel.UsageError, match=r"select\(store="):
            call()
    assert files_of(tmp_path) == before
    assert epireel.label(both, episodes=both[1].id, task="other") == [both[1].id]
    assert ids(epireel.open(paths[1]).select(task="other")) == [both[1].id]
