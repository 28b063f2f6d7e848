"""Finding the images, the state and the instruction in a gymnasium environment's observations.

An observation is an array, or dicts and tuples of them. An entry's key is its path, as in `pixels.top`.
"""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from vla_rl.errors import UserError, suggest
from vla_rl.sim.checks import MAX_FRAME_SIDE, MAX_INSTRUCTION_CHARACTERS, MAX_STATE_SIZE, as_array, read_numbers
from vla_rl.sim.gymnasium.options import RobotOptions
from vla_rl.sim.robot import LIBERO_ROBOT

RENDERED_CAMERA = "scene"  # what `render()` shows, and an observation that is nothing but an image
_WHOLE_OBSERVATION = "observation"  # the key of an observation that is a single array
_CHANNEL_COUNTS = (1, 3, 4)
_MAX_DEPTH = 10  # of nested dicts and lists
_ROUNDING = 1e-3  # how far floats may stray from the range 0 to 1
_GENERIC_IMAGE_NAMES = ("pixels", "image", "rgb", _WHOLE_OBSERVATION)
_INFO_INSTRUCTION_NAMES = ("instruction", "language_instruction", "prompt")
_INSTRUCTION_NAMES = (*_INFO_INSTRUCTION_NAMES, "task", "mission")  # of the observation's entries
# The entries that make the state by some convention: ours, LeRobot's two, and that of goal environments.
_STATE_CONVENTIONS = (("state",), ("observation.state",), ("agent_pos",), ("observation", "desired_goal"))


@dataclass(frozen=True)
class ObservationReader:
    """Knows which entry is which. It is made from an environment's first observation."""

    image_keys: dict[str, str]  # by camera
    camera_sizes: dict[str, tuple[int, int]]
    state_keys: tuple[str, ...]
    state_size: int
    instruction_key: str | None  # of the observation or of `info`

    @classmethod
    def from_example(cls, observation: Any, info: Mapping[str, Any], options: RobotOptions, renders: bool) -> Self:
        """`renders` says whether `render()` can serve as the camera `scene`."""
        entries = flatten(observation)
        image_keys = _choose_images(entries, options.image_keys, renders)
        camera_sizes = {}
        for camera, key in image_keys.items():
            height, width, _ = _channels_last(entries[key], key).shape
            camera_sizes[camera] = (height, width)
        has_libero_cameras = (renders or bool(image_keys)) and set(image_keys) <= set(LIBERO_ROBOT.cameras)
        state_keys = _choose_state(observation, options.state_keys, may_be_stateless=has_libero_cameras)
        state_size = sum(as_array(entries[key]).size for key in state_keys)
        if state_size > MAX_STATE_SIZE:
            raise UserError(
                f"Its state has {state_size:,} values, and the limit is {MAX_STATE_SIZE:,}. Set env.state_keys."
            )
        instruction_key = _choose_instruction(entries, info, options.instruction_key)
        return cls(image_keys, camera_sizes, state_keys, state_size, instruction_key)

    def state(self, observation: Any) -> np.ndarray:
        entries = flatten(observation)
        parts = [read_numbers(_entry(entries, key), f"state ({key})").ravel() for key in self.state_keys]
        state = np.concatenate([np.empty(0), *parts], dtype=np.float64)
        if len(state) != self.state_size:
            raise UserError(f"Its state had {self.state_size} values, and now has {len(state)}.")
        return state

    def image(self, observation: Any, camera: str) -> np.ndarray:
        key = self.image_keys[camera]
        return to_rgb(_entry(flatten(observation), key), key)

    def instruction(self, observation: Any, info: Mapping[str, Any]) -> str | None:
        """Return the instruction that this step gives, or None if the earlier one stands."""
        key = self.instruction_key or "instruction"
        text = info.get(key)
        if text is None:
            text = flatten(observation).get(key)
        if text is None:
            return None
        instruction = _as_text(text)
        if instruction is None:
            raise UserError(f"The instruction, '{key}', is {text!r:.60}. It should be text.")
        if len(instruction) > MAX_INSTRUCTION_CHARACTERS:
            raise UserError(f"The instruction, '{key}', is longer than {MAX_INSTRUCTION_CHARACTERS:,} characters.")
        return instruction or None


def flatten(observation: Any, key: str | None = None, depth: int = 0) -> dict[str, Any]:
    """Return an observation's arrays, numbers and texts by their keys."""
    if depth > _MAX_DEPTH:
        raise UserError(f"Its observation is nested more than {_MAX_DEPTH} levels deep, at '{key!s:.60}'.")
    if isinstance(observation, Mapping):
        children = observation.items()
    elif isinstance(observation, tuple | list) and not all(np.isscalar(item) for item in observation):
        children = dict(enumerate(observation)).items()
    else:
        return {key or _WHOLE_OBSERVATION: observation}

    entries: dict[str, Any] = {}
    for name, child in children:
        entries |= flatten(child, f"{key}.{name}" if key else str(name), depth + 1)
    return entries


def to_rgb(image: Any, name: str) -> np.ndarray:
    """Return an image as uint8 [height, width, 3]. It may be grey, have alpha or its channels first, or be floats."""
    pixels = _channels_last(image, name)
    if pixels.dtype != np.uint8:
        pixels = _to_bytes(pixels, name)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]


def _to_bytes(pixels: np.ndarray, name: str) -> np.ndarray:
    """Floats run from 0 to 1, unless they are whole numbers that go beyond 1."""
    kind = pixels.dtype.kind
    if kind == "f" and ((pixels >= -_ROUNDING) & (pixels <= 1 + _ROUNDING)).all():
        return (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    if kind in "fiu" and ((pixels >= 0) & (pixels <= 255) & (pixels == pixels.round())).all():
        return pixels.astype(np.uint8)
    highest = 1 if kind == "f" else 255
    raise UserError(f"'{name}' holds {pixels.dtype} that are not from 0 to {highest}. Give images as uint8.")


def plain_info(info: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """Copy the numbers, texts and arrays of an `info`. Other objects may not reach another process, and become None."""
    return {str(key): _plain_value(value, depth + 1) for key, value in info.items()}


def _plain_value(value: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        return None
    if isinstance(value, Mapping):
        return plain_info(value, depth)
    if isinstance(value, list | tuple):
        return [_plain_value(item, depth + 1) for item in value]
    if isinstance(value, np.generic) or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray):
        return None if value.dtype == object else value.copy()
    if hasattr(value, "tolist") and hasattr(value, "shape"):  # another library's tensor, on any device
        return np.array(value.tolist())
    return None


def _channels_last(image: Any, name: str) -> np.ndarray:
    pixels = as_array(image)
    shape = list(pixels.shape)
    if pixels.ndim == 4 and len(pixels) == 1:  # a batch of one
        pixels = pixels[0]
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNEL_COUNTS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNEL_COUNTS or pixels.size == 0:
        raise UserError(f"'{name}' has the shape {shape}. An image is [height, width, 3].")
    if max(pixels.shape) > MAX_FRAME_SIDE:
        raise UserError(f"'{name}' has the shape {shape}. An image may have {MAX_FRAME_SIDE:,} pixels a side.")
    return pixels


def _entry(entries: dict[str, Any], key: str) -> Any:
    if key not in entries:
        raise UserError(f"The observation has no entry '{key}'. {suggest(key, entries)}")
    return entries[key]


def _as_text(value: Any) -> str | None:
    """Return a text, which may be bytes or alone in a list or an array. Return None for any other value."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, str) else None


def _is_numeric(value: Any) -> bool:
    return as_array(value).dtype.kind in "biuf"


def _looks_like_picture(key: str, value: Any) -> bool:
    """Whether an entry is an image of any kind, such as a depth map or a stack of frames, and so is not state."""
    array = as_array(value)
    return array.ndim >= 3 or (array.ndim == 2 and (array.dtype == np.uint8 or _is_map(key)))


def _is_map(key: str) -> bool:
    return bool(re.search("depth|segmentation", key))


def _is_camera(key: str, value: Any) -> bool:
    shape = as_array(value).shape
    if len(shape) == 4 and shape[0] == 1:  # a batch of one
        shape = shape[1:]
    has_channels = len(shape) == 2 or (len(shape) == 3 and (shape[0] in _CHANNEL_COUNTS or shape[2] in _CHANNEL_COUNTS))
    return _looks_like_picture(key, value) and has_channels and not _is_map(key)


def _choose_images(entries: dict[str, Any], named: dict[str, str], renders: bool) -> dict[str, str]:
    """Return each camera's key."""
    if named:
        for key in named.values():
            _entry(entries, key)
        return dict(named)

    keys = [key for key, value in entries.items() if _is_camera(key, value)]
    unread = [key for key, value in entries.items() if as_array(value).ndim >= 3 and not _is_map(key)]
    unread = [key for key in unread if key not in keys]
    if unread:
        advice = "An image is [height, width, 3], and not a stack of frames."
        warnings.warn(f"The policy does not read the observation's {', '.join(unread)}. {advice}", stacklevel=1)
    names = [_camera_name(key) for key in keys]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise UserError(
            f"The observation has several images called '{repeated[0]}': {', '.join(keys)}. "
            f"Name each camera, as in env.image_keys.top={keys[0]}."
        )
    if keys == [_WHOLE_OBSERVATION]:
        return {RENDERED_CAMERA: keys[0]}
    image_keys = dict(zip(names, keys, strict=True))
    if len(names) == 1 and names[0] in _GENERIC_IMAGE_NAMES and not renders:
        image_keys[RENDERED_CAMERA] = keys[0]
    return image_keys


def _camera_name(key: str) -> str:
    """Return the last part of a key that says more than "image": `top` for both `pixels.top` and `top.rgb`."""
    parts = re.split(r"[./]", key)
    telling_parts = [part for part in parts if part not in _GENERIC_IMAGE_NAMES]
    return (telling_parts or parts)[-1]


def _choose_state(observation: Any, named: tuple[str, ...] | None, may_be_stateless: bool) -> tuple[str, ...]:
    """Return the keys of the entries that are joined into the state. A key may also name a whole dict of them."""
    entries = flatten(observation)
    vectors = [key for key, value in entries.items() if _is_numeric(value) and not _looks_like_picture(key, value)]

    def under(name: str) -> list[str]:
        return [key for key in vectors if key == name or key.startswith(f"{name}.")]

    for name in named or ():
        if not under(name):
            raise UserError(f"env.state_keys: the observation has no numbers at '{name}'. {suggest(name, vectors)}")
    conventions = _STATE_CONVENTIONS if named is None else (named,)
    for names in conventions:
        if all(under(name) for name in names):
            return tuple(key for name in names for key in under(name))

    if len(vectors) <= 1 or not isinstance(observation, Mapping):
        return tuple(vectors)

    advice = f"List those that it may, as in env.state_keys=[{','.join(vectors)}], or give [] for none."
    if may_be_stateless:  # policies of release 0.1.0 ran on such environments, from the images alone
        warnings.warn(f"The observation has no 'state', so the policy reads no numbers. {advice}", stacklevel=1)
        return ()
    raise UserError(f"It is unclear which of the observation's numbers the policy may read. {advice}")


def _choose_instruction(entries: dict[str, Any], info: Mapping[str, Any], named: str | None) -> str | None:
    if named is not None:
        if named not in info and named not in entries:
            choices = suggest(named, [*entries, *info])
            raise UserError(f"env.instruction_key: neither the observation nor `info` has '{named}'. {choices}")
        return named
    for name in _INFO_INSTRUCTION_NAMES:
        if _as_text(info.get(name)) is not None:
            return name

    texts = [key for key, value in entries.items() if _as_text(value) is not None]
    candidates = [key for key in texts if key.rpartition(".")[2] in _INSTRUCTION_NAMES]
    if texts and not candidates:
        advice = "If one of them is the instruction, name it in env.instruction_key."
        warnings.warn(f"The policy does not read the observation's texts: {', '.join(texts)}. {advice}", stacklevel=1)
    if len(candidates) > 1:
        raise UserError(f"The observation has the texts {', '.join(candidates)}. Name one in env.instruction_key.")
    return candidates[0] if candidates else None
