"""A training run, top to bottom: a starting policy, an evaluation, reinforcement learning, another evaluation."""

import time
from functools import partial
from pathlib import Path

from vla_rl.checkpoint.keeper import Keeper
from vla_rl.checkpoint.remote import Remote
from vla_rl.checkpoint.run_folder import claim, merged_model, read_metrics, upload
from vla_rl.checkpoint.saves import saved_iteration
from vla_rl.cluster.launch import Cluster, open_rollouts
from vla_rl.commentary import describe_iteration, explain_stall
from vla_rl.config.schema import Config
from vla_rl.demos.collect import collect
from vla_rl.demos.sft import fine_tune
from vla_rl.display import Display
from vla_rl.errors import OutOfMemory, UserError
from vla_rl.evaluation.evaluate import Evaluation
from vla_rl.evaluation.report import write_report
from vla_rl.evaluation.statistics import describe
from vla_rl.learner.memory import halved
from vla_rl.learner.update import Learner
from vla_rl.policies.loading import Checkpoint
from vla_rl.preflight import check_run
from vla_rl.ranks import Launch, Ranks, choose_device
from vla_rl.rewards import Reward, success_reward
from vla_rl.rewards.experience import Experience
from vla_rl.rewards.outcomes import Outcomes
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.rollout.rollouts import Plan
from vla_rl.sim.protocol import Suite
from vla_rl.sim.suites import configured_suite, select_tasks


def train(config: Config, run: Path, display: Display, reward: Reward = success_reward) -> None:
    """Every stage leaves its result in `run`, and is skipped when that is already there."""
    suite = configured_suite(config.env)
    tasks = select_tasks(suite, config.env.tasks)
    check_run(config, suite, tasks, run)
    with Cluster(config, run) as cluster, claim(run, config):
        method = config.algo.name if ":" in config.algo.name else config.algo.name.upper()
        display.say(f"Training on {len(tasks)} of {suite.name}'s tasks by {method}, in {run}")
        base = Checkpoint.trainable(config.policy.path or _imitate_expert(config, run, display, cluster.run))
        before = Evaluation(config, suite, base).run(run / "eval/before", display, replace=True, launch=cluster.run)
        display.say(f"Before RL: {describe(before)}")

        while saved_iteration(run) < config.run.iterations:
            try:
                cluster.run(partial(reinforce, config, run.resolve(), base, suite, tasks, reward), display)
            except OutOfMemory:
                config = config.changed("learner", micro_batch=halved(config.learner.micro_batch))
        if config.run.remote:  # here a failure is an error: no later save will make up for it
            upload(run, Remote(config.run.remote, config.faults.timeout_s))

        merged = Checkpoint.find(merged_model(run, base.name))
        after = Evaluation(config, suite, merged).run(run / "eval/after", display, replace=True, launch=cluster.run)
        write_report(run, run.resolve().name, {"eval/before": before, "eval/after": after}, read_metrics(run))
    display.say(
        f"\nBefore RL: {describe(before)}\nAfter RL:  {describe(after)}\n"
        f"Videos:    {run / 'eval/before/videos'} and {run / 'eval/after/videos'}\n"
        f"Report:    {run / 'report.html'}\nModel:     {run / 'latest/merged'}"
    )


def reinforce(
    config: Config,
    run: Path,
    base: Checkpoint,
    suite: Suite,
    tasks: list[int],
    reward: Reward,
    ranks: Ranks,
    display: Display,
) -> None:
    """One rank's loop: collect, score, update, save. It begins at the last save."""
    plan, device = Plan(config, base, suite, tasks), choose_device(ranks.device or config.run.device)
    learner = Learner(policy := plan.policy(), config, ranks, device, plan.critic())
    outcomes = Outcomes(plan, policy, reward)
    outcomes.place(ranks, device)
    buffer = ReplayBuffer(config.rollout.keep_iterations, config.rollout.spill_gib * 2**30, run)
    keeper = Keeper(run, plan, learner, buffer, ranks, display)
    done, last, fruitless = keeper.resume(), config.run.iterations, 0
    display.progress("Training", done, last)

    with open_rollouts(plan, learner, ranks) as rollouts:
        for iteration in range(done + 1, last + 1):
            started = time.monotonic()
            rollouts.publish(iteration - 1)
            for coming in range(iteration, min(iteration + config.rollout.staleness, last) + 1):
                rollouts.expect(plan.episodes(coming))
            experience = Experience(plan, iteration, policy.chunk, buffer, ranks)
            experience.collect(rollouts, outcomes, partial(display.progress, "Collecting"))
            collected = time.monotonic()

            learner.begin(iteration)
            line = {"iteration": iteration, **experience.summary(), "critic_warmup": learner.warming_up(iteration)}
            line |= experience.estimate(learner)
            line |= learner.update(buffer, iteration, partial(display.progress, "Updating"))
            line |= {"collect_seconds": collected - started, "update_seconds": time.monotonic() - collected}

            fruitless = 0 if experience.informative and line["optimizer_steps"] else fruitless + 1
            stalled = fruitless == config.run.patience and iteration < last
            display.say(describe_iteration(line, last))
            keeper.record(line, stopping=stalled)
            if stalled:
                raise UserError(explain_stall(line, fruitless, run))
            display.progress("Training", iteration, last)


def _imitate_expert(config: Config, run: Path, display: Display, launch: Launch) -> str:
    if not (run / "base").exists():
        if not (run / "demos").exists():
            collect(config, run / "demos", display)
        fine_tune(config, run / "demos", run / "base", display, launch)
    return str(run / "base")
