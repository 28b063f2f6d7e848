"""Saving a run and resuming it. Every rank takes part, and all must see the same folder."""

import secrets
import shutil
import warnings
from pathlib import Path
from statistics import fmean
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vla_rl.checkpoint import saves
from vla_rl.checkpoint.export import Exporter
from vla_rl.checkpoint.remote import Remote
from vla_rl.checkpoint.run_folder import upload
from vla_rl.checkpoint.state import restore_state, restore_unsharded, write_state
from vla_rl.config import schema
from vla_rl.display import Display
from vla_rl.errors import BaseChanged, UserError
from vla_rl.files import flush, partial_path
from vla_rl.folders import commit_folder
from vla_rl.learner.algorithm import Algorithm
from vla_rl.model_files.checksums import checksum_folder
from vla_rl.model_files.save_info import SaveInfo, read_save_info, write_save_info
from vla_rl.model_files.tensor_files import save_tensors
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.runtime.ranks import Ranks

_NOTABLE_ROUNDING_LOSS = 0.01


class CheckpointManager:
    def __init__(
        self,
        run: Path,
        settings: schema.Run,
        faults: schema.Faults,
        algorithm: Algorithm,
        buffer: ReplayBuffer,
        exporter: Exporter,
        ranks: Ranks,
        display: Display,
    ) -> None:
        self._run = run
        self._settings = settings
        self._algorithm = algorithm
        self._buffer = buffer
        self._exporter = exporter
        self._ranks = ranks
        self._display = display
        self._remote: Remote | None = None
        self._remote_timeout_s = faults.timeout_s / 2  # so that it gives up before the ranks that wait for it do
        self._scores: list[float] = []  # since the last save

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def resume(self) -> int:
        """Load the latest save, if there is one. Return the number of iterations that are done."""
        save = saves.latest_save(self._run)
        if save is None:
            return 0
        iteration = saves.saved_iteration(self._run)
        saves.check_base(self._run, self._exporter.fingerprint)
        try:
            self._restore(save)
        except (OSError, SafetensorError, UserError) as error:
            raise UserError(
                f"Cannot resume: {error}\nTo use an older save, point the link {self._run}/latest at it."
            ) from None
        self._display.say(f"Resuming after iteration {iteration}")
        return iteration

    def record_score(self, score: float) -> None:
        """Note an iteration's score. The best save is the one whose iterations had the highest mean."""
        self._scores.append(score)

    def is_due(self, iteration: int) -> bool:
        return iteration % self._settings.save_every == 0 or iteration == self._settings.iterations

    def save(self, iteration: int) -> None:
        """Write a save under a scratch name and rename it. Only then are older saves pruned, and the run copied."""
        ranks = self._ranks
        save = saves.save_path(self._run, iteration)
        # A new name each time, so that a rank that was given up for lost cannot write into a later attempt.
        attempt = ranks.all_gather(secrets.token_hex(4))[0]
        scratch = partial_path(save, attempt)
        trained = self._algorithm.export_policy()
        rounding_loss = 0.0
        try:
            self._write_shards(scratch)
            if ranks.is_main:
                try:
                    rounding_loss = self._exporter.write(scratch, trained)
                except BaseChanged:
                    self._commit(scratch, save, iteration)
                    raise
                self._commit(scratch, save, iteration)
        except (OSError, SafetensorError) as error:
            raise OSError(
                f"Cannot save iteration {iteration}: {error}\nEarlier saves are whole. The same command resumes."
            ) from None
        finally:
            if ranks.is_main:
                shutil.rmtree(scratch, ignore_errors=True)
        self._scores = []
        if ranks.is_main:
            saves.prune(self._run, self._settings.keep_saves, self._settings.keep_best)
        ranks.barrier()  # no rank runs ahead of a save that may yet fail

        if rounding_loss > _NOTABLE_ROUNDING_LOSS:
            self._display.say(
                f"Saved. Rounding cost the merged model {rounding_loss:.0%} of the change; the adapter has it all."
            )
        if ranks.is_main and self._settings.remote:
            self._upload(self._settings.remote)

    def _states(self) -> dict[str, dict[str, Tensor]]:
        """Return the algorithm's states by their folders in a save. The policy's is `state`."""
        return {"state" if name == "policy" else name: state for name, state in self._algorithm.state().items()}

    def _write_shards(self, folder: Path) -> None:
        ranks = self._ranks
        if ranks.is_main:
            saves.clear_unfinished(self._run)
            folder.mkdir(parents=True)
        ranks.barrier()
        for name, state in self._states().items():
            write_state(folder / name, state, alone=ranks.world_size == 1)
        rows = self._buffer.export(self._algorithm.buffer_columns)
        if rows:
            path = folder / f"buffer-{ranks.rank}.safetensors"
            save_tensors(rows, path)
            flush(path)
        ranks.barrier()

    def _commit(self, scratch: Path, save: Path, iteration: int) -> None:
        info = SaveInfo(
            run=saves.run_identity(self._run) or secrets.token_hex(8),
            iteration=iteration,
            base=self._exporter.fingerprint,
            score=fmean(self._scores) if self._scores else 0.0,  # every episode may have been lost
            checksums=checksum_folder(scratch),
        )
        write_save_info(scratch, info)
        commit_folder(scratch, save)
        saves.point_latest(self._run, save)

    def _restore(self, save: Path) -> None:
        ranks = self._ranks
        states = self._states()
        if read_save_info(save).format == 1:
            restore_unsharded(save / "state.safetensors", states["state"])
        else:
            for name, state in states.items():
                restore_state(save / name, state, alone=ranks.world_size == 1)

        # With as many ranks as before, each gets its own rows back, and so the same order of sums.
        exports = []
        for path in save.glob("buffer-*.safetensors"):
            writer = int(path.stem.removeprefix("buffer-"))
            if writer % ranks.world_size == ranks.rank:
                exports.append(_read_buffer_rows(path))
        self._buffer.restore(exports)

    def _upload(self, url: str) -> None:
        try:
            self._remote = self._remote or Remote(url, self._remote_timeout_s)
            upload(self._run, self._remote)
        except OSError as error:
            self._remote = None  # the copy may or may not have arrived
            warnings.warn(f"{error}\nThe save is on the local disk. Trying again at the next.", stacklevel=1)


def _read_buffer_rows(path: Path) -> dict[str, Tensor]:
    """Read a rank's rows. Format 1 has no `version` column, and had no actor that could lag."""
    rows = load_file(path)
    for iteration in {key.partition("/")[0] for key in rows}:
        count = len(rows[f"{iteration}/place"])
        rows.setdefault(f"{iteration}/version", torch.full((count,), int(iteration) - 1))
    return rows
