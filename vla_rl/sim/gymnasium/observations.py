"""Finding the images and the state in a gymnasium environment's observations.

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
from vla_rl.sim.arrays import to_uint8
from vla_rl.sim.checks import LARGEST_NUMBER, MAX_FRAME_SIDE, MAX_STATE_SIZE, EnvWarning, as_array, read_numbers
from vla_rl.sim.gymnasium.instructions import InstructionSource
from vla_rl.sim.gymnasium.options import RobotOptions
from vla_rl.sim.robot import LIBERO_ROBOT

RENDERED_CAMERA = "scene"  # what `render()` shows, and an observation that is nothing but an image
_WHOLE_OBSERVATION = "observation"  # the key of an observation that is a single array
_CHANNEL_COUNTS = (1, 3, 4)
_MAX_DEPTH = 10  # of nested dicts and lists

_GENERIC_IMAGE_NAMES = ("pixels", "image", "rgb", _WHOLE_OBSERVATION)
_IMAGES_PREFIX = "images."  # of our own layout, whose cameras come before any others
_STACK_ADVICE = "An image is [height, width, 3], and not a stack of frames."
# The entries that make the state by some convention: ours, LeRobot's two, and that of goal environments.
_STATE_CONVENTIONS = (("state",), ("observation.state",), ("agent_pos",), ("observation", "desired_goal"))


@dataclass(frozen=True)
class ObservationReader:
    """Knows which entry is which. It is made from an environment's first observation."""

    image_keys: dict[str, str]  # by camera
    camera_sizes: dict[str, tuple[int, int]]
    state_keys: tuple[str, ...]
    state_size: int
    instruction_source: InstructionSource

    @classmethod
    def from_example(
        cls,
        observation: Any,
        info: Mapping[str, Any] | None,
        options: RobotOptions,
        renders: bool,
        tasks: Mapping[str, str] | None = None,
        stack_size: int = 1,
        checks_pixels: bool = True,
    ) -> Self:
        """Choose the entries.

        `info` is None for an example that no reset gave. `renders` says whether `render()` can serve as the camera
        `scene`. `tasks` has the instructions that the environment lists, and `stack_size` is that of its
        `FrameStackObservation`. With `checks_pixels`, an entry's values also decide whether it is a camera.
        """
        entries = flatten(observation)
        if options.image_keys:
            image_keys = _check_named_images(entries, options.image_keys, stack_size)
        else:
            image_keys = _name_cameras(_find_images(entries, renders, stack_size, checks_pixels), renders)
        camera_sizes = {}
        for camera, key in image_keys.items():
            height, width, _ = _channels_last(entries[key], key).shape
            camera_sizes[camera] = (height, width)
        has_libero_cameras = renders or any(_camera_name(key) in LIBERO_ROBOT.cameras for key in image_keys.values())
        state_keys = _choose_state(observation, options.state_keys, may_be_stateless=has_libero_cameras)
        state_size = sum(as_array(entries[key]).size for key in state_keys)
        if state_size > MAX_STATE_SIZE:
            raise UserError(
                f"Its state has {state_size:,} values, and the limit is {MAX_STATE_SIZE:,}. Set env.state_keys."
            )
        source = InstructionSource()
        if info is not None:
            source = InstructionSource.from_example(entries, info, options.instruction_key, tasks or {})
        return cls(image_keys, camera_sizes, state_keys, state_size, source)

    def state(self, observation: Any) -> np.ndarray:
        entries = flatten(observation)
        parts = [read_numbers(_entry(entries, key), f"state ({key})").ravel() for key in self.state_keys]
        state = np.concatenate([np.empty(0), *parts], dtype=np.float64)
        if len(state) != self.state_size:
            raise UserError(f"Its state had {self.state_size} values, and now has {len(state)}.")
        return state

    def image(self, observation: Any, camera: str) -> np.ndarray:
        key = self.image_keys[camera]
        pixels = _channels_last(_entry(flatten(observation), key), key)
        if pixels.shape[2] == 4 and (pixels[..., 3] != pixels[0, 0, 3]).any():  # it may be depth, or a newer frame
            warnings.warn(f"The policy does not read the fourth channel of '{key}'.", EnvWarning, stacklevel=1)
        return to_rgb(pixels, key)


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
    given = _channels_last(image, name)
    pixels = to_uint8(given)
    if pixels is None:
        highest = 1 if given.dtype.kind == "f" else 255
        raise UserError(f"'{name}' holds {given.dtype} that are not from 0 to {highest}. Give images as uint8.")
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]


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


def _is_numeric(value: Any) -> bool:
    return as_array(value).dtype.kind in "biuf"


def _looks_like_picture(key: str, value: Any) -> bool:
    """Whether an entry is an image of any kind, such as a depth map or a stack of frames, and so is not state."""
    array = as_array(value)
    is_flat_picture = array.ndim == 2 and key != "state" and (array.dtype == np.uint8 or _is_map(key))
    return array.ndim >= 3 or is_flat_picture


def _is_map(key: str) -> bool:
    return bool(re.search("depth|segmentation", key))


def _frame_shape(value: Any) -> tuple[int, ...]:
    shape = as_array(value).shape
    return shape[1:] if len(shape) == 4 and shape[0] == 1 else shape  # a batch of one


def _is_grey_stack(value: Any, stack_size: int) -> bool:
    """Four grey frames are far more common than RGBA with its channels first. Three pass for RGB, unless declared."""
    shape = _frame_shape(value)
    return len(shape) == 3 and shape[2] not in _CHANNEL_COUNTS and shape[0] > 1 and shape[0] in (4, stack_size)


def _is_camera(key: str, value: Any, stack_size: int) -> bool:
    shape = _frame_shape(value)
    has_channels = len(shape) == 2 or (len(shape) == 3 and (shape[0] in _CHANNEL_COUNTS or shape[2] in _CHANNEL_COUNTS))
    is_one_frame = has_channels and not _is_grey_stack(value, stack_size)
    return _looks_like_picture(key, value) and is_one_frame and not _is_map(key)


def _check_named_images(entries: dict[str, Any], named: dict[str, str], stack_size: int) -> dict[str, str]:
    for key in named.values():
        if _is_grey_stack(_entry(entries, key), stack_size):
            raise UserError(f"'{key}' has the shape {list(as_array(entries[key]).shape)}. {_STACK_ADVICE}")
    return dict(named)


def _find_images(entries: dict[str, Any], renders: bool, stack_size: int, checks_pixels: bool) -> list[str]:
    """Return the keys of the entries that can be cameras, and warn of other pictures."""
    keys = [key for key, value in entries.items() if _is_camera(key, value, stack_size)]
    keys.sort(key=lambda key: not key.startswith(_IMAGES_PREFIX))
    stacks = [key for key, value in entries.items() if as_array(value).ndim >= 3 and not _is_map(key)]
    _warn_of_unread([key for key in stacks if key not in keys], _STACK_ADVICE)
    if not checks_pixels:
        return keys

    faults = {}
    for key in keys:
        try:
            to_rgb(entries[key], key)
        except UserError as error:
            faults[key] = str(error)
    if not renders and len(faults) == len(keys):  # there is no other camera, so reading one is refused
        return keys
    for key, fault in faults.items():
        _warn_of_unread([key], fault)
    return [key for key in keys if key not in faults]


def _warn_of_unread(keys: list[str], advice: str) -> None:
    if keys:
        warnings.warn(f"The policy does not read the observation's {', '.join(keys)}. {advice}", stacklevel=1)


def _name_cameras(keys: list[str], renders: bool) -> dict[str, str]:
    """Return each camera's key. Of several images with one name, only that under `images` is read."""
    counts = Counter(map(_camera_name, keys))
    if renders and any(key.startswith(_IMAGES_PREFIX) for key in keys):  # in that layout, render() is the scene
        counts[RENDERED_CAMERA] += 1
    unread = [key for key in keys if counts[_camera_name(key)] > 1 and key != _IMAGES_PREFIX + _camera_name(key)]
    if unread:
        advice = f"Several images have one name. To read them, name each camera, as in env.image_keys.top={unread[0]}."
        _warn_of_unread(unread, advice)
    keys = [key for key in keys if key not in unread]
    names = [_camera_name(key) for key in keys]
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

    if not vectors or not isinstance(observation, Mapping):
        return tuple(vectors)
    if len(vectors) == 1 and (not may_be_stateless or _can_be_state(entries[vectors[0]])):
        return tuple(vectors)

    advice = f"List those that it may, as in env.state_keys=[{','.join(vectors)}], or give [] for none."
    if may_be_stateless:  # policies of release 0.1.0 ran on such environments, from the images alone
        warnings.warn(f"The observation has no 'state', so the policy reads no numbers. {advice}", stacklevel=1)
        return ()
    raise UserError(f"It is unclear which of the observation's numbers the policy may read. {advice}")


def _can_be_state(value: Any) -> bool:
    numbers = as_array(value)
    return numbers.size <= MAX_STATE_SIZE and bool((np.abs(numbers.astype(np.float64)) < LARGEST_NUMBER).all())
