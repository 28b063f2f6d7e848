"""Working on a simulator's arrays where they are, be they NumPy's or torch's.

Tensors are handled through their own methods, so that this package need not import torch.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Array = Any  # a NumPy array, or a tensor on any device

_ROUNDING = 1e-3  # how far an image's floats may stray from the range 0 to 1


def is_tensor(value: Any) -> bool:
    return hasattr(value, "new_tensor")


def to_host(value: Any) -> Any:
    """Return a tensor as a NumPy array, and anything else as it is."""
    if not is_tensor(value):
        return value
    tensor = value.detach().cpu()
    is_half = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_half else tensor).numpy()  # NumPy has no bfloat16


def copy_in_place(value: Any) -> Any:
    """Copy an array on its own device. Simulators often overwrite those that they have returned."""
    if is_tensor(value):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def convert_like(values: Any, example: Array) -> Array:
    """Return values with the library, device and element type of an example."""
    if not is_tensor(example):
        return np.asarray(to_host(values)).astype(example.dtype, copy=False)
    if is_tensor(values):
        return values.detach().to(example)
    host_values = np.asarray(values)
    if host_values.dtype == object:  # as gymnasium batches NumPy's booleans, with None for those that are missing
        host_values = host_values.astype(bool)
    return example.new_tensor(host_values)


def select(mask: Array, chosen: Array, others: Array) -> Array:
    """Return a new array that has the rows of `chosen` where the mask [rows] is set, and else those of `others`."""
    mask = mask.reshape(-1, *[1] * (others.ndim - 1))
    if not is_tensor(others):
        return np.where(to_host(mask), to_host(chosen), others)
    return convert_like(chosen, others).where(convert_like(mask, others.new_zeros(0).bool()), others)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to all that nested dicts hold."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    return function(tree)


class Device:
    """Makes arrays in the library, and on the device, of an example."""

    def __init__(self, example: Array) -> None:
        self.is_numpy = not is_tensor(example)
        if self.is_numpy:
            self._flags = np.zeros(0, bool)
            self._float32 = np.zeros(0, np.float32)
            self._float64 = np.zeros(0, np.float64)
        else:
            self._flags = example.new_zeros(0).bool()
            self._float32 = self._flags.float()
            self._float64 = self._flags.double()

    def flags(self, values: Any) -> Array:
        """Return booleans [envs]."""
        return convert_like(values, self._flags).reshape(-1)

    def numbers(self, values: Any) -> Array:
        """Return float64 [envs]."""
        return convert_like(values, self._float64).reshape(-1)

    def upload(self, values: np.ndarray) -> Array:
        """Return floats of the same shape. Only float64 stay so."""
        return convert_like(values, self._float64 if values.dtype == np.float64 else self._float32)


def to_uint8(pixels: np.ndarray) -> np.ndarray | None:
    """Convert images, or return None if their range is unclear. Floats run from 0 to 1, unless whole ones go beyond."""
    if pixels.dtype == np.uint8:
        return pixels
    kind = pixels.dtype.kind
    if kind == "f" and ((pixels >= -_ROUNDING) & (pixels <= 1 + _ROUNDING)).all():
        return (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    if kind in "fiu" and ((pixels >= 0) & (pixels <= 255) & (pixels == pixels.round())).all():
        return pixels.astype(np.uint8)
    return None
