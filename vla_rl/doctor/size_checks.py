"""The checks that a run fits: its memory and its batch sizes. Both are estimates."""

import math

import psutil
import torch

from vla_rl.config.schema import Config
from vla_rl.doctor.context import CheckContext
from vla_rl.doctor.footprint import PROMPT_TOKENS, estimate_memory, published_agent
from vla_rl.doctor.preflight import estimate_save_size
from vla_rl.doctor.units import format_bytes
from vla_rl.errors import UserError
from vla_rl.policies.registry import published_families
from vla_rl.run_spec import make_schedule
from vla_rl.sim.registry import is_real_robot


def check_memory(context: CheckContext) -> str:
    config = context.config
    _estimate_sizes(context)
    needed = context.memory
    finding = f"about {format_bytes(needed.updating)} a rank to update, and {format_bytes(needed.acting)} to act"

    # A recipe without its checkpoint, or with a cluster, is meant for another machine than this one.
    if context.spec is None:
        return f"{finding}, for {config.policy.family} at its published size"
    if config.cluster.address:
        return finding

    available = _memory_per_rank(config.run.device, config.learner.ranks)
    if needed.updating > available:
        fix = "Lower learner.micro_batch, or try learner.activation_checkpointing, policy.dtype or learner.ranks"
    elif needed.acting > available:
        fix = "Lower rollout.batch_size, or set policy.dtype=bfloat16 or rollout.actors"
    else:
        return finding
    raise UserError(f"It needs {finding}, and a rank has {format_bytes(available)}. {fix}.")


def _estimate_sizes(context: CheckContext) -> None:
    """Measure the checkpoint's agent or, without a checkpoint, one of its family's published size."""
    config = context.config
    if context.spec:
        agent = context.spec.build_agent()
        prompt_tokens = agent.policy.prompts(context.spec.instructions).shape[1]
    elif config.policy.family in published_families():
        agent = published_agent(config)
        prompt_tokens = PROMPT_TOKENS
    else:
        raise UserError("It cannot be estimated until the checkpoint is right, or policy.family names a published one.")
    context.chunk_size = agent.policy.chunk
    context.save_size = estimate_save_size(agent)
    context.memory = estimate_memory(agent, config, prompt_tokens)


def _memory_per_rank(device: str, ranks: int) -> float:
    """Return the bytes of a GPU, or else a rank's share of the host's."""
    if device != "cpu" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return psutil.virtual_memory().total / ranks


def check_batches(context: CheckContext) -> str:
    config = context.config
    learner = config.learner
    max_steps = make_schedule(config, context.suite, context.tasks).longest_episode
    max_rows = config.rollout.episodes * math.ceil(max_steps / context.chunk_size)
    context.max_rows = max_rows

    buffer_rows = max_rows * config.rollout.keep_iterations
    if learner.minibatches > buffer_rows:
        raise UserError(f"An iteration has at most {max_rows} chunks. Lower learner.minibatches to that or less.")
    rows_per_step = math.ceil(buffer_rows / learner.minibatches)
    data_parallel_size = learner.ranks // learner.tensor_parallel
    passes_per_step = math.ceil(rows_per_step / learner.micro_batch / data_parallel_size)
    optimizer_steps = learner.epochs * learner.minibatches
    finding = (
        f"{config.rollout.episodes} episodes give up to {max_rows} chunks; "
        f"{optimizer_steps} steps take up to {rows_per_step} each, in {passes_per_step} passes a rank"
    )

    running = _concurrent_episodes(config)
    if is_real_robot(config.env.suite):
        finding += "\nEach robot runs one episode at a time, so set rollout.batch_size to the number of robots"
    elif running < config.rollout.batch_size:
        finding += f"\nOnly {running} episodes run at once, so rollout.batch_size={running} would save padding"
    return finding


def _concurrent_episodes(config: Config) -> int:
    """Return how many episodes one collector runs at once."""
    collectors = config.rollout.actors or config.learner.ranks
    episodes_per_collector = math.ceil(config.rollout.episodes / collectors)
    slots = config.env.workers * config.env.episodes_per_worker
    return min(episodes_per_collector, slots)
