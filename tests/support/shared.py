"""The reference scripts and public test files, used where they lie. Without them, tests that need them skip."""

import importlib.util
import os
import sys
import types
import uuid
from pathlib import Path

import msgpack
import numpy as np
import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("EPIREEL_SHARED", REPOSITORY.parent / "shared"))


def shared(path):
    if not (SHARED / path).exists():
        pytest.skip(f"{path} is not in {SHARED}; EPIREEL_SHARED names the folder with the reference scripts and clips")
    return SHARED / path


def pack(message):
    """The protocol's encoding, written apart from epireel's."""

    def array(value):
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}

    return msgpack.packb(message, default=array)


def _array_or_map(fields):
    if b"__ndarray__" in fields:
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
    return fields


def unpack(data):
    return msgpack.unpackb(data, object_hook=_array_or_map)


def load_script(path):
    """Import a reference script, standing in for the two modules that are not public."""
    stand_ins = {
        "molmoact2_finetune_karma_server": {"pack": pack, "_decode_numpy_object": _array_or_map, "_decode_text": dict},
        "dataset_upload": {},
        "dataset_upload.helpers": {"generate_unique_id": lambda: uuid.uuid4().hex},
    }
    for name, members in stand_ins.items():
        sys.modules.setdefault(name, types.ModuleType(name)).__dict__.update(members)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(), path, "exec"), module.__dict__)  # no bytecode is left beside it
    return module


def reference(name):
    return load_script(shared(f"reference/{name}.py"))
