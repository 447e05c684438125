"""Labels between stores: the later edit wins, a conflict is printed, and nothing is lost silently."""

import random
import shutil

import pytest

import epireel
from support.commands import command, converted, files_of, refusal
from support.edits import ROWS, add, bad_rows, column
from support.recordings import karma_episode
from support.shared import REPOSITORY

GOLDEN = REPOSITORY / "tests/golden"


def test_a_label_on_a_copy_survives_the_next_copying(small, tmp_path):
    converted(small, copy := tmp_path / "B", outcome="failure")
    epireel.label(copy, episodes="lab/a", outcome="discard")
    assert not epireel.convert(small, copy, workers=1).conflicts
    assert column(copy, "outcome") == ["discard", "failure", "failure"]


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
@pytest.mark.parametrize("copying", [{}, {"profile": "seek", "resize": (24, 32)}])
def test_labels_come_back_from_a_copy_without_its_video(recordings, own_store, tmp_path, flags, copying):
    first, second = column(own_store, "id")[:2]
    converted(epireel.open(own_store)[:2], copy := tmp_path / "B", **copying)
    epireel.label(own_store, episodes=first, outcome="partial")
    epireel.label(copy, outcome="discard", bad=(1, 3), reason="blur")
    epireel.label(own_store, episodes=second, outcome="kept")
    epireel.add_column(copy, "reward", lambda each: each["frame_index"])
    arrays = files_of(own_store / "arrays.zarr")
    said = command("convert", copy, "--out", own_store, *flags)
    assert "0 converted, 0 skipped, 2 relabelled, 2 with conflicting labels" in said
    assert f"{first}: conflict over outcome: 'partial'" in said and "newer label from SRC" in said
    assert column(own_store, "outcome")[:2] == ["discard", "kept"] and bad_rows(own_store, first) == [1, 2]
    assert epireel.open(own_store)[1]["reward"][7] == 7 and files_of(own_store / "arrays.zarr") == arrays
    assert "conflict" not in command("convert", copy, "--out", own_store)
    assert len(epireel.convert(recordings, own_store, workers=1).skipped) == 6
    command("verify", own_store, "--where", "source=karma", "--against", recordings)


def test_labels_come_back_after_the_store_got_another_profile(tmp_path):
    folder, store, copy = karma_episode(tmp_path / "in"), tmp_path / "A", tmp_path / "B"
    converted(converted(folder, store), copy, resize=(24, 32))
    epireel.label(copy, outcome="discard", bad=(1, 2), reason="blur")
    converted(folder, store, profile="raw", overwrite=True)
    epireel.shift(store, "camera_top", 2)
    ((conflict,),) = epireel.convert(copy, store).conflicts.values()
    assert "in SRC" in conflict and "shift" in conflict
    assert column(store, "outcome") == ["discard"] and column(store, "profile") == ["raw"]


def test_a_flag_that_once_agreed_with_a_label_is_a_repeat_afterwards(small):
    for outcome in ("failure", "success"):
        epireel.label(small, episodes="lab/c", outcome=outcome)
        add(small, "lab/c", seed=2, outcome="failure")
    assert column(small, "outcome")[2] == "success"


def test_a_copys_checks_do_not_replace_the_stores(small, tmp_path):
    converted(small, copy := tmp_path / "B")
    for path, level in ((small, 58), (copy, 12)):
        epireel.check(path, mark=True, limits={"black": level}, workers=1, progress=False)
    converted(copy, small)
    assert bad_rows(small) == list(range(12)) != bad_rows(copy)


def test_a_copy_keeps_its_own_mark(small, tmp_path):
    epireel.label(small, episodes="lab/a", bad=[(1, 3), (8, 9)], reason="blur")
    converted(small, copy := tmp_path / "B")
    epireel.label(copy, episodes="lab/a", bad=(1, 3), reason="blur")
    epireel.label(small, episodes="lab/a", unmark=":")
    converted(small, copy)
    assert bad_rows(copy) == [1, 2]


def test_a_mark_that_equals_a_finding_survives_overwrite(recordings, own_store):
    episode = epireel.open(own_store)[-1]
    found = episode.metadata["findings"][0]
    epireel.label(episode, bad=(found["start"], found["stop"]), reason=found["reason"])
    assert converted(recordings / "React", own_store, profile="raw", overwrite=True)[-1].metadata["labels"][
        "marks"
    ] == [found]


def test_source_folder_follows_a_move(tmp_path):
    karma_episode(tmp_path / "recordings")
    converted(tmp_path / "recordings", store := tmp_path / "A")
    converted(store, copy := tmp_path / "B")
    assert column(store, "source_folder") == ["recordings/20260602"]
    (tmp_path / "recordings").rename(tmp_path / "recordings_fail")
    assert len(epireel.convert(tmp_path / "recordings_fail", store, workers=1).skipped) == 1
    converted(copy, store), converted(store, copy)
    assert column(store, "source_folder") == column(copy, "source_folder") == ["recordings_fail/20260602"]


def test_other_content_under_one_id_is_still_refused_and_so_is_another_size(small, tmp_path):
    add(other := tmp_path / "B", "lab/a", seed=9)
    assert "--overwrite" in refusal(other, small)
    converted(small, copy := tmp_path / "C")
    assert "--overwrite" in refusal(small, copy, profile="raw", resize=(8, 8))
    epireel.remove(small, episodes="lab/a")
    assert len(converted(copy, small)) == 2 and len(converted(small, copy)) == 3


def test_the_labels_of_a_released_store_merge_too(tmp_path):
    def marked(path):
        return sorted((mark["start"], mark["stop"]) for mark in epireel.open(path)[0].metadata["labels"]["marks"])

    store = shutil.copytree(GOLDEN / "copied/original", tmp_path / "A")
    copy, episode = shutil.copytree(GOLDEN / "copied/copy", tmp_path / "B"), column(store, "id")[0]
    assert "no edit" in command("label", store, "--undo", status=2)
    assert epireel.convert(store, copy, profile="seek").relabelled == [episode]
    assert marked(copy) == [(2, 4), (7, 8)] and column(copy, "outcome") == ["discard"]
    assert epireel.convert(copy, store).relabelled == [episode]
    assert marked(store) == [(2, 4), (7, 8)] and column(store, "outcome") == ["discard"]


class Model:
    """One episode in one store, row by row. An event is (time, what, where, value), and time counts the steps."""

    def __init__(self):
        self.events, self.flag, self.calls = set(), None, []

    def active(self):
        events, undone = [], set()
        for event in sorted(self.events, key=lambda event: -event[0]):
            if event[0] not in undone:
                events.insert(0, event)
                undone |= {event[3]} if event[1] == "undo" else set()
        return events

    def values(self):
        return {where: (time, value) for time, what, where, value in self.active() if what == "set"}

    def marks(self):
        cut = {(value, where) for _, what, where, value in self.active() if what == "unmark"}
        return {(time, where) for time, what, where, _ in self.active() if what == "mark"} - cut

    def seen(self):
        values = {where: value for where, (_, value) in self.values().items() if value}
        return values, sorted({row for _, row in self.marks()})

    def note_call(self, now, before, flag, is_noticed):
        """A call that changed nothing goes with the one before it, but what it has merged stays."""
        if is_noticed:
            self.calls.append((now, {event[0] for event in self.events - before}, flag))
        elif self.calls:
            self.calls[-1][1].add(now)

    def undo(self, now, flags):
        """`flags` are the times at which a conversion set the outcome, in any store."""
        if not self.calls:
            return False
        since, times, self.flag = self.calls.pop()
        times |= {time for time in flags if time >= since}
        active = [event for event in self.active() if event[0] in times]
        gone = {time for time, what, _, value in active if what != "undo" or value not in times}
        self.events |= {(now, "undo", None, time) for time in gone}
        return True

    def convert(self, now, flag, source=None):
        """Whether a value was replaced by someone who had not seen it."""
        mine, before = self.values(), set(self.events)
        self.events |= source.events if source else set()
        is_replaced = source is not None and any(
            (time, "set", where, value) not in source.events
            and self.values()[where][1] != value
            and (self.values()[where][0], "set", where, self.values()[where][1]) not in before
            for where, (time, value) in mine.items()
            if where in self.values() and self.values()[where][0] > time
        )
        if flag not in (None, self.flag):
            self.events.add((now, "set", "outcome", flag))
            self.flag = flag
        return is_replaced


def seen_in(path):
    (episode,) = store = epireel.open(path)
    row = store.catalog.to_pylist()[0]
    values = {name: row.get(name) for name in ("outcome", "excluded", "operator")}
    values |= dict(enumerate(episode["span"] if row["spans"] else []))
    return {where: value for where, value in values.items() if value}, bad_rows(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(1, 6))])
def test_random_steps_against_a_model(tmp_path, seed):
    draw, models, flags = random.Random(seed), {tmp_path / "A": Model()}, set()
    add(tmp_path / "A", "lab/a")
    for now in range(45):
        path, model = draw.choice(list(models.items()))
        start, word = draw.randrange(0, ROWS - 10, 5), draw.choice(["one", "two", "three"])
        rows, flag = (start, start + draw.choice([5, 10])), draw.choice([None, None, "one", "two"])
        step = draw.choice(["value", "value", "mark", "unmark", "span", "undo", "convert", "copy", "copy", "copy"])
        earlier = {place: (set(each.events), each.flag, epireel.open(place).version) for place, each in models.items()}
        if step == "value":
            name, value, arguments = draw.choice(
                [
                    ("outcome", word, {"outcome": word}),
                    ("excluded", word == "one", {"exclude": word == "one"}),
                    ("operator", word, {"fields": {"operator": word}}),
                ]
            )
            epireel.label(path, **arguments)
            model.events.add((now, "set", name, value))
        elif step == "mark":
            epireel.label(path, bad=rows, reason="blur")
            model.events |= {(now, "mark", row, None) for row in range(*rows)}
        elif step == "span":
            epireel.label(path, span=rows, text=word)
            model.events |= {(now, "set", row, word) for row in range(*rows)}
        elif step == "unmark":
            cuts = {(now, "unmark", row, time) for time, row in model.marks() if row in range(*rows)}
            command("label", path, "--episodes", "*", "--unmark", "{}:{}".format(*rows), status=0 if cuts else 2)
            model.events |= cuts
        elif step == "undo":
            command("label", path, "--undo", status=0 if model.undo(now, flags) else 2)
        elif step == "convert":
            add(path := tmp_path / "A", "lab/a", outcome=flag)
            models[path].convert(now, flag)
        else:
            source, path = path, draw.choice([tmp_path / name for name in "ABC" if name != path.name])
            summary = epireel.convert(source, path, outcome=flag, workers=1, progress=False)
            assert not models.setdefault(path, Model()).convert(now, flag, model) or summary.conflicts, now
        flags |= {now} if step in ("convert", "copy") else set()
        if (
            step != "undo"
            and path in earlier
            and (call := epireel.log(path, limit=1)[0])["version"] != earlier[path][2]
        ):
            models[path].note_call(now, *earlier[path][:2], bool(call["changed"]))
        assert seen_in(path) == models[path].seen(), (now, step)
