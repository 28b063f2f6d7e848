"""Running jobs on every rank, and running them again when a rank is lost. One rank alone needs no Ray."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
import torch.distributed as dist

from vla_rl.cluster.embedded import embedded_ray, existing_ray
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.schema import Config
from vla_rl.display import Display
from vla_rl.errors import UserError, WorkerError
from vla_rl.learner.sharding import ParallelModel
from vla_rl.policies.agent import Agent
from vla_rl.rollout.rollouts import LocalRollouts, Rollouts, RolloutSpec
from vla_rl.runtime.devices import choose_device, default_threads, release_memory
from vla_rl.runtime.ranks import Job, Ranks, init_process_group, use_network_interface

if TYPE_CHECKING:
    from vla_rl.cluster.actors import ActorGroup

# Room for rollouts on their way to the ranks. Ray spills what exceeds it to disk.
_STORE_BYTES, _STORE_BYTES_WITH_ACTORS = 200 * 2**20, 2 * 2**30


def check_resources(settings: ClusterSettings) -> None:
    """Those of this machine. A cluster's are checked on connecting."""
    if settings.cluster.address:
        return
    wanted, present = settings.ranks + settings.actors, torch.cuda.device_count()
    if choose_device(settings.device).type == "cuda" and wanted > present:
        raise UserError(
            f"learner.ranks and rollout.actors need {wanted} GPUs, but there are {present}. "
            "Lower them, or set run.device=cpu."
        )
    if settings.cluster.simulators != "beside":
        raise UserError("cluster.simulators=cpu_nodes needs a cluster. Set cluster.address.")


class Cluster:
    """`shared` is a folder that every node sees, and that exists by the time of the first job. The ranks start with
    that job, and stay for the next."""

    def __init__(self, settings: ClusterSettings, shared: Path | None = None) -> None:
        self._settings, self._shared, self._stack = settings, shared, ExitStack()
        self._members = settings.ranks + settings.actors
        self._on_ray = self._members > 1 or settings.cluster.address is not None
        self._group: ActorGroup | None = None
        self._restarts = 0

    def __enter__(self) -> Self:
        check_resources(self._settings)
        if self._on_ray:
            with ExitStack() as stack:
                self._connect(stack)
                self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _connect(self, stack: ExitStack) -> None:
        settings, self._threads = self._settings, self._settings.threads
        if settings.cluster.address:
            stack.enter_context(existing_ray(settings.cluster.address))
        else:
            gpus = self._members * (choose_device(settings.device).type == "cuda")
            store = _STORE_BYTES_WITH_ACTORS if settings.actors else _STORE_BYTES
            stack.enter_context(embedded_ray(self._members * (1 + settings.workers), gpus, store))
            self._threads = self._threads or default_threads(self._members)
        from vla_rl.cluster.placement import Placement, has_gpus

        self._device = settings.device if settings.device != "auto" else "cuda" if has_gpus() else "cpu"
        self._placement = Placement(settings, self._device == "cuda")
        self._placement.check()
        self._placement.reserve()
        stack.callback(self._placement.release)

    def run(self, job: Job, display: Display) -> None:
        """Only the first rank's display is shown. A job must be able to start again from what it last stored."""
        if not self._on_ray:
            return self._run_here(job, display)
        from vla_rl.cluster.actors import ActorGroup
        from vla_rl.cluster.member import ActorLost

        while True:
            if self._group is None:
                meetings = tempfile.TemporaryDirectory(".partial", ".ranks.", self._shared, ignore_cleanup_errors=True)
                folder = Path(self._stack.enter_context(meetings)).resolve()
                self._group = ActorGroup(self._settings, self._placement, self._device, self._threads, folder)
            try:
                return self._group.run(job, display)
            except BaseException as error:
                self._group.close()
                self._group = None
                if not isinstance(error, ActorLost):
                    raise
                self._recover(error)

    def _recover(self, cause: WorkerError) -> None:
        self._restarts, limit = self._restarts + 1, self._settings.faults.rank_restarts
        if self._restarts > limit:
            raise WorkerError(f"{cause}\nThe ranks were restarted {limit} times. The same command resumes.") from None
        warnings.warn(f"{cause}\nRestarting the ranks from the last save ({self._restarts} of {limit}).", stacklevel=1)
        self._placement.release()
        self._placement.reserve()

    def _run_here(self, job: Job, display: Display) -> None:
        with ExitStack() as stack:
            stack.callback(release_memory)
            if self._settings.offload:  # which is FSDP's, and so needs a group even of one
                use_network_interface("127.0.0.1")
                device = choose_device(self._settings.device)
                init_process_group(dist.HashStore(), Ranks(), device, self._settings.faults.timeout_s)
                stack.callback(dist.destroy_process_group)
            job(Ranks(), display)


def fit_to_machine(config: Config) -> Config:
    """For a command that can do without a recipe's ranks."""
    if config.cluster.address:
        return config
    cuda = choose_device(config.run.device).type == "cuda"
    if config.learner.ranks > (torch.cuda.device_count() if cuda else max(2, default_threads(1))):
        warnings.warn(f"This machine has no room for {config.learner.ranks} ranks. Using one.", stacklevel=1)
        return config.changed("learner", ranks=1, replicas=1, tensor_parallel=1)
    return config


def ranks_only(config: Config, out: Path) -> Cluster:
    """For a command that writes to `out`, and has no use for a recipe's rollout actors."""
    return Cluster(replace(ClusterSettings.from_config(config), actors=0), out.resolve().parent)


@contextmanager
def open_rollouts(
    spec: RolloutSpec, model: ParallelModel, build_agent: Callable[[], Agent], ranks: Ranks
) -> Iterator[Rollouts]:
    """Collect in this process, or through the rollout actors, each of which calls `build_agent` for its own copy."""
    if not ranks.actors:
        with closing(LocalRollouts(spec, model.actor, model.gather_weights, ranks)) as local_rollouts:
            yield local_rollouts
        return
    from vla_rl.cluster.rollouts import ActorRollouts

    actor_rollouts = ActorRollouts(spec, model.agent, build_agent, ranks)
    yield actor_rollouts
    actor_rollouts.close()  # not after an error: that ends the actors, and they may be busy or frozen
