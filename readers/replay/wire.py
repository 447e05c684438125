"""Messages: one msgpack map each, with arrays in openpi's encoding. Nothing is ever unpickled."""

import math
import re
from typing import Any

import msgpack
import numpy as np

from epireel.schema import limits
from epireel.schema.spans import Array

_PLAIN_DTYPE = re.compile(r"[<>|=]?([biuf][1248]|[SU][1-9]\d{0,5})")


class WireError(ValueError):
    pass


def pack(message: dict[str, Any]) -> bytes:
    packed: bytes = msgpack.packb(message, default=_encode)
    return packed


def _encode(value: Any) -> dict[bytes, Any]:
    # The keys are bin, since openpi's decoder does not recognise str ones.
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OVc":
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return {b"__ndarray__": True, b"data": data, b"dtype": value.dtype.str, b"shape": value.shape}
    if isinstance(value, np.generic) and value.dtype.kind not in "OVc":
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    raise WireError(f"a {type(value).__name__} cannot be sent")


def unpack(data: bytes, strict: bool = False) -> dict[str, Any]:
    """An array that is malformed, or of objects, stays an undecoded map. With `strict` it is an error."""
    try:
        message = msgpack.unpackb(data, strict_map_key=False, unicode_errors="replace")
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise WireError(f"it is not msgpack ({type(error).__name__})") from None
    decoded = _decode(message, strict, 0)
    if not isinstance(decoded, dict):
        raise WireError(f"it is a {type(decoded).__name__}, not a map")
    return decoded


def actions_of(reply: dict[str, Any]) -> Array | None:
    """As (steps, joints), or None if the reply has no such numbers."""
    try:
        with np.errstate(over="ignore"):
            actions = np.asarray(reply["actions"], np.float32)
    except (KeyError, TypeError, ValueError):
        return None
    return actions.reshape(-1, actions.shape[-1]) if actions.ndim and actions.size else None


def is_batch(reply: dict[str, Any]) -> bool:
    """Whether its actions are several chunks, such as samples. `actions_of` puts those one after another."""
    try:
        return sum(side > 1 for side in np.shape(reply.get("actions", ()))[:-1]) > 1
    except ValueError:  # ragged lists
        return False


def _decode(value: Any, strict: bool, depth: int) -> Any:
    if depth > limits.JSON_DEPTH:
        raise WireError(f"it nests deeper than {limits.JSON_DEPTH} levels")
    if isinstance(value, list):
        return [_decode(item, strict, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key.decode(errors="replace") if isinstance(key, bytes) else str(key): item for key, item in value.items()}
    if {b"__ndarray__", b"__npgeneric__", b"nd"} & value.keys():
        try:
            return _array(fields)
        except (ValueError, TypeError, KeyError, OverflowError, FloatingPointError) as error:
            if strict:
                raise WireError(f"it has an array that cannot be read ({error})") from None
    return {key: _decode(item, strict, depth + 1) for key, item in fields.items()}


def _array(fields: dict[str, Any]) -> Any:
    """Also reads msgpack-numpy's plain arrays, which have `type` for `dtype`."""
    code = fields.get("dtype", fields.get("type"))
    code = code.decode() if isinstance(code, bytes) else code
    if not isinstance(code, str) or not _PLAIN_DTYPE.fullmatch(code):
        raise ValueError("its dtype is not a number or a string")
    dtype = np.dtype(code)
    if "__npgeneric__" in fields:
        if not isinstance(fields["data"], bool | int | float | str | bytes):
            raise ValueError("its data is not a scalar")
        with np.errstate(over="raise"):
            return dtype.type(fields["data"])
    shape = fields.get("shape", [])
    if len(shape) > 32 or not all(type(side) is int and side >= 0 for side in shape):
        raise ValueError("its shape is invalid")
    if math.prod(shape) * dtype.itemsize != len(fields["data"]):
        raise ValueError("its data does not fit its shape")
    return np.frombuffer(fields["data"], dtype).reshape(shape)
