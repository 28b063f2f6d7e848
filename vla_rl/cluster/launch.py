"""Runs jobs on every rank, and runs them again when a rank is lost. A single rank needs no Ray.

Ray reads its environment when it is imported, so the modules that import it are imported only once it is configured.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch.distributed as dist

from vla_rl.cluster.embedded import embedded_ray, existing_ray
from vla_rl.cluster.hardware import Devices
from vla_rl.cluster.resources import check_resources
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.schema import Config
from vla_rl.display import Display
from vla_rl.errors import WorkerError
from vla_rl.learner.sharding import ParallelModel
from vla_rl.policies.agent import Agent
from vla_rl.rollout.rollouts import LocalRollouts, Rollouts, RolloutSpec
from vla_rl.runtime.cuda_support import probe_cuda
from vla_rl.runtime.devices import choose_device, default_threads, release_memory
from vla_rl.runtime.ranks import Job, Ranks, init_process_group, use_network_interface
from vla_rl.sim.rendering.info import RendererInfo, RendererProbe

if TYPE_CHECKING:
    from vla_rl.cluster.actor_group import ActorGroup

_STORE_BYTES = 200 * 2**20  # of Ray's object store, which spills what exceeds it to disk
_STORE_BYTES_WITH_ACTORS = 2 * 2**30  # has room for rollouts on their way to the ranks


class Cluster:
    """The processes that run a command's jobs. The ranks start with the first job, and stay for the next."""

    def __init__(self, settings: ClusterSettings, shared_dir: Path | None = None) -> None:
        """`shared_dir` is a folder that every node sees. It must exist by the time of the first job."""
        self._settings = settings
        self._shared_dir = shared_dir
        self._threads = settings.threads
        self._num_processes = settings.ranks + settings.actors
        self._uses_ray = self._num_processes > 1 or settings.cluster.address is not None
        self._cleanup = ExitStack()
        self._group: ActorGroup | None = None
        self._restarts = 0

    @classmethod
    def without_actors(cls, config: Config, out: Path) -> Self:
        """Make the cluster of a command that writes to `out` and has no use for a recipe's rollout actors."""
        settings = replace(ClusterSettings.from_config(config), actors=0)
        out = out.resolve()
        return cls(settings, out if out.is_dir() else out.parent)  # the parent of a folder that exists may be read-only

    def __enter__(self) -> Self:
        check_resources(self._settings)
        if self._uses_ray:
            with ExitStack() as cleanup:
                self._connect(cleanup)
                self._reserve(cleanup)
                self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _connect(self, cleanup: ExitStack) -> None:
        """Connect to the cluster that the settings name, or else start a private Ray of the right size."""
        settings = self._settings
        if settings.cluster.address:
            cleanup.enter_context(existing_ray(settings.cluster.address))
            return
        cpus = self._num_processes * (1 + settings.workers)
        gpus = self._num_processes if choose_device(settings.device).type == "cuda" else 0
        store_bytes = _STORE_BYTES_WITH_ACTORS if settings.actors else _STORE_BYTES
        cleanup.enter_context(embedded_ray(cpus, gpus, store_bytes))
        self._threads = settings.threads or default_threads(self._num_processes)

    def _reserve(self, cleanup: ExitStack) -> None:
        """Choose the device by what the cluster has, and reserve room for every process."""
        from vla_rl.cluster.placement import Placement, cluster_has_gpus

        self._device = self._settings.device
        if self._device == "auto":
            self._device = "cuda" if cluster_has_gpus() else "cpu"
        self._placement = Placement(self._settings, use_gpus=self._device == "cuda")
        self._placement.check()
        self._placement.reserve()
        cleanup.callback(self._placement.release)

    def devices(self) -> Devices:
        """Return what the ranks and rollout actors compute on. Ask before the first job, which takes their places."""
        settings = self._settings
        if not settings.cluster.address:
            return Devices.of_this_machine(settings.device, settings.threads, self._num_processes)
        from vla_rl.cluster.survey import survey

        places = self._placement.actor_options()
        found = survey(probe_cuda, places, settings.faults.timeout_s)
        threads = settings.threads or int(places[0]["num_cpus"])
        return Devices.of_cluster(settings, found, uses_gpus=self._device == "cuda", threads=threads)

    def renderers(self, probe: RendererProbe) -> list[RendererInfo]:
        """Return what draws the frames, wherever simulators run. Ask before the first job."""
        settings = self._settings
        # Ranks with GPUs may differ even on this machine, since each is shown only its own.
        if not self._uses_ray or (not settings.cluster.address and self._device == "cpu"):
            return [probe()]
        from vla_rl.cluster.survey import survey

        return survey(probe, self._placement.rendering_options(), settings.faults.timeout_s)

    def run(self, job: Job, display: Display) -> None:
        """Run the job on every rank, and show the main rank's output.

        The job is run again if an actor is lost, so it must be able to continue from what it last stored.
        """
        if self._uses_ray:
            self._run_on_ray(job, display)
        else:
            self._run_in_process(job, display)

    def _run_on_ray(self, job: Job, display: Display) -> None:
        from vla_rl.cluster.actor import ActorLost

        while True:
            if self._group is None:
                self._group = self._start_group()
            try:
                self._group.run(job, display)
                return
            except BaseException as error:
                self._group.close()
                self._group = None
                if not isinstance(error, ActorLost):
                    raise
                self._prepare_restart(error)

    def _start_group(self) -> "ActorGroup":
        from vla_rl.cluster.actor_group import ActorGroup

        temp_dir = tempfile.TemporaryDirectory(
            prefix=".ranks.", suffix=".partial", dir=self._shared_dir, ignore_cleanup_errors=True
        )
        rendezvous_dir = Path(self._cleanup.enter_context(temp_dir)).resolve()
        return ActorGroup(self._settings, self._placement, self._device, self._threads, rendezvous_dir)

    def _prepare_restart(self, cause: WorkerError) -> None:
        """Reserve room anew, since a node may be gone. Give up after `faults.rank_restarts` restarts."""
        self._restarts += 1
        limit = self._settings.faults.rank_restarts
        if self._restarts > limit:
            raise WorkerError(f"{cause}\nThe ranks were restarted {limit} times. The same command resumes.") from None
        warnings.warn(f"{cause}\nRestarting the ranks from the last save ({self._restarts} of {limit}).", stacklevel=1)
        self._placement.release()
        self._placement.reserve()

    def _run_in_process(self, job: Job, display: Display) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(release_memory)
            if self._settings.offload:  # FSDP does the offloading, and it needs a process group even for one rank
                use_network_interface("127.0.0.1")
                device = choose_device(self._settings.device)
                init_process_group(dist.HashStore(), Ranks(), device, self._settings.faults.timeout_s)
                cleanup.callback(dist.destroy_process_group)
            job(Ranks(), display)


def count_runs_that_fit(address: str, all_settings: Iterable[ClusterSettings]) -> int:
    """Return how many of the largest of some runs a cluster has room for at once, and at least 1."""
    with existing_ray(address):
        from vla_rl.cluster.placement import Placement, cluster_has_gpus

        counts = []
        for settings in all_settings:
            use_gpus = settings.device == "cuda" or (settings.device == "auto" and cluster_has_gpus())
            counts.append(Placement(settings, use_gpus).count_runs_that_fit())
    return max(1, min(counts))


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
    actor_rollouts.close()  # skipped after an error: the actors may be busy or frozen, and are killed anyway
