"""Finding the user's copy of a benchmark."""

import os
from pathlib import Path
from typing import NamedTuple

from vla_rl.errors import UserError
from vla_rl.files import expand_home

_SEARCHED = ("bddl_files", "*/bddl_files", "*/*/bddl_files")  # a clone has it in libero/libero


class Source(NamedTuple):
    title: str
    key: str
    variable: str
    origin: str

    def find_root(self, configured: str | None) -> Path:
        """Return the folder that holds `bddl_files` and `init_files`: the one that is named, or one just below it."""
        location = configured or os.environ.get(self.variable)
        if not location:
            raise UserError(f"{self.title} is read from your own copy. {self.advice}")
        folder = expand_home(location).resolve()
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. {self.advice}")

        for pattern in _SEARCHED:
            roots = sorted(path.parent for path in folder.glob(pattern) if path.is_dir())
            if len(roots) > 1:
                raise UserError(f"{folder} holds several copies, such as {roots[0]} and {roots[1]}. Name one.")
            if roots and not (roots[0] / "init_files").is_dir():
                raise self.wrong_folder(roots[0], "init_files")
            if roots:
                return roots[0]
        raise self.wrong_folder(folder, "bddl_files")

    def wrong_folder(self, folder: Path, lacks: str) -> UserError:
        return UserError(f"{folder} is not a copy of {self.title}: it has no {lacks}. {self.advice}")

    @property
    def advice(self) -> str:
        return f"Get {self.origin}, and name its folder in {self.key} or {self.variable}."


PLUS = Source("LIBERO-Plus", "env.plus_dir", "VLA_RL_LIBERO_PLUS", "the repository sylvestf/LIBERO-plus")
PRO = Source("LIBERO-PRO", "env.pro_dir", "VLA_RL_LIBERO_PRO", "the dataset zhouxueyang/LIBERO-Pro")
