"""Scores of saved replies. Each policy knows the recording, and is off by what the test tells it."""

import json
import math
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.pages.overview import page_name
from epireel.pages.viewer.replies import Replies
from epireel.readers.replay.steps import StepOptions
from support.commands import command, converted
from support.edits import small_store
from support.servers import prefix_server
from support.shared import REPOSITORY, pack

ROWS, NAMES = 20, ["pan", "grip"]


def state_at(rows, number):
    """The state names its own row and episode."""
    return np.stack([np.asarray(rows, float) + 10, np.full(np.shape(rows), number + 10.0)], axis=-1)


def action_at(rows, number):
    return state_at(rows, number) + np.array([2, 1])


def add(writer, number, name=None, **changes):
    rows = np.arange(ROWS)
    values = {"state": state_at(rows, number), "action": action_at(rows, number), "fps": 10}
    values |= {"state_names": NAMES, "action_names": NAMES, "outcome": "failure" if number % 2 else "success"}
    writer.add(name or f"lab/e{number}", **values | changes)


def written(path, *changes):
    with epireel.writer(path, progress=False, overwrite=True) as writer:
        for number, own in enumerate(changes):
            add(writer, number, **own)
    return path


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    return written(tmp_path_factory.mktemp("scores") / "store", *[{}] * 6)


@pytest.fixture
def own(six, tmp_path):
    return shutil.copytree(six, tmp_path / "own")


def off_by(error, steps=4):
    """`error` is a number, or a function of the step, the row and the episode's number."""

    def policy(row, number):
        errors = [error(step, row, number) if callable(error) else error for step in range(steps)]
        return action_at(row + np.arange(steps), number) + np.reshape(errors, (steps, -1))

    return policy


def replayed(store, path, policy, **options):
    def answer(connection, request, recorder):
        reply = policy(*(request["state"].reshape(-1, 2)[-1] - 10).round().astype(int).tolist())
        return pack(reply if isinstance(reply, dict) else {"actions": reply})

    with prefix_server(answer) as server:
        return epireel.replay(store, server.uri, save=path, **{"stride": 6, "mix": True, "progress": False} | options)


def saved(path, policy, numbers=range(6), rows=(0, 6, 12)):
    """Without a server, and with only the columns that every release wrote."""
    table = [{"episode": f"lab/e{n}", "row": row, "actions": policy(row, n).tolist()} for n in numbers for row in rows]
    kinds = {"episode": pa.string(), "row": pa.int64(), "latency_ms": pa.float64(), "reply": pa.string()}
    kinds |= {"actions": pa.list_(pa.list_(pa.float32())), "reply_msgpack": pa.binary(), "error": pa.string()}
    pq.write_table(pa.Table.from_pylist(table, pa.schema(kinds)), path, row_group_size=4)
    return path


def run_of(*arguments, **options):
    return epireel.score(*arguments, **options).runs[0]


@pytest.mark.pins
def test_every_figure_is_that_of_a_plain_loop_and_replay_and_the_file_agree(tmp_path):
    holed = action_at(np.arange(ROWS), 1)
    holed[7] = np.nan
    store, file = written(tmp_path / "store", {}, {"action": holed}, {"outcome": None}), tmp_path / "r.parquet"
    epireel.label(store, episodes="lab/e0", bad=(1, 3), reason="blur")
    epireel.label(store, episodes="lab/e2", bad=(12, 13), reason="blur")
    noise = np.random.default_rng(0).normal(size=(3, ROWS, 4, 2))
    summary = replayed(store, file, off_by(lambda step, row, number: noise[number, row, step]), include_bad=True)
    values = [
        {"step": step, "value": NAMES[value], "episode": f"lab/e{number}", "request": (f"lab/e{number}", row)}
        | {"outcome": ("success", "failure", "none")[number], "all": 0, "error": abs(noise[number, row, step, value])}
        | {"baseline": (step + 2, 1)[value]}
        for number, row, step, value in np.ndindex(noise.shape)
        if row % 6 == 0 and row + step < ROWS and (number, row) != (2, 12)
        if (number, row + step) not in ((0, 1), (0, 2), (1, 7))
    ]

    def means(by, of="error"):
        return {key: np.mean([it[of] for it in values if it[by] == key]) for key in {it[by] for it in values}}

    found = json.loads(command("score", store, file, "--json"))
    (run,), near = found["runs"], lambda expected: pytest.approx(expected, abs=1e-5)
    assert [run["error"], run["baseline"]] == near([means("all")[0], means("all", "baseline")[0]])
    assert dict(enumerate(run["by_step"])) == near(means("step")) and run["baseline_by"]["step"] == [1.5, 2, 2.5, 3]
    for by in ("value", "outcome", "episode"):
        assert run[f"by_{by}"] == near(means(by)) and run["baseline_by"][by] == near(means(by, "baseline"))
    worst = sorted(means("request"), key=means("request").get, reverse=True)[:10]
    assert [(each["episode"], each["row"]) for each in run["worst"]] == worst
    assert (run["requests"], run["left_out"], found["difference"], found["notes"]) == (11, {"bad_row": 1}, None, [])
    assert summary.score == run_of(store, file) and f"off by {run['error']:.4f}" in repr(summary)
    table = pq.read_table(file).to_pydict()
    assert np.nanmean(np.abs(np.subtract(table["actions"], table["recorded_actions"]))) == near(run["error"])
    assert table["outcome"] == ["success"] * 4 + ["failure"] * 4 + [None] * 4


def test_the_text_leads_with_the_answer_and_gives_the_page_of_the_worst_moment(six, tmp_path):
    spike = off_by(lambda step, row, number: [0, 8 * (number == 3 and row + step == 9)])
    file = saved(tmp_path / "r", spike, [3], range(12))
    lines = command("score", six, file).splitlines()
    assert lines[0].startswith("The actions are off by 0.3333") and "better than holding the present state" in lines[1]
    page = f"episodes/{page_name(epireel.open(six)[3].row['record'])}.html#row=6"
    assert ["lab/e3,", "row", "6", "1.0000", "grip", page] in [line.split() for line in lines]
    first, *others = run_of(six, file).worst
    assert first["step"] == 3 and others and not any(each["error"] for each in others)  # the moment is listed once


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_reply_that_is_not_finite_never_helps(six, tmp_path, value):
    plain = saved(tmp_path / "plain", off_by(1))
    broken = saved(tmp_path / "broken", off_by(lambda *where: value if where == (2, 6, 1) else 0))
    found = json.loads(command("score", six, plain, broken, "--json"), parse_constant=pytest.fail)
    run, difference = found["runs"][1], found["difference"]
    assert (run["error"], run["by_step"], run["not_finite"]) == (math.inf, [0, 0, math.inf, 0], 1)
    assert (difference["error"], difference["interval"], run["worst"][0]["row"]) == (math.inf, None, 6)
    assert "is worse than" in command("score", six, plain, broken)
    assert "cannot be compared" in command("score", six, broken, broken)
    past_the_end = saved(tmp_path / "past", off_by(lambda step, *_: value if step > 1 else 1), rows=[18])
    assert run_of(six, past_the_end).by_step == [1, 1, None, None]


def test_replies_that_are_no_chunk_are_counted_and_never_guessed_at(six, tmp_path):
    def policy(row, number):
        chunk = off_by(1)(row, number)
        shapes = [chunk[0], chunk[None], np.stack([chunk, chunk]), np.c_[chunk, chunk], {}, {"error": "busy"}]
        return shapes[number]

    with pytest.raises(epireel.ReplayError) as raised:
        replayed(six, file := tmp_path / "r", policy)
    run = run_of(six, file)
    assert run.by_episode == {"lab/e0": 1, "lab/e1": 1} and run == raised.value.summary.score
    assert run.left_out == {"failed": 1, "no_actions": 4, "other_shape": 8}
    assert "8 requests whose reply is not one" in command("score", six, file, "--episodes", "lab/e[23]", status=2)
    replayed(epireel.open(six)[0], tmp_path / "silent", lambda *_: {})
    assert "whose reply has no actions" in command("score", six, tmp_path / "silent", status=2)
    assert "cannot be read" in command("score", six, tmp_path / "absent", status=2)


def test_two_runs_are_compared_on_the_requests_and_steps_that_both_have(six, tmp_path):
    short = saved(tmp_path / "short", off_by(1, steps=2), rows=(0, 6))
    long = saved(tmp_path / "long", off_by(lambda step, row, n: 9 if step > 1 or row > 6 else 0.25 + n % 2 / 2))
    summary = epireel.score(six, short, long)
    low, high = summary.difference.interval
    assert summary.runs[1].error > summary.runs[0].error and summary.difference.error == -0.5
    assert -0.9 < low < -0.7 and -0.3 < high < -0.1  # Student's t gives -0.79 and -0.21
    assert summary.difference.by_outcome == {"failure": -0.25, "success": -0.75}
    assert summary == epireel.score(six, short, long) and repr(summary).startswith(f"{long} is better than {short}")
    assert "not clearly" in command("score", six, short, saved(tmp_path / "even", off_by(lambda *at: at[2] % 2 * 2)))
    assert "share no request" in command("score", six, short, saved(tmp_path / "odd", off_by(1), rows=[1]), status=2)


def test_the_cuts_of_few_recordings_give_no_interval(tmp_path):
    store = written(tmp_path / "store", *({"recording": f"take{number % 2}"} for number in range(6)))
    summary = epireel.score(store, saved(tmp_path / "a", off_by(1)), saved(tmp_path / "b", off_by(2)))
    assert (summary.difference.error, summary.difference.interval, summary.difference.recordings) == (1, None, 2)
    assert "may be chance" in repr(summary)


def test_a_window_is_scored_from_its_last_row(six, tmp_path):
    store = epireel.open(six)[:1]
    assert replayed(store, tmp_path / "a", off_by(0), window=3).score.error == 0
    assert replayed(store.windows(2, stride=2, step=6), tmp_path / "b", off_by(1), stride=None).score.error == 1
    assert pq.read_table(tmp_path / "b")["present_row"].to_pylist() == [2, 8, 14]
    assert epireel.score(six, tmp_path / "a", tmp_path / "b").difference.error == 1


def test_a_file_of_release_1_1_scores(tmp_path):
    summary = epireel.score(small_store(tmp_path / "store"), REPOSITORY / "tests/golden/replies_1_1.parquet")
    (run,) = summary.runs
    assert (run.by_step, run.by_outcome) == ([0, 1, 2, 3], {"failure": 1.5, "success": 1.5})
    assert (run.requests, run.left_out) == (8, {"failed": 1}) and "earlier release" in summary.notes[0]


def test_later_labels_count_and_the_last_answer_to_a_request_does(own, tmp_path):
    store, file, options = epireel.open(own), tmp_path / "r", {"resume": True}
    replayed(store, file, off_by(lambda step, row, number: 1 + 8 * (row + step == 7)))
    replayed(store[1], file, off_by(3), log=tmp_path / "log1", **options)
    with pytest.raises(epireel.ReplayError):
        replayed(store[1], file, lambda *_: {"error": "busy"}, log=tmp_path / "log2", **options)
    epireel.label(own, episodes="lab/e0", outcome="slip", bad=(7, 8), reason="blur")
    epireel.label(own, episodes="lab/e[234]", exclude=True)
    epireel.remove(own, episodes="lab/e5")
    summary = epireel.score(own, file)
    assert summary.runs[0].by_outcome == {"failure": 3, "slip": 1} and store.version in summary.notes[0]
    assert summary.runs[0].left_out == {"repeated": 5, "excluded": 12, "not_selected": 4}
    output = command("score", own, file, "--json", "--at", store.version, "--where", "outcome=success")
    then = json.loads(output[output.index("{") :])  # after the warning about the removed episode
    assert then["runs"][0]["by_episode"] == pytest.approx({f"lab/e{number}": 1 + 8 / 14 for number in (0, 2, 4)})


def test_the_viewers_error_counts_what_the_score_does(own, tmp_path):
    policy = off_by(lambda step, row, number: [np.nan if (row, step) == (12, 1) else 1, 3], steps=2)
    file = saved(tmp_path / "r", policy, [0])
    epireel.label(own, episodes="lab/e0", bad=(6, 7), reason="blur")
    found = Replies([str(file)], StepOptions()).plots(epireel.open(own)[0])
    np.testing.assert_equal(found.plots[0].lines[0].values, [2, 2, np.nan, np.nan, 2, np.inf])
    assert found.notes[0].endswith("1 row: 12.") and run_of(own, file).by_step == [2, math.inf]


def test_other_rows_than_those_replayed_are_refused(own, tmp_path):
    store, file = epireel.open(own), tmp_path / "r"
    replayed(store[0], file, off_by(1))
    other = written(tmp_path / "other", {"action": action_at(np.arange(ROWS) + 1, 0)})
    slower = converted(store[:1], tmp_path / "slower", fps=5)
    written(own, {"state": state_at(np.arange(ROWS), 7)})
    for changed in (other, slower, own):
        with pytest.raises(epireel.UsageError, match=f"lab/e0 has other states or actions.* --at {store.version}"):
            epireel.score(changed, file)
    assert run_of(epireel.open(own, at=store.version), file).error == 1
    assert run_of(converted(store[:1], tmp_path / "copy"), file).error == 1
    assert "other states" in command("score", own, saved(tmp_path / "old", off_by(1), rows=[ROWS]), status=2)


def test_a_policy_with_another_rate(six, tmp_path):
    def at_rate(fps, error=0):
        return lambda row, number: action_at(row + np.arange(6) * 10 / fps, number) + error

    fast, slow = tmp_path / "fast", tmp_path / "slow"
    assert replayed(epireel.open(six)[0], fast, at_rate(25), policy_fps=25).score.error < 1e-6
    assert run_of(six, fast).error < 1e-6 and run_of(six, fast, policy_fps=10).error > 0.5
    replayed(epireel.open(six)[0], slow, at_rate(5, 1), policy_fps=5)
    difference = epireel.score(six, fast, slow).difference
    assert difference.error == 1 and difference.runs[1].by_step == [1, *[None] * 4, 1]  # both have 0 and 0.2 s
    assert epireel.score(six, slow, fast).difference.runs[1].by_step == [0, 0]
    text = command("score", six, fast, slow)
    assert [line.split()[0] for line in text.split("By step")[1].split("\n\n")[0].splitlines()[1:]] == ["0", "5"]
    assert "up to 2 steps" in text and f"numbered as in {fast}" in text
    times = (np.arange(ROWS) + 50 * (np.arange(ROWS) > 1)) * 10**8
    paused = written(tmp_path / "paused", {"fps": None, "timestamps_ns": times})
    file = saved(tmp_path / "r", at_rate(20, 1), [0], [0])
    assert run_of(paused, file, policy_fps=20).by_step == [1, 1, 1, None, None, None]
    assert "positive" in command("score", six, fast, "--policy-fps", "nan", status=2)


@pytest.mark.parametrize("origin", ["state", "previous"])
def test_relative_actions_with_an_absolute_gripper(six, tmp_path, origin):
    def policy(row, number):
        chunk = off_by(0.5)(row, number)
        chunk[:, 0] = chunk[:, 0] - (row + 10) if origin == "state" else np.diff(chunk[:, 0], prepend=row + 10)
        return chunk

    file, episode = saved(tmp_path / "r", policy), epireel.open(six)[0]
    for dims in ("pa*", "0", "pan=0"):
        found = json.loads(command("score", six, file, "--json", "--relative-to", origin, "--dims", dims))
        assert found["runs"][0]["by_step"] == [0.5] * 4
    assert replayed(episode, told := tmp_path / "told", policy, relative_to=origin, dims={0: "pan"}).score.error == 0.5
    assert run_of(six, told).error == 0.5 and run_of(six, told, relative_to="none").error > 5
    with pytest.raises(epireel.UsageError, match="no element 'tilt'"):
        replayed(episode, tmp_path / "unsent", pytest.fail, relative_to=origin, dims="tilt")
    assert "needs --relative-to" in command("score", six, file, "--dims", "pan", status=2)


def test_the_baseline_pairs_by_name_and_only_like_quantities(tmp_path):
    state = state_at(np.arange(ROWS), 0)
    cases = {
        "swapped": {"state": state[:, ::-1], "state_names": NAMES[::-1]},
        "part": {"state_names": ["pan", "force"]},
        "others": {"state_names": ["x", "y"]},
        "degrees": {"state": np.radians(state)},
        "unnamed": {"state": np.c_[state, state], "state_names": None, "action_names": None},
        "stateless": {"state": None, "state_names": None},
    }
    file = saved(tmp_path / "r", off_by([1, 3]), [0])
    runs = {name: run_of(written(tmp_path / name, changes), file) for name, changes in cases.items()}
    assert {name: run.baseline for name, run in runs.items()} == dict.fromkeys(cases) | {"swapped": 2.25}
    assert {run.error for run in runs.values()} == {2} and runs["degrees"].paired is None
    assert runs["part"].paired == {"error": 1, "baseline": 3.5, "share": 0.5} and "On the 50%" in repr(runs["part"])


def test_action_spaces_are_not_pooled_and_absent_values_do_not_count(tmp_path):
    store = written(tmp_path / "store", {"embodiment": "arm"}, {"embodiment": "head", "action_names": ["pan", "nod"]})
    summary = replayed(store, file := tmp_path / "r", off_by([1, 3]))
    assert summary.score is None and summary.action_error == {"pan": 1, "grip": 3, "nod": 3}
    assert "--where action_space" in command("score", store, file, status=2)
    rules = [
        {"where": {"embodiment": robot}}
        | {key: [{"from": key, "take": list(range(len(names))), "as": names}] for key in ("state", "action")}
        for robot, names in {"arm": NAMES, "head": NAMES[:1]}.items()
    ]
    mapped = converted(store, tmp_path / "mapped", mapping={"rules": rules})
    run = run_of(mapped, saved(tmp_path / "mapped.parquet", off_by([1, 4]), [0, 1]))
    assert run.by_episode == {"lab/e0": 2.5, "lab/e1": 1} and (run.error, run.baseline) == (2, pytest.approx(8 / 3))
