"""The system on one page. `train` is a run from start to finish, and `reinforce` is the loop inside it.

simulator workers -> collector -> buffer -> rewards, advantages -> learner -> save -> merged model
        ^               |  ^                                          |
        +--- chunks ----+  +------------- policy weights -------------+

An episode follows from the seed and the iteration, its sampling noise included. So a run that resumes needs only its
weights, its optimizer and a counter, and whatever is lost to a fault can be played again.
"""

from contextlib import closing
from functools import partial
from pathlib import Path

from vla_rl.checkpoint.keeper import Keeper
from vla_rl.checkpoint.remote import Remote
from vla_rl.checkpoint.run_folder import claim, merged_model, upload
from vla_rl.checkpoint.saves import saved_iteration
from vla_rl.cluster.launch import Cluster, open_rollouts
from vla_rl.config.schema import Config
from vla_rl.demos.collect import collect
from vla_rl.demos.sft import fine_tune
from vla_rl.display import Display
from vla_rl.errors import OutOfMemory, UserError
from vla_rl.evaluation.evaluate import Evaluation
from vla_rl.evaluation.statistics import describe
from vla_rl.learner.memory import halved
from vla_rl.learner.update import Learner
from vla_rl.meter import Meter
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
from vla_rl.watching.audience import Audience, report_run
from vla_rl.watching.commentary import describe_outcome, describe_plan, explain_stall


def train(config: Config, run: Path, display: Display, reward: Reward = success_reward) -> None:
    """Every stage leaves its result in `run`, and is skipped when that is already there."""
    suite = configured_suite(config.env)
    tasks = select_tasks(suite, config.env.tasks)
    check_run(config, suite, tasks, run)

    # `cluster.run` calls a job on every rank, and again if one is lost. A lone rank is this very process.
    with Cluster(config, run) as cluster, claim(run, config):
        display.say(describe_plan(config, suite, tasks, run))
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
        report_run(run, "before", "after")
    display.say(describe_outcome(before, after, run))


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
    """What every rank runs, from the last save on. Each holds a share of the weights and its own episodes' frames."""
    plan, device = Plan(config, base, suite, tasks), choose_device(ranks.device or config.run.device)
    learner = Learner(policy := plan.policy(), config, ranks, device, plan.critic())
    outcomes = Outcomes(plan, policy, reward)
    outcomes.place(ranks, device)
    buffer = ReplayBuffer(config.rollout.keep_iterations, config.rollout.spill_gib * 2**30, run)
    keeper, meter = Keeper(run, plan, learner, buffer, ranks, display), Meter(device, ranks)
    done, last, fruitless = keeper.resume(), config.run.iterations, 0

    with (
        open_rollouts(plan, learner, ranks) as rollouts,
        closing(Audience(run, config, done, ranks, display)) as audience,
    ):
        for iteration in range(done + 1, last + 1):
            with meter.trace(run / "profile", wanted=iteration == config.log.profile):
                # Whoever acts gets the newest weights. Separate actors also get the episodes that they may run ahead.
                with meter("sync"):
                    rollouts.publish(iteration - 1)
                    for coming in range(iteration, min(iteration + config.rollout.staleness, last) + 1):
                        rollouts.expect(plan.episodes(coming))

                # Simulators run chunks of actions while the policy answers those that are ready. Episodes get rewards.
                with meter("collect"):
                    experience = Experience(plan, iteration, policy.chunk, buffer, ranks)
                    experience.collect(rollouts, outcomes, partial(display.progress, "Collecting"))
                    usage = rollouts.rest()
                meter.note(usage.seconds, {"simulators": usage.simulator_bytes, "buffer": buffer.used_bytes()})

                # Advantages and loss weights are fixed over all ranks first, so the gradient is that of one process.
                with meter("update"):
                    learner.begin(iteration)
                    line: dict[str, float] = {"iteration": iteration, "critic_warmup": learner.warming_up(iteration)}
                    line |= experience.summary() | experience.estimate(learner)
                    line |= learner.update(buffer, iteration, partial(display.progress, "Updating"))

            # The metrics go to disk and, when due, a save: the state to resume from, the adapter and its merge.
            fruitless = 0 if experience.informative and line["optimizer_steps"] else fruitless + 1
            stalled = fruitless == config.run.patience and iteration < last
            audience.tell(keeper.record(line, meter, stopping=stalled))
            if stalled:
                raise UserError(explain_stall(line, fruitless, run))


def _imitate_expert(config: Config, run: Path, display: Display, launch: Launch) -> str:
    """A start for a run that was given none."""
    if not (run / "base").exists():
        if not (run / "demos").exists():
            collect(config, run / "demos", display)
        fine_tune(config, run / "demos", run / "base", display, launch)
    return str(run / "base")
