"""A robot with two hands and no grippers. Each hand has to reach its own target."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw
from vla_rl.sim.protocol import Capabilities, Ending, Episode, Expert, Simulator, Suite, Task, World
from vla_rl.sim.robot import RobotSpec

MAX_MOVE = 0.1  # metres a step
CAMERA_AXES = {"overhead": [0, 1], "front": [0, 2]}
HAND_COLOURS = ("red", "blue")

# An action moves the left hand (3) and the right hand (3). The state is where the hands are (6), then the targets (6).
TWO_ARMS = RobotSpec(
    cameras=tuple(CAMERA_AXES),
    state_size=12,
    action_low=(-MAX_MOVE,) * 6,
    action_high=(MAX_MOVE,) * 6,
    idle_action=(0.0,) * 6,
    control_hz=10,
    action_noise_scale=MAX_MOVE,
)


@dataclass
class TwoArmsWorld(World):
    hands: np.ndarray  # [2, 3], in a cube of one metre
    targets: np.ndarray  # [2, 3]
    tolerance: float
    image_size: int

    def step(self, action: np.ndarray) -> Ending | None:
        moves = action.reshape(2, 3).clip(-MAX_MOVE, MAX_MOVE)
        self.hands = (self.hands + moves).clip(0, 1)
        distances = np.linalg.norm(self.hands - self.targets, axis=1)
        return Ending.SUCCESS if distances.max() < self.tolerance else None

    def state(self) -> np.ndarray:
        return np.concatenate([self.hands, self.targets]).ravel()

    def image(self, camera: str) -> np.ndarray:
        image = Image.new("RGB", (self.image_size, self.image_size), "white")
        draw = ImageDraw.Draw(image)
        axes = CAMERA_AXES[camera]
        for hand, target, colour in zip(self.hands, self.targets, HAND_COLOURS, strict=True):
            draw.circle(tuple(target[axes] * self.image_size), self.tolerance * self.image_size, outline=colour)
            draw.circle(tuple(hand[axes] * self.image_size), 0.03 * self.image_size, fill=colour)
        return np.asarray(image)

    def snapshot(self) -> tuple[np.ndarray, np.ndarray]:
        return self.hands, self.targets

    def restore(self, snapshot: tuple[np.ndarray, np.ndarray]) -> None:
        self.hands, self.targets = snapshot


@dataclass
class TwoArmsSimulator:
    tolerance: float
    image_size: int

    def start(self, episode: Episode) -> TwoArmsWorld:
        """All randomness comes from the episode, so that it can be replayed."""
        start_key = [episode.seed, episode.reset_index]
        if episode.init_state is not None:
            start_key = [episode.init_state, 0, 1]
        hands, targets = np.random.default_rng(start_key).uniform(0.2, 0.8, size=(2, 2, 3))
        return TwoArmsWorld(hands, targets, self.tolerance, self.image_size)

    def close(self) -> None:
        pass


def move_to_targets(world: TwoArmsWorld) -> np.ndarray:
    return (world.targets - world.hands).ravel().clip(-MAX_MOVE, MAX_MOVE)


class TwoArmsSuite(Suite):
    """It runs in vla-rl's worker processes."""

    name = "two_arms"
    robot = TWO_ARMS
    tasks = (Task("reach", "move both hands to their targets", max_steps=24),)
    uses_opengl = False

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(expert=True)

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        return TwoArmsSimulator(self.tolerance, image_size)

    def expert(self) -> Expert:
        return move_to_targets
