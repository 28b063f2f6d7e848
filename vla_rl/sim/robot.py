"""What the rest of the package knows about a robot. Each suite has one `RobotSpec`."""

from dataclasses import dataclass, field

from vla_rl.errors import UserError, suggest

_DEFAULT_FPS = 20


@dataclass(frozen=True)
class RobotSpec:
    """A robot's cameras, state and actions. A column is an index into an action, or into the state."""

    cameras: tuple[str, ...]  # videos show the first
    state_size: int
    action_low: tuple[float, ...]  # in the robot's own units; infinite where there is no bound
    action_high: tuple[float, ...]
    idle_action: tuple[float, ...]  # sent while a scene settles
    control_hz: float | None  # None where nothing says
    gripper_columns: tuple[int, ...] = ()  # of an action: -1 opens, and +1 closes
    delta_columns: tuple[int, ...] = ()  # of an action: a policy of deltas measures these from the state; or unknown
    finger_column: int | None = None  # of the state: how far the gripper is open
    action_noise_scale: tuple[float, ...] | float = 1.0  # multiplies `demos.noise`, for each action column
    min_state_scale: tuple[float, ...] | float = 0.01  # so that normalising does not magnify a joint that hardly moved
    # (height, width) of the cameras whose frames have a size of their own. The others give squares of any size.
    camera_sizes: dict[str, tuple[int, int]] = field(default_factory=dict, hash=False)
    clips_actions: bool = False  # whether commands beyond the bounds are usual, as its controller saturates
    bounds_measured: bool = False  # whether nothing states the bounds, so that they are those of a dataset's actions

    def __post_init__(self) -> None:
        if not len(self.action_low) == len(self.action_high) == len(self.idle_action):
            raise UserError("A RobotSpec's action_low, action_high and idle_action should have one length.")
        if any(column not in range(self.action_size) for column in (*self.gripper_columns, *self.delta_columns)):
            raise UserError(f"A RobotSpec's gripper and delta columns should be from 0 to {self.action_size - 1}.")

    @property
    def action_size(self) -> int:
        return len(self.action_low)

    @property
    def fps(self) -> float:
        """The rate at which its frames are played, in videos and datasets."""
        return self.control_hz or _DEFAULT_FPS

    def check_cameras(self, cameras: tuple[str, ...]) -> None:
        for camera in cameras:
            if camera not in self.cameras:
                choices = suggest(camera, self.cameras) if self.cameras else "This robot has none."
                raise UserError(
                    f"There is no camera '{camera}'. {choices} "
                    "Set policy.cameras for a published model, or compact.cameras for a new one and for recording."
                )


# LIBERO's arm, whose conventions the tabletop and robosuite suites share. An action is a position change (3), a
# rotation change (3) and the gripper. The state is the gripper's position (3), its axis-angle (3) and
# its two finger joints.
LIBERO_ROBOT = RobotSpec(
    cameras=("scene", "wrist"),
    state_size=8,
    action_low=(-1.0,) * 7,
    action_high=(1.0,) * 7,
    idle_action=(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0),
    control_hz=20,
    gripper_columns=(6,),
    delta_columns=(0, 1, 2, 3, 4, 5),
    finger_column=6,
    action_noise_scale=(1.0, 1.0, 1.0, 0.2, 0.2, 0.2, 0.0),  # a full rotation command is half a radian
    min_state_scale=(0.02, 0.02, 0.02, 0.3, 0.3, 0.3, 0.01, 0.01),
    clips_actions=True,
)


def assumed_robot(action_size: int, state_size: int) -> RobotSpec:
    """Describe a robot of which only the sizes are known, as a start for callers that know more.

    It is as much like LIBERO's as the sizes allow. Only with LIBERO's number of actions does it have a gripper.
    """
    libero = LIBERO_ROBOT
    same_actions = action_size == libero.action_size
    same_state = state_size == libero.state_size
    return RobotSpec(
        cameras=libero.cameras,
        state_size=state_size,
        action_low=(-1.0,) * action_size,
        action_high=(1.0,) * action_size,
        idle_action=libero.idle_action if same_actions else (0.0,) * action_size,
        control_hz=libero.control_hz,
        gripper_columns=libero.gripper_columns if same_actions else (),
        delta_columns=libero.delta_columns[:action_size],
        finger_column=libero.finger_column if same_state else None,
        action_noise_scale=libero.action_noise_scale if same_actions else RobotSpec.action_noise_scale,
        min_state_scale=libero.min_state_scale if same_state else RobotSpec.min_state_scale,
        clips_actions=same_actions,
    )


def is_wrist_camera(name: str) -> bool:
    """Tell by a dataset's name for it. A dataset and a checkpoint that was trained on it must be read alike."""
    return any(word in name for word in ("wrist", "hand", "image2"))
