"""A run's saves. Each is a whole folder under `saves/`, and `latest` is a link that moves to it in one step."""

import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from vla_rl.checkpoint.export import Exporter
from vla_rl.errors import UserError
from vla_rl.files import check_format, flush, new_folder, read_json, write_json
from vla_rl.learner.optimizer import Optimizer
from vla_rl.policies.tensor_files import SafetensorsFile
from vla_rl.ranks import Ranks
from vla_rl.rollout.buffer import ReplayBuffer

FORMAT = 1
_POLICY_WEIGHT = "weight/policy."


def _finished(run: Path) -> list[Path]:
    return sorted(path for path in (run / "saves").glob("*") if path.name.isdecimal())


def _latest(run: Path) -> Path | None:
    """The newest save stands in for a link that was lost, as some ways of copying a folder lose it."""
    link = run / "latest"
    return link if link.is_dir() else next(reversed(_finished(run)), None)


def saved_iteration(run: Path) -> int:
    """0 when nothing has been saved."""
    return int(_state(run).get("iteration", 0))


def _state(run: Path) -> dict[str, Any]:
    if (latest := _latest(run)) is None:
        return {}
    state = read_json(latest / "state.json")
    check_format(state.get("format"), FORMAT, latest / "state.json")
    return state


def point_latest(run: Path, save: Path) -> None:
    latest, link = run / "latest", run / ".latest.partial"
    link.unlink(missing_ok=True)
    link.symlink_to(save.relative_to(run))
    if latest.is_dir() and not latest.is_symlink():  # the run was copied by a tool that follows links
        former = run / "saves" / f"{saved_iteration(run):06d}"
        shutil.rmtree(former, ignore_errors=True)
        latest.rename(former)
    link.replace(latest)
    flush(run)


def restore_link(run: Path) -> None:
    if (latest := _latest(run)) and latest.name != "latest":
        point_latest(run, latest)


def check_base(run: Path, fingerprint: str) -> None:
    if _state(run).get("base", fingerprint) != fingerprint:
        raise UserError(f"{run} began from other base weights. Restore policy.path, or use a new run.dir.")


class Saves:
    """Every rank must call `save` and `resume`. The first one writes."""

    def __init__(
        self, run: Path, keep: int, exporter: Exporter, optimizer: Optimizer, buffer: ReplayBuffer, ranks: Ranks
    ) -> None:
        self._run, self._keep = run, keep
        self._exporter, self._optimizer, self._buffer, self._ranks = exporter, optimizer, buffer, ranks

    def resume(self) -> int:
        """Load the latest save, if there is one, and return its iteration."""
        iteration = saved_iteration(self._run)
        if latest := _latest(self._run):
            check_base(self._run, self._exporter.fingerprint)
            try:
                self._optimizer.restore(SafetensorsFile(latest / "state.safetensors"))
                # With as many ranks as before, each gets its own rows back, and so the same order of sums.
                files = {int(file.stem.removeprefix("buffer-")): file for file in latest.glob("buffer-*.safetensors")}
                mine = [file for rank, file in files.items() if rank % self._ranks.size == self._ranks.rank]
                self._buffer.restore([load_file(file) for file in mine])
            except (OSError, SafetensorError, UserError) as error:
                raise UserError(
                    f"Cannot resume: {error}\nTo use an older save, point the link {self._run}/latest at it."
                ) from None
        return iteration

    def save(self, iteration: int) -> float:
        """Returns the share of the policy's change that the merged model lost to rounding."""
        lost = 0.0
        state, saves = self._optimizer.export(keep=self._ranks.first), self._run / "saves"
        # Frames go to disk on the rank that has them, and the first rank moves the files into the save.
        kept = [self._run / f".buffer-{rank}.partial" for rank in range(self._ranks.size)]
        if rows := self._buffer.export():
            save_file(rows, kept[self._ranks.rank])
        wrote = self._ranks.gather(bool(rows))
        if self._ranks.first:
            self._clear_unfinished()
            with new_folder(saves / f"{iteration:06d}") as folder:
                trained = {
                    key.removeprefix(_POLICY_WEIGHT): t for key, t in state.items() if key.startswith(_POLICY_WEIGHT)
                }
                lost = self._exporter.write(folder, trained)
                save_file(state, folder / "state.safetensors")
                write_json(
                    folder / "state.json",
                    {"format": FORMAT, "iteration": iteration, "base": self._exporter.fingerprint},
                )
                for rank, file in enumerate(kept):
                    if wrote[rank]:
                        file.rename(folder / f"buffer-{rank}.safetensors")
            point_latest(self._run, saves / f"{iteration:06d}")
            self._prune()
        return self._ranks.gather(lost)[0]  # no rank runs ahead of a save that may yet fail

    def _clear_unfinished(self) -> None:
        """Remove what a crash left: half-written saves, and whole ones that `latest` never came to point at."""
        newest = saved_iteration(self._run)
        for path in [
            *(self._run / "saves").glob(".*.partial"),
            *(p for p in _finished(self._run) if int(p.name) > newest),
        ]:
            shutil.rmtree(path)

    def _prune(self) -> None:
        saves = _finished(self._run)
        for path in [*saves[: -self._keep], *(save / "merged" for save in saves[-self._keep : -1])]:
            shutil.rmtree(path, ignore_errors=True)
