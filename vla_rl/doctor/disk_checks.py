"""The check that a run's disks have room."""

import shutil
from pathlib import Path

from vla_rl.doctor.context import CheckContext
from vla_rl.doctor.disk_space import peak_save_bytes
from vla_rl.doctor.preflight import SAVES_FIX, check_disk, check_spill_folder, existing_parent
from vla_rl.doctor.units import format_bytes
from vla_rl.run_spec import spill_folder
from vla_rl.runtime.profiling import GIB

_SPILL_FIX = "or set rollout.spill_dir to a folder on another disk"


def check_disk_space(context: CheckContext) -> str:
    config = context.config
    rounds = 1 + config.algo.refills
    rows_per_round = context.max_rows + config.rollout.episodes  # each episode's final observation has a row too
    buffer_bytes = rounds * rows_per_round * config.rollout.keep_iterations * context.memory.row
    buffer_spills = buffer_bytes > config.rollout.spill_gib * GIB * config.learner.ranks
    save_bytes = _peak_with_saved_rows(context, rounds)

    buffer_place = "rollout.spill_dir" if buffer_spills else "memory"
    finding = f"up to {format_bytes(save_bytes)} for saves; the buffer takes up to {format_bytes(buffer_bytes)} of "
    finding += buffer_place
    if config.run.gpu_memory_gib is not None:
        return f"{finding}; this machine's disks are not checked, since the plan is for another"

    check_spill_folder(config)
    saves = context.run / "saves"  # which may be a link to another disk
    spill = spill_folder(config)
    spills_here = buffer_spills and not config.cluster.address
    if spills_here and _device(spill) == _device(saves):
        check_disk(saves, save_bytes + buffer_bytes, f"{SAVES_FIX}, {_SPILL_FIX}")
        return f"{finding}, on the same disk; {_describe_free(saves)} are free"
    check_disk(saves, save_bytes)
    if spills_here:
        check_disk(spill, buffer_bytes, _SPILL_FIX)
        return f"{finding}; {_describe_free(saves)} and {_describe_free(spill)} are free"
    return f"{finding}; {_describe_free(saves)} are free for saves"


def _peak_with_saved_rows(context: CheckContext, rounds: int) -> int:
    """A save also holds the rows that the next iteration will still train on."""
    config = context.config
    saved_iterations = min(config.rollout.keep_iterations - 1, config.run.iterations)
    saved_row_bytes = saved_iterations * rounds * context.max_rows * context.memory.row
    size = context.save_size._replace(training_state=context.save_size.training_state + saved_row_bytes)
    return peak_save_bytes(config.run, context.run, size, config.eval.every)


def _device(folder: Path) -> int:
    return existing_parent(folder).stat().st_dev


def _describe_free(folder: Path) -> str:
    return format_bytes(shutil.disk_usage(existing_parent(folder)).free)
