"""What every simulator offers.

All share LIBERO's conventions. An action is 7 values in [-1, 1] at 20 Hz: a position change (3), a rotation change (3)
and the gripper (-1 opens, +1 closes). The state is the gripper's position (3), its axis-angle (3) and its two finger
joints. Images are upright uint8 arrays [height, width, 3].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from vla_rl.errors import UserError, suggest

ACTION_SIZE = 7
STATE_SIZE = 8
CONTROL_HZ = 20
CAMERAS = ("scene", "wrist")
IDLE_ACTION = np.array([0.0, 0, 0, 0, 0, 0, -1])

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

    def check(self) -> None:
        """Refuse what no simulator here can render."""
        for camera in self.cameras:
            if camera not in CAMERAS:
                raise UserError(f"There is no camera '{camera}'. {suggest(camera, CAMERAS)}")
        if not 8 <= self.size <= 2048:
            raise UserError(f"The image size is {self.size}. It should be between 8 and 2048.")

    def apply(self, image: np.ndarray) -> np.ndarray:
        return image if self.transform is None else self.transform(image)

    def shape(self) -> tuple[int, ...]:
        """[cameras, height, width, 3], after the transform."""
        return (len(self.cameras), *self.apply(np.zeros((self.size, self.size, 3), np.uint8)).shape)


class World(Protocol):
    """One episode in progress. A simulator hosts any number at once, and they do not affect each other."""

    def step(self, action: np.ndarray) -> bool:
        """Apply one action without rendering, and say whether the goal holds."""

    def state(self) -> np.ndarray: ...

    def image(self, camera: str) -> np.ndarray: ...


class Simulator(Protocol):
    def start(self, episode: Episode) -> World:
        """The episode's first moment, before settling."""

    def close(self) -> None: ...


Expert = Callable[[World], np.ndarray]


class Suite(Protocol):
    """A list of tasks and the way to simulate them. Cheap, picklable, and loads no physics until it is opened."""

    @property
    def name(self) -> str: ...

    @property
    def tasks(self) -> tuple[Task, ...]: ...

    @property
    def init_states(self) -> int | None:
        """How many evaluation states a task has; None when there is no end to them."""

    @property
    def tasks_per_worker(self) -> int | None:
        """The most tasks that a worker should run at once, where each costs much memory."""

    @property
    def settle_steps(self) -> int: ...

    @property
    def protocols(self) -> tuple[str, ...]:
        """The evaluation protocols that apply, the default first."""

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator: ...

    def expert(self) -> Expert:
        """A scripted controller that reads the simulator's own state."""


class Playthrough:
    """Settles a world, then counts its steps and ends it at success or at the limit."""

    def __init__(self, simulator: Simulator, episode: Episode) -> None:
        self.episode = episode
        self.world = simulator.start(episode)
        self.steps = 0
        self.terminated = False
        for _ in range(episode.settle_steps):
            self.world.step(IDLE_ACTION)

    @property
    def truncated(self) -> bool:
        return not self.terminated and self.steps >= self.episode.max_steps

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    def step(self, action: np.ndarray) -> None:
        if action.shape != (ACTION_SIZE,) or not np.isfinite(action).all():
            raise ValueError(f"An action is {ACTION_SIZE} finite values, not {action}.")
        self.terminated = self.world.step(action)
        self.steps += 1
