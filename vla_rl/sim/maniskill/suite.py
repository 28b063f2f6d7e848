"""ManiSkill's tasks as suites: on the CPU in worker processes, or on the GPU as one batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vla_rl.sim.maniskill.batch import ManiSkillBatch
from vla_rl.sim.maniskill.expert import check_has_expert, expert_action
from vla_rl.sim.maniskill.installation import bridge_asset_folder, require_gpu_physics
from vla_rl.sim.maniskill.scene import Scene
from vla_rl.sim.maniskill.simulator import ManiSkillSimulator
from vla_rl.sim.maniskill.tasks import PANDA_SUITE, Setup
from vla_rl.sim.maniskill.vulkan import probe_vulkan
from vla_rl.sim.pool.base import ArgumentT, PoolSettings, ResultT
from vla_rl.sim.pool.batch import Batch
from vla_rl.sim.pool.batched_pool import BatchedPool, BatchedSuite
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Capabilities, Expert, Simulator, Suite, View
from vla_rl.sim.rendering.info import RendererProbe


class CpuSuite(Suite):
    uses_opengl = False

    def __init__(self, name: str, setup: Setup) -> None:
        self.name = name
        self.setup = setup
        self.robot = setup.robot
        self.tasks = setup.tasks

    @property
    def capabilities(self) -> Capabilities:
        """ManiSkill's saved states lack contacts and the controller's target, so they would not restore exactly."""
        return Capabilities(snapshot=False, expert=self.name == PANDA_SUITE)

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        self.asset_folder()
        return ManiSkillSimulator(self.setup, cameras, image_size)

    def expert(self) -> Expert:
        self.require_expert()
        return expert_action

    def require_expert(self, tasks: Sequence[int] = ()) -> None:
        super().require_expert()
        for task in tasks:
            check_has_expert(self.tasks[task].name)

    def asset_folder(self) -> Path | None:
        return bridge_asset_folder() if self.setup.is_bridge else None

    def renderer_probe(self) -> RendererProbe:
        return probe_vulkan


class GpuSuite(BatchedSuite):
    def __init__(self, name: str, setup: Setup) -> None:
        self.on_cpu = CpuSuite(name, setup)
        self.name = name
        self.robot = setup.robot
        self.tasks = setup.tasks

    @property
    def capabilities(self) -> Capabilities:
        return replace(self.on_cpu.capabilities, replay=False)

    def open_pool(self, view: View, settings: PoolSettings) -> BatchedPool:
        return _GpuPool(self, view, self.num_envs(settings), settings.frame_cameras)

    def open_batch(self, task: int, view: View, num_envs: int) -> Batch:
        self.asset_folder()
        require_gpu_physics()
        setup = self.on_cpu.setup
        return ManiSkillBatch(setup, Scene(setup, task, view.cameras, view.size, num_envs, "gpu"), view.cameras)

    def expert(self) -> Expert:
        return self.on_cpu.expert()

    def require_expert(self, tasks: Sequence[int] = ()) -> None:
        self.on_cpu.require_expert(tasks)

    def asset_folder(self) -> Path | None:
        return self.on_cpu.asset_folder()

    def renderer_probe(self) -> RendererProbe:
        return probe_vulkan


class _GpuPool(BatchedPool):
    """The experts play one episode at a time, so they run on the CPU's physics, which needs a process of its own."""

    suite: GpuSuite

    def map(
        self, function: Callable[[Simulator, ArgumentT], ResultT], arguments: Sequence[ArgumentT]
    ) -> Iterator[ResultT]:
        with open_pool(self.suite.on_cpu, self.view, PoolSettings()) as pool:
            yield from pool.map(function, arguments)
