"""The check that a run's disks have room."""

import shutil

from vla_rl.doctor.context import CheckContext
from vla_rl.doctor.preflight import check_disk, existing_parent
from vla_rl.doctor.units import format_bytes
from vla_rl.runtime.profiling import GIB


def check_disk_space(context: CheckContext) -> str:
    config = context.config
    saves = config.run.keep_saves + 1  # an old one is removed only once the new one is written
    if config.run.keep_best:
        saves += 1
    needed = 2 * context.save_size.merged_model + saves * context.save_size.training_state

    rounds = 1 + config.algo.refills
    rows_per_round = context.max_rows + config.rollout.episodes  # each episode's final observation has a row too
    buffer_bytes = rounds * rows_per_round * config.rollout.keep_iterations * context.memory.row
    buffer_spills = buffer_bytes > config.rollout.spill_gib * GIB * config.learner.ranks
    if buffer_spills:
        needed += buffer_bytes

    check_disk(context.run, needed)
    free = shutil.disk_usage(existing_parent(context.run)).free
    buffer_place = "that" if buffer_spills else "memory"
    return (
        f"up to {format_bytes(needed)}; the buffer takes up to {format_bytes(buffer_bytes)} of {buffer_place}; "
        f"{format_bytes(free)} are free"
    )
