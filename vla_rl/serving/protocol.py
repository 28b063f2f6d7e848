"""openpi's messages: msgpack maps, in which a NumPy array is a map with binary keys."""

from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.network.messages import MALFORMED, MAX_IMAGE_SIDE, MAX_PROMPT_CHARACTERS, pack, unpack
from vla_rl.policies.base import Policy, Query

__all__ = ["pack", "read_query"]

_IMAGE_KEYS = {"scene": "observation/image", "wrist": "observation/wrist_image"}


def read_query(message: bytes | str, policy: Policy, default_prompt: str | None) -> Query:
    """Parse a request. Anything wrong with it is found here, before it can share a batch with others."""
    try:
        request = unpack(message)
        images = [_read_image(request, camera) for camera in policy.view.cameras]
        state = _read_array(request, "observation/state") if policy.state_size else None
        prompt = _read_prompt(request, default_prompt)
        return policy.query(images, prompt, state, request.get("noise"))
    except UserError:
        raise
    except MALFORMED as error:
        raise UserError(f"The request is not an observation in openpi's format: {error!s:.200}") from None


def _read_array(request: dict[str, Any], key: str) -> np.ndarray:
    if key not in request:
        raise UserError(f"The request lacks '{key}'.")
    return np.asarray(request[key])


def _read_image(request: dict[str, Any], camera: str) -> np.ndarray:
    """Return a camera's image as [height, width, 3]. As in openpi, floats run from 0 to 1 and channels may be first."""
    key = _IMAGE_KEYS.get(camera, f"observation/{camera}")
    image = _read_array(request, key)
    if image.dtype.kind == "f":
        in_range = (image >= 0) & (image <= 1)
        if not in_range.all():
            raise UserError(f"'{key}' holds floats outside [0, 1]. Send uint8.")
        image = (255 * image).astype(np.uint8)
    if image.ndim != 3 or max(image.shape) > MAX_IMAGE_SIDE:
        raise UserError(f"'{key}' has the shape {image.shape}. Send [height, width, 3], up to {MAX_IMAGE_SIDE} a side.")
    channels_first = image.shape[0] == 3
    return image.transpose(1, 2, 0) if channels_first else image


def _read_prompt(request: dict[str, Any], default: str | None) -> str:
    prompt = request.get("prompt", default)
    if isinstance(prompt, np.ndarray):
        prompt = prompt.item()
    if isinstance(prompt, bytes):
        prompt = prompt.decode()
    if not isinstance(prompt, str) or len(prompt) > MAX_PROMPT_CHARACTERS:
        raise UserError(f"The request needs a 'prompt': text of up to {MAX_PROMPT_CHARACTERS} characters.")
    return prompt
