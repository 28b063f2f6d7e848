"""Taking checked numbers, frames and text from one episode's group of an HDF5 file."""

import ast
import json
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vla_rl.config.limits import MAX_EPISODE_STEPS
from vla_rl.data.episodes import FrameLoader
from vla_rl.data.values import MAX_ROW_SIZE, as_actions, as_rows, list_names
from vla_rl.errors import UserError
from vla_rl.sim.arrays import to_uint8

_CHANNEL_COUNTS = (1, 3, 4)  # grey, RGB and RGBA
_MAX_FRAME_BYTES = 64 * 2**30  # of one camera in one episode


class EpisodeGroup:
    """`data/demo_N`. Whatever is taken from it must have as many rows as its actions."""

    def __init__(self, path: Path, file: h5py.File, key: str, action_keys: Sequence[str] | None) -> None:
        self.name = f"{path}:{key}"
        self._path = path
        self._key = key  # the group's own name would be that in another file, if it is reached by an external link
        self._group = follow(file, key, self.name)
        self.attributes = self._group.attrs
        self._action_keys = action_keys or ["expert_actions" if self.has("expert_actions") else "actions"]
        self.steps = len(self._dataset(self._action_keys[0]))

    def has(self, key: str) -> bool:
        return key in self._group

    def observation_keys(self) -> list[str]:
        return list(follow(self._group, "obs", f"{self.name}/obs")) if self.has("obs") else []

    def stored_keys(self) -> list[str]:
        return [*self.attributes, *self._group, *(f"obs/{key}" for key in self.observation_keys())]

    def shape(self, key: str) -> tuple[int, ...]:
        """Return an array's shape, or () for anything else."""
        return tuple(getattr(self._group.get(key), "shape", None) or ())

    def actions(self) -> np.ndarray:
        return self._joined(self._action_keys, as_actions)

    def rows(self, *keys: str) -> np.ndarray:
        """Return the arrays side by side, as floats [steps, size]."""
        return self._joined(keys, as_rows)

    def signal(self, key: str) -> np.ndarray | None:
        """Return an attribute or an array of any length, such as a label or the rewards."""
        if key in self.attributes:
            return np.asarray(self.attributes[key])
        if not self.has(key) or isinstance(self._group.get(key), h5py.Group):
            return None
        dataset = self._dataset(key, may_be_scalar=True)
        return self._read(dataset, key)

    def frame_loader(self, key: str) -> FrameLoader:
        dataset = self._dataset_of_steps(key)
        is_grey = dataset.ndim == 3 and dataset.dtype == np.uint8
        has_channels = dataset.ndim == 4 and not {dataset.shape[1], dataset.shape[3]}.isdisjoint(_CHANNEL_COUNTS)
        is_picture = (is_grey or has_channels) and dataset.dtype.kind in "fiu" and 0 not in dataset.shape[1:]
        is_depth = dataset.dtype != np.uint8 and 1 in dataset.shape[1::2]  # one channel, first or last
        if not is_picture or is_depth:
            raise UserError(
                f"{self.name}/{key} is {dataset.dtype} {list(dataset.shape)}, and should be colour or grey frames "
                "[steps, height, width, channels]. Depth and encoded images are not read. Set demos.image_keys."
            )
        if dataset.nbytes > _MAX_FRAME_BYTES:
            raise UserError(
                f"{self.name}/{key} has more than {_MAX_FRAME_BYTES >> 30} GiB of frames. Split the episode."
            )
        return partial(_read_frames, self._path, f"{self._key}/{key}")

    def _joined(self, keys: Sequence[str], convert: Callable[[np.ndarray, str], np.ndarray]) -> np.ndarray:
        parts = [convert(self._read(self._dataset_of_steps(key), key), f"{self.name}/{key}") for key in keys]
        return np.hstack(parts) if parts else np.empty((self.steps, 0))

    def _read(self, dataset: h5py.Dataset, key: str) -> np.ndarray:
        if math.prod(dataset.shape[1:]) > MAX_ROW_SIZE:
            raise UserError(f"{self.name}/{key} has more than {MAX_ROW_SIZE:,} values in a row: {list(dataset.shape)}.")
        return np.asarray(dataset[()])

    def _dataset_of_steps(self, key: str) -> h5py.Dataset:
        dataset = self._dataset(key)
        if len(dataset) != self.steps:
            raise UserError(
                f"{self.name} has {self.steps} actions, but {len(dataset)} rows of {key}. Give each action one row."
            )
        return dataset

    def _dataset(self, key: str, may_be_scalar: bool = False) -> h5py.Dataset:
        name = f"{self.name}/{key}"
        if not self.has(key):
            held = [*self._group, *(f"obs/{observation}" for observation in self.observation_keys())]
            raise UserError(f"{self.name} has no {key}. It has: {list_names(held)}.")
        dataset = follow(self._group, key, name)
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None or not (dataset.shape or may_be_scalar):
            raise UserError(f"{name} should be an array with a row for each step.")
        if dataset.is_virtual or dataset.external:  # what is missing of those files would be read as zeros
            raise UserError(f"{name} is a virtual or external dataset, whose values are in other files. Copy them in.")
        if dataset.shape and len(dataset) > MAX_EPISODE_STEPS:
            raise UserError(f"{name} has {len(dataset):,} steps, and {MAX_EPISODE_STEPS:,} is the most. Split it.")
        return dataset


def follow(group: h5py.Group, key: str, name: str) -> Any:
    """Return a member, which may be behind a link. It is called `name` in messages."""
    member = group.get(key)
    if member is None:
        link = group.get(key, getlink=True)
        target = getattr(link, "filename", None) or getattr(link, "path", "something")
        raise UserError(f"{name} is a link to {target}, which is missing or damaged. Copy the whole dataset.")
    return member


def json_attribute(attributes: h5py.AttributeManager, key: str, owner: object) -> dict[str, Any]:
    """Return the object that an attribute holds as JSON text, or an empty one if there is no such attribute."""
    content = _parse_object(attributes.get(key, "{}"))
    if content is None:
        raise UserError(f"The attribute {key} of {owner} should hold a JSON object. Mend or remove it.")
    return content


def optional_json_attribute(attributes: h5py.AttributeManager, key: str, owner: object) -> dict[str, Any]:
    """Like `json_attribute`, for one that the file can be read without."""
    content = _parse_object(attributes.get(key, "{}"))
    if content is None:
        warnings.warn(f"The attribute {key} of {owner} holds no JSON object, and is not read.", stacklevel=1)
    return content or {}


def _parse_object(text: Any) -> dict[str, Any] | None:
    """Users' scripts write `str(content)` as well as JSON. Neither parser runs code."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(TypeError, ValueError, SyntaxError):
            content = parse(text.decode() if isinstance(text, bytes) else text)
            return content if isinstance(content, dict) else None
    return None


def _read_frames(path: Path, key: str) -> np.ndarray:
    """Return uint8 [steps, height, width, 3]."""
    with h5py.File(path, "r") as file:
        frames = np.asarray(file[key])
    if frames.ndim == 3:
        frames = frames[..., None]
    if frames.shape[-1] not in _CHANNEL_COUNTS:
        frames = np.moveaxis(frames, 1, -1)
    frames = frames.repeat(3, axis=-1) if frames.shape[-1] == 1 else frames[..., :3]
    pixels = to_uint8(frames)
    if pixels is not None:
        return pixels
    lowest, highest = frames.min(), frames.max()
    raise UserError(
        f"{path}:{key} holds {frames.dtype} from {lowest:.3g} to {highest:.3g}. Frames should hold whole numbers from "
        "0 to 255, or floats from 0 to 1."
    )
