"""LeRobot's episode list against the files: clips in shared videos, broken entries, and other writers' names."""

import json
import shutil

import av
import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import epireel
from support import lerobot_datasets as made
from support.commands import command, converted, refusal
from support.lerobot_datasets import CAMERA, FIRST, FPS, TASKS, clip_of, dataset, table_path, video_path
from support.recordings import edit_json, has_words, number_of, numbered, tag_of

LENGTHS = (5, 7, 4, 6)
FROM, TO, FILE = (f"videos/{CAMERA}/{name}" for name in ("from_timestamp", "to_timestamp", "file_index"))
ALL = {0, 1, 2, 3}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cubes"


def cases(table, light):
    return pytest.mark.parametrize(
        "case", [pytest.param(name, marks=[] if name in light else [pytest.mark.heavy]) for name in table]
    )


def outcome(root, **options):
    """The episodes in doubt, and the causes of those that failed. Every other row must be good, and show its own."""
    out, failed, doubted = root.with_name("store"), {}, set()
    try:
        converted(root, out, **options)
    except epireel.ConvertError as error:
        failed = {int(key[-6:]) if key[-6:].isdigit() else None: cause for key, cause in error.summary.failed.items()}
    for episode in epireel.open(out):
        number, frames = int(episode.id[-6:]), episode["top"][:]
        if "doubtful_pairing:top" in {span["reason"] for span in episode.metadata["findings"]}:
            assert episode["bad"].all()
            doubted.add(number)
        else:
            assert not episode["bad"].any() and set(tag_of(frames)) == {number}
            assert number_of(frames) == list(range(LENGTHS[number]))
    said = command("verify", out, "--against", root, status=1 if failed else 0)
    assert "differs" not in said and "cannot be compared" not in said
    assert {int(episode.id[-6:]) for episode in epireel.open(out)} | failed.keys() >= listed_in(root)
    return doubted, failed


def listed_in(root):
    path = root / f"meta/episodes/{FIRST}.parquet"
    return set(pq.read_table(path)["episode_index"].to_pylist()) - {None} if path.exists() else set()


def video_of(*counts, file=0, first=0, rate=FPS):
    """Writes a shared video with so many frames of each episode."""
    clips = [clip_of(first + number, count) for number, count in enumerate(counts) if count]
    return lambda root: made.write_video(video_path(root).with_name(f"file-{file:03d}.mp4"), clips, rate=rate)


def encoded_as_one(*counts):
    frames = [frame for number, count in enumerate(counts) for frame in clip_of(number, count)]
    coding = ("libx264", "yuv420p", {"crf": "18", "g": "1"})
    return lambda root: made.write_video(video_path(root), [frames], coding)


def entries(change):
    return lambda root: made.edit_entries(root, change)


def fields(numbers, **values):
    return entries(lambda listed: [listed[number].update(values) for number in numbers])


def moved(numbers, frames, ends=(FROM, TO)):
    return entries(
        lambda listed: [listed[n].update({end: listed[n][end] + frames / FPS for end in ends}) for n in numbers]
    )


def renamed(rename):
    def change(listed):
        listed[:] = [{rename(name): value for name, value in entry.items() if rename(name)} for entry in listed]

    return entries(change)


def info(**members):
    return lambda root: edit_json(root / "meta/info.json", lambda content: content.update(members))


def deleted(*numbers):
    def delete(root):
        made.edit_entries(root, lambda listed: [listed.pop(number) for number in reversed(numbers)])
        path = root / f"data/{FIRST}.parquet"
        made.write_table(path, pq.read_table(path).filter(~pc.field("episode_index").isin(numbers)))

    return delete


def changed(root, changes):
    dataset(root, "v3.0", LENGTHS)
    for change in changes:
        change(root)
    return root


SECOND_FILE = [video_of(5, 7), video_of(4, 6, file=1, first=2), fields([2, 3], **{FILE: 1})]
OWN_FILES = [
    step
    for n, length in enumerate(LENGTHS)
    for step in (video_of(length, file=n, first=n), fields([n], **{FILE: n, FROM: 0.0, TO: length / FPS}))
]
CLIPS = {
    # What is changed, the episodes that are then in doubt, and those that fail.
    "one frame is lost": ([video_of(5, 6, 4, 6)], ALL, set()),
    "three frames are added": ([video_of(5, 10, 4, 6)], ALL, set()),
    # Each clip starts on a keyframe, and every second frame is one. So only a join after an odd clip shows.
    "one frame is spare": ([video_of(5, 7, 4, 7)], set(), set()),
    "two frames are spare": ([video_of(5, 7, 4, 8)], {3}, set()),
    "one frame is spare in the middle": ([video_of(5, 8, 4, 6)], ALL, set()),
    "two frames are spare at the start": ([video_of(7, 7, 4, 6)], ALL, set()),
    "one frame is spare, and no join shows": ([encoded_as_one(5, 8, 4, 6)], ALL, set()),
    "a file's only clip starts late, and a frame is spare": (
        [deleted(0, 1, 2), info(total_episodes=1), video_of(5, 7, 4, 7)],
        set(),
        set(),
    ),
    "a hole, and frames are added": ([deleted(0), info(total_episodes=3), video_of(5, 15, 4, 6)], {1, 2, 3}, set()),
    "an unlisted one, and frames are added": (
        [entries(lambda listed: listed.pop(1)), video_of(13, 7, 4, 6)],
        {0, 2, 3},
        {1},
    ),
    "as many frames are lost as the last clip has": ([video_of(5, 3, 2, 6)], {0, 1, 2}, {3}),
    "the last clip is missing, and no join shows": ([encoded_as_one(5, 7, 4)], {0, 1, 2}, {3}),
    "one stop is far too late": ([moved([1], 900, [TO])], set(), set()),
    "one stop is far too late, before a hole": (
        [moved([0], 900, [TO]), deleted(1), info(total_episodes=3)],
        {0},
        set(),
    ),
    "one stop is far too late, and times run on": ([*SECOND_FILE, moved([2], 900, [TO])], set(), set()),
    "the last stop is too early": ([moved([3], -4, [TO])], {3}, set()),
    "the last names a wrong file": ([fields([3], **{FILE: 7})], set(), {3}),
    "the video has a lower rate": ([video_of(*LENGTHS, rate=25)], set(), set()),
    "the video has a higher rate": ([video_of(*LENGTHS, rate=50)], set(), set()),
    "the last was deleted without a trace": (
        [deleted(3), info(total_episodes=3), encoded_as_one(*LENGTHS)],
        {0, 1, 2},
        set(),
    ),
    "the last clip is missing": ([video_of(5, 7, 4)], set(), {3}),
    "an earlier clip is missing": ([video_of(5, 0, 4, 6)], {0, 1, 2}, {3}),
    "only the second file is short": (
        [*SECOND_FILE, moved([2, 3], -12), video_of(3, 6, file=1, first=2)],
        {2, 3},
        set(),
    ),
    "two claim one clip": ([fields([3], **{FROM: 0.0, TO: 5 / FPS})], {0, 3}, set()),
    "one clip is late": ([moved([1], 2)], {1}, set()),
    "one clip starts late": ([moved([1], 1, [FROM])], {1}, set()),
    "one clip is far past the end": ([moved([1], 900)], set(), {1}),
    "the last clip stops late": ([moved([3], 1, [TO])], set(), set()),
    "times run on": (SECOND_FILE, set(), set()),
    "times end on the last frame": ([moved(ALL, -1, [TO])], set(), set()),
    "some end on the last frame": ([moved([1, 3], -1, [TO])], set(), set()),
    "both": ([*SECOND_FILE, moved(ALL, -1, [TO])], set(), set()),
    "own files end on the last frame": ([*OWN_FILES, moved(ALL, -1, [TO])], set(), set()),
    "an own file is too long": ([*OWN_FILES, video_of(10, file=1, first=1)], {1}, set()),
    "the first was deleted": ([deleted(0), info(total_episodes=3)], set(), set()),
    "two were deleted": ([deleted(1, 3), info(total_episodes=2)], {2}, set()),
    "most were deleted, with their packets": (
        [deleted(0, 1, 2), info(total_episodes=1), lambda root: made.drop_frames(video_path(root), range(2, 16))],
        set(),
        set(),
    ),
    "the last was deleted, and is still counted": ([deleted(3)], set(), set()),
    "the last was taken off the list": ([entries(list.pop), info(total_episodes=3)], set(), set()),
    "the last is not listed": ([entries(list.pop)], set(), {3}),
    "the last is not listed, and frames are lost": ([entries(list.pop), video_of(5, 6, 4, 6)], {0, 1, 2}, {3}),
    "the last was never encoded": ([video_of(5, 7, 4), fields([3], **dict.fromkeys([FILE, FROM, TO]))], set(), {3}),
    "no length": ([fields([1], length=None)], set(), {1}),
    "no number": ([fields([3], episode_index=None)], set(), {3, None}),
    "no table": ([fields([1], **{"data/file_index": None})], set(), set()),
    "an entry is repeated": ([fields(ALL, x=np.nan), entries(lambda listed: listed.append(listed[1]))], set(), set()),
    "two entries differ": ([entries(lambda listed: listed.append(listed[3] | {"length": 2}))], set(), {3}),
}


@cases(CLIPS, ["one frame is lost", "two claim one clip", "both", "the last is not listed", "two were deleted"])
def test_a_row_is_good_only_if_its_picture_is_its_own(root, case):
    changes, doubted, failed = CLIPS[case]
    in_doubt, causes = outcome(changed(root, changes))
    assert (in_doubt, set(causes)) == (doubted, failed)


@pytest.mark.heavy
def test_one_cameras_short_file_puts_only_that_camera_in_doubt(root, tmp_path):
    dataset(root, "v3.0", LENGTHS, features={"observation.images.side": {"dtype": "video"}})
    video_of(5, 6, 4, 6)(root)
    store = converted(root, tmp_path / "store")
    assert {span["reason"] for span in store[0].metadata["findings"]} == {"doubtful_pairing:top"}
    command("label", tmp_path / "store", "--where", "frames > 0", "--dismiss", "doubtful_pairing:top")
    assert [int(each["bad"].sum()) for each in epireel.open(tmp_path / "store")] == [0, 0, 0, 1]


@pytest.mark.heavy
def test_a_corrected_list_lifts_the_doubt_also_where_the_clip_stays(root):
    assert outcome(changed(root, CLIPS["two claim one clip"][0])) == ({0, 3}, {})
    assert outcome(changed(root, []), overwrite=True) == (set(), {})


@pytest.mark.heavy
@pytest.mark.parametrize("spare", [-3, 3, 30])
def test_an_episodes_own_video_may_be_two_frames_off_and_no_more(root, spare):
    dataset(root, lengths=LENGTHS, clips=lambda n, length: clip_of(n, length + {1: spare, 2: 2}.get(n, 0)))
    assert outcome(root) == ({1}, {})


@pytest.mark.heavy
def test_times_that_say_where_the_rows_lie_leave_no_doubt(root, tmp_path):
    """A video at twice the rate, rows from the middle of a take, and a zero among Unix times."""
    times = [np.arange(8) / FPS, np.arange(5, 13) / FPS, np.r_[0, 1.76e9 + np.arange(1, 8) / FPS]]
    dataset(root, lengths=(8, 8, 8), rows=lambda n, _: {"timestamp": times[n]})
    made.write_video(video_path(root, 0), [clip_of(0, 16)], rate=2 * FPS)
    made.write_video(video_path(root, 1), [clip_of(1, 20)])
    made.write_video(video_path(root, 2), [[numbered(row) for row in range(9)]])
    store = converted(root, tmp_path / "store")
    assert [number_of(each["top"][:]) for each in store] == [list(range(0, 16, 2)), list(range(5, 13)), list(range(8))]
    assert [np.flatnonzero(each["bad"]).tolist() for each in store] == [[], [], [0]]
    assert store.catalog["fps"].to_pylist() == pytest.approx([FPS] * 3, rel=1e-3)
    command("verify", tmp_path / "store", "--against", root)


@pytest.mark.heavy
def test_a_lost_packet_that_left_no_hole_puts_the_later_rows_in_doubt(root, tmp_path):
    dataset(root, lengths=(12,), coding=("libx264", "yuv420p", {"g": "4", "bf": "0", "sc_threshold": "0"}))
    with av.open(str(video_path(root, 0))) as whole, av.open(str(copy := tmp_path / "short.mp4"), "w") as file:
        stream = file.add_stream_from_template(whole.streams.video[0])
        packets = [packet for packet in whole.demux() if packet.size]
        for packet, time in zip(packets[:5] + packets[6:], [packet.pts for packet in packets], strict=False):
            packet.pts, packet.dts, packet.stream = time, time, stream
            file.mux(packet)
    copy.replace(video_path(root, 0))
    episode = converted(root, tmp_path / "store")[0]
    assert episode["bad"].tolist() == [False] * 5 + [True] * 7 and number_of(episode["top"][:5]) == list(range(5))


def _by_episode(name):
    return f"{name}/chunk-{{episode_chunk:03d}}/file-{{episode_index:03d}}"


def _list_as_lines(root):
    made.write_lines(root / "meta/episodes.jsonl", pq.read_table(root / f"meta/episodes/{FIRST}.parquet").to_pylist())
    shutil.rmtree(root / "meta/episodes")


WRITERS = {
    "other words": [
        renamed(lambda name: name.replace(f"videos/{CAMERA}/", "video_").replace("data/", "data_")),
        info(
            data_path="data/chunk-{chunk:03d}/file-{episode_file_index:03d}.parquet",
            video_path="videos/{camera_key}/chunk-{video_chunk:03d}/file-{video_file:03d}.mp4",
        ),
    ],
    "no columns, one file": [renamed(lambda name: None if "/" in name else name)],
    "no columns, own files": [*OWN_FILES, renamed(lambda name: None if "/" in name else name)],
    "episode_index for the file": [
        info(data_path=_by_episode("data") + ".parquet", video_path=_by_episode("videos/{video_key}") + ".mp4")
    ],
    "episode_index for the episode": [
        *OWN_FILES,
        fields(ALL, **{FILE: 0}),
        info(video_path=_by_episode("videos/{video_key}") + ".mp4"),
    ],
    "no templates": [info(data_path=None, video_path=None)],
    "templates of v2": [
        info(video_path="videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4")
    ],
    "a list of v2": [_list_as_lines],
    "the version of v2": [info(codebase_version="v2.1")],
    "no version": [lambda root: edit_json(root / "meta/info.json", lambda content: content.pop("codebase_version"))],
}


@cases(WRITERS, ["other words", "no version"])
def test_another_writers_list_is_read_where_one_reading_fits(root, case):
    assert outcome(changed(root, WRITERS[case])) == (set(), {})
    assert epireel.open(root.with_name("store")).catalog["task"].to_pylist() == [TASKS[0]] * 4


def test_two_readings_that_fit_are_refused(root, tmp_path):
    swapped = [fields([0], **{FILE: 1}), fields([1], **{FILE: 0})]
    changed(root, [*OWN_FILES, *swapped, info(video_path=_by_episode("videos/{video_key}") + ".mp4")])
    assert "two ways" in refusal(root, tmp_path / "store")


def test_an_info_file_without_a_version_says_what_was_seen(root, tmp_path):
    dataset(root, features={CAMERA: None}, codebase_version=None)
    (root / "meta/episodes.jsonl").unlink()
    assert has_words(refusal(root, tmp_path / "store"), "codebase_version neither")


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_dataset_without_its_videos_is_refused(root, tmp_path, version):
    (dataset(root, version, LENGTHS) / "videos").rename(root / "video")
    causes = refusal(root, tmp_path / "store")
    assert "video_path" in causes and "data/, meta/, video/" in causes


def test_one_cameras_renamed_folder_is_refused(root, tmp_path):
    dataset(root, "v3.0", LENGTHS, features={"side": {"dtype": "video"}})
    (root / "videos/side").rename(root / "videos/left")
    assert has_words(refusal(root, tmp_path / "a"), "side videos/left/")


@pytest.mark.heavy
def test_a_list_that_was_cut_off_costs_only_its_own_episodes(root):
    dataset(root, "v3.0", LENGTHS)
    for first in (root / f"meta/episodes/{FIRST}.parquet", root / f"data/{FIRST}.parquet"):
        first.with_name("file-001.parquet").write_bytes(first.read_bytes()[:400])
    doubted, failed = outcome(root)
    assert not doubted and list(failed) == [None] and failed[None].count("file-001.parquet is") == 2


@pytest.mark.parametrize("line", [b'{"episode_index": 1, "len', b"[1]", b'{"tasks": ["caf\xe9"]}'])
def test_a_broken_line_costs_one_episode(root, tmp_path, line):
    dataset(root, lengths=(2, 2, 2), features={CAMERA: None})
    lines = (path := root / "meta/episodes.jsonl").read_bytes().splitlines()
    path.write_bytes(b"\r\n".join([lines[0], line, lines[2]]))
    causes = refusal(root, tmp_path / "store")
    assert f"Line 2 of {path}" in causes and f"{table_path(root, 1)} has rows of episode 1" in causes
    assert [each.id[-1] for each in epireel.open(tmp_path / "store")] == ["0", "2"]


@pytest.mark.parametrize(
    "lines",
    ['{"task_index": 1}', '{"task_index": 1, "ta', '{"task_index": 1, "task": "a"}\n{"task_index": 1, "task": "b"}'],
)
def test_a_broken_task_costs_the_episodes_that_have_it(root, tmp_path, lines):
    dataset(root, lengths=(2, 2), features={CAMERA: None}, rows=lambda n, _: {"task_index": [n, n]})
    (root / "meta/tasks.jsonl").write_text(f"{lines}\n{json.dumps({'task_index': 0, 'task': 'sound'})}\n")
    assert "task 1 of episode 1" in refusal(root, tmp_path / "store")
    assert epireel.open(tmp_path / "store").catalog["task"].to_pylist() == ["sound"]


def test_the_sound_of_a_shared_video_is_listed_as_not_kept(root, tmp_path):
    dataset(root, "v3.0", (5,))
    with av.open(str(video_path(root))) as silent, av.open(str(copy := tmp_path / "sound.mp4"), "w") as file:
        pictures = file.add_stream_from_template(silent.streams.video[0])
        sound = file.add_stream("aac", rate=8000, layout="mono")
        for packet in filter(lambda packet: packet.size, silent.demux()):
            packet.stream = pictures
            file.mux(packet)
        tone = av.AudioFrame.from_ndarray(np.zeros((1, 4000), "f4"), format="fltp", layout="mono")
        tone.sample_rate = 8000
        file.mux(sound.encode(tone) + sound.encode())
    copy.replace(video_path(root))
    episode = converted(root, tmp_path / "store")[0]
    assert episode.metadata["not_kept"] == [f"{CAMERA}.mp4: its audio track"] and not episode["bad"].any()
