"""A ManiSkill environment that renders only when asked. Its tensors have a leading axis of environments."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from vla_rl.sim.arrays import map_leaves, to_host
from vla_rl.sim.maniskill.installation import bridge_asset_folder, load_maniskill
from vla_rl.sim.maniskill.tasks import TASKS_WITH_HIDDEN_GOAL, TASKS_WITHOUT_DENSE_REWARD, Setup
from vla_rl.sim.pool.batch import info_row
from vla_rl.sim.protocol import Episode

_FIRST_EVALUATION_SEED = 2**31  # ManiSkill takes seeds of 32 bits. Training has the lower half of them.


def start_seed(episode: Episode) -> int:
    """Return ManiSkill's seed for an episode. No training episode has the seed of an evaluation start."""
    if episode.init_state is not None:
        return _FIRST_EVALUATION_SEED + episode.init_state
    if episode.reset_index:
        return int(np.random.default_rng([episode.seed, episode.reset_index]).integers(_FIRST_EVALUATION_SEED))
    return episode.seed % _FIRST_EVALUATION_SEED


def bridge_layout(episode: Episode) -> int:
    """Return a Bridge task's `episode_id`, which it takes modulo its number of layouts."""
    return start_seed(episode) if episode.init_state is None else episode.init_state


def to_maniskill_actions(setup: Setup, actions: np.ndarray) -> np.ndarray:
    """Convert actions [..., action size]. A `RobotSpec`'s gripper columns close at +1, and ManiSkill's open."""
    converted = actions.astype(np.float32)
    converted[..., list(setup.robot.gripper_columns)] *= -1
    return converted


def read_info(info: dict[str, Any], env: int, num_envs: int) -> dict[str, Any]:
    """Return one environment's part of ManiSkill's `info`, as Python's numbers and lists."""
    row = info_row(map_leaves(to_host, info), env, num_envs)
    return {key: value.tolist() for key, value in row.items() if isinstance(value, np.ndarray | np.generic)}


def make_arguments(setup: Setup, task_name: str, image_size: int) -> dict[str, Any]:
    """Return the arguments of `gymnasium.make` that do not depend on the machine."""
    arguments: dict[str, Any] = {"control_mode": setup.control_mode}
    if setup.is_bridge:
        # The segmentation cuts out the background, which is replaced by a photograph.
        return arguments | {"obs_mode": "rgb+segmentation", "sensor_configs": {"shader_pack": "default"}}
    arguments["obs_mode"] = "state_dict"
    arguments["sensor_configs"] = {"width": image_size, "height": image_size}
    if task_name in TASKS_WITHOUT_DENSE_REWARD:
        arguments["reward_mode"] = "sparse"
    if setup.robot_uids:
        arguments["robot_uids"] = setup.robot_uids
    return arguments


class Scene:
    """One task. On the CPU it is a single environment, and on the GPU a batch of them."""

    def __init__(
        self,
        setup: Setup,
        task: int,
        cameras: tuple[str, ...],
        image_size: int,
        num_envs: int = 1,
        sim_backend: str = "cpu",
    ) -> None:
        if setup.is_bridge:
            bridge_asset_folder()
        renderer = load_maniskill()
        self.task_name = setup.tasks[task].name
        self.num_envs = num_envs
        self._setup = setup
        self._cameras = cameras
        self.env = import_module("mani_skill.utils.registration").make(
            self.task_name,
            num_envs=num_envs,
            sim_backend=sim_backend,
            render_backend=renderer.backend,
            **make_arguments(setup, self.task_name, image_size),
        )
        self.env.get_obs = _no_observation
        if setup.is_bridge:
            # ManiSkill keeps the photograph in a class attribute, where the next task would replace it.
            self.env._rgb_overlay_images = dict(self.env._rgb_overlay_images)

    def reset(self, episodes: Sequence[Episode], rebuild: bool) -> dict[str, Any]:
        """Start an episode in each environment, and return `info`. Only a rebuilt scene forgets earlier episodes."""
        options: dict[str, Any] = {"reconfigure": rebuild}
        if self._setup.is_bridge:
            layouts = [bridge_layout(episode) for episode in episodes]
            options["episode_id"] = self.env.elapsed_steps.long().new_tensor(layouts)
        _, info = self.env.reset(seed=[start_seed(episode) for episode in episodes], options=options)
        for unused_camera in self.env.scene.sensors.keys() - set(self._cameras):
            del self.env.scene.sensors[unused_camera]
        if self._cameras == ("hand_camera",) and not self.env.gpu_sim_enabled:
            self._hide_camera_housing()
        return info

    def step(self, actions: Any) -> tuple[Any, Any, dict[str, Any]]:
        """Apply ManiSkill's actions [envs, action size]. Return the rewards, `terminated` and `info`."""
        arm_names = list(getattr(self.env.agent, "agents_dict", ()))
        if arm_names:
            size = actions.shape[1] // len(arm_names)
            actions = {name: actions[:, arm * size : (arm + 1) * size] for arm, name in enumerate(arm_names)}
        _, rewards, terminated, _, info = self.env.step(actions)
        if self._setup.is_bridge:  # these tasks have no reward of their own
            rewards = info["success"].float()
        return rewards, terminated, info

    def state_parts(self) -> list[Any]:
        """Return each arm's tool pose and joints, then the goal's position, which is zero unless it is hidden."""
        parts = []
        for arm in getattr(self.env.agent, "agents", [self.env.agent]):
            parts += [self._tool_pose(arm).raw_pose, arm.robot.get_qpos()]
        if self.task_name in TASKS_WITH_HIDDEN_GOAL:
            return [*parts, self.env.goal_site.pose.p]
        return [*parts, parts[0].new_zeros((self.num_envs, 3))]

    def render(self) -> dict[str, Any]:
        """Return each camera's frames [envs, height, width, 3]. The next rendering may overwrite them."""
        return {camera: textures["rgb"] for camera, textures in self.env._get_obs_sensor_data().items()}

    def close(self) -> None:
        self.env.close()

    def _hide_camera_housing(self) -> None:
        """The wrist camera never sees its own housing, which has three quarters of the scene's triangles."""
        (housing,) = self.env.agent.robot.links_map["camera_link"]._objs
        housing.entity.find_component_by_type(import_module("sapien").render.RenderBodyComponent).disable()

    def _tool_pose(self, arm: Any) -> Any:
        if self._setup.is_bridge:
            return arm.robot.links_map["ee_gripper_link"].pose
        return arm.tcp_pose if hasattr(arm, "tcp_pose") else arm.tcp.pose


def _no_observation(*_: Any, **__: Any) -> dict[str, Any]:
    """Stands in for `get_obs`, which ManiSkill calls at every step."""
    return {}
