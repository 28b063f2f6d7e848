"""openpi's messages: msgpack maps, in which a NumPy array is a map with binary keys."""

from typing import Any

import msgpack
import numpy as np

from vla_rl.errors import UserError
from vla_rl.policies.base import Policy, Query

MAX_PROMPT = 1000  # characters
MAX_SIDE = 4096  # pixels
_MAX_ITEMS = 2**16  # in one list or map: each becomes a Python object, many times the size of its bytes
IMAGE_KEYS = {"scene": "observation/image", "wrist": "observation/wrist_image"}


def _array(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def pack(message: dict[str, Any]) -> bytes:
    return bytes(msgpack.packb(message, default=_array))


def _revive(item: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in item and b"__npgeneric__" not in item:
        return item
    if (dtype := np.dtype(item[b"dtype"])).kind not in "biufSU" or dtype.itemsize > 4 * MAX_PROMPT:
        raise ValueError(f"arrays of {dtype} are not accepted")
    if b"__npgeneric__" in item:
        return np.array(item[b"data"], dtype)
    return np.frombuffer(item[b"data"], dtype).reshape(item[b"shape"])


def read_query(message: bytes | str, policy: Policy, default_prompt: str | None) -> Query:
    """Anything wrong with a request is found here, before it can share a batch with others."""
    try:
        request = msgpack.unpackb(message, object_hook=_revive, max_array_len=_MAX_ITEMS, max_map_len=_MAX_ITEMS)
        if not isinstance(request, dict):
            raise ValueError("it is not a map")
        images = [_image(request, IMAGE_KEYS.get(camera, f"observation/{camera}")) for camera in policy.view.cameras]
        state = _field(request, "observation/state") if policy.state_size else None
        return policy.query(images, _prompt(request.get("prompt", default_prompt)), state, request.get("noise"))
    except UserError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise UserError(f"The request is not an observation in openpi's format: {error!s:.200}") from None


def _field(request: dict[str, Any], key: str) -> np.ndarray:
    if key not in request:
        raise UserError(f"The request lacks '{key}'.")
    return np.asarray(request[key])


def _image(request: dict[str, Any], key: str) -> np.ndarray:
    """As in openpi, floats run from 0 to 1, and channels may come first."""
    image = _field(request, key)
    if image.dtype.kind == "f":
        if not ((image >= 0) & (image <= 1)).all():
            raise UserError(f"'{key}' holds floats outside [0, 1]. Send uint8.")
        image = (255 * image).astype(np.uint8)
    if image.ndim != 3 or max(image.shape) > MAX_SIDE:
        raise UserError(f"'{key}' has the shape {image.shape}. Send [height, width, 3], up to {MAX_SIDE} a side.")
    return image.transpose(1, 2, 0) if image.shape[0] == 3 else image


def _prompt(given: Any) -> str:
    text = given.item() if isinstance(given, np.ndarray) else given
    text = text.decode() if isinstance(text, bytes) else text
    if not isinstance(text, str) or len(text) > MAX_PROMPT:
        raise UserError(f"The request needs a 'prompt': text of up to {MAX_PROMPT} characters.")
    return text
