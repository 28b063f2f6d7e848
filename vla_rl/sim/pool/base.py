"""The interface through which the collector and evaluation run episodes, wherever those are simulated."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from vla_rl.config import schema
from vla_rl.errors import UserError
from vla_rl.sim.progress import EpisodeProgress
from vla_rl.sim.protocol import Capabilities, Ending, Episode, Simulator, Suite, View

ArgumentT = TypeVar("ArgumentT")
ResultT = TypeVar("ResultT")

Command = Episode | np.ndarray  # start an episode in a slot, or run a chunk [actions, action size] in robot units


class StepResult(NamedTuple):
    """What a slot shows after a command. The arrays are the pool's own, and valid until the slot's next command."""

    slot: int
    steps: int  # since the episode began
    ending: Ending | None
    images: np.ndarray  # uint8 [cameras, height, width, 3], after the view's transform
    state: np.ndarray  # float64 [state size]
    instruction: str
    reward: float  # the environment's own, summed over the chunk
    info: dict[str, Any]  # after the chunk's last action; the caller may keep it
    # A real robot's pool also gives these, and a batch gives `frames` if asked. The caller may keep them.
    frames: Mapping[str, np.ndarray] = {}  # as the view's cameras and `PoolSettings.frame_cameras` gave them
    expert_action: np.ndarray | None = None  # for this observation, with `PoolSettings.asks_expert`
    progress: EpisodeProgress = EpisodeProgress()  # at the end, with `PoolSettings.tracks_progress`


class Usage(NamedTuple):
    """What running episodes cost."""

    seconds: dict[str, float]  # by activity, such as `simulate` and `render`
    simulator_bytes: int


@dataclass(frozen=True)
class PoolSettings:
    workers: int = 1
    episodes_per_worker: int = 1
    faults: schema.Faults = field(default_factory=schema.Faults)
    start_worker: Any = None  # a `links.StartWorker`, when simulators run on other nodes
    frame_cameras: tuple[str, ...] = ()  # a real robot or a batch: cameras that are wanted besides the view's
    asks_expert: bool = False  # a real robot: whether its expert's action is wanted with each observation
    tracks_progress: bool = False  # whether to find out how far each episode got, where the simulator can tell

    @classmethod
    def from_config(cls, config: schema.Config) -> Self:
        return cls(config.env.workers, config.env.episodes_per_worker, config.faults)


class EnvPool(ABC):
    """Runs up to `capacity` episodes at once, each in a numbered slot. Every command gets one `StepResult`."""

    def __init__(self, suite: Suite, view: View, capacity: int) -> None:
        view.check(suite.robot)
        self.suite = suite
        self.view = view
        self.capacity = capacity

    @property
    def capabilities(self) -> Capabilities:
        return self.suite.capabilities

    @abstractmethod
    def submit(self, commands: Iterable[tuple[int, Command]]) -> None:
        """Begin work on (slot, command) pairs, without waiting. A chunk stops at the action that ends its episode."""

    @abstractmethod
    def ready(self, block: bool = True) -> list[StepResult]:
        """Return the results that have arrived. With `block`, wait for at least one."""

    @abstractmethod
    def close(self) -> None: ...

    def choose_slots(self, waiting: Sequence[Episode], running: Mapping[int, Episode]) -> list[int]:
        """Return a free slot for each of the first few waiting episodes: as many as should start now."""
        free = [slot for slot in range(self.capacity) if slot not in running]
        return free[: len(waiting)]

    def is_idle(self, slot: int) -> bool:
        """Whether the simulator behind a slot has nothing to do. If not, waiting to fill a batch costs nothing."""
        return True

    def seconds_until(self, results: int) -> float:
        """Estimate the wait for so many more results. The collector weighs it against a batch of inference."""
        return math.inf

    def pop_usage(self) -> Usage:
        """Return the cost since the last call."""
        return Usage({}, 0)

    def map(
        self, function: Callable[[Simulator, ArgumentT], ResultT], arguments: Sequence[ArgumentT]
    ) -> Iterator[ResultT]:
        """Run an importable `function(simulator, argument)` on an otherwise idle pool, and yield the results in order.

        Replays and experts run this way, so a pool with either capability must offer it.
        """
        raise UserError(f"{self.suite.name} can neither replay an episode nor run an expert.")

    def first_images(self, episode: Episode) -> np.ndarray:
        """Return what a policy would see at an episode's start. The pool must be idle, and not a real robot's."""
        self.submit([(0, episode)])
        (result,) = self.ready()
        return result.images.copy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class PooledSuite(Suite):
    """A suite that brings its own pool, such as a batched simulator. Any other suite runs in worker processes."""

    @abstractmethod
    def open_pool(self, view: View, settings: PoolSettings) -> EnvPool: ...

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(replay=False, snapshot=False)

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        raise UserError(f"{self.name} runs only as a pool of environments. Use make_vector_env.")
