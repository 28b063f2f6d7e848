"""Runs the doctor's checks in order, and prints a line for each."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vla_rl.config.schema import Config
from vla_rl.display import Display
from vla_rl.doctor import checks, disk_checks, memory_check, plan_checks, size_checks, trial_checks
from vla_rl.doctor.context import CheckContext
from vla_rl.doctor.preflight import check_disk, existing_parent
from vla_rl.errors import UserError, WorkerError
from vla_rl.sim.registry import is_real_robot

_STATUS_WIDTH = 5
_NAME_WIDTH = 11


class Check(NamedTuple):
    name: str
    function: Callable[[CheckContext], str]  # returns what it found, or raises an error that names the fix
    needs: tuple[str, ...] = ()  # it is skipped unless these checks passed
    plays_episodes: bool = False  # if so, it is skipped on a real robot


_CHECKS = (
    Check("versions", checks.check_versions),
    Check("devices", checks.check_devices),
    Check("folder", checks.check_run_folder),
    Check("suite", checks.check_suite),
    Check("settings", checks.check_settings, needs=("suite",)),
    Check("checkpoint", checks.check_checkpoint, needs=("suite",)),
    Check("frame", checks.check_frame, needs=("suite",), plays_episodes=True),
    Check("memory", memory_check.check_memory),
    Check("batches", size_checks.check_batches, needs=("suite", "memory")),
    Check("disk", disk_checks.check_disk_space, needs=("batches",)),
    Check(
        "trial",
        trial_checks.check_trial,
        needs=("devices", "settings", "checkpoint", "frame", "batches"),
        plays_episodes=True,
    ),
    Check("time", trial_checks.estimate_time, needs=("trial",)),
)
# With `run.gpu_memory_gib`, the run is meant for a machine that is not here.
_PLAN_CHECKS = (
    Check("suite", plan_checks.plan_suite),
    Check("checkpoint", plan_checks.plan_checkpoint, needs=("suite",)),
    Check("memory", memory_check.plan_memory, needs=("checkpoint",)),
    Check("batches", size_checks.check_batches, needs=("memory",)),
    Check("disk", disk_checks.check_disk_space, needs=("batches",)),
)


def run_checks(config: Config, run: Path, display: Display) -> list[str]:
    """Run every check, and return the names of those that failed. Nothing is written to `run`."""
    passed: set[str] = set()
    failed = []
    with tempfile.TemporaryDirectory(prefix=".doctor.", dir=_scratch_parent(run)) as scratch:
        context = CheckContext(config, run, Path(scratch).resolve())
        for check in _PLAN_CHECKS if config.run.gpu_memory_gib else _CHECKS:
            if check.plays_episodes and is_real_robot(config.env.suite):
                display.say(_format_result("skip", check.name, "a real robot is not moved for a check"))
                continue
            missing = sorted(set(check.needs) - passed)
            if missing:
                display.say(_format_result("skip", check.name, f"needs {', '.join(missing)}"))
                continue
            try:
                finding = check.function(context)
            except (UserError, WorkerError, OSError) as error:
                failed.append(check.name)
                display.say(_format_result("FAIL", check.name, str(error)))
            else:
                passed.add(check.name)
                display.say(_format_result("ok", check.name, finding))
    return failed


def _scratch_parent(run: Path) -> Path | None:
    """Return a folder beside the run, since every node of a cluster must see it. Return None if that is read-only."""
    try:
        check_disk(run, 0)
    except UserError:
        return None
    return existing_parent(run.parent)


def _format_result(status: str, name: str, text: str) -> str:
    indent = " " * (_STATUS_WIDTH + _NAME_WIDTH)
    return status.ljust(_STATUS_WIDTH) + name.ljust(_NAME_WIDTH) + text.replace("\n", "\n" + indent)
