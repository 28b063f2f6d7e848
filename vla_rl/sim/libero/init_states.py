"""LIBERO's files of initial states, from which evaluation episodes start."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import UserError


class _ArrayUnpickler(pickle.Unpickler):
    """Loads NumPy arrays and refuses everything else, so a file cannot run code."""

    _ALLOWED = frozenset(
        {("numpy", "ndarray"), ("numpy", "dtype"), ("numpy._core.multiarray", "_reconstruct"), ("_codecs", "encode")}
    )

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")  # NumPy 1 wrote the first, and NumPy 2 has the second
        if (module, name) not in self._ALLOWED:
            raise UserError(f"An initial state file asks for {module}.{name}. Only NumPy arrays are read from it.")
        return super().find_class(module, name)


def read_states(path: Path) -> np.ndarray:
    """Read an array that `torch.save` wrote, without torch and without running anything from the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            member = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            with archive.open(member) as file:
                return np.asarray(_ArrayUnpickler(file).load())
    except (zipfile.BadZipFile, StopIteration, pickle.UnpicklingError, EOFError):
        raise UserError(f"{path} should hold a NumPy array that torch.save wrote.") from None


def find_state_file(bddl_file: Path) -> Path | None:
    """Return the NAME.pruned_init or NAME.init that lies beside NAME.bddl, if there is one."""
    for suffix in (".pruned_init", ".init"):
        state_file = bddl_file.with_suffix(suffix)
        if state_file.exists():
            return state_file
    return None
