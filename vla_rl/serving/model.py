"""The policy that is served: a fixed checkpoint, or a run's newest adapter."""

import warnings
from pathlib import Path

from vla_rl.config import schema
from vla_rl.config.recipes import is_run
from vla_rl.errors import UserError
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora.adapter import Adapter
from vla_rl.policies.registry import open_weights
from vla_rl.runtime.devices import choose_device


class ServedPolicy:
    """Use it from one thread: `refresh` changes the weights in place, so that the base is never loaded twice."""

    def __init__(self, name: str, options: schema.Policy, suite: str | None, device: str) -> None:
        """`name` is a checkpoint's folder or hub name, or the folder of a run to follow."""
        self._latest_link: Path | None = None
        self._current_save: Path | None = None
        self._rejected_save: Path | None = None  # remembered so that it is warned of only once

        path = Path(name).expanduser()
        if is_run(path):
            self._latest_link = path / "latest"
            if not self._latest_link.is_dir():
                raise UserError(f"The run in {path} has no save yet.")
            self._current_save = self._latest_link.resolve()
            self._rejected_save = self._current_save
            self._checkpoint = Checkpoint.find(self._current_save / "adapter")
        else:
            self._checkpoint = Checkpoint.find(name)
        self.policy = self._checkpoint.load(options, suite, choose_device(device))

    @property
    def version(self) -> str | None:
        """The name of the save that is served, which is its iteration. A fixed checkpoint has none."""
        return self._current_save.name if self._current_save else None

    def refresh(self) -> bool:
        """Load the run's newest save, and return whether the weights changed. An unreadable save changes nothing."""
        if self._latest_link is None:
            return False
        save = self._latest_link.resolve()
        if save in (self._current_save, self._rejected_save):
            return False
        try:
            self._load_adapter(save / "adapter")
        except (UserError, OSError) as error:
            warnings.warn(f"Still serving {self.version}: {save} cannot be used. {error}", stacklevel=1)
            self._rejected_save = save
            return False
        self._current_save = save
        return True

    def _load_adapter(self, folder: Path) -> None:
        adapter = Adapter(folder)
        base_folder = self._checkpoint.folder
        adapter.check(base_folder, open_weights(base_folder))

        first_adapter = self._checkpoint.adapter
        assert first_adapter
        if adapter.weights.specs != first_adapter.weights.specs or adapter.scale != first_adapter.scale:
            raise UserError("It trains other layers than the first one did. Restart the server.")
        adapter.attach(self.policy)
