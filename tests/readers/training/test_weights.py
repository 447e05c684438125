"""Weights by any column of the catalog."""

from collections import Counter

import numpy as np
import pytest

import epireel
from support.commands import converted


def values_of(store, samples, by):
    values = dict(zip(store.catalog["id"].to_pylist(), store.catalog[by].to_pylist(), strict=True))
    return [values[sample["episode"]] for sample in samples]


def assert_shares(store, weights, by, shares):
    windows = store.windows(1, step=10, keys=["frame_index"])
    counts = Counter(values_of(store, windows.shuffled(weights=weights, by=by), by))
    assert counts == pytest.approx({value: share * len(windows) for value, share in shares.items()}, abs=1)
    values, each = np.array(values_of(store, windows, by), object), windows.sample_weights(weights, by)
    assert {value: each[values == value].sum() for value in shares} == pytest.approx(shares)


@pytest.mark.parametrize("by", ["task", "outcome", "is_robot", "fps", "id"])
def test_equal_weights_give_each_value_the_same_share(store, by):
    values = set(store.catalog[by].to_pylist())
    assert len(values) > 1 and (by != "outcome" or None in values)
    assert_shares(store, "equal", by, dict.fromkeys(values, 1 / len(values)))


def test_weights_name_values_of_any_type_and_null(store):
    assert_shares(store, {True: 1, False: 3}, "is_robot", {True: 0.25, False: 0.75})
    assert_shares(store, dict.fromkeys(store.catalog["outcome"].to_pylist(), 0) | {None: 2}, "outcome", {None: 1})


def test_several_stores_are_weighed_against_each_other(store, store_path, tmp_path):
    converted(store[-1:], tmp_path / "last")
    weights = {str(store_path): 0.2, str(tmp_path / "last"): 0.8}
    assert_shares(epireel.open([store[:-1], tmp_path / "last"]), weights, "store", weights)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"by": "task"}, "needs weights"),
        ({"weights": "equal", "by": "tsak"}, "no column 'tsak'.*task"),
        ({"weights": "even"}, 'must be "equal"'),
        ({"weights": {True: 1, "False": 1}, "by": "is_robot"}, r"lacks \[False\]. No window has \['False'\]"),
        ({"weights": {True: 1, False: -1}, "by": "is_robot"}, "at least 0"),
    ],
)
def test_weights_that_cannot_be_met_are_refused(store, options, words):
    with pytest.raises(epireel.EpireelError, match=words):
        store.windows(1, keys=["frame_index"]).shuffled(**options)
