"""`skip_bad` with a list of reasons."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epireel
from epireel.compat import ReactVideoDataset
from epireel.readers.store import Store
from support.recordings import OLD
from support.timed import ROWS, intervals, rows_in

REACT = f"react/motherboard/{OLD}/episode_000"


def starts(windows):
    return [sample["frame_start"] for sample in windows]


@pytest.mark.parametrize("mode", ["segment", "window"])
@pytest.mark.parametrize("reasons", [["ot_loss_L"], "ot_loss_L", {"ot_loss_L"}])
@pytest.mark.pins
def test_only_those_reasons_are_skipped(store, mode, reasons):
    windows = store.select(episodes=REACT).windows(1, mode=mode, skip_bad=reasons, keys=["bad"])
    # The producer's segments end 15 rows early after the shift, and begin after the spike as it was recorded.
    in_no_segment = rows_in([(92, 107), (185, 200)] if mode == "segment" else [])
    assert starts(windows) == sorted(set(range(300)) - set(range(200, 210)) - in_no_segment)
    assert [sample["frame_start"] for sample in windows if sample["bad"][0]] == [*range(85, 92), *range(285, 300)]


def test_the_loaders_interface_takes_reasons_too(store):
    chosen = store.select(episodes=REACT)
    dataset = ReactVideoDataset(chosen, 1, mode="window", skip_bad=["ot_loss_L"], tactile_latency=15)
    assert [start for _, start in dataset.index] == [*range(200), *range(210, 285)]


def test_a_reason_that_no_row_has_is_said(store):
    with pytest.warns(UserWarning, match="'ot_loss_l'. Did you mean 'ot_loss_L'"):
        assert len(store.select(episodes=REACT).windows(1, 1, 1, "window", ["ot_loss_l"], ["bad"])) == 300
    with pytest.raises(epireel.UsageError, match="list of reasons"):
        store.windows(1, skip_bad=[True])


def marked(path, episodes):
    """As if their records gave these intervals for each reason, and their segments were their good runs, but cut."""
    real, rows = epireel.open(path).select(episodes=list(episodes)), []
    for row in real.catalog.to_pylist():
        bad, cut = episodes[row["id"]]
        marks = [(*pair, reason) for reason, pairs in bad.items() for pair in pairs]
        rows.append(row | {"bad_intervals": marks, "segments": runs(rows_in(mark[:2] for mark in marks), cut)})
    return Store(real.opened, pa.Table.from_pylist(rows, real.catalog.schema), None)


def runs(bad, cut):
    found = []
    for row in sorted(set(range(ROWS)) - bad):
        if found and found[-1][1] == row != cut:
            found[-1][1] += 1
        else:
            found.append([row, row + 1])
    return [tuple(run) for run in found]


BAD = st.fixed_dictionaries({"black:top": intervals(6), "black:wrist": intervals(3), "slip": intervals(25)})
DRAWN = st.tuples(BAD, st.integers(1, ROWS))


@pytest.mark.filterwarnings("ignore:No chosen episode has bad rows", "ignore:The episodes' rates")
@settings(max_examples=40)
@given(st.fixed_dictionaries({"lab/15": DRAWN, "lab/30": DRAWN}), st.sampled_from(["segment", "window"]), st.data())
def test_windows_are_those_of_a_store_that_has_no_other_reasons(timed_path, episodes, mode, data):
    reasons = data.draw(st.lists(st.sampled_from(["black", "black:top", "slip"]), max_size=2))
    fewer = {}
    for name, (bad, cut) in episodes.items():
        kept = {reason: pairs for reason, pairs in bad.items() if {reason, reason.partition(":")[0]} & set(reasons)}
        is_seam = not {cut - 1, cut} & rows_in(pair for pairs in bad.values() for pair in pairs)
        fewer[name] = kept, cut if is_seam else None
    asked = {"mode": mode, "keys": ["state", "action"], "offsets": {"state": [-3, 0, 5]}, "signals": {"joints": ...}}
    got = marked(timed_path, episodes).windows(3, 2, 2, skip_bad=reasons, **asked)
    for ours, expected in zip(got, marked(timed_path, fewer).windows(3, 2, 2, **asked), strict=True):
        for key in ("state", "state_is_pad", "joints.number"):
            assert ours[key].tolist() == expected[key].tolist()
