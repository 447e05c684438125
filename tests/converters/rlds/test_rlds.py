"""What an RLDS episode's features become."""

import json
import zlib

import cv2
import numpy as np
import pytest

import epireel
from epireel.converters.pipeline.sources import write_samples
from support import rlds
from support.commands import command, converted, refusal
from support.rlds import encoded, features_of, group, image, sequence, tensor, text
from support.shared import shared

STEPS = 4
DRAW = np.random.default_rng(0)
PIXELS = DRAW.integers(0, 256, (STEPS, 16, 24, 3), np.uint8)
DEPTH = DRAW.integers(0, 5000, (STEPS, 16, 24), np.uint16)
METRES = (DEPTH / 1000).astype(np.float32)
NUMBERS = DRAW.normal(size=(STEPS, 3))
IS_LAST = np.arange(STEPS) == STEPS - 1
SAFE = "The originals are safe to delete"


def dataset(folder, steps, others=None):
    """One episode. Each feature comes with its list, or with several under further keys."""
    others, lists = others or {}, {}
    for key, (_, values) in [*((f"steps/{name}", each) for name, each in steps.items()), *others.items()]:
        lists |= {f"{key}/{n}": each for n, each in values.items()} if isinstance(values, dict) else {key: values}
    declared = [{name: feature for name, (feature, _) in each.items()} for each in (steps, others)]
    return rlds.write(folder / "cubes" / "1.0.0", features_of(declared[0], **declared[1]), {"train": [[lists]]})


def vouched(source, out, **options):
    episode = converted(source, out, recorded_fps=5, **options)[0]
    assert SAFE in command("verify", out, "--deep", "--against", source)
    return episode


def decoded(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


@pytest.mark.heavy
def test_real_bridge_data_equals_a_plain_reading(tmp_path):
    source = shared("real/rlds/bridge_dataset")
    store = converted(source, tmp_path / "store", recorded_fps=5)
    assert len(store) == 50
    for split in ("train", "val"):
        for number, lists in enumerate(rlds.read_shard(next(source.glob(f"*/*-{split}.*")))):
            episode = store[f"rlds/bridge_dataset/{split}/episode_{number:06d}"]
            record = episode.metadata
            assert episode.task == (lists["steps/language_instruction"][0].decode() or None)
            assert episode["timestamp_ns"].tolist() == [200_000_000 * row for row in range(10)]
            assert bool(record["held_out"]) == (split == "val")
            for key, values in lists.items():
                name = key.rpartition("/")[2]
                if key.startswith("episode_metadata"):
                    wanted = values[0].decode() if isinstance(values, list) else values[0]
                    assert record["source_metadata"]["episode_metadata"][name] == wanted
                elif name.startswith("image"):
                    assert np.array_equal(episode[name][:], list(map(decoded, values)))
                    chunk = (tmp_path / "store" / record["arrays"] / name / "c.0.0.0.0").read_bytes()
                    assert b"".join(values) in chunk
                elif isinstance(values, list):
                    assert episode.table[name].to_pylist() == [each.decode() for each in values]
                else:
                    assert np.array_equal(episode[name].ravel(), values)
    assert SAFE in command("verify", tmp_path / "store", "--deep", "--against", source)


def test_tensors_of_every_encoding_keep_their_values(tmp_path):
    integers = np.array([-(2**63), -1, 300, 2**63 - 1])
    points = [NUMBERS[:count].astype(np.float32) for count in (2, 0, 1, 4)]
    grids = [np.arange(a * b, dtype=np.int16).reshape(a, b) for a, b in ((1, 2), (3, 1), (0, 2), (2, 0))]
    ragged = {"ragged_flat_values": [b"a", "é".encode(), b"c"], "ragged_row_lengths_0": np.array([2, 0, 1, 0])}
    twice = {"ragged_flat_values": np.arange(6), "ragged_row_lengths_0": np.array([0, 2, 0, 0])}
    steps = {
        "observation/state": (tensor("float64", 3, encoding="zlib"), [zlib.compress(row) for row in NUMBERS]),
        "action": (tensor("float64", 3), NUMBERS),
        "is_last": (tensor("bool"), IS_LAST),
        "matrix": (tensor("float64", 1, 3, encoding="bytes"), [row.tobytes() for row in NUMBERS]),
        "signed": (tensor("int64"), integers),
        "unsigned": (tensor("uint64"), integers),
        "unknown_length": (tensor("int32", -1, 2), np.arange(24)),
        "points": (tensor("float32", -1, 3, encoding="bytes"), [each.tobytes() for each in points]),
        "grids": (
            tensor("int16", -1, -1, encoding="bytes"),
            {"value": [each.tobytes() for each in grids], "shape": np.array([each.shape for each in grids])},
        ),
        "words": (sequence(text()), ragged),
        "pairs": (sequence(sequence(tensor("int64", 2))), twice | {"ragged_row_lengths_1": np.array([1, 2])}),
        "names": (tensor("string", 2), [b"a", b"b"] * STEPS),
        "binary": (tensor("string"), [b"\xff\0"] * STEPS),
    }
    episode = vouched(dataset(tmp_path, steps), tmp_path / "store")
    assert np.array_equal(episode["state"], NUMBERS.astype(np.float32))
    assert np.array_equal(episode["observation/state"], NUMBERS)
    assert np.array_equal(episode["action"][:-1], NUMBERS[:-1].astype(np.float32))
    assert episode["action_valid"].tolist() == [True, True, True, False]
    wanted = {
        "matrix": NUMBERS[:, None].tolist(),
        "is_last": IS_LAST.tolist(),
        "signed": integers.tolist(),
        "unsigned": [2**63, 2**64 - 1, 300, 2**63 - 1],
        "unknown_length": np.arange(24).reshape(4, 3, 2).tolist(),
        "points": [each.tolist() for each in points],
        "grids": [each.tolist() for each in grids],
        "words": [["a", "é"], [], ["c"], []],
        "pairs": [[], [[[0, 1]], [[2, 3], [4, 5]]], [], []],
        "names": [["a", "b"]] * STEPS,
        "binary": [b"\xff\0"] * STEPS,
    }
    assert episode.table.select(list(wanted)).to_pydict() == wanted


def test_pictures_of_every_kind_become_streams(tmp_path):
    jpegs, floats = [encoded(each, ".jpg") for each in PIXELS], [encoded(e[..., None].view(np.uint8)) for e in METRES]
    deep = [encoded(each.astype(np.uint16) * 257) for each in PIXELS]
    steps = {
        "observation/image": (image(), jpegs),
        "observation/left hand/png": (image(), list(map(encoded, PIXELS))),
        "observation/as_text": (tensor("string"), jpegs),
        "observation/state": (tensor("uint8", 16, 24, 3), PIXELS),
        "observation/depth": (image("uint16", 1), list(map(encoded, DEPTH))),
        "observation/labels": (image("uint16", 1), list(map(encoded, DEPTH))),
        "observation/whole_depth": (tensor("int32", 16, 24, 1), DEPTH),
        "observation/float_depth": (image("float32", 1), floats),
        "observation/metres_depth": (tensor("float32", 16, 24), METRES),
        "observation/mm_depth": (tensor("float32", 16, 24), DEPTH + 0.25),
        "observation/deep": (image("uint16"), deep),
        "observation/absent": (image(), [b""] * STEPS),
    }
    episode = vouched(dataset(tmp_path, steps), tmp_path / "store")
    for name in ("image", "as_text"):
        assert np.array_equal(episode[name][:], list(map(decoded, jpegs)))
    for name in ("left_hand_png", "stream_state"):
        assert np.array_equal(episode[name][:], PIXELS)
    for name in ("depth", "labels", "whole_depth", "float_depth", "metres_depth", "mm_depth"):
        assert np.array_equal(episode[name][:], DEPTH)
        assert episode.metadata["keys"][name]["kind"] == ("grey16" if name == "labels" else "depth")
    chunk = (tmp_path / "store" / episode.metadata["arrays"] / "depth" / "c.0.0.0").read_bytes()
    assert b"".join(map(encoded, DEPTH)) in chunk and "png16" in episode.metadata["requires"]
    assert episode.signals["float_depth_originals"]["bytes"].to_pylist() == floats
    assert b"".join(episode.signals["metres_depth_originals"]["bytes"].to_pylist()) == METRES.tobytes()
    assert episode.table["observation/deep"].to_pylist() == deep


def test_a_broken_image_costs_its_row_and_is_listed(tmp_path):
    images = [encoded(each) for each in PIXELS]
    images[1] = images[1][:50]
    source = dataset(tmp_path, {"image": (image(), images), "unknown": ({"translation": {}}, [b"x"] * STEPS)})
    episode = converted(source, tmp_path / "store", recorded_fps=5)[0]
    assert episode.table["bad_reasons"].to_pylist() == [[], ["image_lost"], [], []]
    assert [item.split()[0] for item in episode.metadata["not_kept"]] == ["steps/unknown,", "image:"]
    report = command("verify", tmp_path / "store", "--against", source)
    assert "steps/unknown" in report and "the broken images" in report and SAFE not in report


def test_the_features_outside_the_steps_are_kept(tmp_path):
    cloud = DRAW.normal(size=(2000, 3)).astype(np.float32)
    inner = group(has_image=tensor("bool"), success=tensor("bool"), goal=image(), cloud=tensor("float32", -1, 3))
    lists = {"has_image": np.array([0]), "success": np.array([0]), "goal": [encoded(PIXELS[0])], "cloud": cloud}
    others = {
        "episode_metadata": (inner, lists),
        "tags": (sequence(text()), [b"a", b"b"]),
        "invalid": (tensor("bool"), np.array([1])),
        "score": (tensor("float32"), np.array([np.nan])),
    }
    episode = vouched(dataset(tmp_path, {"action": (tensor("float32", 3), NUMBERS)}, others), tmp_path / "store")
    assert episode.metadata["source_metadata"] == {
        "episode_metadata": {"has_image": False, "success": False},
        "tags": ["a", "b"],
        "invalid": True,
        "score": "NaN",
    }
    large = {"episode_metadata/goal": encoded(PIXELS[0]), "episode_metadata/cloud": cloud.tolist()}
    assert episode.signals["episode_metadata"].to_pylist() == [large]
    assert episode.outcome == "failure" and episode["bad"].all()
    assert episode.side_files.keys() == {"features.json", "dataset_info.json"}


def texts(*each):
    return text(), [one.encode() for one in each * (STEPS // len(each))]


@pytest.mark.parametrize(
    ("steps", "others", "tasks"),
    [
        ({"observation/natural_language_instruction": texts("pick")}, {}, ["pick"] * 4),
        ({"language_instruction": texts(""), "language_instruction_2": texts("pour")}, {}, ["pour"] * 4),
        ({"observation/instruction": (tensor("int32", 4), np.array([*"pé\0".encode()] * 4))}, {}, ["pé"] * 4),
        ({"instruction": (tensor("int32", 2), np.array([101, 2054] * 4))}, {}, [None] * 4),
        ({"language_instruction": texts("a", "a", "b", "b")}, {}, ["a", "a", "b", "b"]),
        ({}, {"episode_metadata/language_instruction": (text(), [b"wipe"])}, ["wipe"] * 4),
    ],
)
def test_the_instruction_is_the_task(tmp_path, steps, others, tasks):
    source = dataset(tmp_path, steps | {"is_last": (tensor("bool"), IS_LAST)}, others)
    episode = converted(source, tmp_path / "store", recorded_fps=5)[0]
    assert episode.task == tasks[0] and list(map(episode.task_at, range(STEPS))) == tasks


def as_older(node, form):
    kind, content = next((key, value) for key, value in node.items() if key != "pythonClassName")
    if form != "plain":
        content = json.dumps(content) if form == "text" else content
        return {"type": node["pythonClassName"], "content": content, "proto_cls": f"tensorflow_datasets.{kind}"}
    if kind == "featuresDict":
        content = {name: as_older(member, form) for name, member in content["features"].items()}
    elif kind == "sequence":
        content = {"feature": as_older(content["feature"], form), "length": None}
    elif kind != "text":
        content = content | {"shape": [None if n == "-1" else int(n) for n in content["shape"].get("dimensions", [])]}
    return {"type": node["pythonClassName"], "content": content}


@pytest.mark.parametrize("form", ["plain", "proto", "text"])
def test_older_spellings_of_the_features_give_the_same_episode(tmp_path, form):
    steps = {"image": (image(), list(map(encoded, PIXELS))), "action": (tensor("float32", -1), NUMBERS)}
    source = dataset(tmp_path, steps | {"language_instruction": texts("pick")})
    file = source / "features.json"
    file.write_text(json.dumps(as_older(json.loads(file.read_text()), form)))
    episode = vouched(source, tmp_path / "store")
    assert np.array_equal(episode["image"][:], PIXELS) and episode.task == "pick"
    assert np.array_equal(episode["action"], NUMBERS.astype(np.float32))


@pytest.mark.parametrize(
    ("feature", "values", "cause"),
    [
        (tensor("float32", 5), NUMBERS, "12 values of steps/x do not fit its shape [5]"),
        (tensor("float32", 2), NUMBERS, "steps/x has 6 steps, and steps/is_last has 4"),
        (tensor("float32"), [b"a"] * 4, "holds bytes, but is declared as float32"),
        (tensor("float32"), {"other": NUMBERS}, "lacks steps/x"),
        (tensor("uint8", 8, encoding="zlib"), [zlib.compress(bytes(1 << 20))] * 4, "unpacks to over 8 bytes"),
        (tensor("uint8", 1 << 31, encoding="zlib"), [b"x"] * 4, "over the limit of 4 GiB"),
        (tensor("int8", -1, -1, encoding="bytes"), {"value": [b""] * 4, "shape": np.array([2**30, 0] * 4)}, "limit"),
        (image("uint16", 1), [encoded(DEPTH[0])[:16] + b"\0\1\0\0" + encoded(DEPTH[0])[20:]] * 4, "8192 pixels"),
    ],
)
def test_a_record_that_does_not_fit_is_refused_with_its_shard_and_key(tmp_path, feature, values, cause):
    source = dataset(tmp_path, {"is_last": (tensor("bool"), IS_LAST), "x": (feature, values)})
    message = refusal(source, tmp_path / "store", recorded_fps=5)
    assert cause in message and "cubes-train.tfrecord-00000-of-00001" in message


def test_the_samples_need_a_rate_and_work_with_the_other_tools(tmp_path):
    write_samples(source := tmp_path / "samples", 1.0, (32, 48), ["rlds"])
    assert "--recorded-fps" in refusal(source, tmp_path / "store")
    draft = tmp_path / "draft.yaml"
    assert "without a clock" in command("inspect", source, "--mapping", draft)
    store = converted(source, tmp_path / "store", mapping=draft, recorded_fps=10, fps=5)
    assert store.catalog["frames"].to_pylist() == [5, 5, 5] and store[0].task == "press the cube"
    assert [side.catalog["id"].to_pylist()[-1] for side in store.source_split()] == [
        "rlds/press_cube/train/episode_000001",
        "rlds/press_cube/val/episode_000000",
    ]
    assert len(store.windows(2)) and SAFE in command("verify", tmp_path / "store", "--deep", "--against", source)


def test_verify_notices_a_changed_value(tmp_path):
    source = dataset(tmp_path, {"reward": (tensor("float32"), NUMBERS[:, 0])})
    converted(source, tmp_path / "store", recorded_fps=5)
    dataset(tmp_path, {"reward": (tensor("float32"), NUMBERS[:, 0] * [1, 1, 2, 1])})
    assert "reward in 1 row, first in row 2" in command("verify", tmp_path / "store", "--against", source, status=1)
    with pytest.raises(epireel.ConvertError, match="--overwrite"):
        converted(source, tmp_path / "store", recorded_fps=5)
