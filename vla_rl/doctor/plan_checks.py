"""The checks that differ when the doctor plans for another machine. They download nothing."""

from vla_rl.doctor.checks import check_checkpoint
from vla_rl.doctor.context import CheckContext
from vla_rl.errors import UserError
from vla_rl.files import expand_home
from vla_rl.model_files import hub
from vla_rl.policies.registry import published_families
from vla_rl.sim.registry import is_real_robot, suite_for_planning
from vla_rl.sim.task_selection import select_tasks


def plan_suite(context: CheckContext) -> str:
    env = context.config.env
    if is_real_robot(env.suite):
        raise UserError("A real robot's tasks are known only once it connects. Plan with a suite of a similar robot.")
    suite = suite_for_planning(env)
    context.suite = suite
    context.tasks = select_tasks(suite, env.tasks)
    return f"{len(context.tasks)} of {suite.name}'s {len(suite.tasks)} tasks"


def plan_checkpoint(context: CheckContext) -> str:
    """Measure a checkpoint that is in a folder here. For any other, the family's published size stands in."""
    policy = context.config.policy
    is_here = policy.path is not None and expand_home(policy.path).is_dir()
    if not is_here and policy.family in published_families():
        return f"not read: {policy.family} is planned for at its published size"
    if not is_here and policy.path is not None and hub.is_hub_name(policy.path):
        families = ", ".join(published_families())
        raise UserError(
            f"Planning downloads nothing. Name the family of {policy.path} in policy.family: {families}. "
            "For another family, give policy.path as a folder."
        )
    return check_checkpoint(context)
