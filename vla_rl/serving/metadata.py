"""What the server tells a client about the policy, in its first message."""

from typing import Any

from vla_rl.policies.base import Policy


def describe_policy(policy: Policy, simulator_actions: bool) -> dict[str, Any]:
    """What the checkpoint does not record of its robot is None, or is left out of `camera_sizes`."""
    robot = policy.robot
    cameras = policy.view.cameras
    knows_bounds = robot is not None and not robot.bounds_measured
    camera_sizes = robot.camera_sizes if robot else {}
    return {
        "family": policy.family,
        "cameras": cameras,
        "optional_cameras": policy.optional_cameras,
        "camera_sizes": {camera: camera_sizes[camera] for camera in cameras if camera in camera_sizes},
        "state_size": policy.state_size,
        "action_size": policy.action_size,
        "action_units": "robot" if simulator_actions and knows_bounds else policy.action_units,
        "control_hz": robot.control_hz if robot else None,
        "horizon": policy.horizon,
        "chunk": policy.chunk,
        **policy.clients.metadata,
    }
