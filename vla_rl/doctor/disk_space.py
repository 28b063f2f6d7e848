"""How much disk a run's saves take at their peak."""

import math
from pathlib import Path
from typing import NamedTuple

from vla_rl.checkpoint.saves import kept_saves, saved_iteration
from vla_rl.config import schema
from vla_rl.folders import has_content
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy
from vla_rl.policies.lora.inject import DEFAULT_ADAPTER, adapter_of

_HEADER_BYTES = 8 * 2**10  # for each parameter: the state stores its weight, moments and step as archives of their own


class SaveSize(NamedTuple):
    """The bytes of one save."""

    merged_model: int
    training_state: int  # the rest of it


def estimate_save_size(agent: Agent) -> SaveSize:
    """What trains is stored with Adam's two moments. The policy's LoRA is in both the state and the adapter."""
    training_state = 0
    for name, parameter in agent.trainable().items():
        is_policy_lora = name.startswith("policy.") and adapter_of(name) == DEFAULT_ADAPTER
        copies = 4 if is_policy_lora else 3
        training_state += copies * parameter.nbytes + _HEADER_BYTES
    return SaveSize(_merged_bytes(agent.policy), training_state)


def peak_save_bytes(settings: schema.Run, run: Path, size: SaveSize, validate_every: int | None = None) -> int:
    """Return the most that the saves of the run in the folder `run` will take, beyond what they take now."""
    new_saves = _count_new_saves(settings, saved_iteration(run), validate_every)
    existing = [save for save in kept_saves(run) if not save.is_symlink()]  # a link is to another disk
    has_merged_model = bool(existing) and has_content(existing[-1] / "merged")
    present = len(existing) * size.training_state + has_merged_model * size.merged_model
    if not new_saves:
        return 0 if has_merged_model else size.merged_model

    # Older saves are pruned only once a new one is whole.
    merged_on_the_way = size.merged_model if settings.merge == "every_save" else 0
    writing_first = present + size.training_state + merged_on_the_way
    kept = settings.keep_saves + settings.keep_best + _count_milestones(settings, iterations_done=0)
    finished = min(len(existing) + new_saves, kept) * size.training_state + size.merged_model
    peak = max(writing_first, finished)
    if new_saves > 1:
        held_by_upload = 1 if settings.remote else 0
        earlier = min(len(existing) + new_saves - 1, kept + held_by_upload)
        writing_last = (earlier + 1) * size.training_state + 2 * merged_on_the_way
        peak = max(peak, writing_last)
    return peak - present


def _count_new_saves(settings: schema.Run, iterations_done: int, validate_every: int | None) -> int:
    """A run saves at its end, and at each multiple of three periods. Where two coincide, this may count both."""
    if iterations_done >= settings.iterations:
        return 0
    periods = {period for period in (settings.save_every, settings.keep_every, validate_every) if period}
    saves = 1
    for period in periods:
        if not any(period % other == 0 for other in periods - {period}):
            saves += (settings.iterations - 1) // period - iterations_done // period
    return saves


def _count_milestones(settings: schema.Run, iterations_done: int) -> int:
    """Count the saves that `run.keep_every` has yet to keep."""
    if settings.keep_every is None:
        return 0
    return settings.iterations // settings.keep_every - iterations_done // settings.keep_every


def _merged_bytes(policy: Policy) -> int:
    """A merged model is as large as its base's files. One that has no files is counted in bfloat16."""
    specs = policy.weights.specs.values() if hasattr(policy, "weights") else ()
    stored_bytes = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
    return stored_bytes or 2 * sum(parameter.numel() for parameter in policy.parameters())
