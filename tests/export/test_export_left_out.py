"""What was taken out of a store, or held out by its source, stays out of exports and links."""

import json
import shlex
import shutil
import subprocess
from functools import partial

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.converters.api import EpisodeSpec, Span
from epireel.export.link import linked_store, read_link
from epireel.schema.video import encoder
from support import lerobot_datasets as datasets
from support import recordings as made
from support.commands import command, converted, files_of
from support.lerobot_cases import VERSION_2, episodes_of, info_of, load
from support.lerobot_write_plainly import CODECS, FRONT, RANGE, SIZE, depth_of, write_dataset, write_video

LOOKING_AHEAD = {
    "av1": ("libsvtav1", {"g": "32", "preset": "8"}),
    "vp9": (
        "libvpx-vp9",
        {"g": "32", "b": "200k", "lag-in-frames": "25", "deadline": "realtime", "cpu-used": "5", "auto-alt-ref": "1"},
    ),
}


def every_frame(path):
    """Also those that an edit list hides."""
    with av.open(str(path), options={"ignore_editlist": "1"}) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def shipped(root, key=""):
    return [made.number_of(every_frame(path)) for path in sorted(root.rglob("*.mp4")) if key in str(path)]


def written(store, name="lab/a", rows=12, **more):
    state = np.arange(rows, dtype=np.float32)[:, None]
    with epireel.writer(store, progress=False) as writer:
        writer.add(name, **{"fps": 10, "state": state, "action": state, "task": "wipe"} | more)
    return store


@pytest.mark.parametrize(
    ("codec", "flags"),
    [("h264", ()), *(pytest.param(name, VERSION_2, marks=pytest.mark.heavy) for name in CODECS)],
)
def test_a_file_holds_its_rows_and_no_other_frame(codec, flags, tmp_path):
    write_video(video := tmp_path / "top.mp4", CODECS[codec], [made.numbered(n, 0, SIZE) for n in range(40)], 10)
    store = written(tmp_path / "store", rows=40, streams={"top": video})
    for rows in ((0, 1), (3, 5), (18, 21), (22, 24), (38, 40)):
        epireel.label(store, bad=rows, reason="face in view")
    command("export", store, "--lerobot", out := tmp_path / "out", *flags)
    assert shipped(out) == [[1, 2], list(range(5, 18)), [21], list(range(24, 38))]
    if "open" not in codec:
        (_, across_a_gop, _, from_a_keyframe), source = map(every_frame, sorted(out.rglob("*.mp4"))), every_frame(video)
        np.testing.assert_array_equal(across_a_gop[3:11], source[8:16])
        np.testing.assert_array_equal(from_a_keyframe[:8], source[24:32])


def test_a_neighbour_in_a_shared_gop_stays_out(tmp_path):
    root = datasets.dataset(tmp_path / "set", "v3.0", (11, 19, 10))
    frames = [frame for episode, rows in enumerate((11, 19, 10)) for frame in datasets.clip_of(episode, rows)]
    coding = ("libx264", "yuv420p", {"g": "8", "bf": "3", "b_strategy": "0", "sc_threshold": "0"})
    datasets.write_video(datasets.video_path(root), [frames], coding)
    converted(root, tmp_path / "store")
    command("export", tmp_path / "store", "--episodes", "*1", "--lerobot", out := tmp_path / "out")
    (frames,) = map(every_frame, out.rglob("*.mp4"))
    assert made.number_of(frames) == list(range(19)) and set(made.tag_of(frames)) == {1}
    np.testing.assert_array_equal(frames[5:13], every_frame(datasets.video_path(root))[16:24])


def coded_pictures(path):
    """FFmpeg's own filter takes packets apart. A header that only shows an earlier picture has a few bytes."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        name = "vp9_superframe_split" if stream.codec_context.name == "vp9" else "av1_frame_split"
        split = av.BitStreamFilterContext(name, stream)
        return sum(part.size > 5 for packet in container.demux(stream) if packet.size for part in split.filter(packet))


@pytest.mark.heavy
@pytest.mark.parametrize("codec", LOOKING_AHEAD)
def test_a_later_frame_that_is_hidden_in_an_earlier_packet_stays_out(codec, tmp_path):
    write_video(video := tmp_path / "top.mp4", LOOKING_AHEAD[codec], [made.numbered(n, 0, SIZE) for n in range(48)], 10)
    store = written(tmp_path / "store", rows=48, streams={"top": video})
    assert "encoded" not in command("export", store, "--lerobot", tmp_path / "whole")
    epireel.label(store, bad=(23, 48), reason="face in view")
    output = command("export", store, "--lerobot", out := tmp_path / "out")
    assert "encoded anew" in output
    assert shipped(out) == [list(range(23))] and coded_pictures(next(out.rglob("*.mp4"))) == 23


def test_depth_is_cut_as_video_with_its_own_codes(tmp_path):
    store = converted(write_dataset(tmp_path / "set", videos={RANGE: "depth"}), tmp_path / "store")
    epireel.label(store, bad=(3, 5), reason="hand")
    command("export", tmp_path / "store", "--lerobot", out := tmp_path / "out")
    np.testing.assert_array_equal(load(out)[RANGE][..., 0], [depth_of(row) for row in (0, 1, 2, *range(5, 12))])
    assert [len(each) for each in map(every_frame, sorted(out.rglob("*.mp4")))] == [3, 7]


@pytest.mark.parametrize(
    ("codec", "profile"),
    [
        (None, "exact"),
        ("h264", "exact"),
        *(pytest.param(*each, marks=pytest.mark.heavy) for each in [(None, "seek"), ("h264", "seek"), ("h264", "raw")]),
        *(pytest.param(name, "exact", marks=pytest.mark.heavy) for name in CODECS if name != "h264"),
    ],
)
def test_touch_is_exact_and_comes_back_as_touch(codec, profile, tmp_path):
    gel = (120 + np.random.default_rng(0).integers(-20, 21, (20, *SIZE, 3))).astype(np.uint8)
    if codec:
        write_video(video := tmp_path / "gel.mp4", CODECS[codec], gel, 10)
        gel = every_frame(video)
    store = written(tmp_path / "store", rows=20, streams={"gel": video if codec else gel}, tactile="gel")
    if profile != "exact":
        converted(store, store := tmp_path / "copy", profile=profile)
    epireel.label(store, bad=(3, 5), reason="hand")
    output = command("export", store, "--lerobot", out := tmp_path / "out")
    assert "some loss" not in output
    np.testing.assert_array_equal(load(out)["observation.images.gel"], np.delete(gel, [3, 4], 0))
    back = converted(out, tmp_path / "back")
    assert back[1].metadata["keys"]["gel"]["kind"] == "tactile"
    np.testing.assert_array_equal(back[1]["gel"][:], gel[5:])


@pytest.fixture(scope="module")
def with_a_split(tmp_path_factory):
    """Each episode's state is its row, plus 0, 100 or 200."""
    store = tmp_path_factory.mktemp("split") / "store"
    parts = {"a": [], "b": [Span(0, 12, "test")], "c": [Span(3, 5, "guard"), Span(5, 8, "test"), Span(8, 9, "guard")]}
    for number, (name, held_out) in enumerate(parts.items()):
        state = np.arange(12, dtype=np.float32)[:, None] + 100 * number
        with pytest.MonkeyPatch.context() as patched:  # the writer has no argument for it
            patched.setattr("epireel.converters.pipeline.writer.EpisodeSpec", partial(EpisodeSpec, held_out=held_out))
            written(store, f"lab/{name}", state=state, task=f"task of {name}")
    return store


@pytest.mark.parametrize(
    ("flags", "states"),
    [
        ((), [*range(12), 200, 201, 202, 209, 210, 211]),
        (("--split", "test"), [*range(100, 112), 205, 206, 207]),
        (("--split", "all"), [*range(12), *range(100, 112), *range(200, 212)]),
    ],
)
def test_the_held_out_side_goes_out_only_when_asked_for(flags, states, with_a_split, tmp_path):
    command("export", with_a_split, "--lerobot", out := tmp_path / "out", *flags)
    assert load(out)["observation.state"].tolist() == states
    assert json.loads((out / "meta/stats.json").read_text())["observation.state"]["mean"] == [np.mean(states)]
    assert ("task of b" in pq.read_table(out / "meta/tasks.parquet")["task"].to_pylist()) == bool(flags)
    assert list(info_of(out)["splits"]) == ["test" if "test" in flags else "train"]
    command("export", with_a_split, "--lerobot", view := tmp_path / "view", "--link", *flags)
    assert places_of(view) == places_of(out) and len(opened(view)) == 3


def places_of(root):
    return [(each["epireel/episode"], each["epireel/start_row"], each["length"]) for each in episodes_of(root)]


def opened(view):
    return linked_store(read_link(view), view)


def make_anew(error):
    remove, (_, *export) = map(shlex.split, str(error).splitlines()[-1].split(" && "))
    subprocess.run(remove, check=True)
    command(*export)


def test_a_side_without_episodes_is_refused(with_a_split, tmp_path):
    call = ["export", with_a_split, "--lerobot", tmp_path / "out"]
    assert "`--split test` exports them" in command(*call, "--episodes", "lab/b", status=2)
    assert "Leave out `--split test`" in command(*call, "--episodes", "lab/a", "--split", "test", status=2)


def test_an_older_link_that_serves_held_out_rows_is_refused(with_a_split, tmp_path):
    command("export", with_a_split, "--lerobot", view := tmp_path / "view", "--link", "--split", "all")
    fields = json.loads((file := view / "meta/epireel-link.json").read_text())
    del fields["split"]
    file.write_text(json.dumps(fields | {"clock": fields["clock"] | {"may_start_late": True}}))
    with pytest.raises(epireel.StoreError, match=r"lab/b has rows that are not on the train side.*\n.*lab/c") as caught:
        opened(view)
    make_anew(caught.value)
    assert places_of(view) == [("lab/a", 0, 12), ("lab/c", 0, 3), ("lab/c", 9, 3)]


@pytest.mark.filterwarnings("ignore:x has been given")
@pytest.mark.parametrize(
    ("where", "before", "after"),
    [
        ("x=true", True, False),
        *(
            pytest.param(*each, marks=pytest.mark.heavy)
            for each in [("x=true", True, None), ("x>=3", 4, 2.5), ("x!=no*", "yes", "no more")]
        ),
    ],
)
def test_a_link_stops_at_an_episode_that_no_longer_meets_its_where(where, before, after, with_a_split, tmp_path):
    store = shutil.copytree(with_a_split, tmp_path / "store")
    epireel.label(store, fields={"x": before})
    command("export", store, "--where", where, "--lerobot", view := tmp_path / "view", "--link")
    epireel.label(store, episodes="lab/c", fields={"other": 1})
    epireel.label(store, episodes="lab/b", fields={"x": "of another type"})
    assert len(opened(view)) == 3
    epireel.label(store, episodes="lab/b", fields={"x": before})
    epireel.label(store, episodes="lab/c", fields={"x": after})
    with pytest.raises(epireel.StoreError, match="made:\n  lab/c no longer meets") as caught:
        opened(view)
    make_anew(caught.value)
    assert places_of(view) == [("lab/a", 0, 12)]
    epireel.label(store, fields={"x": after})
    with pytest.raises(epireel.StoreError, match="lab/a no longer meets"):
        opened(view)


def test_the_task_of_rows_that_were_left_out_is_not_in_the_table(tmp_path):
    def tasks(episode, length):
        return {"task_index": [1] * 4 + [2] * 8, "action": np.zeros(12, np.float32)}

    root = write_dataset(tmp_path / "set", columns=tasks, videos={FRONT: "h264"}, tasks=["valid", "secret", "close"])
    epireel.label(converted(root, tmp_path / "store"), bad=(0, 4), reason="private")
    command("export", tmp_path / "store", "--lerobot", out := tmp_path / "out", *VERSION_2)
    assert not [name for name, content in files_of(out).items() if b"secret" in content]
    assert json.loads((out / "meta/tasks.jsonl").read_text().splitlines()[2]) == {"task_index": 2, "task": "close"}


@pytest.mark.parametrize("slips", [1, 2])
def test_touch_that_an_encoder_changed_is_encoded_again_or_refused(tmp_path, monkeypatch, slips):
    gel = np.random.default_rng(0).integers(100, 140, (4, 16, 16, 3), np.uint8)
    with epireel.writer(tmp_path / "store", progress=False) as writer:
        writer.add("lab/a", fps=30, streams={"gel": gel}, tactile="gel", task="t")
    write, lossy = encoder.write_video, [{"qp": "30"}] * slips
    monkeypatch.setattr(encoder, "write_video", lambda *given: write(*given[:4], lossy.pop() if lossy else given[4]))
    said = command("export", tmp_path / "store", "--lerobot", tmp_path / "out", status=slips - 1)
    if slips == 1:
        assert np.array_equal(load(tmp_path / "out")["observation.images.gel"], gel)
    else:
        assert "changed row 0 of gel" in said and not (tmp_path / "out").exists()
