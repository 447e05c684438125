"""The normaliser, and statistics as files."""

import json
import pickle

import numpy as np
import pytest

import epireel
from support.commands import python
from support.timed import EPISODES

METHODS = ("mean_std", "min_max", "quantile")


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Elements that vary, never vary, all but never vary, and are never known."""
    values = np.zeros((200, 4), np.float32)
    values[:, 0], values[:, 1], values[7, 2], values[:, 3] = np.arange(200) ** 2, 0.1, 8, np.nan
    with epireel.writer(path := tmp_path_factory.mktemp("awkward"), progress=False) as writer:
        writer.add("lab/0", fps=30, state=np.zeros(200), columns={"values": values})
    with pytest.warns(UserWarning, match="quantiles"):
        return values, epireel.open(path).stats("values")


@pytest.mark.parametrize("method", METHODS)
def test_each_method_scales_safely_and_comes_back(awkward, method):
    values, stats = awkward
    normalize, before = pickle.loads(pickle.dumps(epireel.Normalizer(stats, method))), values.copy()
    scaled = normalize(values)
    facts = {"mean_std": [scaled[:, 0].mean(), scaled[:, 0].std()], "min_max": scaled[[0, -1], 0]}
    expected = [0, 1] if method == "mean_std" else [-1, 1]
    np.testing.assert_allclose(facts.get(method, np.quantile(scaled[:, 0], [0.01, 0.99])), expected, atol=1e-6)
    assert scaled.dtype == np.float32 and not scaled[:, 1].any() and np.isnan(scaled[:, 3]).all()
    assert method == "mean_std" or scaled[[0, 7], 2].tolist() == [-1, 1]
    np.testing.assert_allclose(normalize([0, 0.6, 0, 3])[[1, 3]], [0.5, 3], atol=1e-6)
    np.testing.assert_allclose(normalize.inverse(scaled), values, rtol=1e-6, atol=2e-3)
    np.testing.assert_equal(values, before)
    np.testing.assert_equal(normalize(values.reshape(5, 40, 4)), scaled.reshape(5, 40, 4))


def relative(store, pooled):
    action = store.stats("action", offsets=range(5), relative_to="state", dims=[0, 2], pooled=pooled)
    return {"action": action, "state": store.stats("state")}


@pytest.mark.parametrize("pooled", [False, True])
def test_relative_chunks_are_scaled_from_their_state(timed, pooled):
    store, written = timed.select(episodes="lab/30"), EPISODES["lab/30"]
    stats, offsets = relative(store, pooled), {"action": range(5), "state": [-1, 0]}
    sample = store.windows(1, keys=list(offsets), offsets=offsets, pad_to={"action": 8, "state": 6})[20]
    normalize = epireel.Normalizer(stats, {"action": "mean_std", "state": "min_max"}, state_row=1)
    scaled, moves = normalize(sample), written["action"][20:25] - written["state"][20] * [1, 0, 1]
    expected = (moves - stats["action"]["mean"]) / stats["action"]["std"]
    np.testing.assert_allclose(scaled["action"], np.pad(expected, [(0, 0), (0, 5)]), atol=1e-5)
    assert list(scaled) == list(sample) and not scaled["state"][:, 3:].any()
    for state in (scaled["state"], scaled["state"][1]):
        back = normalize.inverse({"action": scaled["action"], "state": state})
        np.testing.assert_allclose(back["action"], sample["action"], atol=1e-5)
    assert list(normalize({"state": sample["state"]})) == ["state"]
    for call, words in [
        (lambda: epireel.Normalizer(stats)(sample), "state_row="),
        (lambda: normalize.inverse({"action": scaled["action"]}), "relative to state"),
        (lambda: normalize.inverse({"action": np.zeros((5, 3)), "state": np.zeros((4, 2, 3))}), r"\(4, 2, 3\)"),
        (lambda: normalize({"action": np.zeros((2, 5, 3)), "state": np.zeros((4, 3))}), r"\(4, 3\)"),
        (lambda: epireel.Normalizer({"action": stats["action"]})({"action": moves, "state": [0]}), "3 elements"),
        (lambda: epireel.Normalizer(stats["action"])(sample["action"]), "relative to state"),
    ]:
        with pytest.raises(epireel.UsageError, match=words):
            call()


def mixed(store):
    stats = {key: store.stats(key, by="source") for key in ("state", "action")}
    options = {"keys": [*stats, "source"], "pad_to": dict.fromkeys(stats, 128), "optional": "action"}
    return stats, store.windows(2, step=37, **options)


def test_each_source_is_scaled_by_its_own_in_samples_and_in_batches(store):
    stats, windows = mixed(store)
    normalize, samples = epireel.Normalizer(stats, by="source"), list(windows)
    batch = normalize({key: np.stack([sample[key] for sample in samples]) for key in samples[0]})
    for number, sample in enumerate(samples):
        own, scaled = stats["state"][sample["source"]], normalize(sample)
        width = len(own["mean"])
        expected = (sample["state"][:, :width] - own["mean"]) / np.where(own["std"] > 1e-6, own["std"], 1)
        np.testing.assert_allclose(scaled["state"], np.pad(expected, [(0, 0), (0, 128 - width)]), atol=1e-4)
        np.testing.assert_equal([batch[key][number] for key in stats], [scaled[key] for key in stats])
    absent = next(sample for sample in samples if not sample["action_present"])
    karmas = epireel.Normalizer({key: each["karma"] for key, each in stats.items()})
    assert not karmas(absent)["action"].any()
    with pytest.raises(epireel.UsageError, match="14 elements"):
        karmas(next(sample for sample in samples if sample["source"] == "ph2d"))


def test_pictures_are_scaled_by_channel(store):
    stats, frames = store[1:2].stats("camera_top", sample=4), store[1]["camera_top"][:2]
    np.testing.assert_allclose(epireel.Normalizer(stats)(frames), (frames - stats["mean"]) / stats["std"], atol=1e-5)
    with pytest.raises(epireel.UsageError, match="has shape"):
        epireel.Normalizer(stats)(np.moveaxis(frames, -1, 1))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda stats: epireel.Normalizer(stats, "zscore"), "one of mean_std"),
        (lambda stats: epireel.Normalizer({"a": stats}, {"b": "quantile"}), "method for a"),
        (lambda stats: epireel.Normalizer({"mean": [0]}), "lack std"),
        (lambda stats: epireel.Normalizer([stats]), "takes statistics"),
        (lambda stats: epireel.Normalizer({"a": {"lab": stats}}), "same by="),
        (lambda stats: epireel.Normalizer({"a": {"lab": stats}}, by="source")({"a": 0}), "no 'source'"),
        (lambda stats: epireel.Normalizer({"a": {"lab": stats}}, by="b")({"a": 0, "b": "x"}), "for the b 'x'"),
        (
            lambda stats: epireel.Normalizer({"a": {0: stats, 1: stats}}, by="b")({"a": np.zeros((3, 4)), "b": [0, 1]}),
            "batch of 2",
        ),
        (lambda stats: epireel.Normalizer(stats)({"a": 0}), "takes an array"),
        (lambda stats: epireel.Normalizer({"a": stats})(np.zeros(4)), "a sample with a"),
        (lambda stats: epireel.Normalizer({"a": stats})({"b": 0}), "none of a"),
        (lambda stats: epireel.Normalizer(stats)(np.zeros((4, 1))), "has shape"),
    ],
)
def test_wrong_calls_say_what_is_right(awkward, call, words):
    with pytest.raises(epireel.UsageError, match=words):
        call(awkward[1])


@pytest.mark.heavy
def test_tensors_give_what_arrays_do(store, timed):
    import torch
    from torch.utils.data import default_collate

    by_source, windows = mixed(store)
    one = timed.select(episodes="lab/30")
    chunks = one.windows(1, offsets={"action": range(5)}, seconds={"force": [-0.1, 0]}, signals="joints")
    for normalize, samples in [
        (epireel.Normalizer(by_source, "quantile", by="source"), list(windows)),
        (epireel.Normalizer(relative(one, False)), list(chunks)),
    ]:
        batch, expected = default_collate(samples), default_collate([normalize(sample) for sample in samples])
        scaled = normalize(batch)
        for key in ("state", "action"):
            torch.testing.assert_close(scaled[key], expected[key], equal_nan=True)
            torch.testing.assert_close(normalize.inverse(scaled)[key], batch[key], equal_nan=True, atol=1e-4, rtol=1e-5)
    predicted = torch.zeros(len(samples), 5, 3, dtype=torch.bfloat16, requires_grad=True)
    normalize.inverse({"action": predicted, "state": scaled["state"].numpy()})["action"].sum().backward()
    assert (predicted.grad > 0).all()


def test_the_normaliser_imports_no_torch():
    code = "import epireel, sys; print(epireel.Normalizer({'mean': 1, 'std': 2})(5), 'torch' in sys.modules)"
    assert python(code).split() == ["2.0", "False"]


def assert_same(ours, expected):
    assert type(ours) is type(expected)
    if isinstance(expected, dict):
        assert [(key, type(key)) for key in ours] == [(key, type(key)) for key in expected]
        for key in expected:
            assert_same(ours[key], expected[key])
    else:
        np.testing.assert_array_equal(ours, expected, strict=True)


@pytest.mark.pins
def test_statistics_load_again_equal(store, awkward, tmp_path):
    by = {name: store.stats("frame_index", by=name) for name in ("outcome", "is_robot", "fps", "frames")}
    every = {
        "count": awkward[1],
        "by": by,
        "action": store.stats("action", by="action_space"),
        "chunks": store[:2].stats("action", seconds=[0, 0.1], relative_to="state", dims="*joint*"),
        "tâche": store[1:2].stats("camera_top", sample=2),
    }
    for stats in (every, by["outcome"], awkward[1], {}):
        epireel.save_stats(stats, tmp_path / "stats.json")
        json.loads((tmp_path / "stats.json").read_text(), parse_constant=pytest.fail)
        assert_same(epireel.load_stats(tmp_path / "stats.json"), stats)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "version"),
        ('"mean"', '"average"', "the figures"),
        ("200,", "", "differ in shape"),
        ("200,", "null,", "count is wrong"),
        ('"NaN"', '"none"', "none"),
        ("{", "", "not a file of save_stats"),
    ],
)
def test_a_damaged_file_is_refused(awkward, tmp_path, old, new, words):
    epireel.save_stats(awkward[1], path := tmp_path / "stats.json")
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(epireel.UsageError, match=words):
        epireel.load_stats(path)


def test_what_cannot_be_saved_or_found_leaves_the_file_alone(awkward, tmp_path):
    (path := tmp_path / "stats.json").write_text("kept")
    for call, words in [
        (lambda: epireel.save_stats({"state": np.zeros(3)}, path), "store.stats"),
        (lambda: epireel.save_stats(awkward[1], tmp_path / "no" / "stats.json"), "cannot be written"),
        (lambda: epireel.load_stats(tmp_path / "other.json"), "cannot be read"),
    ]:
        with pytest.raises(epireel.UsageError, match=words):
            call()
    assert path.read_text() == "kept"
