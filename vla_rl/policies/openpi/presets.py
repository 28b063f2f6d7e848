"""The conventions of openpi's training configs, under openpi's names. Its checkpoints do not record them."""

from dataclasses import dataclass, field, replace

from vla_rl.policies.clients import ClientConventions
from vla_rl.policies.flow import TimeSampling
from vla_rl.policies.flow_config import FlowConfig
from vla_rl.policies.openpi import aloha
from vla_rl.policies.padded_resize import Bars
from vla_rl.sim.robot import LIBERO_ROBOT

LIBERO_ASSET_ID = "physical-intelligence/libero"


@dataclass(frozen=True)
class Pi0Settings:
    """A field that has the name of a `policy.*` key is overridden by it."""

    horizon: int
    max_tokens: int
    normalization: str
    chunk: int = 5
    cameras: tuple[str, ...] = LIBERO_ROBOT.cameras
    camera_order: tuple[int, ...] | None = None  # the indices of `cameras` as the network reads them; None: in order
    image_size: tuple[int, int] | None = None  # if the files state one, it must be the vision tower's
    bars: Bars = "centred"
    action_size: int | None = None  # None takes it from the length of the statistics
    state_size: int | None = None  # the same
    adapt_to_pi: bool = False
    aloha_gripper: aloha.Gripper = aloha.OPENPI_GRIPPER
    delta_actions: bool = False
    delta_columns: tuple[int, ...] | None = None  # None: nothing says, so they are LIBERO's
    state_in_prompt: bool = False
    prompt_state_size: int = 0  # the state in the prompt is padded with zeros to this many values
    flow_steps: int = 10
    periods: tuple[float, float] = FlowConfig().periods
    time_sampling: TimeSampling = field(default_factory=TimeSampling)
    asset_id: str | None = None  # of the statistics that belong to the preset's robot, whatever its suite is called
    needs_all_cameras: bool = True  # if not, it needs only the first
    clients: ClientConventions = field(default_factory=ClientConventions)


_PI0 = Pi0Settings(horizon=50, max_tokens=48, normalization="zscore")
_PI05 = Pi0Settings(horizon=50, max_tokens=200, normalization="quantile", state_in_prompt=True)

_ALOHA_CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
_ALOHA_KNOWN_CAMERAS = (*_ALOHA_CAMERAS, "cam_low")


def _aloha(model: Pi0Settings) -> Pi0Settings:
    reset_pose = [0, -1.5, 1.5, 0, 0, 0]
    return replace(
        model,
        chunk=25,  # each robot's chunk is what openpi's client for it executes
        cameras=_ALOHA_CAMERAS,
        action_size=aloha.SIZE,
        state_size=aloha.SIZE,
        adapt_to_pi=True,
        delta_actions=True,
        delta_columns=aloha.JOINT_COLUMNS,
        asset_id="trossen",
        needs_all_cameras=False,
        clients=ClientConventions(known_cameras=_ALOHA_KNOWN_CAMERAS, metadata={"reset_pose": reset_pose}),
    )


def _aloha_sim(model: Pi0Settings) -> Pi0Settings:
    return replace(
        _aloha(model),
        chunk=10,
        delta_actions=False,
        asset_id="lerobot/aloha_sim_transfer_cube_human",
        clients=ClientConventions(known_cameras=_ALOHA_KNOWN_CAMERAS, default_prompt="Transfer cube"),
    )


def _droid(model: Pi0Settings, horizon: int) -> Pi0Settings:
    """Its actions are seven joint velocities and the gripper. Fine-tunes on joint positions turn the deltas on."""
    return replace(
        model,
        horizon=horizon,
        chunk=8,
        cameras=("exterior_image_1_left", "wrist_image_left"),
        action_size=8,
        state_size=8,
        delta_columns=(0, 1, 2, 3, 4, 5, 6),
        asset_id="droid",
        clients=ClientConventions(state_parts={"observation/joint_position": 7, "observation/gripper_position": 1}),
    )


# The presets of each family, by name.
PRESETS = {
    "pi0": {
        # LIBERO's actions are deltas already, but these checkpoints were trained with the state subtracted again.
        "pi0_libero": replace(_PI0, action_size=LIBERO_ROBOT.action_size, delta_actions=True),
        "pi0_aloha": _aloha(_PI0),
        "pi0_aloha_sim": _aloha_sim(_PI0),
        "pi0_droid": _droid(_PI0, horizon=10),
        "pi0_default": _PI0,
    },
    "pi05": {
        "pi05_libero": replace(_PI05, horizon=10, action_size=LIBERO_ROBOT.action_size, state_in_prompt=False),
        "pi05_aloha": _aloha(_PI05),
        "pi05_droid": _droid(_PI05, horizon=15),
        "pi05_default": _PI05,
    },
}
