"""A run's saves. Each is a whole folder under `saves/`, and `latest` is a link that moves to it in one step."""

import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from vla_rl.checkpoint.export import Exporter
from vla_rl.checkpoint.state import restore_state, restore_unsharded, write_state
from vla_rl.errors import UserError
from vla_rl.files import check_format, commit_folder, flush, read_json, write_json
from vla_rl.learner.optimizer import Optimizer
from vla_rl.ranks import Ranks
from vla_rl.rollout.buffer import ReplayBuffer

FORMAT = 2


def _finished(run: Path) -> list[Path]:
    return sorted(path for path in (run / "saves").glob("*") if path.name.isdecimal())


def _latest(run: Path) -> Path | None:
    """The newest save stands in for a link that was lost, as some ways of copying a folder lose it."""
    link = run / "latest"
    return link if link.is_dir() else next(reversed(_finished(run)), None)


def saved_iteration(run: Path) -> int:
    """0 when nothing has been saved."""
    return int(_state(run).get("iteration", 0))


def kept_saves(run: Path) -> list[Path]:
    """Oldest first, up to the one that `latest` points at."""
    newest = saved_iteration(run)
    return [save for save in _finished(run) if int(save.name) <= newest]


def run_identity(run: Path) -> str | None:
    """A random name that a run keeps from its first save on, wherever it is copied."""
    return _state(run).get("run")


def _state(run: Path) -> dict[str, Any]:
    return {} if (latest := _latest(run)) is None else _read_state(latest)


def _read_state(save: Path) -> dict[str, Any]:
    state = read_json(save / "state.json")
    check_format(state.get("format"), FORMAT, save / "state.json")
    return state


def _point(run: Path, name: str, save: Path) -> None:
    link = run / f".{name}.partial"
    link.unlink(missing_ok=True)
    link.symlink_to(save.relative_to(run))
    if (run / name).is_dir() and not (run / name).is_symlink():  # the run was copied by a tool that follows links
        former = run / "saves" / f"{_read_state(run / name)['iteration']:06d}"
        shutil.rmtree(former, ignore_errors=True)
        (run / name).rename(former)
    link.replace(run / name)
    flush(run)


def point_latest(run: Path, save: Path) -> None:
    _point(run, "latest", save)


def point_best(run: Path) -> Path | None:
    scored = [(score, save) for save in kept_saves(run) if (score := _read_state(save).get("score")) is not None]
    if not scored:
        return None
    _point(run, "best", max(scored)[1])
    return max(scored)[1]


def restore_link(run: Path) -> None:
    if (latest := _latest(run)) and latest.name != "latest":
        point_latest(run, latest)


def check_base(run: Path, fingerprint: str) -> None:
    if _state(run).get("base", fingerprint) != fingerprint:
        raise UserError(f"{run} began from other base weights. Restore policy.path, or use a new run.dir.")


class Saves:
    """Every rank must call `save` and `resume`, and see the same folder."""

    def __init__(
        self,
        run: Path,
        keep: int,
        exporter: Exporter,
        optimizer: Optimizer,
        buffer: ReplayBuffer,
        ranks: Ranks,
        keep_best: bool = False,
        others: Mapping[str, Optimizer] | None = None,
    ) -> None:
        """`others` are the optimizers besides the policy's. Each has a folder of its own in a save."""
        self._states = {"state": optimizer, **(others or {})}
        self._run, self._keep, self._keep_best = run, keep, keep_best
        self._exporter, self._optimizer, self._buffer, self._ranks = exporter, optimizer, buffer, ranks

    def resume(self) -> int:
        """Load the latest save, if there is one, and return its iteration."""
        iteration = saved_iteration(self._run)
        if latest := _latest(self._run):
            check_base(self._run, self._exporter.fingerprint)
            try:
                if _read_state(latest)["format"] == 1:
                    restore_unsharded(latest / "state.safetensors", self._optimizer.state())
                else:
                    for name, optimizer in self._states.items():
                        restore_state(latest / name, optimizer.state(), alone=self._ranks.size == 1)
                # With as many ranks as before, each gets its own rows back, and so the same order of sums.
                files = {int(file.stem.removeprefix("buffer-")): file for file in latest.glob("buffer-*.safetensors")}
                mine = [file for rank, file in files.items() if rank % self._ranks.size == self._ranks.rank]
                self._buffer.restore([_read_rows(file) for file in mine])
            except (OSError, SafetensorError, UserError) as error:
                raise UserError(
                    f"Cannot resume: {error}\nTo use an older save, point the link {self._run}/latest at it."
                ) from None
        return iteration

    def save(self, iteration: int, score: float | None = None) -> float:
        """The highest `score` marks the best save. Returns the share of the policy's change that the merged model lost
        to rounding."""
        ranks, save, lost = self._ranks, self._run / "saves" / f"{iteration:06d}", 0.0
        # A new name each time, so that a rank that was given up for lost cannot write into a later attempt.
        scratch = save.with_name(f".{save.name}.{ranks.gather(secrets.token_hex(4))[0]}.partial")
        trained = self._optimizer.export(keep=ranks.first, prefix="weight/policy.")
        try:
            if ranks.first:
                clear_unfinished(self._run)
                scratch.mkdir(parents=True)
            ranks.wait()
            for name, optimizer in self._states.items():
                write_state(scratch / name, optimizer.state(), alone=ranks.size == 1)
            if rows := self._buffer.export():
                save_file(rows, scratch / f"buffer-{ranks.rank}.safetensors")
                flush(scratch / f"buffer-{ranks.rank}.safetensors")
            ranks.wait()
            if ranks.first:
                lost = self._exporter.write(scratch, trained)
                about = {"iteration": iteration, "base": self._exporter.fingerprint, "score": score}
                identity = run_identity(self._run) or secrets.token_hex(8)
                write_json(scratch / "state.json", {"format": FORMAT, "run": identity} | about)
                commit_folder(scratch, save)
                point_latest(self._run, save)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(scratch, ignore_errors=True)
            raise OSError(
                f"Cannot save iteration {iteration}: {error}\nEarlier saves are whole. The same command resumes."
            ) from None
        if ranks.first:
            self._prune()
        return ranks.gather(lost)[0]  # no rank runs ahead of a save that may yet fail

    def _prune(self) -> None:
        saves, best = _finished(self._run), point_best(self._run) if self._keep_best else None
        if not best and (self._run / "best").is_symlink():
            (self._run / "best").unlink()
        for save in saves[: -self._keep]:
            if save != best:
                _discard(save)
        for save in saves[:-1]:
            shutil.rmtree(save / "merged", ignore_errors=True)


def clear_unfinished(run: Path) -> None:
    """Remove what a crash left: half-written saves, and whole ones that `latest` never came to point at."""
    for path in [*(run / "saves").glob(".*.partial"), *_finished(run)[len(kept_saves(run)) :]]:
        _discard(path)


def _discard(folder: Path) -> None:
    """Renamed first, so that an interruption leaves nothing that looks like a save."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")), ignore_errors=True)


def _read_rows(file: Path) -> dict[str, torch.Tensor]:
    """Format 1 had no policy versions, and no actor that could lag."""
    rows = load_file(file)
    for iteration in {key.partition("/")[0] for key in rows}:
        rows.setdefault(f"{iteration}/version", torch.full((len(rows[f"{iteration}/place"]),), int(iteration) - 1))
    return rows
