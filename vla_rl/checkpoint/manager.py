"""Saving a run and resuming it. Every rank takes part, and all must see the same folder."""

import secrets
import shutil
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Self

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vla_rl.checkpoint import saves
from vla_rl.checkpoint.export import Exporter
from vla_rl.checkpoint.fork import Fork
from vla_rl.checkpoint.merge import report_rounding_loss
from vla_rl.checkpoint.snapshot import RunSnapshot
from vla_rl.checkpoint.state import open_saved_state, record_adapter_keys, shard_files, write_state
from vla_rl.checkpoint.uploader import Uploader
from vla_rl.config import schema
from vla_rl.display import Display
from vla_rl.errors import BaseChanged, UserError
from vla_rl.files import flush, partial_path
from vla_rl.folders import commit_folder
from vla_rl.learner.algorithm import Algorithm
from vla_rl.learner.optimizer import gather_to_cpu
from vla_rl.model_files.checksums import Checksums, checksum_files, checksum_folder
from vla_rl.model_files.save_info import (
    LEAN_STATE_FORMAT,
    VALIDATED_FORMAT,
    WHOLE_STATE_FORMAT,
    SaveInfo,
    write_save_info,
)
from vla_rl.model_files.tensor_files import save_tensors
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.runtime.ranks import Ranks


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
        self._scores: list[float] = []  # since the last save
        self._validation: float | None = None  # of the present weights
        self._uploader: Uploader | None = None
        if settings.remote and ranks.is_main:
            self._uploader = Uploader(settings.remote, faults.timeout_s)

    def __enter__(self) -> Self:
        kept = saves.kept_saves(self._run) if self._uploader else []
        if self._uploader and kept:  # a restart may have cut the last upload short
            self._uploader.submit(RunSnapshot.take(self._run, kept))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Finish the uploads, which no other rank waits for. After an error they are cut short: see `lock_run`."""
        if self._uploader is None:
            return
        try:
            if error_type is None:
                self._uploader.wait()
                self._prune()  # the save that an upload was reading
        finally:
            self._uploader.cancel()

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

    def start_from(self, fork: Fork) -> None:
        """Load what fits of another run's save, and make that this run's first save."""
        new_networks = fork.restore(self._states(), alone=self._ranks.world_size == 1)
        stale_reason = fork.why_episodes_are_stale(self._run)
        if stale_reason is None:
            self._restore_rows(fork.save)
        elif _buffer_path(fork.save, 0).exists():
            self._display.say(f"The save's stored episodes are left behind, since {stale_reason}.")
        if fork.keeps_scores:  # so that it stays the best save, if the fork gets worse
            self.record_score(fork.info.score or 0.0)
            self.record_validation(fork.info.validation)
        self.save(fork.info.iteration)
        anew = f" These start anew: {', '.join(new_networks)}." if new_networks else ""
        self._display.say(f"Forked from {fork.save}.{anew}")

    def record_score(self, score: float) -> None:
        """Note an iteration's success in training. A save's score is the mean since the save before."""
        self._scores.append(score)

    def record_validation(self, success_rate: float | None) -> None:
        """Note this iteration's success in validation, or None. A validated iteration is always saved."""
        self._validation = success_rate

    def is_due(self, iteration: int) -> bool:
        settings = self._settings
        is_regular = iteration % settings.save_every == 0 or iteration == settings.iterations
        return is_regular or settings.is_milestone(iteration) or self._validation is not None

    def save(self, iteration: int) -> None:
        """Write a save under a scratch name and rename it. Only then are older saves pruned, and an upload begun."""
        ranks = self._ranks
        # A new name each time, so that a rank that was given up for lost cannot write into a later attempt.
        attempt = ranks.all_gather(secrets.token_hex(4))[0]
        scratch = partial_path(saves.save_path(self._run, iteration), attempt)
        states = self._states()
        weights = self._algorithm.policy_weights(states["state"])
        adapter_keys = self._find_adapter_keys(states["state"], weights)
        states["state"] = {key: tensor for key, tensor in states["state"].items() if key not in adapter_keys}
        trained = gather_to_cpu(weights, keep=ranks.is_main)
        commit = partial(self._commit, scratch, iteration, list(states), adapter_keys)
        rounding_loss = 0.0
        try:
            self._write_shards(scratch, states)
            if ranks.is_main:
                try:
                    rounding_loss = self._export(scratch, trained)
                except BaseChanged:
                    commit()
                    raise
            commit()
        except (OSError, SafetensorError) as error:
            raise OSError(
                f"Cannot save iteration {iteration}: {error}\nEarlier saves are whole. The same command resumes."
            ) from None
        finally:
            if ranks.is_main:
                shutil.rmtree(scratch, ignore_errors=True)
        self._scores = []
        if ranks.is_main:
            self._prune_and_upload()
        ranks.barrier()  # no rank runs ahead of a save that may yet fail
        report_rounding_loss(rounding_loss, self._display)

    def _states(self) -> dict[str, dict[str, Tensor]]:
        """Return the algorithm's states by their folders in a save. The policy's is `state`."""
        return {"state" if name == "policy" else name: state for name, state in self._algorithm.state().items()}

    def _find_adapter_keys(self, state: dict[str, Tensor], weights: dict[str, Tensor]) -> dict[str, str]:
        """Return the entries of `state` that the adapter holds in full, each with its key there."""
        state_keys = {id(tensor): key for key, tensor in state.items()}
        adapter_keys = {}
        for name, tensor in weights.items():
            adapter_key = self._exporter.whole_tensor_key(name)
            if adapter_key and id(tensor) in state_keys:
                adapter_keys[state_keys[id(tensor)]] = adapter_key
        return adapter_keys

    def _write_shards(self, folder: Path, states: dict[str, dict[str, Tensor]]) -> None:
        ranks = self._ranks
        if ranks.is_main:
            saves.clear_unfinished(self._run)
            folder.mkdir(parents=True)
        ranks.barrier()
        for name, state in states.items():
            write_state(folder / name, state, alone=ranks.world_size == 1)
        rows = self._algorithm.export_rows(self._buffer)
        if rows:
            path = _buffer_path(folder, ranks.rank)
            save_tensors(rows, path)
            flush(path)
        ranks.barrier()

    def _export(self, folder: Path, trained: dict[str, Tensor]) -> float:
        """Write the adapter, and its merge if `run.merge` asks for one. Return what merging lost to rounding."""
        self._exporter.write_adapter(folder, trained)
        self._exporter.check_base()
        if self._settings.merge == "end":
            return 0.0
        return self._exporter.write_merged(folder)

    def _commit(self, scratch: Path, iteration: int, state_folders: list[str], adapter_keys: dict[str, str]) -> None:
        """Every rank calls this. The others checksum their own files while the main one is still exporting."""
        ranks = self._ranks
        own_checksums = {} if ranks.is_main else _checksum_rank_files(scratch, state_folders, ranks.rank)
        known_checksums: Checksums = {}
        for checksums in ranks.all_gather(own_checksums):
            known_checksums |= checksums
        if not ranks.is_main:
            return

        if adapter_keys:
            record_adapter_keys(scratch / "state", adapter_keys)
        state_format = LEAN_STATE_FORMAT if adapter_keys else WHOLE_STATE_FORMAT
        info = SaveInfo(
            format=state_format if self._validation is None else VALIDATED_FORMAT,
            run=saves.run_identity(self._run) or secrets.token_hex(8),
            iteration=iteration,
            base=self._exporter.fingerprint,
            score=fmean(self._scores) if self._scores else 0.0,  # every episode may have been lost
            validation=self._validation,
            checksums=checksum_folder(scratch, known_checksums),
        )
        write_save_info(scratch, info)
        save = saves.save_path(self._run, iteration)
        commit_folder(scratch, save)
        saves.point_latest(self._run, save)

    def _prune(self, in_use: Path | None = None) -> list[Path]:
        settings = self._settings
        return saves.prune(self._run, settings.keep_saves, settings.keep_best, in_use, settings.keep_every)

    def _prune_and_upload(self) -> None:
        if self._uploader is None:
            self._prune()
            return
        with self._uploader.paused() as in_use:
            kept = self._prune(in_use)
            self._uploader.submit(RunSnapshot.take(self._run, kept))

    def _restore(self, save: Path) -> None:
        for name, state in self._states().items():
            open_saved_state(save, name).load(state, alone=self._ranks.world_size == 1)
        self._restore_rows(save)

    def _restore_rows(self, save: Path) -> None:
        """With as many ranks as before, each gets its own rows back, and so the same order of sums."""
        ranks = self._ranks
        exports = []
        for path in save.glob("buffer-*.safetensors"):
            writer = int(path.stem.removeprefix("buffer-"))
            if writer % ranks.world_size == ranks.rank:
                exports.append(load_file(path))
        self._algorithm.restore_rows(self._buffer, exports)


def _buffer_path(save: Path, rank: int) -> Path:
    return save / f"buffer-{rank}.safetensors"


def _checksum_rank_files(save: Path, state_folders: list[str], rank: int) -> Checksums:
    """Return the checksums of the files that a rank wrote, which its own node still has in memory."""
    paths = [_buffer_path(save, rank)]
    for name in state_folders:
        paths += shard_files(save / name, rank)
    return checksum_files({str(path.relative_to(save)): path for path in paths if path.exists()})
