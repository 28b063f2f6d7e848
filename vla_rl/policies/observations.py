"""Checking a raw observation that a caller gives to a policy, for shape, type and range."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.arrays import to_host
from vla_rl.sim.checks import MAX_INSTRUCTION_CHARACTERS

# Far above any robot's values, and low enough to be normalised and squared in float32.
MAX_MAGNITUDE = 1e12

Images = Sequence[np.ndarray | None] | Mapping[str, np.ndarray | None]  # in the policy's order, or by camera


def read_images(
    images: Images, cameras: tuple[str, ...], optional: Collection[str], aliases: Mapping[str, str]
) -> list[tuple[str, np.ndarray]]:
    """Return each of `cameras` with its image, but no `optional` one that is absent. `aliases` are other names."""
    expected = f"This policy takes a list of uint8 images [height, width, 3]: {', '.join(cameras)}."
    if isinstance(images, Mapping):
        _warn_of_misnamed(images.keys(), cameras, optional, aliases)
        images = [_find_image(images, camera, camera in optional, aliases) for camera in cameras]
    if not isinstance(images, Iterable):
        raise UserError(expected)

    arrays = []
    for camera, image in zip_longest(cameras, images):
        if image is None and (camera is None or camera in optional):
            continue
        array = _as_array(image)
        if array is None or not _is_rgb_image(array):
            raise UserError(expected)
        if camera is not None:
            arrays.append((camera, array))
    return arrays


def read_state(state: Any, size: int) -> np.ndarray:
    """Return the state as float64 [size]. A policy whose `size` is 0 ignores it."""
    if size == 0:
        return np.zeros(0, np.float64)
    array = _as_array(state)
    if array is None or array.shape != (size,):
        raise UserError(f"This policy reads the robot's state. Pass state= with {size} values.")
    return _read_numbers(array, "state")


def read_noise(noise: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return a flow policy's starting noise as float32. It may have a batch axis of length 1."""
    array = _as_array(noise)
    if array is None or array.shape not in (shape, (1, *shape)):
        found = "" if array is None else f", not {list(array.shape)}"
        raise UserError(f"noise should have the shape {list(shape)}{found}.")
    return _read_numbers(array, "noise").astype(np.float32).reshape(shape)


def check_instruction(instruction: object) -> None:
    if not isinstance(instruction, str):
        raise UserError(f"The instruction should be a string, not {type(instruction).__name__}.")
    if len(instruction) > MAX_INSTRUCTION_CHARACTERS:
        raise UserError(
            f"The instruction has {len(instruction)} characters. The limit is {MAX_INSTRUCTION_CHARACTERS}."
        )
    try:
        instruction.encode()
    except UnicodeEncodeError:
        raise UserError("The instruction is not valid Unicode text.") from None
    if not instruction.strip():
        warnings.warn("The instruction is empty.", stacklevel=1)


def _warn_of_misnamed(
    given: Collection[str], cameras: tuple[str, ...], optional: Collection[str], aliases: Mapping[str, str]
) -> None:
    """An optional camera may be absent, but an image that is not read beside it was probably meant for it."""
    absent = [camera for camera in cameras if camera in optional and not {camera, aliases.get(camera)} & set(given)]
    unread = [name for name in given if name not in cameras and name not in aliases.values()]
    if absent and unread:
        warnings.warn(f"The images {unread} are not read, and this policy gets none for {absent}.", stacklevel=1)


def _find_image(
    images: Mapping[str, np.ndarray | None], camera: str, is_optional: bool, aliases: Mapping[str, str]
) -> np.ndarray | None:
    for name in (camera, aliases.get(camera, camera)):
        if name in images:
            return images[name]
    if is_optional:
        return None
    raise UserError(f"This policy reads the camera '{camera}', and it was given the images {list(images)}.")


def _as_array(value: Any) -> np.ndarray | None:
    """Return None for what has no array's shape, such as a list of lists of different lengths."""
    try:
        array = np.asarray(to_host(value))
        return np.array(array.tolist()) if array.dtype == object else array  # a row of a table may hold objects
    except (ValueError, TypeError):
        return None


def _read_numbers(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise UserError(f"The {name} should hold real numbers, not values of the type {array.dtype}.")
    numbers = array.astype(np.float64)
    if not np.isfinite(numbers).all():
        raise UserError(f"The {name} is not finite.")
    largest = np.abs(numbers).max()
    if largest > MAX_MAGNITUDE:
        raise UserError(f"The {name} has a value of size {largest:.3g}. The limit is {MAX_MAGNITUDE:g}.")
    return numbers


def _is_rgb_image(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] == 3 and array.size > 0
