"""The limits on a run that depend on its suite: on the number of tasks, and on their step limits."""

from vla_rl.config.limits import MAX_ITERATION_STEPS, MAX_STORED_STEPS, check_episodes, check_product
from vla_rl.config.schema import Config
from vla_rl.evaluation.protocols import episodes_per_task
from vla_rl.run_spec import make_schedule
from vla_rl.sim.mixture import members_of
from vla_rl.sim.protocol import Suite
from vla_rl.sim.task_selection import select_tasks


def check_job_size(config: Config, suite: Suite) -> None:
    """Check every stage, so that a later one is not refused after hours of the earlier ones."""
    tasks = select_tasks(suite, config.env.tasks)
    max_steps = config.env.max_steps or max(suite.tasks[task].max_steps for task in tasks)
    episodes = max(episodes_per_task(config.eval, member) for member in members_of(suite))
    evaluation = {"eval.episodes": episodes, "eval.seeds": config.eval.seeds, "the tasks": len(tasks)}
    check_episodes(evaluation, max_steps)
    if config.eval.every and config.eval.validation_episodes:
        validation = {"eval.validation_episodes": config.eval.validation_episodes, "the tasks": len(tasks)}
        check_episodes(validation, max_steps)
    if config.policy.path is None:
        check_episodes({"demos.episodes": config.demos.episodes, "the tasks": len(tasks)}, max_steps)

    iteration = {
        "rollout.episodes": config.rollout.episodes,
        "1 + algo.refills": 1 + config.algo.refills,
        "the step limit": make_schedule(config, suite, tasks).longest_episode,
    }
    check_product(iteration, MAX_ITERATION_STEPS, "steps in an iteration")
    kept_iterations = min(config.rollout.keep_iterations, config.run.iterations)
    check_product(iteration | {"rollout.keep_iterations": kept_iterations}, MAX_STORED_STEPS, "steps in the buffer")
