"""How numba compiles the rasteriser.

Its loops are written so that the compiler can vectorise them. Their arrays are fields of records, whose shapes it
knows, and their numbers are float32, constants included: a Python float would make the whole expression float64.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from vla_rl.files import set_numba_cache_dir

ZERO = np.float32(0)
HALF = np.float32(0.5)
ONE = np.float32(1)

# Kernels allocate nothing, so they need no reference counts (`_nrt`), which would cost more than the work of a pixel.
# Sums keep their order, or two triangles would disagree about the edge between them.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "fastmath": {"contract", "nsz", "arcp"}, "nogil": True}


def _source_digest() -> str:
    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


_SOURCE_DIGEST = _source_digest()
numba.config.CACHE_DIR = set_numba_cache_dir()  # numba has read the variable already


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls, and keep the result on disk."""
    # numba would notice a change in the function's own file only, and not in those of the functions that it calls.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    return numba.njit(function, cache=True, **_OPTIONS)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function into the kernels that call it."""
    return numba.njit(function, forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)


@inline
def whole_vectors(count: int) -> Any:
    """Round up the length of a loop, so that no rest is left to be done one by one, which costs 16 times as much."""
    return np.uint64((count + 15) // 16 * 16)
