"""What a run checks while it goes on: that its folder is still its own, and what has become of its inputs."""

from collections.abc import Mapping
from pathlib import Path

from vla_rl.checkpoint.inputs import MODEL_KEYS, record_inputs
from vla_rl.errors import UserError, name_some
from vla_rl.folders import HeldFolder
from vla_rl.model_files.watched_files import WatchedFiles


class RunGuard:
    """Make it while holding the run's lock. It is sent to the ranks, and the main one uses it."""

    def __init__(self, run: Path, inputs: Mapping[str, WatchedFiles]) -> None:
        self.inputs = dict(inputs)
        self._run = run.resolve()
        self._folder = HeldFolder(run)

    def check_models(self) -> None:
        """Call it once the networks have been read."""
        for key in MODEL_KEYS:
            changed = self.inputs[key].changed() if key in self.inputs else []
            if changed:
                raise UserError(f"{name_some(changed)}, of {key}, has changed since this command began. Restore it.")

    def check(self, iterations_done: int) -> None:
        """Call it before writing to the run. Code is imported late, and again by a new worker, so an edit may count."""
        self._folder.check()
        code = {key: files.current_checksums() for key, files in self.inputs.items() if key not in MODEL_KEYS}
        record_inputs(self._run, code, iterations_done, while_running=True)
