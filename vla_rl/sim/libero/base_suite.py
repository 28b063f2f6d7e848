"""What the suites that `LiberoSimulator` runs have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.sim.libero.options import LiberoOptions
from vla_rl.sim.perturbation.draw import Perturber
from vla_rl.sim.perturbation.suite import PerturbableSuite
from vla_rl.sim.protocol import Simulator
from vla_rl.sim.robot import LIBERO_ROBOT

if TYPE_CHECKING:
    from vla_rl.sim.libero.variation import Variation


@dataclass(frozen=True, kw_only=True)
class PandaSuite(PerturbableSuite):
    """Its methods import MuJoCo and robosuite only once they are called, which is after the renderer is chosen."""

    stepping: str
    tasks_per_worker: int = 2
    robot = LIBERO_ROBOT

    @abstractmethod
    def import_simulator(self) -> Any: ...

    @abstractmethod
    def build(self, task: int) -> Any:
        """Return a task's robosuite environment."""

    def evaluation_states(self, task: int) -> np.ndarray | None:
        """Return [states, 1 + nq + nv], which are the time, positions and velocities, if the task has a state file."""
        return None

    def variation(self, task: int) -> "Variation":
        from vla_rl.sim.libero.variation import Variation

        return Variation()

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        return self.open_beside((), cameras, image_size)

    def open_beside(self, others: Sequence[Simulator], cameras: tuple[str, ...], image_size: int) -> Simulator:
        self.import_simulator()
        from vla_rl.sim.libero.simulator import LiberoSimulator

        return LiberoSimulator(self, cameras, image_size, others)


def shared_fields(options: LiberoOptions) -> dict[str, Any]:
    """Return the arguments that every `PandaSuite` takes from the `env.*` keys."""
    return {
        "stepping": options.stepping,
        "renderer": options.renderer,
        "tasks_per_worker": options.tasks_per_worker,
        "perturber": Perturber.load(options.perturb),
    }
