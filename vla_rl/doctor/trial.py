"""A few short episodes and two updates, with the recipe's own ranks, simulators and batch sizes."""

from dataclasses import replace
from pathlib import Path

from vla_rl.display import Display
from vla_rl.files import write_json
from vla_rl.rewards.experience import Experience
from vla_rl.rollout.collector import no_progress
from vla_rl.run_spec import RunSpec, spill_folder
from vla_rl.runtime.ranks import Ranks
from vla_rl.trainer import Trainer

RESULT_FILE = "trial.json"
_CHUNKS = 3  # of each episode


def run_trial(spec: RunSpec, folder: Path, ranks: Ranks, display: Display) -> None:
    """Run two short iterations. The first builds scenes and warms kernels up, and the second is timed."""
    config = spec.config.changed("learner", epochs=1, minibatches=1).changed("algo", critic_warmup=0, kl_weight=0)
    trainer = Trainer(replace(spec, config=config), spill_folder(config), ranks)
    profiler = trainer.profiler
    workers = (config.rollout.actors or ranks.world_size) * config.env.workers
    short_episode = replace(trainer.schedule.episodes(1)[0], max_steps=_CHUNKS * trainer.policy.chunk)

    results = []
    with trainer.open_rollouts() as rollouts:
        for iteration, slots in enumerate((workers, workers * config.env.episodes_per_worker), start=1):
            count = max(ranks.world_size, min(slots, config.rollout.episodes))
            episodes = [replace(short_episode, sample=sample) for sample in range(count)]
            trainer.buffer.iterations.clear()  # each is timed on its own rows
            storage = trainer.buffer.add_iteration(iteration, len(ranks.shard(episodes)), _CHUNKS)
            experience = Experience(iteration, storage, ranks)
            with profiler.phase("collect"):
                rollouts.sync_weights(version=iteration - 1)
                experience.start_round(count)
                trajectories = rollouts.collect(episodes, storage, no_progress)
                experience.add(trajectories, trainer.reward_manager.score(trajectories, storage))
                rollouts.finish_iteration()
            with profiler.phase("update"):
                update = trainer.algorithm.trial_update(experience, trainer.buffer, no_progress)
            rows = sum(len(trajectory.chunks) for trajectory in experience.trajectories)
            sizes = {"rows": rows, "micro_batch": trainer.algorithm.runner.micro_batch}
            results.append(update.metrics | profiler.pop_metrics() | sizes)
    if ranks.is_main:
        write_json(folder / RESULT_FILE, {"rounds": results})
