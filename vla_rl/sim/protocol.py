"""What every simulator offers: a suite of tasks, and worlds to step. Images are upright uint8 [height, width, 3]."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec

ImageTransform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Task:
    name: str
    instruction: str
    max_steps: int


@dataclass(frozen=True)
class Episode:
    """Everything that decides an episode within a suite, the policy's sampling noise included."""

    task: int
    seed: int  # the simulator's seed, below 2**32
    max_steps: int
    init_state: int | None = None  # one of the suite's evaluation states; None draws a new one from the seed
    reset_index: int = 0  # resets between seeding and this one, for simulators whose resets share a random stream
    sample: int = 0  # tells apart the attempts of a group, which share their start
    settle_steps: int = 0  # idle steps before the first observation, not counted in max_steps

    def rng(self) -> np.random.Generator:
        start = 0 if self.init_state is None else self.init_state + 1
        return np.random.default_rng([self.task, self.seed, start, self.reset_index, self.sample, 1])


@dataclass(frozen=True)
class View:
    """Which images are wanted, and what is done to each before a policy reads it."""

    cameras: tuple[str, ...]
    size: int  # as rendered
    transform: ImageTransform | None = None  # NumPy only and picklable: it runs in the workers

    def check(self, robot: RobotSpec = LIBERO_ROBOT) -> None:
        """Refuse a camera that the robot lacks, or a size that cannot be rendered."""
        robot.check_cameras(self.cameras)
        if not 8 <= self.size <= 2048:
            raise UserError(f"The image size is {self.size}. It should be between 8 and 2048.")

    def apply(self, image: np.ndarray) -> np.ndarray:
        return image if self.transform is None else self.transform(image)

    def shape(self) -> tuple[int, ...]:
        """Return [cameras, height, width, 3], after the transform."""
        blank_image = np.zeros((self.size, self.size, 3), np.uint8)
        return (len(self.cameras), *self.apply(blank_image).shape)


class Ending(Enum):
    SUCCESS = "success"
    LOST = "lost"  # the goal can no longer be reached
    TIME_LIMIT = "time limit"
    FAULT = "fault"  # the physics broke down, which says nothing about the policy

    @property
    def terminal(self) -> bool:
        """Whether the episode is terminated, in gymnasium's terms, rather than truncated."""
        return self in (Ending.SUCCESS, Ending.LOST)


class World(Protocol):
    """One episode in progress. A simulator hosts any number at once, and they do not affect each other."""

    def step(self, action: np.ndarray) -> Ending | None:
        """Apply one action, without rendering."""

    def state(self) -> np.ndarray: ...

    def image(self, camera: str) -> np.ndarray: ...

    def snapshot(self) -> Any:
        """Return this moment, which any episode of the same task and simulator can `restore`, any number of times."""

    def restore(self, snapshot: Any) -> None: ...


class Simulator(Protocol):
    def start(self, episode: Episode) -> World:
        """Return a world at the episode's first moment, before settling."""

    def close(self) -> None: ...


Expert = Callable[[Any], np.ndarray]  # from one of its suite's worlds to an action


@dataclass(frozen=True)
class EvalProtocol:
    """How a benchmark is evaluated: which episodes, for how long, and with what decoding."""

    name: str
    seed: int = 0
    seed_once_per_task: bool = False  # so that episode i is the i-th reset after seeding; else each is the first
    max_steps: int | None = None  # None: the task's own
    settle_steps: int | None = None  # None: the suite's own
    temperature: float = 0.0
    policy_options: dict[str, Any] = field(default_factory=dict)  # `policy.*` keys, in force when it is named


@dataclass(frozen=True)
class Capabilities:
    """What a suite, and so a pool that runs it, can do besides playing episodes."""

    replay: bool = True  # the same actions give the same episode, as videos and restarted workers need
    snapshot: bool = True  # its worlds can return to an earlier moment
    expert: bool = False  # `Suite.expert` gives a scripted controller


class Suite(ABC):
    """A robot, a list of tasks and the way to simulate them. It is picklable, and loads no physics until opened."""

    name: str
    robot: RobotSpec
    tasks: tuple[Task, ...]
    init_states: int | None = None  # how many evaluation states a task has; None when there is no end to them
    settle_steps: int = 0
    uses_opengl: bool = True  # whether a machine without a working OpenGL backend is refused
    tasks_per_worker: int | None = None  # the most that a worker should run at once, where each costs much memory
    protocols: tuple[EvalProtocol, ...] = (EvalProtocol("standard"),)  # the first is the default

    @abstractmethod
    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator: ...

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    def expert(self) -> Expert:
        """Return a scripted controller that reads the simulator's own state. Only a suite that has one overrides it."""
        raise self._no_expert()

    def require_expert(self) -> None:
        if not self.capabilities.expert:
            raise self._no_expert()

    def asset_folder(self) -> Path | None:
        """Return where its meshes and textures are, if it needs any from outside its package."""
        return None

    def _no_expert(self) -> UserError:
        return UserError(f"{self.name} has no scripted expert. Start from a checkpoint by setting policy.path.")
