"""A packet that was lost before the file was written: the rows that it damages are bad, and no others."""

import io
from functools import cache

import av
import numpy as np
import pytest

import epireel
from epireel.converters.api import SourcePath, VideoFile, video_part
from epireel.converters.writing import stored_pictures
from epireel.schema.video.faults import LostPackets
from support.commands import command, converted
from support.recordings import age, karma_episode
from support.shared import shared
from support.streams import stored_video
from support.videos import X265, encoded, grainy, rewritten

KINDS = {
    "plain": "bframes=0",
    "slices": "bframes=0:slices=3:cabac=0",
    "pyramid": "bframes=3:b-pyramid=normal:weightp=2",
    "open": "bframes=3:open-gop=1",
    "interlaced": "bframes=1:interlaced=1",
    "refresh": "bframes=0:intra-refresh=1:ref=1",
    "short": "bframes=0:keyint=2",
    "long": "bframes=0:keyint=99:ref=1",
    "hevc": "bframes=0",
    "hevc short": "bframes=0:keyint=2:open-gop=0",
    "hevc open": "bframes=3:scaling-list=default",
}


@cache
def clip(kind, count=24):
    """Its bytes, its packets as `rewritten` takes them, and its pictures."""
    encoder, usual = ("x265", X265) if "hevc" in kind else ("x264", "scenecut=0:b-adapt=0")
    data = encoded(grainy(count), f"lib{encoder}", **{f"{encoder}-params": f"{usual}:keyint=8:qp=20:{KINDS[kind]}"})
    with av.open(io.BytesIO(data)) as container:
        packets = [(bytes(p), round(p.pts * p.time_base * 30), p.is_keyframe) for p in container.demux() if p.size]
    with av.open(io.BytesIO(data)) as container:
        return data, packets, [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def without(path, kind, lost, count=24, has_hole=True):
    """Writes the clip without that packet, and gives the numbers of the frames that are left."""
    data, packets, _ = clip(kind, count)
    kept = packets[:lost] + packets[lost + 1 :]
    numbers = sorted(number for _, number, _ in kept)
    rewritten(path, data, [(bits, n if has_hole else numbers.index(n), is_key) for bits, n, is_key in kept])
    return numbers


def damaged(video):
    return [frame for anomaly in video.anomalies for frame in anomaly.damaged]


@pytest.mark.parametrize("kind", KINDS)
def test_every_frame_that_a_loss_alters_is_found(kind, tmp_path):
    data, packets, intact = clip(kind)
    path = rewritten(tmp_path / "video.mp4", data, packets)
    assert not damaged(VideoFile(path, "video"))
    for lost in (5, 6, 7, 8, 9, 15, 16):
        numbers = without(path, kind, lost)
        with av.open(str(path)) as container:
            played = {round(frame.time * 30): frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)}
        altered = {frame for frame, n in enumerate(numbers) if not np.array_equal(played.get(n), intact[n])}
        found = set(damaged(video := VideoFile(path, "video")))
        assert altered <= found and bool(altered) == bool(found) and not video.skips, lost
        assert found == altered or kind in ("pyramid", "open", "interlaced", "refresh", "hevc open"), lost


@pytest.mark.parametrize("profile", ["exact", pytest.param("seek", marks=pytest.mark.heavy), "raw"])
@pytest.mark.parametrize(
    ("kind", "lost", "rows"), [("plain", 3, range(3, 7)), ("pyramid", 8, range(8, 15)), ("hevc", 9, range(9, 15))]
)
@pytest.mark.pins
def test_the_rest_of_the_gop_is_bad_in_every_profile(kind, lost, rows, profile, tmp_path):
    numbers = without(path := tmp_path / "video.mp4", kind, lost)
    stream, _ = stored_video(path, tmp_path / "store", profile=profile)
    table = epireel.open(tmp_path / "store")[0].table
    assert table["bad_reasons"].to_pylist() == [["video_damaged"] if row in rows else [] for row in range(23)]
    for row in set(range(23)) - set(rows):
        error = np.abs(stream[row].astype(int) - clip(kind)[2][numbers[row]]).mean()
        assert error < 8 if profile == "seek" else error == 0


@pytest.mark.parametrize("profile", ["exact", "raw"])
def test_a_copy_of_an_older_store_finds_the_loss_without_the_originals(profile, tmp_path, monkeypatch):
    without(path := tmp_path / "video.mp4", "plain", 8)
    with monkeypatch.context() as older:
        older.setattr(LostPackets, "follow", lambda *_: None)
        stored_video(path, tmp_path / "old", chunk_rows=10)
    old = epireel.open(tmp_path / "old")[0]
    monkeypatch.setattr(stored_pictures, "may_hide_lost_packets", lambda record: True)
    converted(tmp_path / "old", tmp_path / "copy", profile=profile, workers=1)
    (again,) = converted(tmp_path / "copy", tmp_path / "again", workers=1)
    assert not old["bad"].any() and again.metadata["findings"] == [{"start": 8, "stop": 15, "reason": "video_damaged"}]


@pytest.mark.pins
def test_a_part_of_a_shared_file_sees_a_loss_before_its_first_frame(tmp_path):
    without(path := tmp_path / "shared.mp4", "plain", 9)
    for start, stop, frames in ((0, 8, []), (12, 20, [0, 1, 2, 3]), (18, 24, [])):
        part = video_part(SourcePath(str(path)), start / 30, stop / 30)
        part.cut(cut := tmp_path / "part.mp4", lambda _: None)
        assert damaged(VideoFile(cut, "part", length_s=(stop - start) / 30)) == frames


@pytest.mark.parametrize(
    ("camera", "align", "has_hole", "bad"),
    [
        pytest.param("top", "time", True, range(11, 16), marks=pytest.mark.heavy),
        ("top", "time", False, range(11, 16)),
        ("left", "time", False, range(12, 16)),  # row 11 has the frame before, as at any short gap
        pytest.param("left", "index", False, range(11, 24), marks=pytest.mark.heavy),
    ],
)
def test_karma_serves_no_later_frame_a_row_early(camera, align, has_hole, bad, tmp_path):
    folder = karma_episode(tmp_path / "in", seconds=0.8)
    (path := folder / f"camera_{camera}-images-rgb.mp4").unlink()
    without(path, "plain", 11, has_hole=has_hole)
    age(folder)
    (episode,) = converted(folder, tmp_path / "store", align=align)
    assert np.flatnonzero(episode["bad"]).tolist() == list(bad)
    for row in set(range(24)) - {11, *bad}:
        assert np.array_equal(episode[f"camera_{camera}"][row], clip("plain")[2][row])
    command("verify", tmp_path / "store", "--against", folder)


def golomb(*numbers):
    return "".join("0" * ((n + 1).bit_length() - 1) + f"{n + 1:b}" for n in numbers)


def unit(header, bits):
    bits += "1" + "0" * (7 - len(bits) % 8)
    return bytes([header]) + int(bits, 2).to_bytes(len(bits) // 8)


def losses_among(slices, gaps=0, references=2, annex_b=False):
    """Headers that x264 never writes. A slice is its frame_num, and any of: i (IDR), f (field), n (no reference), r."""
    sequence = f"{77:08b}{0:08b}{30:08b}" + golomb(0, 0, 2, references) + str(gaps) + golomb(3, 3) + "0"
    packets = [[unit(0x67, sequence), unit(0x68, golomb(0, 0) + "00" + golomb(0, 0, 0) + "000111100")]]
    for text in slices.split():
        bits = golomb(0, 0, 0) + f"{int(text.rstrip('ifnr')):04b}" + ("10" if "f" in text else "0") + "00"
        marking = "1" + golomb(1, 0, 5, 0) if "r" in text else "0"
        packets.append([unit(0x65 if "i" in text else 0x01 if "n" in text else 0x41, bits + marking)])
    losses = LostPackets("h264", b"")
    for units in packets:
        losses.follow(memoryview(b"".join((b"\0\0\0\1" if annex_b else len(u).to_bytes(4)) + u for u in units)))
    return {packet - 1: lost for packet, lost in losses.found.items()}


@pytest.mark.parametrize(
    ("slices", "options", "found"),
    [
        ("0if 0f 1f 1f 2fn 2fn 2f 2f 3", {}, {}),
        ("0if 0f 2f 2f", {}, {2: 1}),
        ("0i 1 2 3r 1 2r 1n 1r 1 2", {}, {}),
        ("0i 1 2 3 1 2", {}, {4: 1}),
        ("0i 1 3n 3n 3 4", {}, {2: 1}),
        ("14 15 0 1 4", {"annex_b": True}, {4: 2}),
        ("0i 2 4", {"gaps": 1}, {}),
        ("0i 1 3", {"gaps": 1, "references": 1}, {2: 1}),
        ("0i 0 0", {}, {}),
    ],
)
def test_fields_resets_and_allowed_gaps(slices, options, found):
    assert losses_among(slices, **options) == found


@pytest.mark.parametrize(("lost", "found"), [(None, {}), (1, {1: 1}), (2, {2: 1}), (3, {})])
def test_hevc_sets_that_are_listed_once_and_derived_from_each_other(lost, found):
    """x265 does not write them so. Frame 4 uses 0; 2 uses 0 and 4; 1 uses 0 and 2, and keeps 4."""
    sets = golomb(2) + golomb(1, 0, 3) + "1" + "10" + golomb(1) + "11"
    sequence = "00000001" + "1" * 96 + golomb(0, 1, 64, 64) + "0" + golomb(0, 0, 4) + "1" + golomb(*[0] * 9) + "0000"
    headers = [unit(66, "00000001" + sequence + sets), unit(68, "00000001" + golomb(0, 0) + "00000")]
    derived_in_slice = "0" + "1" + golomb(0) + "0" + golomb(0) + "1" + "01" + "1"
    slices = [unit(38, "00000001" + "10")] + [
        unit(2, "00000001" + "1" + golomb(0, 0) + f"{order:08b}" + own)
        for order, own in ((4, "10"), (2, "11"), (1, derived_in_slice))
    ]
    losses = LostPackets("hevc", b"".join(b"\0\0\1" + each for each in headers))
    for each in (each for number, each in enumerate(slices) if number != lost):
        losses.follow(memoryview(len(each).to_bytes(4) + each))
    assert losses.found == found


@pytest.mark.heavy
@pytest.mark.parametrize(
    "preset",
    ["ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow", "slower", "veryslow", "placebo"],
)
def test_no_preset_of_x264_raises_a_false_alarm(preset, tmp_path):
    frames = grainy(70) + [pixels // (2 + n) for n, pixels in enumerate(grainy(10))] + grainy(40)[::-1]
    for pixel_format, extra in (
        ("yuv420p", "keyint=250"),
        ("yuv444p", "cqm=jvt:open-gop=1:keyint=30"),
        ("gray", "b-pyramid=strict:bframes=8:b-adapt=0"),
        ("yuv420p10le", "intra-refresh=1:keyint=20:aud=1:repeat-headers=1"),
    ):
        data = encoded(frames, "libx264", pixel_format, preset=preset, **{"x264-params": extra})
        (path := tmp_path / "video.mp4").write_bytes(data)
        video = VideoFile(path, "video")
        assert not damaged(video) and not video.skips


@pytest.mark.heavy
@pytest.mark.parametrize("preset", ["ultrafast", "medium", "slower"])
@pytest.mark.parametrize(
    "extra", ["keyint=30", "log2-max-poc-lsb=4:bframes=4", "temporal-layers=3", "radl=2:open-gop=0"]
)
def test_no_preset_of_x265_raises_a_false_alarm(preset, extra, tmp_path):
    data = encoded(grainy(80), "libx265", preset=preset, **{"x265-params": f"{X265}:keyint=40:{extra}"})
    (path := tmp_path / "video.mp4").write_bytes(data)
    assert not damaged(VideoFile(path, "video"))


def test_no_public_file_raises_a_false_alarm():
    paths = sorted(shared("formats").glob("*.mp4"))
    assert paths and not any(damaged(VideoFile(path, path.name)) for path in paths)
