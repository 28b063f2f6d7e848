"""The driver's handle on a run's ranks and rollout actors. Import this only once Ray is confined and running."""

import secrets
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist

from vla_rl.cluster.actor import CONTROL_GROUP, ActorLost, ClusterActor, DisplayMessage
from vla_rl.cluster.placement import Placement
from vla_rl.cluster.rollout_actor import RolloutActor
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.cluster.simulators import RemoteWorker
from vla_rl.display import Display, Silent
from vla_rl.runtime.devices import release_memory
from vla_rl.runtime.ranks import Job, Ranks, init_process_group

_POLL_INTERVAL_S = 0.2
_STARTUP_TIMEOUT_S = 300  # the least time allowed for a first heartbeat: importing torch from a network disk is slow


class _Rank(ClusterActor):
    """One rank of the learner."""

    def run(self, job: Job, timeout_s: float) -> Exception | None:
        return self.try_call(self._run, job, timeout_s)

    def _run(self, job: Job, timeout_s: float) -> None:
        if not dist.is_initialized():
            store = dist.FileStore(self.ranks.rendezvous_file, -1)  # a TCP store would listen on every interface
            init_process_group(store, self.ranks, self.device, timeout_s)
        display = self if self.ranks.is_main else Silent()
        job(self.ranks, display)
        release_memory()


class ActorGroup:
    """Starts the actors, and runs one job after another on them. After a failure it can only be closed."""

    def __init__(
        self, settings: ClusterSettings, placement: Placement, device: str, threads: int | None, rendezvous_dir: Path
    ) -> None:
        self._faults = settings.faults
        self._placement = placement
        self._device = device
        self._threads = threads
        self._rendezvous_file = str(rendezvous_dir / secrets.token_hex(4))
        self._actors: dict[str, Any] = {}  # Ray's handles of the ranks and the rollout actors, by name

        options = placement.actor_options()
        rollout_actors = self._start(RolloutActor, "Rollout actor", options[: settings.actors])
        self._ranks = self._start(_Rank, "Rank", options[settings.actors :], rollout_actors)

        startup_timeout_s = max(_STARTUP_TIMEOUT_S, self._faults.heartbeat_timeout_s)
        self._heartbeat_timeouts = dict.fromkeys(self._actors, startup_timeout_s)

    def _start(
        self,
        actor_class: type[ClusterActor],
        role: str,
        options: list[dict[str, Any]],
        rollout_actors: tuple[Any, ...] = (),
    ) -> tuple[Any, ...]:
        """Start one actor for each set of Ray's options, and return their handles."""
        remote_class: Any = ray.remote(concurrency_groups={CONTROL_GROUP: 2})(actor_class)  # type: ignore[call-overload]
        handles = []
        for index, actor_options in enumerate(options):
            simulator_options = self._placement.simulator_options(index)
            ranks = Ranks(
                rank=index,
                world_size=len(options),
                device=self._device,
                start_worker=partial(RemoteWorker, simulator_options) if simulator_options else None,
                actors=rollout_actors,
                rendezvous_file=self._rendezvous_file,
            )
            name = f"{role} {index}"
            handle = remote_class.options(**actor_options).remote(name, ranks, self._threads, str(Path.cwd()))
            self._actors[name] = handle
            handles.append(handle)
        return tuple(handles)

    def run(self, job: Job, display: Display) -> None:
        """Run the job on every rank. Return when all have finished, and raise as soon as one fails."""
        pending = [rank.run.remote(job, self._faults.timeout_s) for rank in self._ranks]
        while pending:
            finished, pending = ray.wait(pending, num_returns=len(pending), timeout=_POLL_INTERVAL_S)
            self._show_messages(display)
            _raise_if_failed(finished)

    def _show_messages(self, display: Display) -> None:
        requests = {name: actor.pop_messages.remote() for name, actor in self._actors.items()}
        for name, request in requests.items():
            for message in self._wait_for_heartbeat(name, request):
                if message.method == "warn":
                    (text,) = message.arguments
                    warnings.warn(text, stacklevel=1)
                else:
                    getattr(display, message.method)(*message.arguments)

    def _wait_for_heartbeat(self, name: str, request: Any) -> list[DisplayMessage]:
        """Return an actor's answer to `pop_messages`, or raise `ActorLost` if it is dead or frozen."""
        timeout_s = self._heartbeat_timeouts[name]
        if not _finishes_within(request, timeout_s):
            raise ActorLost(f"{name} gave no sign of life for {timeout_s:g} s (faults.heartbeat_timeout_s).")
        try:
            messages: list[DisplayMessage] = ray.get(request)
        except ray.exceptions.RayError as error:
            raise ActorLost(f"{name} died: {error}") from None
        self._heartbeat_timeouts[name] = self._faults.heartbeat_timeout_s
        return messages

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)


def _finishes_within(call: Any, timeout_s: float) -> bool:
    """Wait in short steps, so that time for which the driver itself was suspended does not count."""
    for _ in range(round(timeout_s / _POLL_INTERVAL_S) + 1):
        finished, _pending = ray.wait([call], timeout=_POLL_INTERVAL_S)
        if finished:
            return True
    return False


def _raise_if_failed(finished_jobs: list[Any]) -> None:
    """When one rank fails, the others lose touch with it. So any other error is raised in preference to `ActorLost`."""
    try:
        errors = [error for error in ray.get(finished_jobs) if error]
    except ray.exceptions.RayError as error:
        raise ActorLost(f"A rank died: {error}") from None
    root_causes = [error for error in errors if not isinstance(error, ActorLost)]
    if root_causes:
        raise root_causes[0]
    if errors:
        raise errors[0]
