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
        path = Path(name).expanduser()
        self._latest = path / "latest" if is_run(path) else None
        if self._latest and not self._latest.is_dir():
            raise UserError(f"The run in {path} has no save yet.")
        self._save = self._refused = self._latest.resolve() if self._latest else None
        self._checkpoint = Checkpoint.find(self._save / "adapter" if self._save else name)
        self.policy = self._checkpoint.load(options, suite, choose_device(device))

    @property
    def version(self) -> str | None:
        """The name of the save, which is its iteration."""
        return self._save.name if self._save else None

    def refresh(self) -> bool:
        """Whether a newer save was taken over. One that cannot be read leaves the weights as they were."""
        if self._latest is None or (save := self._latest.resolve()) in (self._save, self._refused):
            return False
        try:
            adapter, current = Adapter(save / "adapter"), self._checkpoint.adapter
            adapter.check(self._checkpoint.folder, open_weights(self._checkpoint.folder))
            assert current
            if (adapter.weights.specs, adapter.scale) != (current.weights.specs, current.scale):
                raise UserError("It trains other layers than the first one did. Restart the server.")
            adapter.attach(self.policy)
        except (UserError, OSError) as error:
            warnings.warn(f"Still serving {self.version}: {save} cannot be used. {error}", stacklevel=1)
            self._refused = save
            return False
        self._save = save
        return True
