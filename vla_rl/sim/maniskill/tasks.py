"""ManiSkill's tasks and robots. They are written out here, so that listing them does not import ManiSkill.

A task's name is its ManiSkill id. Only the Bridge tasks have instructions in ManiSkill; the others' are ours.
"""

import math
from dataclasses import dataclass, replace

from vla_rl.sim.protocol import Task
from vla_rl.sim.robot import RobotSpec

PANDA_SUITE = "maniskill"
TASKS_WITH_HIDDEN_GOAL = ("PickCube-v1", "PickCubeSO100-v1", "TwoRobotPickCube-v1")  # no camera shows it
TASKS_WITHOUT_DENSE_REWARD = ("PlugCharger-v1", "StackPyramid-v1")


@dataclass(frozen=True)
class Setup:
    """A robot, its tasks, and the arguments with which ManiSkill makes them."""

    robot: RobotSpec
    tasks: tuple[Task, ...]
    control_mode: str
    robot_uids: str | None = None  # None: each task's own
    is_bridge: bool = False


def _min_state_scale(arm_joints: int, fingers: int, arms: int = 1) -> tuple[float, ...]:
    """The state is each arm's tool position (3), tool quaternion (4, w first) and joints, then the goal (3)."""
    arm = (0.02,) * 3 + (0.3,) * 4 + (0.3,) * arm_joints + (0.01,) * fingers
    return arm * arms + (0.02,) * 3


def _unit_range_robot(
    cameras: tuple[str, ...],
    idle_action: tuple[float, ...],
    noise_scale: tuple[float, ...],
    min_state_scale: tuple[float, ...],
) -> RobotSpec:
    """Describe a robot that takes ManiSkill's normalised actions. Its gripper opens at +1, so is a column like any."""
    return RobotSpec(
        cameras=cameras,
        state_size=len(min_state_scale),
        action_low=(-1.0,) * len(idle_action),
        action_high=(1.0,) * len(idle_action),
        idle_action=idle_action,
        control_hz=20,
        action_noise_scale=noise_scale,
        min_state_scale=min_state_scale,
        clips_actions=True,
    )


_PANDA_IDLE = (0.0,) * 6 + (1.0,)
_PANDA_NOISE = (1.0,) * 6 + (0.0,)

_PANDA = Setup(
    _unit_range_robot(("base_camera",), _PANDA_IDLE, _PANDA_NOISE, _min_state_scale(7, 2)),
    (
        Task("PickCube-v1", "pick up the red cube and hold it at the goal", 50),
        Task("PushCube-v1", "push the blue cube onto the target", 50),
        Task("PullCube-v1", "pull the blue cube onto the target", 50),
        Task("PokeCube-v1", "poke the red cube onto the target with the peg", 50),
        Task("StackCube-v1", "stack the red cube on the green cube", 50),
        Task("PlaceSphere-v1", "put the sphere in the bin", 50),
        Task("LiftPegUpright-v1", "stand the peg upright", 50),
        Task("RollBall-v1", "roll the ball to the target", 80),
        Task("PegInsertionSide-v1", "insert the peg into the hole in the box", 100),
        Task("PullCubeTool-v1", "pull the cube closer with the tool", 100),
        Task("PlugCharger-v1", "plug the charger into the socket", 200),
        Task("StackPyramid-v1", "put the red cube beside the green cube and stack the blue cube on both", 250),
    ),
    control_mode="pd_ee_delta_pose",
)

PANDA_WITH_WRIST_CAMERA = replace(
    _PANDA, robot=replace(_PANDA.robot, cameras=("base_camera", "hand_camera")), robot_uids="panda_wristcam"
)

_STICK = Setup(
    _unit_range_robot(("base_camera",), (0.0,) * 6, (1.0,) * 6, _min_state_scale(7, 0)),
    (Task("PushT-v1", "push the T onto its outline", 100),),
    control_mode="pd_ee_delta_pose",
)

_SO100 = Setup(
    _unit_range_robot(("base_camera",), (0.0,) * 6, (1.0,) * 6, _min_state_scale(6, 0)),
    (Task("PickCubeSO100-v1", "pick up the red cube and hold it at the goal", 50),),
    control_mode="pd_joint_delta_pos",
)

_TWO_PANDAS = Setup(
    _unit_range_robot(
        ("base_camera", "panda_wristcam-0-hand_camera", "panda_wristcam-1-hand_camera"),
        _PANDA_IDLE * 2,
        _PANDA_NOISE * 2,
        _min_state_scale(7, 2, arms=2),
    ),
    (
        Task("TwoRobotPickCube-v1", "pass the red cube to the other arm and hold it at the goal", 100),
        Task("TwoRobotStackCube-v1", "put the green cube on the target and stack the blue cube on it", 100),
    ),
    control_mode="pd_ee_delta_pose",
)

# An action is a change of the target's position (metres) and Euler angles (radians), then the gripper.
_BRIDGE = Setup(
    RobotSpec(
        cameras=("3rd_view_camera",),
        camera_sizes={"3rd_view_camera": (480, 640)},
        state_size=len(_min_state_scale(6, 2)),
        action_low=(-1.0,) * 3 + (-math.pi / 2,) * 3 + (-1.0,),
        action_high=(1.0,) * 3 + (math.pi / 2,) * 3 + (1.0,),
        idle_action=(0.0,) * 6 + (-1.0,),
        control_hz=5,
        gripper_columns=(6,),
        min_state_scale=_min_state_scale(6, 2),
    ),
    (
        Task("PutCarrotOnPlateInScene-v1", "put carrot on plate", 60),
        Task("PutSpoonOnTableClothInScene-v1", "put the spoon on the towel", 60),
        Task("StackGreenCubeOnYellowCubeBakedTexInScene-v1", "stack the green block on the yellow block", 60),
        Task("PutEggplantInBasketScene-v1", "put eggplant into yellow basket", 120),
    ),
    control_mode="arm_pd_ee_target_delta_pose_align2_gripper_pd_joint_pos",
    is_bridge=True,
)

SETUPS = {
    PANDA_SUITE: _PANDA,
    "maniskill_stick": _STICK,
    "maniskill_so100": _SO100,
    "maniskill_two_arms": _TWO_PANDAS,
    "maniskill_bridge": _BRIDGE,
}
