"""The statistics of a larger export's pictures come from few frames, and still describe the exported rows."""

import json
import shutil

import av
import numpy as np
import pytest

import epireel
from epireel.schema.video import decoder
from epireel.schema.video.encoder import Encoder
from support import recordings as made
from support.commands import command
from support.lerobot_cases import episodes_of, written

TOP = "observation.images.top"
ROWS, BAD = 2100, (1030, 1080)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """It brightens slowly, and only the rows that will be bad are white. It has B-frames, and GOPs of 100."""
    levels = 40 + np.arange(ROWS) // 20
    levels[slice(*BAD)] = 255
    path, options = tmp_path_factory.mktemp("sampled") / "top.mp4", "keyint=100:scenecut=0:b-adapt=0"
    frames = (np.full((16, 16, 3), level, np.uint8) for level in levels)
    Encoder("libx264", "yuv420p", (("x264-params", options), ("preset", "veryfast"))).write(path, frames, 10)
    return path


@pytest.fixture(scope="module")
def store(video):
    epireel.label(path := written(video.with_name("store"), rows=ROWS, streams={"top": video}), bad=BAD, reason="flash")
    return path


def stats_of(root):
    return json.loads((root / "meta/stats.json").read_text())[TOP]


def test_a_sample_is_cheap_and_close_and_has_no_bad_row(video, store, tmp_path, monkeypatch):
    fed, make_packet = [], decoder.make_packet
    monkeypatch.setattr(decoder, "make_packet", lambda *given: fed.append(1) or make_packet(*given))
    assert "from a sample" in command("export", store, "--lerobot", tmp_path)
    assert "from a sample" in (tmp_path / "meta/epireel.txt").read_text() and 0 < len(fed) < ROWS / 4
    pixels, stats = made.decode(video)[..., 0] / 255, stats_of(tmp_path)
    kept = np.delete(pixels, range(*BAD), 0)
    for name in ("mean", "std", "min", "max"):
        assert stats[name][0][0][0] == pytest.approx(getattr(kept, name)(), abs=0.005 if name in "mean std" else 0.02)
    assert stats["count"] == [len(kept)]
    for episode, own in zip(episodes_of(tmp_path), (pixels[: BAD[0]], pixels[BAD[1] :]), strict=True):
        assert episode[f"stats/{TOP}/mean"][0][0][0] == pytest.approx(own.mean(), abs=0.005)


def test_decoding_all_gives_exact_statistics(store, tmp_path):
    assert "sample" not in command("export", store, "--lerobot", tmp_path, "--decode-all").replace(str(tmp_path), "")
    pixels = made.decode(next(tmp_path.rglob("*.mp4"))) / 255
    np.testing.assert_allclose(np.ravel(stats_of(tmp_path)["mean"]), pixels.mean(axis=(0, 1, 2)), atol=1e-9)


def test_a_packet_that_is_not_decoded_is_still_checked(video, store, tmp_path):
    (chunk,) = shutil.copytree(store, tmp_path / "store").rglob("top/c.*")
    with av.open(str(chunk), format="mp4") as container:
        place = list(container.demux())[1590].pos + 6
    chunk.write_bytes((data := chunk.read_bytes())[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
    assert "checksum" in command("export", tmp_path / "store", "--lerobot", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("link", [False, True])
def test_episodes_of_one_gop_are_not_seen_only_at_their_start(link, tmp_path):
    frames = (np.full((16, 16, 3), 30 + row * 3 // 4, np.uint8) for row in range(240))
    Encoder("libx264", "yuv420p", (("x264-params", "scenecut=0"),)).write(path := tmp_path / "top.mp4", frames, 10)
    for number in range(5):
        written(tmp_path / "store", f"lab/{number}", 240, streams={"top": path})
    epireel.export(tmp_path / "store", tmp_path / "out", link=link, progress=False)
    pixels, stats = made.decode(path)[..., 0] / 255, stats_of(tmp_path / "out")
    assert [stats[name][0][0][0] for name in ("mean", "std")] == pytest.approx([pixels.mean(), pixels.std()], abs=0.005)
