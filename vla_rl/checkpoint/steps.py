"""The checkpoints from which a supervised fit resumes. Only the newest is kept."""

import secrets
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from vla_rl.checkpoint.state import restore_state, write_state
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.files import partial_path, read_json, write_json
from vla_rl.folders import HeldFolder, commit_folder
from vla_rl.model_files.checksums import checksum_folder, find_mismatches
from vla_rl.model_files.tensor_files import save_tensors
from vla_rl.runtime.ranks import Ranks

_CHECKSUMS_FILE = "checksums.json"


class StepCheckpointManager:
    """Each is a subfolder of `folder` that is named by its step. Any number of ranks can resume from it."""

    def __init__(self, folder: Path, every: int, held_folder: HeldFolder, ranks: Ranks, display: Display) -> None:
        self._folder = folder
        self._every = every
        self._held_folder = held_folder
        self._ranks = ranks
        self._display = display

    def resume(self, state: dict[str, Tensor]) -> int:
        steps = [int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()]
        if not steps:
            return 0
        checkpoint = self._folder / str(max(steps))
        if self._ranks.is_main and find_mismatches(checkpoint, read_json(checkpoint / _CHECKSUMS_FILE)):
            raise UserError(f"{checkpoint} is damaged. Remove it, and the same command starts that stage again.")
        restore_state(checkpoint, state, alone=self._ranks.world_size == 1)
        self._restore_generators(checkpoint)
        self._display.say(f"Resuming after step {max(steps)}")
        return max(steps)

    def save_if_due(self, state: dict[str, Tensor], steps_done: int) -> None:
        if steps_done % self._every:
            return
        ranks = self._ranks
        self._held_folder.check()
        checkpoint = self._folder / str(steps_done)
        scratch = partial_path(checkpoint, attempt=ranks.all_gather(secrets.token_hex(4))[0])
        write_state(scratch, state, alone=ranks.world_size == 1)
        save_tensors(_generator_states(), self._generators_path(scratch))
        ranks.barrier()
        if ranks.is_main:
            write_json(scratch / _CHECKSUMS_FILE, checksum_folder(scratch))
            commit_folder(scratch, checkpoint)
            for older in self._folder.iterdir():
                if older != checkpoint:
                    shutil.rmtree(older, ignore_errors=True)
        ranks.barrier()

    def _generators_path(self, checkpoint: Path) -> Path:
        return checkpoint / f"generators-{self._ranks.rank}.safetensors"

    def _restore_generators(self, checkpoint: Path) -> None:
        """Flow matching draws noise. A rank that was not there before keeps its seed."""
        path = self._generators_path(checkpoint)
        states = load_file(path) if path.exists() else {}
        if "cpu" in states:
            torch.set_rng_state(states["cpu"])
        if "cuda" in states and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(states["cuda"])


def _generator_states() -> dict[str, Tensor]:
    states = {"cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return states
