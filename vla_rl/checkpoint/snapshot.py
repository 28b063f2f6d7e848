"""What an upload copies of a run, fixed at one moment, since training goes on while it does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vla_rl.checkpoint.inputs import INPUTS_FILE
from vla_rl.checkpoint.metrics_file import METRICS_FILE
from vla_rl.checkpoint.provenance import PROVENANCE_FILE
from vla_rl.checkpoint.saves import run_identity
from vla_rl.model_files import save_info

# These and config.yaml are copied, where the run has them.
RUN_FILES = (METRICS_FILE, INPUTS_FILE, PROVENANCE_FILE, "wandb_id.txt")


@dataclass(frozen=True)
class RunSnapshot:
    """The files that training rewrites are held by their content, and the rest by name. Names are relative to `run`."""

    run: Path
    identity: str
    newest_save: Path
    folders: dict[str, list[str]]  # each one's files. The newest save comes first.
    run_files: dict[str, bytes]
    save_infos: dict[str, bytes]  # each save's `state.json`, which pruning rewrites

    @classmethod
    def take(cls, run: Path, saves: list[Path]) -> Self:
        """Take the run with these `saves`, oldest first. Merged models are left out: they follow from the adapters."""
        folders = {}
        for path in (*reversed(saves), run / "base"):
            if path.is_dir():
                folders[str(path.relative_to(run))] = _list_files(path)
        run_files = {}
        for name in ("config.yaml", *RUN_FILES):
            if (run / name).exists():
                run_files[name] = (run / name).read_bytes()
        save_infos = {}
        for save in saves:
            if (save / save_info.FILE).exists():
                save_infos[str(save.relative_to(run))] = (save / save_info.FILE).read_bytes()
        return cls(run, run_identity(run) or "", saves[-1], folders, run_files, save_infos)


def _list_files(folder: Path) -> list[str]:
    """Return the relative paths of a folder's files, without those of a merged model."""
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return sorted(str(path) for path in paths if not path.is_relative_to("merged"))
