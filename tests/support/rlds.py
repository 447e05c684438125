"""RLDS datasets for tests, written and read with none of epireel's code."""

import json
import struct

import cv2
import google_crc32c
import numpy as np

CLASSES = "tensorflow_datasets.core.features"


def tensor(dtype, *shape, encoding="none"):
    content = {"shape": {"dimensions": list(map(str, shape))} if shape else {}, "dtype": dtype, "encoding": encoding}
    return {"pythonClassName": f"{CLASSES}.tensor_feature.Tensor", "tensor": content}


def image(dtype="uint8", channels=3):
    content = {"shape": {"dimensions": ["-1", "-1", str(channels)]}, "dtype": dtype}
    return {"pythonClassName": f"{CLASSES}.image_feature.Image", "image": content}


def text():
    return {"pythonClassName": f"{CLASSES}.text_feature.Text", "text": {}}


def sequence(feature, kind="sequence_feature.Sequence"):
    return {"pythonClassName": f"{CLASSES}.{kind}", "sequence": {"feature": feature, "length": "-1"}}


def group(**features):
    return {"pythonClassName": f"{CLASSES}.features_dict.FeaturesDict", "featuresDict": {"features": features}}


def features_of(steps, **others):
    return group(steps=sequence(group(**steps), "dataset_feature.Dataset"), **others)


def varint(value):
    value %= 2**64
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([each | 128 for each in groups[:-1]] + groups[-1:])


def field(number, data):
    return varint(8 * number + 2) + varint(len(data)) + data


def example(lists):
    """A list holds bytes, and an array floats or integers."""

    def feature(values):
        if isinstance(values, list):
            return field(1, b"".join(field(1, each) for each in values))
        if values.dtype.kind == "f":
            return field(2, field(1, values.astype("<f4").tobytes()))
        return field(3, field(1, b"".join(varint(int(each)) for each in values.flat)))

    return field(1, b"".join(field(1, field(1, key.encode()) + field(2, feature(v))) for key, v in lists.items()))


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32)


def record(data):
    length = struct.pack("<Q", len(data))
    return length + checksum(length) + data + checksum(data)


def write(folder, features, splits, name="cubes"):
    """`splits` has, for each shard, the lists of each episode."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, shards in splits.items():
        for number, episodes in enumerate(shards):
            file = folder / f"{name}-{split}.tfrecord-{number:05d}-of-{len(shards):05d}"
            file.write_bytes(b"".join(record(example(lists)) for lists in episodes))
    listed = [{"name": split, "shardLengths": [str(len(each)) for each in shards]} for split, shards in splits.items()]
    (folder / "dataset_info.json").write_text(json.dumps({"name": name, "splits": listed}))
    (folder / "features.json").write_text(json.dumps(features))
    return folder


def encoded(pixels, ending=".png"):
    """From RGB or RGBA."""
    ordered = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.ndim == 3 else pixels
    return cv2.imencode(ending, ordered)[1].tobytes()


def fields_in(data):
    """Of a message whose fields all have a length."""
    while data:
        stop = next(place for place in range(1, 11) if data[place] < 128) + 1
        length = sum((code & 127) << 7 * place for place, code in enumerate(data[1:stop]))
        yield data[0] >> 3, data[stop : stop + length]
        data = data[stop + length :]


def read_shard(path):
    """Each episode's lists. Integers must be below 128."""
    data = path.read_bytes()
    while data:
        length, lists = int.from_bytes(data[:8], "little"), {}
        for _, entry in fields_in(dict(fields_in(data[12 : 12 + length]))[1]):
            ((kind, content),) = fields_in(dict(fields_in(entry))[2])
            items = [item for _, item in fields_in(content)]
            values = items if kind == 1 else np.frombuffer(items[0], "<f4" if kind == 2 else "u1")
            lists[dict(fields_in(entry))[1].decode()] = values
        yield lists
        data = data[16 + length :]
