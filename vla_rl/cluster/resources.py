"""Whether this machine has room for a recipe's processes. `placement` answers that for a cluster."""

import warnings

import psutil
import torch

from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.runtime.devices import choose_device, default_threads
from vla_rl.runtime.profiling import GIB

# The least that a process takes for its libraries alone, not counting the pages that it shares with others.
_RANK_BYTES = 150 * 2**20
_WORKER_BYTES = 25 * 2**20


def check_resources(settings: ClusterSettings) -> None:
    """Refuse settings that this machine cannot run. A cluster's resources are checked on connecting."""
    if settings.cluster.address:
        return
    needed_gpus = settings.ranks + settings.actors
    available_gpus = torch.cuda.device_count()
    if choose_device(settings.device).type == "cuda" and needed_gpus > available_gpus:
        raise UserError(
            f"learner.ranks and rollout.actors need {needed_gpus} GPUs, but there are {available_gpus}. "
            "Lower them, or set run.device=cpu."
        )
    if settings.cluster.simulators != "beside":
        raise UserError("cluster.simulators=cpu_nodes needs a cluster. Set cluster.address.")
    _check_process_memory(settings)


def _check_process_memory(settings: ClusterSettings) -> None:
    """Refuse more processes than could even start. The kernel would end them, or other programs, without a word."""
    ranks_and_actors = settings.ranks + settings.actors
    workers = (settings.actors or settings.ranks) * settings.workers
    needed_bytes = ranks_and_actors * _RANK_BYTES + workers * _WORKER_BYTES
    total_bytes = psutil.virtual_memory().total
    if needed_bytes > total_bytes:
        raise UserError(
            f"{ranks_and_actors + workers:,} processes need at least {needed_bytes / GIB:.1f} GiB, and this machine "
            f"has {total_bytes / GIB:.1f}. Lower env.workers, learner.ranks or rollout.actors."
        )


def fit_ranks_to_machine(config: Config) -> Config:
    """Fall back to one rank if the recipe has too many for this machine. This is for commands that work with any."""
    if config.cluster.address:
        return config
    uses_gpus = choose_device(config.run.device).type == "cuda"
    max_ranks = torch.cuda.device_count() if uses_gpus else max(2, default_threads(1))
    if config.learner.ranks <= max_ranks:
        return config
    warnings.warn(f"This machine has no room for {config.learner.ranks} ranks. Using one.", stacklevel=1)
    return config.changed("learner", ranks=1, replicas=1, tensor_parallel=1)
