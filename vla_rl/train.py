"""A training run, top to bottom: a starting policy, an evaluation, reinforcement learning, another evaluation."""

import math
import time
from functools import partial
from pathlib import Path
from statistics import fmean

from vla_rl.checkpoint.keeper import Keeper
from vla_rl.checkpoint.remote import Remote
from vla_rl.checkpoint.run_folder import claim, merged_model, read_metrics, upload
from vla_rl.checkpoint.saves import check_base, saved_iteration
from vla_rl.cluster.launch import Cluster, check_resources, open_rollouts
from vla_rl.config.schema import Config
from vla_rl.demos.collect import collect
from vla_rl.demos.sft import fine_tune
from vla_rl.display import Display
from vla_rl.errors import OutOfMemory, UserError
from vla_rl.evaluation.evaluate import Evaluation
from vla_rl.evaluation.protocols import check_settings
from vla_rl.evaluation.report import write_report
from vla_rl.evaluation.statistics import describe
from vla_rl.learner.memory import halved
from vla_rl.learner.sharding import check_split
from vla_rl.learner.targets import estimate
from vla_rl.learner.update import Learner
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.source import refuse_options
from vla_rl.ranks import Ranks, choose_device
from vla_rl.rewards import Reward, success_reward
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.rollout.rollouts import Plan
from vla_rl.rollout.schedule import training_episodes
from vla_rl.sim.protocol import Ending, Suite
from vla_rl.sim.rendering import choose_backend
from vla_rl.sim.suites import configured_suite, select_tasks


def train(config: Config, run: Path, display: Display, reward: Reward = success_reward) -> None:
    """Every stage leaves its result in `run`, and is skipped when that is already there."""
    suite = configured_suite(config.env)
    tasks = select_tasks(suite, config.env.tasks)
    _check(config, suite, run)
    with Cluster(config, run) as cluster, claim(run, config):
        display.say(f"Training on {len(tasks)} of {suite.name}'s tasks by {config.algo.name.upper()}, in {run}")
        base = Checkpoint.trainable(config.policy.path or _imitate_expert(config, run, display))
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
    plan = Plan(config, base, suite, tasks)
    learner = Learner(plan.policy(), config, ranks, choose_device(ranks.device or config.run.device))
    buffer = ReplayBuffer(config.rollout.keep_iterations, config.rollout.spill_gib * 2**30, run)
    keeper = Keeper(run, plan, learner, buffer, ranks, display)
    done, last, chunk = keeper.resume(), config.run.iterations, learner.agent.policy.chunk
    display.progress("Training", done, last)

    with open_rollouts(plan, learner, ranks) as rollouts:
        for iteration in range(done + 1, last + 1):
            started = time.monotonic()
            rollouts.publish(iteration - 1)
            for coming in range(iteration, min(iteration + config.rollout.staleness, last) + 1):
                rollouts.expect(training_episodes(config, suite, tasks, coming))

            episodes = training_episodes(config, suite, tasks, iteration)
            chunks = math.ceil(max(episode.max_steps for episode in episodes) / chunk)
            steps = buffer.begin(iteration, ranks.share(list(range(len(episodes)))), chunks)
            mine = rollouts.collect(episodes, steps, partial(display.progress, "Collecting"))
            trajectories, rewards = ranks.join(mine), ranks.join([reward(trajectory) for trajectory in mine])
            collected = time.monotonic()

            targets, metrics = estimate(trajectories, rewards, chunk, chunks, config.algo)
            steps.data.update(targets[steps.episodes])
            metrics |= learner.update(buffer, iteration, partial(display.progress, "Updating"))

            line = {
                "iteration": iteration,
                "success_rate": fmean(trajectory.success for trajectory in trajectories),
                "reward": fmean(rewards),
                "episodes": len(trajectories),
                "faults": sum(trajectory.ending is Ending.FAULT for trajectory in trajectories),
                "env_steps": sum(trajectory.steps for trajectory in trajectories),
                "staleness": iteration - 1 - min(ranks.gather(int(steps.data["version"][:, 0].min()))),
                "critic_warmup": learner.warming_up(iteration),
                **metrics,
                "collect_seconds": collected - started,
                "update_seconds": time.monotonic() - collected,
            }
            display.say(_summary(line, last))
            keeper.record(line)
            display.progress("Training", iteration, last)


def _check(config: Config, suite: Suite, run: Path) -> None:
    """Find what can be found in seconds, before anything is written."""
    check_resources(config)
    choose_backend()
    check_settings(config, suite)
    if config.policy.path:
        base = Checkpoint.trainable(config.policy.path)
        policy = base.outline(config.policy, suite.name)
        policy.check_fits(suite.name, suite.action_size, suite.state_size)
        check_split(policy, config.learner.tensor_parallel)
        check_base(run, base.fingerprint())
    elif config.policy.family not in (None, "compact"):
        raise UserError(
            f"This recipe needs a checkpoint of {config.policy.family}. Add policy.path=FOLDER, or a hub name."
        )
    else:
        refuse_options(config.policy, "a new compact policy")
        suite.expert()


def _imitate_expert(config: Config, run: Path, display: Display) -> str:
    if not (run / "base").exists():
        if not (run / "demos").exists():
            collect(config, run / "demos", display)
        fine_tune(config, run / "demos", run / "base", display)
    return str(run / "base")


def _summary(line: dict[str, float], iterations: int) -> str:
    text = f"Iteration {line['iteration']}/{iterations}: success {line['success_rate']:.0%}"
    if not line["optimizer_steps"]:
        reason = "no group had mixed outcomes" if line.get("groups_kept") == 0 else "no gradient was finite"
        return f"{text}, no update ({reason})"
    text += f", entropy {line['entropy']:.2f}, {line['collect_seconds'] + line['update_seconds']:.1f} s"
    return f"{text} (critic warmup)" if line["critic_warmup"] else text
