"""What every simulator offers.

Ours share LIBERO's conventions. An action is 7 values in [-1, 1] at 20 Hz: a position change (3), a rotation change (3)
and the gripper (-1 opens, +1 closes). The state is the gripper's position (3), its axis-angle (3) and its two finger
joints. Images are upright uint8 arrays [height, width, 3].
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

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
                raise UserError(
                    f"There is no camera '{camera}'. {suggest(camera, CAMERAS)} For a policy, set policy.cameras."
                )
        if not 8 <= self.size <= 2048:
            raise UserError(f"The image size is {self.size}. It should be between 8 and 2048.")

    def apply(self, image: np.ndarray) -> np.ndarray:
        return image if self.transform is None else self.transform(image)

    def shape(self) -> tuple[int, ...]:
        """[cameras, height, width, 3], after the transform."""
        return (len(self.cameras), *self.apply(np.zeros((self.size, self.size, 3), np.uint8)).shape)


class Ending(Enum):
    SUCCESS = "success"
    LOST = "lost"  # the goal can no longer be reached
    TIME_LIMIT = "time limit"
    FAULT = "fault"  # the physics broke down, which says nothing about the policy

    @property
    def terminal(self) -> bool:
        """In gymnasium's terms: terminated, not truncated."""
        return self in (Ending.SUCCESS, Ending.LOST)


class World(Protocol):
    """One episode in progress. A simulator hosts any number at once, and they do not affect each other."""

    def step(self, action: np.ndarray) -> Ending | None:
        """Apply one action, without rendering."""

    def state(self) -> np.ndarray: ...

    def image(self, camera: str) -> np.ndarray: ...

    def snapshot(self) -> Any:
        """This moment, which any episode of the same task and simulator can `restore`, any number of times."""

    def restore(self, snapshot: Any) -> None: ...


class Simulator(Protocol):
    def start(self, episode: Episode) -> World:
        """The episode's first moment, before settling."""

    def close(self) -> None: ...


Expert = Callable[[Any], np.ndarray]  # from one of its suite's worlds to an action


class Suite(ABC):
    """A list of tasks and the way to simulate them. Picklable, and loads no physics until it is opened."""

    name: str
    tasks: tuple[Task, ...]
    action_size: int = ACTION_SIZE
    state_size: int = STATE_SIZE
    init_states: int | None = None  # how many evaluation states a task has; None when there is no end to them
    settle_steps: int = 0
    tasks_per_worker: int | None = None  # the most that a worker should run at once, where each costs much memory
    protocols: tuple[str, ...] = ("standard",)  # the evaluation protocols that apply

    @abstractmethod
    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator: ...

    def expert(self) -> Expert:
        """A scripted controller that reads the simulator's own state."""
        raise UserError(f"{self.name} has no scripted expert. Start from a checkpoint by setting policy.path.")


class Playthrough:
    """Settles a world, then counts its steps and ends it at the limit."""

    def __init__(self, simulator: Simulator, episode: Episode) -> None:
        self.episode = episode
        self.world = simulator.start(episode)
        self.steps = 0
        self.ending: Ending | None = None
        self._faulted = any(self.world.step(IDLE_ACTION) is Ending.FAULT for _ in range(episode.settle_steps))

    @property
    def success(self) -> bool:
        return self.ending is Ending.SUCCESS

    def step(self, action: np.ndarray) -> None:
        if not np.isfinite(action).all():
            raise ValueError(f"The action {action} is not finite.")
        self.steps += 1
        ending = Ending.FAULT if self._faulted else self.world.step(action)
        self.ending = ending or (Ending.TIME_LIMIT if self.steps >= self.episode.max_steps else None)
