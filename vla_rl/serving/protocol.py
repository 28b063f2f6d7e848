"""openpi's messages: msgpack maps, in which a NumPy array is a map with binary keys."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from vla_rl.errors import UserError, name_some
from vla_rl.network.messages import MALFORMED, MAX_IMAGE_SIDE, MAX_PROMPT_CHARACTERS, as_numbers, unpack
from vla_rl.policies.base import Policy, Query
from vla_rl.policies.observations import read_state
from vla_rl.serving.marks import Marks, is_mark, read_marks

_LIBERO_CLIENT_NAMES = {"scene": "image", "wrist": "wrist_image"}
_IMAGE_GROUPS = ("observation", "images")
_STATE_KEYS = ("observation/state", "state")


class RawObservation(NamedTuple):
    """What a client sent, before the policy's preprocessing."""

    images: dict[str, np.ndarray]  # uint8 [height, width, 3], by camera
    state: np.ndarray
    instruction: str


class Request(NamedTuple):
    marks: Marks
    query: Query | None = None  # None if it has only marks
    observation: RawObservation | None = None


def read_request(
    message: bytes | str, policy: Policy, default_prompt: str | None, keeps_state: bool = False
) -> Request:
    """Parse a request. Anything wrong with it is found here, before it can share a batch with others.

    With `keeps_state`, the observation has any state that was sent, even if the policy reads none.
    """
    try:
        request = unpack(message)
        marks = read_marks(request, policy)
        if any(map(is_mark, request)) and all(is_mark(key) or key == "prompt" for key in request):
            return Request(marks)
        images = _read_images(request, policy)
        state = _read_state(request, policy.clients.state_parts) if policy.state_size else None
        prompt = _read_prompt(request, policy.clients.default_prompt if default_prompt is None else default_prompt)
        noise = None if request.get("noise") is None else _read_numbers(request, "noise")
        query = policy.query(images, prompt, state, noise)

        cameras = zip(policy.view.cameras, images, strict=True)
        sent_images = {camera: image for camera, image in cameras if image is not None}
        sent_state = _read_unused_state(request) if keeps_state and state is None else query.state
        return Request(marks, query, RawObservation(sent_images, sent_state, prompt))
    except UserError:
        raise
    except MALFORMED as error:
        raise UserError(f"The request is not an observation in openpi's format: {error!s:.200}") from None


def _read_numbers(entries: dict[str, Any], key: str) -> np.ndarray:
    try:
        return as_numbers(entries[key])
    except ValueError:
        raise UserError(f"'{key}' should be an array of numbers.") from None


def _read_state(request: dict[str, Any], parts: dict[str, int]) -> np.ndarray:
    """Read the whole state, or else join the `parts` in which the policy's usual clients send it."""
    whole_keys = [key for key in _STATE_KEYS if key in request]
    has_all_parts = bool(parts) and all(key in request for key in parts)
    if whole_keys and not has_all_parts:
        return _read_numbers(request, whole_keys[0])
    if not parts:
        raise UserError(f"The request lacks '{_STATE_KEYS[0]}'.")

    arrays = []
    for key, size in parts.items():
        if key not in request:
            raise UserError(f"The request lacks '{key}'.")
        array = np.atleast_1d(_read_numbers(request, key))
        if array.shape != (size,):
            raise UserError(f"'{key}' has the shape {array.shape}. Send ({size},).")
        arrays.append(array)
    return np.concatenate(arrays)


def _read_unused_state(request: dict[str, Any]) -> np.ndarray:
    """Read a state that is only recorded. The policy can act without it, so a bad one is a warning and no error."""
    keys = [key for key in _STATE_KEYS if request.get(key) is not None]
    try:
        state = _read_numbers(request, keys[0]).ravel() if keys else np.zeros(0)
        return read_state(state, len(state))
    except UserError as error:
        warnings.warn(f"A request's state is not recorded. {error}", stacklevel=1)
        return np.zeros(0)


def _read_images(request: dict[str, Any], policy: Policy) -> list[np.ndarray | None]:
    """Return an image for each of the policy's cameras, or None for an optional one that is absent."""
    entries = dict(request)
    nested_images = request.get("images")
    if isinstance(nested_images, dict):
        _check_camera_names(nested_images, policy)
        entries |= {f"images/{name}": image for name, image in nested_images.items()}

    images: list[np.ndarray | None] = []
    for camera in policy.view.cameras:
        names = _camera_names(camera, policy)
        keys = [f"{group}/{name}" for group in _IMAGE_GROUPS for name in names]
        present_keys = [key for key in keys if key in entries]
        if present_keys:
            images.append(_read_image(entries, present_keys[0]))
        elif camera in policy.optional_cameras:
            images.append(None)
        else:
            quoted_names = " or ".join(f"'{name}'" for name in names)
            raise UserError(f"The request lacks '{keys[0]}', and has no {quoted_names} in a map 'images'.")
    _warn_of_misnamed(entries, images, policy)
    return images


def _warn_of_misnamed(entries: dict[str, Any], images: list[np.ndarray | None], policy: Policy) -> None:
    """An optional camera may be absent, but an image of an unknown name beside it was probably meant for it."""
    absent = [camera for camera, image in zip(policy.view.cameras, images, strict=True) if image is None]
    if not absent:
        return
    known_keys = [f"{group}/{name}" for group in _IMAGE_GROUPS for name in _known_cameras(policy)]
    image_keys = [key for key, value in entries.items() if isinstance(value, np.ndarray) and value.ndim == 3]
    unread = [f"{key!s:.60}" for key in image_keys if key not in (*known_keys, "noise")]
    if unread:
        warnings.warn(f"A request's {name_some(unread)} is not read, and it has no image for {absent}.", stacklevel=1)


def _camera_names(camera: str, policy: Policy) -> list[str]:
    """Return what a request may call a camera."""
    names = [_LIBERO_CLIENT_NAMES.get(camera, camera), camera, policy.clients.camera_names.get(camera, camera)]
    return list(dict.fromkeys(names))


def _known_cameras(policy: Policy) -> list[str]:
    """Return every name of the robot's cameras, whether the policy reads them or not."""
    known = list(policy.clients.known_cameras or ())
    for camera in policy.view.cameras:
        known += _camera_names(camera, policy)
    if policy.robot:
        known += policy.robot.cameras
    return list(dict.fromkeys(known))


def _check_camera_names(images: dict[str, Any], policy: Policy) -> None:
    if policy.clients.known_cameras is None:
        return
    known = _known_cameras(policy)
    for name in images:
        if name not in known:
            raise UserError(f"'images' holds {name!r:.60}, which is none of: {', '.join(known)}.")


def _read_image(entries: dict[str, Any], key: str) -> np.ndarray:
    """Return an image as [height, width, 3]. As in openpi, floats run from 0 to 1 and channels may be first."""
    image = _read_numbers(entries, key)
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
