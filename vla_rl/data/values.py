"""The checks that every reader makes of what it takes from a file."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
from PIL import Image
from pydantic import BaseModel, ValidationError

from vla_rl.errors import UserError, name_some, suggest

MAX_ROW_SIZE = 10_000  # values in a row of a state, an action or a label
_LARGEST_VALUE = float(np.finfo(np.float32).max)  # policies compute in float32
_DEFAULT_SPLIT = "train"

# What h5py, pyarrow, PyAV, Pillow and json raise for a damaged file. Pillow's include SyntaxError.
_READ_ERRORS = (
    OSError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    SyntaxError,
    MemoryError,
    av.FFmpegError,
    pa.ArrowException,
    Image.DecompressionBombError,
)


@contextmanager
def unreadable_as_user_error(subject: object) -> Iterator[None]:
    """Report a library's failure to read `subject` as the user's to mend."""
    try:
        yield
    except UserError:
        raise
    except _READ_ERRORS as error:
        cause = f"{type(error).__name__}: {error!s:.300}"
        raise UserError(f"{subject} cannot be read ({cause}). Copy or write the dataset again.") from None


def as_rows(values: np.ndarray, name: str) -> np.ndarray:
    """Return finite floats [steps, size] for the values [steps, ...] that are called `name` in messages."""
    if values.dtype.kind not in "fiub":
        kind = "text" if values.dtype.kind in "SUO" else values.dtype.name
        raise UserError(f"{name} holds {kind}, and should hold numbers.")
    if values.ndim == 0:
        raise UserError(f"{name} is one number, and should have a row for each step.")
    if values.dtype not in (np.float32, np.float64):
        values = values.astype(np.float64)

    rows = values.reshape(len(values), int(np.prod(values.shape[1:])))
    is_usable = np.abs(rows) <= _LARGEST_VALUE  # false for NaN
    if not is_usable.all():
        step, column = np.argwhere(~is_usable)[0]
        raise UserError(
            f"{name} holds {rows[step, column]:g} in row {step}, column {column}. NaN, infinite and missing values "
            "cannot be learned from. Mend or remove that episode."
        )
    return rows


def as_actions(values: np.ndarray, name: str) -> np.ndarray:
    """Like `as_rows`, but a row that holds a chunk of actions is not taken for one long action."""
    if sum(size > 1 for size in values.shape[1:]) > 1 or 0 in values.shape[1:]:
        raise UserError(f"{name} has rows of the shape {list(values.shape[1:])}, and should have one action in each.")
    return as_rows(values, name)


def without_invalid(
    model: type[BaseModel], content: dict[str, Any], source: object, needed: Collection[str] = ()
) -> dict[str, Any]:
    """Return metadata without the values that `model` would refuse, but for those that are `needed`."""
    try:
        model.model_validate(content)
    except ValidationError as error:
        invalid = {str(problem["loc"][0]) for problem in error.errors()} - set(needed)
        for key in sorted(invalid):
            if content.get(key) is not None:
                warnings.warn(f"{key} in {source} is {content[key]!r:.60}, and is not read.", stacklevel=1)
        return {key: value for key, value in content.items() if key not in invalid}
    return content


def visible_files(folder: Path, pattern: str) -> list[Path]:
    """Return what matches, without hidden files and folders or those that macOS adds to copies and archives."""
    paths = []
    for path in folder.glob(pattern):
        if not any(part.startswith(".") or part == "__MACOSX" for part in path.relative_to(folder).parts):
            paths.append(path)
    return sorted(paths)


def choose_split(path: Path, splits: Collection[str], wanted: str | None) -> str | None:
    """Return the split to read, for a value of `demos.split`. None means every episode."""
    if wanted in splits:
        return wanted
    if wanted not in (None, "all"):
        raise UserError(f"{path} has no split '{wanted}' (demos.split). {suggest(str(wanted), [*splits, 'all'])}")
    if wanted is None and _DEFAULT_SPLIT in splits:
        return _DEFAULT_SPLIT
    if wanted is None and len(splits) > 1:
        warnings.warn(f"{path} is read whole. To read one of {name_some(splits)}, set demos.split.", stacklevel=1)
    return None


def list_names(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"
