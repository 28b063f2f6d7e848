"""LIBERO's files of initial states, from which evaluation episodes start."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import UserError, name_some
from vla_rl.files import read_limited
from vla_rl.sim.libero.saved_arrays import MAX_BYTES, load_saved, to_array

_MAX_VALUES = MAX_BYTES // 8
_LIBERO_SUFFIXES = (".pruned_init", ".init")
# In order of preference. NumPy adds its own suffix to any other.
_SUFFIXES = (*_LIBERO_SUFFIXES, *(suffix + added for suffix in _LIBERO_SUFFIXES for added in (".npz", ".npy")))
_OTHER_FORMATS = (".pt", ".pth", ".npy", ".npz", ".pkl")
_STATE_FILE_NAME = re.compile(r"(.+?)\.(pruned_init|init)(\.\w+)?", re.IGNORECASE)
# LIBERO-Plus's variants of wording, light and background, which start from their stock task's states.
_PLUS_VARIANT = re.compile(r"_(language|light|table|tb)_\d+$")
_EXPECTED = "It should hold an array [states, values], as torch.save or NumPy writes it."


def read_states(path: Path) -> np.ndarray:
    """Return float64 [states, values]. The file holds an array or a tensor, a list of states, or a single state."""
    data = read_limited(path, MAX_BYTES, "initial states")
    if data.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")

    try:
        return _as_states(load_saved(data))
    except UserError as error:
        raise UserError(f"{path} cannot give initial states. {error}") from None
    except Exception:  # pickle and zipfile raise nearly every kind on damaged bytes
        raise UserError(f"{path} is damaged, or is not a file of initial states. {_EXPECTED}") from None


def _as_states(content: Any) -> np.ndarray:
    if isinstance(content, dict):
        if "states" not in content and len(content) != 1:
            raise UserError("It has several entries, and none is called 'states'.")
        content = content.get("states", next(iter(content.values())))
    content = to_array(content)
    is_list_of_states = isinstance(content, list | tuple) and content and not isinstance(content[0], int | float)
    states = _stack_rows(content) if is_list_of_states else _as_numbers(content)

    if states.size == 0:
        raise UserError("It holds none. Restore it or, for a task of your own, remove it to have starts drawn.")
    if states.ndim not in (1, 2):
        raise UserError(f"It has the shape {list(states.shape)}. {_EXPECTED}")
    if not np.isfinite(states).all():
        raise UserError("It holds values that are not finite.")
    return np.atleast_2d(states)


def _stack_rows(rows: Any) -> np.ndarray:
    first_row = _as_numbers(rows[0])
    _check_size(len(rows) * first_row.size)
    states = np.empty((len(rows), *first_row.shape))
    for index, row in enumerate(rows):
        state = _as_numbers(row)
        if state.shape != first_row.shape:
            raise UserError(f"Its states differ in length: {first_row.size} and {state.size}.")
        states[index] = state
    return states


def _as_numbers(value: Any) -> np.ndarray:
    """Return an array, a tensor or a flat list of numbers as float64."""
    value = to_array(value)
    if isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value):
        value = np.array(value, np.float64)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiu":
        raise UserError(_EXPECTED)
    _check_size(value.size)
    return value.astype(np.float64)


def _check_size(values: int) -> None:
    if values > _MAX_VALUES:
        raise UserError(f"It holds more than {_MAX_VALUES:,} values.")


def find_state_file(bddl_file: Path) -> Path | None:
    """Return the states of NAME.bddl: those beside it, or else those in the tree `init_files` beside `bddl_files`."""
    for name in dict.fromkeys([bddl_file.stem, _PLUS_VARIANT.sub("", bddl_file.stem)]):
        for folder in _state_folders(bddl_file.parent, in_tree_only=name != bddl_file.stem):
            files = [folder / f"{name}{suffix}" for suffix in _SUFFIXES]
            found = [file for file in files if file.is_symlink() or file.exists()]  # a broken link is reported later
            if found:
                unread = [file.name for file in found[1:] if file.suffix not in _LIBERO_SUFFIXES]
                if unread:
                    warnings.warn(f"Initial states come from {found[0]}, and not {name_some(unread)}.", stacklevel=1)
                return found[0]
    return None


def warn_of_drawn_starts(drawn: list[Path], others_have_states: bool) -> None:
    """Warn of tasks without a state file, if their place or the files around them suggest that they should have one."""
    folders = dict.fromkeys(file.parent for file in drawn)
    is_in_tree = any(list(_state_folders(folder, in_tree_only=True)) for folder in folders)
    unread = {file.name for folder in folders for file in _stray_state_files(folder, drawn)}
    if drawn and (others_have_states or is_in_tree or unread):
        hint = f" No task reads {name_some(unread)}." if unread else ""
        warnings.warn(
            f"Evaluation starts are drawn for {name_some(file.name for file in drawn)}, since there is no "
            f"NAME.pruned_init or NAME.init beside NAME.bddl or under init_files.{hint}",
            stacklevel=1,
        )


def _stray_state_files(folder: Path, drawn: list[Path]) -> Iterator[Path]:
    """Yield the files that look like states, and that are named after no task or after one whose starts are drawn."""
    drawn_names = {file.stem for file in drawn}
    for file in folder.glob("[!.]*"):
        match = _STATE_FILE_NAME.fullmatch(file.name)
        if match:
            if match[1] in drawn_names or not (folder / f"{match[1]}.bddl").exists():
                yield file
        elif file.suffix in _OTHER_FORMATS and file.stem in drawn_names:
            yield file


def _state_folders(bddl_folder: Path, in_tree_only: bool) -> Iterator[Path]:
    if not in_tree_only:
        yield bddl_folder
    tree = next((folder for folder in (bddl_folder, *bddl_folder.parents) if folder.name == "bddl_files"), None)
    if tree:
        suite = bddl_folder.relative_to(tree)
        yield tree.with_name("init_files") / suite
        yield tree.with_name("init_files") / "libero_newobj" / suite  # LIBERO-Plus's moved and added objects
