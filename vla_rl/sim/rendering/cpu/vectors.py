"""Arithmetic for the kernels. A vector is a tuple of three numbers, which stays in registers."""

from typing import Any

import numpy as np

from vla_rl.sim.rendering.cpu.jit import ONE, inline

Vector = tuple[Any, Any, Any]

_MANTISSA_BITS = 23
_BITS_OF_ONE = np.int32(127 << _MANTISSA_BITS)
_OCTAVES_PER_BIT = np.float32(2.0**-_MANTISSA_BITS)
_BITS_PER_OCTAVE = np.float32(2.0**_MANTISSA_BITS)
_LOWEST_EXPONENT = np.float32(-40)
_TINY = np.float32(1e-30)
# Fits on [0, 1] of log2(1 + x) - x and of 2^x - 1 - x, each divided by x(1 - x). The highest power is last.
_LOG_FIT = tuple(np.float32(value) for value in (0.442253, -0.268888, 0.150274, -0.045303))
_EXP_FIT = tuple(np.float32(value) for value in (-0.304661, -0.079252))


@inline
def dot(a: Vector, b: Vector) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inline
def add(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@inline
def subtract(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@inline
def scale(a: Vector, factor: Any) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@inline
def normalize(a: Vector) -> Vector:
    return scale(a, ONE / np.sqrt(dot(a, a) + _TINY))


@inline
def load(values: np.ndarray) -> Vector:
    return values[0], values[1], values[2]


@inline
def load_lane(values: np.ndarray, lane: int) -> Vector:
    """Read one vector of [3, lanes]."""
    return values[0, lane], values[1, lane], values[2, lane]


@inline
def store(values: np.ndarray, a: Vector) -> None:
    values[0], values[1], values[2] = a


@inline
def store_lane(values: np.ndarray, lane: int, a: Vector) -> None:
    values[0, lane], values[1, lane], values[2, lane] = a


@inline
def to_float32(a: Vector) -> Vector:
    return np.float32(a[0]), np.float32(a[1]), np.float32(a[2])


@inline
def to_float64(a: Vector) -> Vector:
    return np.float64(a[0]), np.float64(a[1]), np.float64(a[2])


@inline
def rotate(matrix: np.ndarray, a: Vector) -> Vector:
    """Multiply by the first three columns of a matrix."""
    return dot(load(matrix[0]), a), dot(load(matrix[1]), a), dot(load(matrix[2]), a)


@inline
def transform(matrix: np.ndarray, point: Vector) -> Vector:
    """Apply an affine matrix [3, 4]."""
    return add(rotate(matrix, point), (matrix[0, 3], matrix[1, 3], matrix[2, 3]))


@inline
def clamp(value: Any, low: Any, high: Any) -> Any:
    """A triangle without area gives NaN, which becomes `low`. Indices rely on that, since nothing checks them."""
    value = value if value > low else low
    return value if value < high else high


@inline
def rough_log2(value: Any) -> Any:
    """Read a float32's bits as its logarithm, which is exact at powers of two and linear between them."""
    return np.float32(np.int32(np.float32(value).view(np.int32) - _BITS_OF_ONE)) * _OCTAVES_PER_BIT


@inline
def power(base: Any, exponent: Any) -> Any:
    """Raise a base in [0, 1] to a power up to 128, to within 0.002. The C library's `pow` cannot be vectorised."""
    rough = rough_log2(max(base, _TINY))
    x = rough - np.floor(rough)
    log2 = rough + x * (ONE - x) * (_LOG_FIT[0] + x * (_LOG_FIT[1] + x * (_LOG_FIT[2] + x * _LOG_FIT[3])))

    octaves = max(exponent * log2, _LOWEST_EXPONENT)
    x = octaves - np.floor(octaves)
    rough = octaves + x * (ONE - x) * (_EXP_FIT[0] + x * _EXP_FIT[1])
    return np.int32(np.int32(rough * _BITS_PER_OCTAVE) + _BITS_OF_ONE).view(np.float32)
