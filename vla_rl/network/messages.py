"""Messages as openpi encodes them: msgpack maps, in which a NumPy array is a map with binary keys."""

from typing import Any

import msgpack
import numpy as np

MAX_PROMPT_CHARACTERS = 1000
MAX_IMAGE_SIDE = 4096  # in pixels
# What unpacking a malformed message, or reading its values as arrays, may raise.
MALFORMED = (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException)

_MAX_ITEMS = 2**16  # in one list or map: each becomes a Python object, many times the size of its bytes
_ACCEPTED_DTYPE_KINDS = "biufSU"  # booleans, integers, floats, bytes and text
_MAX_ITEM_BYTES = 4 * MAX_PROMPT_CHARACTERS  # NumPy stores a character in four bytes


def pack(message: dict[str, Any]) -> bytes:
    return bytes(msgpack.packb(message, default=_pack_array))


def unpack(message: bytes | str) -> dict[str, Any]:
    content = msgpack.unpackb(message, object_hook=_unpack_array, max_array_len=_MAX_ITEMS, max_map_len=_MAX_ITEMS)
    if not isinstance(content, dict):
        raise ValueError("it is not a map")
    return content


def as_numbers(value: Any) -> np.ndarray:
    """Return a message's number, array or nested list of those as an array, or raise `ValueError`.

    The items are checked first: NumPy would widen each to the longest text among them, which can take gigabytes.
    """
    unchecked = [value]
    while unchecked:
        item = unchecked.pop()
        if isinstance(item, list):
            unchecked += item
        elif not (isinstance(item, int | float) or (isinstance(item, np.ndarray) and item.dtype.kind in "biuf")):
            raise ValueError("it holds something other than numbers")
    return np.asarray(value)


def _pack_array(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _unpack_array(fields: dict[Any, Any]) -> Any:
    """Return the NumPy array or scalar that a map stands for. Any other map is returned as it is."""
    is_array = b"__ndarray__" in fields
    is_scalar = b"__npgeneric__" in fields
    if not (is_array or is_scalar):
        return fields
    try:
        dtype = np.dtype(fields[b"dtype"])
    except SyntaxError:  # NumPy parses a dtype with commas as Python
        raise ValueError("an array's dtype cannot be read") from None
    if dtype.kind not in _ACCEPTED_DTYPE_KINDS or dtype.itemsize > _MAX_ITEM_BYTES:
        raise ValueError(f"arrays of {dtype} are not accepted")
    if is_scalar:
        if not isinstance(fields[b"data"], bool | int | float | str | bytes):
            raise ValueError("a scalar holds several values")
        return np.array(fields[b"data"], dtype)
    array = np.frombuffer(fields[b"data"], dtype).reshape(fields[b"shape"])
    if dtype.kind == "U":  # NumPy takes any four bytes for a character, and fails only when they are read
        array.astype(dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
    return array
