import json
import shutil

import numpy as np

from tests.support import read_json

CAMERAS = "[top,left,right]"
QUICK_EVALUATION = {"eval__episodes": 2, "eval__videos": 0, "env__workers": 1}


def suite(robot):
    return f"gym:tests.robots.envs:{robot}"


def pop_actions(log):
    """Return the actions that the robot got since the last call."""
    actions = np.array([json.loads(line) for line in log.read_text().splitlines()])
    log.unlink()
    return actions


def as_foreign(dataset, folder, **changes):
    """Copy a LeRobot dataset, leaving out what only vla-rl writes."""
    shutil.copytree(dataset, folder)
    info = read_json(folder / "meta/info.json")
    del info["vla_rl_format"], info["vla_rl_robot"]
    (folder / "meta/info.json").write_text(json.dumps(info | changes))
    return folder
