"""Sums what a run holds in host memory, if no episode ends early."""

import math

from vla_rl.config.schema import Config
from vla_rl.learner.memory_estimate import MemoryModel, open_scenes
from vla_rl.run_spec import episodes_per_rank, make_schedule, prefix_bytes_per_episode
from vla_rl.runtime.profiling import GIB
from vla_rl.sim.protocol import Suite

_PROCESS_BYTES = GIB  # an allowance for a rank's or an actor's libraries


def host_memory(config: Config, suite: Suite, tasks: list[int], model: MemoryModel, chunk: int) -> dict[str, float]:
    """Return the bytes by what holds them, over all ranks and actors. The device's own tensors are not among them."""
    learner = config.learner
    rollout = config.rollout
    max_chunks = math.ceil(make_schedule(config, suite, tasks).longest_episode / chunk)
    episodes = episodes_per_rank(config)

    collectors = rollout.actors or learner.ranks
    scenes = collectors * open_scenes(config, suite, len(tasks))
    rank_buffer = rollout.keep_iterations * episodes * (max_chunks + 1) * model.tracer.row_bytes
    spills = rank_buffer > rollout.spill_gib * GIB
    episode_prefixes = min(prefix_bytes_per_episode(config), max_chunks * model.tracer.prefix_row_bytes)
    training_state = model.weights + 3 * model.trainable  # the gradients, and Adam's two moments
    return {
        "processes": (learner.ranks + rollout.actors) * _PROCESS_BYTES,
        "simulators": scenes * suite.scene_host_gib * GIB,
        "buffer": 0 if spills else learner.ranks * rank_buffer,
        # Actors hold those of the iterations that they are ahead by.
        "stored prefixes": (1 + rollout.staleness) * learner.ranks * episodes * episode_prefixes,
        "offloading": learner.replicas * training_state if learner.offload else 0,
        "saving": model.trainable,  # the main rank gathers what trains
    }
