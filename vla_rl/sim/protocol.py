"""What every simulator offers: a suite of tasks, and worlds to step. Images are upright uint8 [height, width, 3]."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from vla_rl.errors import UserError
from vla_rl.sim.rendering.info import RendererInfo, RendererProbe, probe_opengl
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec
from vla_rl.sim.units import ActionUnits

ImageTransform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Variant:
    """What a robustness benchmark made of another suite's task."""

    suite: str
    task: int  # its number there
    kind: str
    level: int | None = None  # of difficulty


@dataclass(frozen=True)
class Task:
    name: str
    instruction: str
    max_steps: int
    variant: Variant | None = None


@dataclass(frozen=True)
class Benchmark:
    """What results record of a suite whose tasks are variants."""

    kinds: tuple[str, ...]  # in the order of its paper's table
    prompts: str
    unavailable: dict[str, int]  # by kind: the chosen variants that lack their assets
    sample_size: int | None = None  # if only a sample of the variants runs
    sampled_from: int | None = None
    sample_seed: int | None = None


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
    settle_opens_gripper: bool = True  # else those steps command 0, which leaves LIBERO's fingers as they are

    def rng(self) -> np.random.Generator:
        start = 0 if self.init_state is None else self.init_state + 1
        return np.random.default_rng([self.task, self.seed, start, self.reset_index, self.sample, 1])


@dataclass(frozen=True)
class View:
    """Which images are wanted, and what is done to each before a policy reads it."""

    cameras: tuple[str, ...]
    size: int  # as rendered
    transform: ImageTransform | None = None  # NumPy only and picklable: it runs in the workers
    keep_aspect: bool = False  # whether frames that are not square stay so; a transform must then make them one shape

    def check(self, robot: RobotSpec = LIBERO_ROBOT) -> None:
        """Refuse a camera that the robot lacks, or a size that cannot be rendered."""
        robot.check_cameras(self.cameras)
        if not 8 <= self.size <= 2048:
            raise UserError(f"The image size is {self.size}. It should be between 8 and 2048.")

    def same_images(self, other: "View") -> bool:
        """Whether a network that was made for this view can read the images of another."""
        return (self.cameras, self.size, self.transform) == (other.cameras, other.size, other.transform)

    def rendered_at(self, size: int | None) -> "View":
        """Return this view with frames of another size, if its transform makes images of the same shape from them."""
        other = replace(self, size=size or self.size)
        return other if other.shape() == self.shape() else self

    def fit(self, frame: np.ndarray) -> np.ndarray:
        """Bring a camera's frame to the size that is wanted before the transform."""
        height, width = self._fitted_size(*frame.shape[:2])
        if frame.shape[:2] == (height, width):
            return frame
        return np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR))

    def apply(self, image: np.ndarray) -> np.ndarray:
        return image if self.transform is None else self.transform(image)

    def observe(self, frame: np.ndarray) -> np.ndarray:
        """Return what a policy reads of a camera's frame."""
        return self.apply(self.fit(frame))

    def shape(self, robot: RobotSpec = LIBERO_ROBOT) -> tuple[int, ...]:
        """Return [cameras, height, width, 3], after the transform."""
        square = (self.size, self.size)
        height, width = robot.camera_sizes.get(self.cameras[0], square) if self.cameras else square
        blank_frame = np.zeros((height, width, 3), np.uint8)
        return (len(self.cameras), *self.observe(blank_frame).shape)

    def _fitted_size(self, height: int, width: int) -> tuple[int, int]:
        """A frame that keeps its aspect ratio is left to the transform. Without one, `size` caps its shorter side."""
        if height == width or not self.keep_aspect:
            return self.size, self.size
        if self.transform is not None or min(height, width) <= self.size:
            return height, width
        scale = self.size / min(height, width)
        return round(height * scale), round(width * scale)


class Ending(Enum):
    SUCCESS = "success"
    LOST = "lost"  # the goal can no longer be reached
    TIME_LIMIT = "time limit"
    FAULT = "fault"  # the physics broke down or the robot was lost, which says nothing about the policy

    @property
    def terminal(self) -> bool:
        """Whether the episode is terminated, in gymnasium's terms, rather than truncated."""
        return self in (Ending.SUCCESS, Ending.LOST)


class Feedback(NamedTuple):
    """What an environment says after a reset or a step, besides what it shows."""

    reward: float | None = None  # None: 1 on the step that reaches the goal
    info: dict[str, Any] = {}  # noqa: RUF012  (numbers, texts and arrays, which nobody changes afterwards)
    instruction: str | None = None  # None: the earlier one stands, which at first is the task's


class Manipulation(NamedTuple):
    """What the gripper is doing. A target is an object that the goal asks to have moved."""

    touches_target: bool
    holds_target: bool
    holds_other: bool
    conditions: tuple[bool, ...] = ()  # whether each part of the goal holds


class World(ABC):
    """One episode in progress. A simulator hosts any number at once, and they do not affect each other."""

    @abstractmethod
    def step(self, action: np.ndarray) -> Ending | None:
        """Apply one action in the robot's units, without rendering."""

    @abstractmethod
    def state(self) -> np.ndarray: ...

    @abstractmethod
    def image(self, camera: str) -> np.ndarray:
        """Return a square of the size that the simulator was opened with, or a frame of the camera's own size."""

    def feedback(self) -> Feedback:
        return Feedback()

    def manipulation(self) -> Manipulation | None:
        """Return the gripper's contacts and the goal's state, or None if they are unknown.

        Evaluations call it after every step, to sort failures by how far they got. It must not change the episode.
        """
        return None

    def object_position(self) -> tuple[float, float] | None:
        """Return the target object's x and y in metres, or None. Evaluations map success by where it started."""
        return None

    def snapshot(self) -> Any:
        """Return this moment, which any episode of the same task and simulator can `restore`, any number of times."""
        raise UserError("This environment cannot be snapshotted.")

    def restore(self, snapshot: Any) -> None:
        raise UserError("This environment cannot be snapshotted.")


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
    render_size: int | None = None  # of the frames that a policy then resizes. None: the policy's own
    settle_opens_gripper: bool = True
    seed_per_episode: bool = False  # so that episode i has the seed `seed + i`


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
    fixed_episodes: int | None = None  # takes the place of `eval.episodes`, where the benchmark leaves no choice
    benchmark: Benchmark | None = None
    settle_steps: int = 0
    uses_opengl: bool = True  # whether a machine without a working OpenGL backend is refused
    tasks_per_worker: int | None = None  # the most that a worker should run at once, where each costs much memory
    # Allowances for one task that a worker has open, for the memory estimate.
    scene_gpu_gib: float = 0.15
    scene_host_gib: float = 0.1
    protocols: tuple[EvalProtocol, ...] = (EvalProtocol("standard"),)  # the first is the default
    public_units: ActionUnits = "robot"  # of the actions that `make_env` takes, and that reward functions are shown
    square_env_images: bool = False  # whether `make_env` squeezes every camera's frames into squares
    needs_probing: bool = False  # whether an evaluation tests that its episodes follow their seeds, each by itself

    @abstractmethod
    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator: ...

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    @property
    def user_files(self) -> tuple[Path, ...]:
        """The user's own files whose contents decide episodes, such as scenes, initial states and Python modules."""
        return ()

    def files_of(self, task: int) -> tuple[Path, ...]:
        """Return those of `user_files` that one task depends on. Override it where they are thousands."""
        return self.user_files

    def open_beside(self, others: Sequence[Simulator], cameras: tuple[str, ...], image_size: int) -> Simulator:
        """Open it in a process that has other suites' simulators, with which it may share what is costly."""
        return self.open(cameras, image_size)

    def locate(self, task: int) -> tuple["Suite", int]:
        """Return the suite that a task belongs to, and its number there. Only a mixture of suites overrides it."""
        return self, task

    def statistics_name(self, task: int) -> str:
        """Return the name of the suite whose normalisation statistics a checkpoint should use for a task."""
        suite, own_number = self.locate(task)
        variant = suite.tasks[own_number].variant
        return variant.suite if variant else suite.name

    def default_tasks(self) -> list[int]:
        """Return the tasks that `env.tasks=all` stands for."""
        return list(range(len(self.tasks)))

    def scene_key(self, task: int) -> Hashable:
        """Tasks with equal keys run on one scene, and count as one against `tasks_per_worker`."""
        return self.name, task

    def instructions(self, tasks: Sequence[int]) -> list[str]:
        """Return the instructions that episodes of these tasks are known to give."""
        return [self.tasks[task].instruction for task in tasks]

    def first_instruction(self, episode: Episode) -> str:
        """Return the instruction that stands until the episode's world gives another."""
        return self.tasks[episode.task].instruction

    def check_tasks(self, tasks: Sequence[int]) -> None:  # noqa: B027  (optional)
        """Refuse those of the chosen tasks that cannot be played, if that is quick to tell."""

    def expert(self) -> Expert:
        """Return a scripted controller that reads the simulator's own state. Only a suite that has one overrides it."""
        raise self._no_expert()

    def require_expert(self, tasks: Sequence[int] = ()) -> None:
        """Refuse a suite without an expert. One whose expert knows only some tasks also checks `tasks`."""
        if not self.capabilities.expert:
            raise self._no_expert()

    def asset_folder(self) -> Path | None:
        """Return where its meshes and textures are, if it needs any from outside its package."""
        return None

    def renderer_probe(self) -> RendererProbe:
        """Return a function that says what draws the frames on the machine where it is called."""
        if not self.robot.cameras:
            return partial(RendererInfo, "none, since the robot has no cameras")
        if not self.uses_opengl:
            return partial(RendererInfo, f"{self.name} itself, by means that vla-rl cannot inspect")
        return probe_opengl

    def _no_expert(self) -> UserError:
        return UserError(f"{self.name} has no scripted expert. Start from a checkpoint by setting policy.path.")
