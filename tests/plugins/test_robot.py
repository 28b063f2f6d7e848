from dataclasses import replace

import pytest

from vla_rl import UserError
from vla_rl.sim.robot import LIBERO_ROBOT, assumed_robot


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"idle_action": (0.0,)}, "should have one length"),
        ({"gripper_columns": (7,)}, "from 0 to 6"),
        ({"delta_columns": (-1,)}, "from 0 to 6"),
    ],
)
def test_an_inconsistent_robot_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        replace(LIBERO_ROBOT, **changes)


def test_a_robot_of_liberos_sizes_is_taken_for_liberos():
    assert assumed_robot(action_size=7, state_size=8) == LIBERO_ROBOT
