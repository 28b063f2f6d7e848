"""A robot and its tasks, as a client describes them, and whether a second client describes the same."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.checks import TruncationWatch
from vla_rl.sim.gymnasium.conventions import describe_robot
from vla_rl.sim.gymnasium.observations import ObservationReader
from vla_rl.sim.gymnasium.options import RobotOptions
from vla_rl.sim.gymnasium.outcomes import SuccessReader
from vla_rl.sim.protocol import Task
from vla_rl.sim.remote.messages import Hello, Reply, refusing_malformed
from vla_rl.sim.robot import RobotSpec


@dataclass
class Description:
    robot: RobotSpec
    tasks: tuple[Task, ...]
    has_expert: bool
    renders: bool
    options: RobotOptions
    success: SuccessReader
    declared_reader: ObservationReader  # made from the example in a hello
    frame_sizes: dict[str, tuple[int, ...]]  # by camera; that of `render()` is learnt from its first frame
    stack_size: int
    observed_reader: ObservationReader | None = None  # made from the first real observation
    truncations: TruncationWatch = field(default_factory=TruncationWatch)

    @classmethod
    def from_hello(cls, hello: Hello, options: RobotOptions) -> Self:
        with refusing_malformed("observation"):
            reader = ObservationReader.from_example(
                hello.observation, None, options, hello.renders, stack_size=hello.stack_size, checks_pixels=False
            )
        low = np.array(hello.action_low)
        high = np.array(hello.action_high)
        robot = describe_robot(low, high, reader, hello.renders, hello.render_fps, options)
        tasks = tuple(Task(name, instruction, hello.max_steps) for name, instruction in hello.tasks.items())
        success = SuccessReader(options)
        frame_sizes: dict[str, tuple[int, ...]] = dict(reader.camera_sizes)
        return cls(
            robot, tasks, hello.has_expert, hello.renders, options, success, reader, frame_sizes, hello.stack_size
        )

    def check_same(self, other: "Description") -> None:
        """Refuse another robot, or other tasks."""
        _check_same_fields(self._fields(), other._fields(), "the first robot")

    def reader(self, reply: Reply) -> ObservationReader:
        """Return the reader of all robots' observations.

        The first real one decides the order of the state's parts and where the instruction is, as it does for `gym:`.
        A declared space sorts its keys, and says nothing of `info`.
        """
        if self.observed_reader is None:
            # A lone task whose instruction is its name is what a client makes up for a robot that lists none.
            listed = {
                task.name: task.instruction
                for task in self.tasks
                if len(self.tasks) > 1 or task.name != task.instruction
            }
            reader = ObservationReader.from_example(
                reply.observation, reply.info, self.options, self.renders, listed, self.stack_size, checks_pixels=False
            )
            _check_same_fields(_reader_fields(self.declared_reader), _reader_fields(reader), "its observation_space")
            self.observed_reader = reader
        return self.observed_reader

    def _fields(self) -> dict[str, Any]:
        return {
            "action_size": self.robot.action_size,
            "action_low": list(self.robot.action_low),
            "action_high": list(self.robot.action_high),
            "control_hz": self.robot.control_hz,
            "cameras": sorted(self.robot.cameras),
            **_reader_fields(self.declared_reader),
            "tasks": {task.name: task.instruction for task in self.tasks},
            "max_steps": self.tasks[0].max_steps,
        }


def _reader_fields(reader: ObservationReader) -> dict[str, Any]:
    return {
        "image_keys": reader.image_keys,
        "camera_sizes": reader.camera_sizes,
        "state_keys": sorted(reader.state_keys),
        "state_size": reader.state_size,
    }


def _check_same_fields(expected: dict[str, Any], actual: dict[str, Any], source: str) -> None:
    for name, value in actual.items():
        if value != expected[name]:
            raise UserError(f"It has the {name} {value!s:.300}, and {source} has {expected[name]!s:.300}.")
