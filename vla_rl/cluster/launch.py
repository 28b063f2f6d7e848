"""Running a function on every rank. One rank runs in this process and needs no Ray."""

from collections.abc import Callable

import torch

from vla_rl.config.schema import Config
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.ranks import Ranks, choose_device, default_threads, release_memory

Job = Callable[[Ranks, Display], None]


def check_resources(config: Config) -> None:
    wanted, present = config.learner.ranks, torch.cuda.device_count()
    if choose_device(config.run.device).type == "cuda" and wanted > present:
        raise UserError(f"learner.ranks is {wanted}, but there are {present} GPUs. Lower it, or set run.device=cpu.")


def run_on_ranks(job: Job, config: Config, display: Display) -> None:
    """Only the first rank's display is shown."""
    ranks = config.learner.ranks
    if ranks == 1:
        job(Ranks(), display)
        release_memory()
        return
    from vla_rl.cluster.embedded import embedded_ray

    device = choose_device(config.run.device)
    with embedded_ray(cpus=ranks, gpus=ranks if device.type == "cuda" else 0):
        from vla_rl.cluster.actors import run_actors

        run_actors(job, ranks, device, config.run.threads or default_threads(ranks), display)
