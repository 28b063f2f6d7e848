"""The system on one page. `train` is a run from start to finish, and `train_loop` is the loop inside it.

simulators -> collector -> rewards -> algorithm -> log -> checkpoint -> merged model
     ^          |   ^                     |
     +- actions +   +----- weights -------+

An episode follows from the seed and the iteration, its sampling noise included. So a run that resumes needs only its
weights, its optimizer and a counter, and whatever is lost to a fault can be played again.
"""

import warnings
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vla_rl.checkpoint.config_changes import keep_saved_keys, keep_saved_units
from vla_rl.checkpoint.fork import Fork
from vla_rl.checkpoint.guard import RunGuard
from vla_rl.checkpoint.inputs import check_inputs, record_inputs
from vla_rl.checkpoint.metrics_file import VALIDATION_SUCCESS
from vla_rl.checkpoint.provenance import record_setup
from vla_rl.checkpoint.remote import Remote
from vla_rl.checkpoint.run_folder import lock_run, merged_model, upload
from vla_rl.checkpoint.saves import latest_save, saved_iteration
from vla_rl.cluster.launch import Cluster
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.schema import Config
from vla_rl.data.collect import CollectSettings, collect
from vla_rl.data.recording.rollouts import RolloutRecorder
from vla_rl.display import Display
from vla_rl.doctor.preflight import check_robot_processes, check_run
from vla_rl.errors import OutOfMemory, UserError
from vla_rl.evaluation.differences import describe_differences
from vla_rl.evaluation.multi_suite import evaluate_suites, plan_evaluations
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.statistics import describe
from vla_rl.folders import has_content, lock_folder
from vla_rl.learner.memory import with_less_memory
from vla_rl.policies.loading import Checkpoint
from vla_rl.reporting.console import describe_outcome, describe_run, explain_stall
from vla_rl.reporting.hardware import count_parameters, report_hardware
from vla_rl.reporting.html import check_report, write_evaluation_report, write_run_report
from vla_rl.reporting.logger import RunLogger
from vla_rl.reporting.metrics import episode_metrics
from vla_rl.reporting.trackers import open_trackers
from vla_rl.rewards import SuccessReward, success_reward
from vla_rl.run_inputs import Start, find_inputs, find_start, first_checksums
from vla_rl.run_spec import RunSpec, spill_folder
from vla_rl.runtime.ranks import Launch, Ranks
from vla_rl.sft.stages import make_starting_policy
from vla_rl.sim.mixture import members_of
from vla_rl.sim.protocol import Suite
from vla_rl.sim.registry import configured_suite, evaluation_suite, is_real_robot
from vla_rl.sim.task_selection import select_tasks
from vla_rl.trainer import Trainer


def train(config: Config, run: Path, display: Display, reward: SuccessReward = success_reward) -> None:
    """Run every stage. Each leaves its result in the folder `run`, and is skipped when that is already there."""
    check_robot_processes(config, config.env.suite)
    suite = configured_suite(config.env)
    eval_suite = evaluation_suite(config, suite)
    tasks = select_tasks(suite, config.env.tasks)
    resumed_config = keep_saved_keys(config, latest_save(run))
    check_run(resumed_config, suite, tasks, run)
    start = find_start(resumed_config, suite, tasks)
    given_base = start.policy
    fork = Fork.find(config, run, given_base)
    inputs = find_inputs(resumed_config, suite, tasks, given_base)
    check_inputs(run, first_checksums(inputs), saved_iteration(run))

    # `cluster.run` calls a job on every rank, and again if one is lost. A single rank is this very process.
    with Cluster(ClusterSettings.from_config(config), run) as cluster, lock_run(run, config):
        display.say(describe_run(config.algo.name, suite, tasks, run))
        hardware = report_hardware(cluster, [suite, eval_suite], count_parameters(start.checkpoint), display)
        if saved_iteration(run) < config.run.iterations:
            record_setup(run, fork.info.iteration if fork else saved_iteration(run), hardware)
        record_inputs(run, first_checksums(inputs), saved_iteration(run))
        if fork:
            fork.prepare_folder(run, needs_base=given_base is None)
        base = given_base
        if base is None:
            base = Checkpoint.trainable(_imitate_expert(config, start, run, display, cluster.run))
            inputs = find_inputs(config, suite, tasks, base)
            record_inputs(run, first_checksums(inputs), saved_iteration(run))
        guard = RunGuard(run, inputs)
        save = fork.save if fork else latest_save(run)  # which may now be one from the remote copy
        config = keep_saved_keys(config, save)
        config = keep_saved_units(config, suite, tasks, base, save)
        if fork:
            spec = RunSpec(config, base, suite, tasks, reward, guard)
            cluster.run(partial(_start_fork, spec, fork, run.resolve()), display)
        before = _evaluate(config, eval_suite, base, run / "eval/before", display, cluster.run)
        display.say(f"Before RL: {describe(before)}")

        while saved_iteration(run) < config.run.iterations:
            spec = RunSpec(config, base, suite, tasks, reward, guard)
            try:
                cluster.run(partial(train_loop, spec, run.resolve()), display)
            except OutOfMemory:
                config = with_less_memory(config)
        guard.check(saved_iteration(run))
        if config.run.remote:  # here a failure is an error: no later save will make up for it
            upload(run, Remote(config.run.remote, config.faults.timeout_s))

        trained = Checkpoint.find(merged_model(run, base.name, display, guard.inputs["policy.path"]))
        if config.policy.quantization:  # quantising the merged weights anew would round away what was learned
            trained = Checkpoint.find(base.name, run / "latest/adapter")
        after = _evaluate(config, eval_suite, trained, run / "eval/after", display, cluster.run)
        write_run_report(run, "before", "after")
    for difference in describe_differences(before, after):
        warnings.warn(f"Comparing before and after RL: {difference}", stacklevel=1)
    display.say(describe_outcome(before, after, run))


@torch.enable_grad()  # the user's code may have turned it off
def train_loop(spec: RunSpec, run: Path, ranks: Ranks, display: Display) -> None:
    """Sync, collect, reward, update, log and save, from the last save on. Every rank runs this."""
    config = spec.config
    trainer = Trainer(spec, spill_folder(config), ranks)
    algorithm = trainer.algorithm
    schedule = trainer.schedule
    profiler = trainer.profiler
    guard = spec.guard if ranks.is_main else None
    if guard:
        guard.check_models()
        guard.check(saved_iteration(run))
    checkpoints = trainer.make_checkpoint_manager(run, display)

    iterations_done = checkpoints.resume()
    last_iteration = config.run.iterations
    stalled_iterations = 0
    real_robot = is_real_robot(spec.suite.name)
    trackers = open_trackers(run, config, iterations_done) if ranks.is_main else []
    logger = RunLogger(run, iterations_done, last_iteration, trackers, ranks.is_main, display)
    recorder = RolloutRecorder(run, spec.suite.robot, trainer.policy.view.cameras) if config.run.record else None

    with closing(logger), checkpoints, trainer.open_rollouts() as rollouts:
        if config.validates_after(0) and not iterations_done:
            logger.log_initial_validation(trainer.validate(rollouts, 0, display))
        for iteration in range(iterations_done + 1, last_iteration + 1):
            with profiler.trace(run / "profile", enabled=iteration == config.log.profile):
                # Sync: the rollout workers get the newest weights. Asynchronous ones start on later iterations too.
                with profiler.phase("sync"):
                    rollouts.sync_weights(version=iteration - 1)
                    last_prefetched = min(iteration + config.rollout.staleness, last_iteration)
                    for upcoming in range(iteration, last_prefetched + 1):
                        rollouts.prefetch(schedule.episodes(upcoming))

                # Collect and reward. A group is several attempts from one start. The algorithm may ask for more
                # groups, to replace those that teach it nothing.
                with profiler.phase("collect"):
                    experience = trainer.new_experience(iteration)
                    storage = experience.storage
                    episodes = schedule.episodes(iteration)
                    while episodes:
                        experience.start_round(len(episodes))
                        trajectories = rollouts.collect(episodes, storage, partial(display.progress, "Collecting"))
                        if recorder:
                            recorder.add_round(trajectories, storage, run.name)
                        rewards = trainer.reward_manager.score(trajectories, storage)
                        experience.add(trajectories, rewards)
                        missing_groups = algorithm.groups_to_refill(experience)
                        episodes = schedule.episodes(iteration, refill=experience.rounds, groups=missing_groups)
                    usage = rollouts.finish_iteration()
                sizes = {"simulators": usage.simulator_bytes, "buffer": trainer.buffer.used_bytes()}
                profiler.record(usage.seconds, sizes)

                # Update.
                with profiler.phase("update"):
                    update = algorithm.update(experience, trainer.buffer, partial(display.progress, "Updating"))

            # Validate and log.
            metrics = episode_metrics(experience, spec.suite, config.reward.success_only)
            metrics |= update.metrics | profiler.pop_metrics()
            if config.validates_after(iteration):
                metrics |= trainer.validate(rollouts, iteration, display)
            if guard:
                guard.check(iteration - 1)
            logger.log(metrics)
            if metrics["faults"] < metrics["episodes"]:
                checkpoints.record_score(metrics["success_rate"])
            checkpoints.record_validation(metrics.get(VALIDATION_SUCCESS))

            # Save the state to resume from, the adapter and its merge. Losing a robot is not the policy's failure.
            robot_was_lost = real_robot and metrics["faults"] >= metrics["episodes"] / 2
            if update.learned:
                stalled_iterations = 0
            elif not robot_was_lost:
                stalled_iterations += 1
            stalled = stalled_iterations == config.run.patience and iteration < last_iteration
            if checkpoints.is_due(iteration) or stalled:
                with profiler.phase("save"):
                    checkpoints.save(iteration)
                logger.amend(profiler.pop_metrics())
            logger.flush()
            if stalled:
                raise UserError(explain_stall(metrics, stalled_iterations, run))


def _start_fork(spec: RunSpec, fork: Fork, run: Path, ranks: Ranks, display: Display) -> None:
    """Write a fork's first save, from which `train_loop` resumes as from any other. Every rank runs this."""
    if not saved_iteration(run):  # a job is run again if a rank is lost
        trainer = Trainer(spec, spill_folder(spec.config), ranks)
        with trainer.make_checkpoint_manager(run, display) as checkpoints:
            checkpoints.start_from(fork)


def _imitate_expert(config: Config, start: Start, run: Path, display: Display, launch: Launch) -> str:
    """Make a starting policy for a run that was given none, or a bare model. Return its path."""
    base = run / "base"
    demos = run / "demos"
    if not has_content(base):
        if not has_content(demos):
            collect(CollectSettings.from_config(config).for_view(start.bare_view), demos, display)
        make_starting_policy(config, demos, base, display, launch)
    return str(base)


def _evaluate(
    config: Config, suite: Suite, checkpoint: Checkpoint, out: Path, display: Display, launch: Launch
) -> dict[str, Any]:
    evaluations = plan_evaluations(EvalSettings.from_config(config), members_of(suite), checkpoint)
    with lock_folder(out):
        check_report(out)
        results = evaluate_suites(evaluations, out, display, launch, replace=True)
        write_evaluation_report(out)
    return results
