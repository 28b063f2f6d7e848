"""A `RobotSpec` as datasets, checkpoints and results store it. JSON has no infinity, so a missing bound is null."""

import json
import math
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter, ValidationError

from vla_rl.errors import UserError
from vla_rl.sim.robot import RobotSpec

_MISSING_BOUNDS = {"action_low": -math.inf, "action_high": math.inf}


def robot_to_json(robot: RobotSpec) -> dict[str, Any]:
    content = asdict(robot)
    for key in _MISSING_BOUNDS:
        content[key] = [bound if math.isfinite(bound) else None for bound in content[key]]
    return dict(json.loads(json.dumps(content)))


def robot_from_json(content: Any, source: object) -> RobotSpec:
    """`source` is the file that the content comes from, for messages."""
    try:
        fields = dict(content)
        for key, infinity in _MISSING_BOUNDS.items():
            fields[key] = [infinity if bound is None else bound for bound in fields[key]]
        return TypeAdapter(RobotSpec).validate_python(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, ("robot", *problem["loc"])))
        raise UserError(f"{source}: {key} is damaged. {problem['msg']}.") from None
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{source}: its `robot` is damaged. It should have action_low and action_high.") from None
