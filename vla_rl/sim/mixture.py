"""Several suites of one robot as one suite, so that a run trains on them all."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from vla_rl.errors import UserError
from vla_rl.sim.pool.base import PooledSuite
from vla_rl.sim.protocol import Capabilities, Episode, Simulator, Suite, World
from vla_rl.sim.rendering.info import RendererProbe
from vla_rl.sim.robot_checks import NamedRobot, check_same_robot


def suite_label(suite: Suite) -> str:
    """Return the name by which metrics and `env.tasks` tell a suite from the others of its run."""
    return Path(suite.name).name


def members_of(suite: Suite) -> tuple[Suite, ...]:
    return suite.members if isinstance(suite, SuiteMixture) else (suite,)


class SuiteMixture(Suite):
    """Its tasks are those of its members, one suite after another. An episode goes as it would in its own suite."""

    def __init__(self, members: Sequence[Suite]) -> None:
        _check_members(members)
        self.members = tuple(members)
        self.name = ",".join(member.name for member in members)
        self._places = [(member, number) for member in members for number in range(len(member.tasks))]
        self.tasks = tuple(
            replace(task, name=f"{suite_label(member)}/{task.name}") for member in members for task in member.tasks
        )
        robot = members[0].robot
        cameras = tuple(name for name in robot.cameras if all(name in member.robot.cameras for member in members))
        self.robot = replace(robot, cameras=cameras)

        self.uses_opengl = any(member.uses_opengl for member in members)
        self.tasks_per_worker = min(filter(None, (member.tasks_per_worker for member in members)), default=None)
        self.scene_gpu_gib = max(member.scene_gpu_gib for member in members)
        self.scene_host_gib = max(member.scene_host_gib for member in members)

    def locate(self, task: int) -> tuple[Suite, int]:
        return self._places[task]

    def join_tasks(self, tasks_of_members: Sequence[Sequence[int]]) -> list[int]:
        """Return the mixture's numbers of these tasks of each member."""
        numbers = []
        first_number = 0
        for member, tasks in zip(self.members, tasks_of_members, strict=True):
            numbers += [first_number + task for task in tasks]
            first_number += len(member.tasks)
        return numbers

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        return _MixedSimulator(self, cameras, image_size)

    @property
    def capabilities(self) -> Capabilities:
        offered = [member.capabilities for member in self.members]
        return Capabilities(
            replay=all(capabilities.replay for capabilities in offered),
            snapshot=all(capabilities.snapshot for capabilities in offered),
            expert=all(capabilities.expert for capabilities in offered),
        )

    @property
    def user_files(self) -> tuple[Path, ...]:
        return tuple(file for member in self.members for file in member.user_files)

    def scene_key(self, task: int) -> Hashable:
        member, number = self.locate(task)
        return member.scene_key(number)

    def instructions(self, tasks: Sequence[int]) -> list[str]:
        return [text for member, number in map(self.locate, tasks) for text in member.instructions([number])]

    def first_instruction(self, episode: Episode) -> str:
        member, number = self.locate(episode.task)
        return member.first_instruction(replace(episode, task=number))

    def require_expert(self, tasks: Sequence[int] = ()) -> None:
        for member in self.members:
            member.require_expert([number for owner, number in map(self.locate, tasks) if owner is member])

    def asset_folder(self) -> Path | None:
        return next(filter(None, (member.asset_folder() for member in self.members)), None)

    def renderer_probe(self) -> RendererProbe:
        return max(self.members, key=lambda member: member.uses_opengl).renderer_probe()


def _check_members(members: Sequence[Suite]) -> None:
    labels = [suite_label(member) for member in members]
    if len(set(labels)) < len(labels):
        raise UserError(f"Two of the suites have the same name: {', '.join(labels)}.")
    first = NamedRobot(members[0].name, members[0].robot)
    for member in members:
        if isinstance(member, PooledSuite):
            raise UserError(f"{member.name} runs in a pool of its own, so it cannot train together with other suites.")
        robot = member.robot
        if (robot.action_size, robot.state_size) != (first.robot.action_size, first.robot.state_size):
            raise UserError(
                f"Suites that train together need one robot. {first.name} has {first.robot.action_size} action and "
                f"{first.robot.state_size} state values, and {member.name} has {robot.action_size} and "
                f"{robot.state_size}."
            )
        cameras = tuple(name for name in robot.cameras if name in first.robot.cameras)
        check_same_robot(first, NamedRobot(member.name, robot), cameras, allowed=None)


class _MixedSimulator:
    """Opens each member's simulator when an episode first needs it."""

    def __init__(self, mixture: SuiteMixture, cameras: tuple[str, ...], image_size: int) -> None:
        self._mixture = mixture
        self._cameras = cameras
        self._image_size = image_size
        self._simulators: dict[str, Simulator] = {}  # by suite

    def start(self, episode: Episode) -> World:
        member, task = self._mixture.locate(episode.task)
        if member.name not in self._simulators:
            others = list(self._simulators.values())
            self._simulators[member.name] = member.open_beside(others, self._cameras, self._image_size)
        return self._simulators[member.name].start(replace(episode, task=task))

    def close(self) -> None:
        while self._simulators:
            _, simulator = self._simulators.popitem()
            simulator.close()
