"""The ranks and rollout actors of a run, as Ray actors. Import this only once Ray is confined and running."""

import secrets
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist

from vla_rl.cluster.member import CONTROL, ActorLost, ClusterActor
from vla_rl.cluster.placement import Placement
from vla_rl.cluster.rollouts import RolloutActor
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.cluster.simulators import RemoteWorker
from vla_rl.display import Display, Silent
from vla_rl.runtime.devices import release_memory
from vla_rl.runtime.ranks import Job, Ranks, init_process_group

_POLL_S = 0.2
_START_S = 300  # at least this long for a first sign of life: importing torch from a network disk is slow


class _Rank(ClusterActor):
    def run(self, job: Job, timeout_s: float) -> Exception | None:
        def work() -> None:
            if not dist.is_initialized():
                store = dist.FileStore(self.ranks.rendezvous_file, -1)  # a TCP store would listen on every interface
                init_process_group(store, self.ranks, torch.device(self.ranks.device or "cpu"), timeout_s)
            job(self.ranks, self if self.ranks.is_main else Silent())
            release_memory()

        return self.attempt(work)


class ActorGroup:
    """Runs one job after another. After a failure it is good only for closing."""

    def __init__(
        self, settings: ClusterSettings, placement: Placement, device: str, threads: int | None, shared: Path
    ) -> None:
        self._faults, self._members = settings.faults, dict[str, Any]()
        places, meeting = iter(placement.members()), str(shared / secrets.token_hex(4))

        def start(kind: type[ClusterActor], title: str, count: int, actors: tuple[Any, ...]) -> tuple[Any, ...]:
            remote: Any = ray.remote(concurrency_groups={CONTROL: 2})(kind)  # type: ignore[call-overload]
            for number in range(count):
                apart = placement.simulators(number)
                ranks = Ranks(number, count, device, partial(RemoteWorker, apart) if apart else None, actors, meeting)
                name = f"{title} {number}"
                self._members[name] = remote.options(**next(places)).remote(name, ranks, threads, str(Path.cwd()))
            return tuple(self._members[f"{title} {number}"] for number in range(count))

        actors = start(RolloutActor, "Rollout actor", settings.actors, ())
        self._ranks = start(_Rank, "Rank", settings.ranks, actors)
        self._patience = dict.fromkeys(self._members, max(_START_S, self._faults.heartbeat_timeout_s))

    def run(self, job: Job, display: Display) -> None:
        """Returns when every rank has finished, and raises as soon as one fails."""
        pending = [rank.run.remote(job, self._faults.timeout_s) for rank in self._ranks]
        while pending:
            finished, pending = ray.wait(pending, num_returns=len(pending), timeout=_POLL_S)
            self._listen(display)
            try:
                errors = [error for error in ray.get(finished) if error]
            except ray.exceptions.RayError as error:
                raise ActorLost(f"A rank died: {error}") from None
            if errors:
                raise next((error for error in errors if not isinstance(error, ActorLost)), errors[0])

    def _listen(self, display: Display) -> None:
        for name, asked in [(name, member.messages.remote()) for name, member in self._members.items()]:
            # Counted in short waits, so that time for which the driver itself was suspended does not count.
            for _ in range(round(self._patience[name] / _POLL_S) + 1):
                if ray.wait([asked], timeout=_POLL_S)[0]:
                    break
            else:
                raise ActorLost(
                    f"{name} gave no sign of life for {self._patience[name]:g} s (faults.heartbeat_timeout_s)."
                )
            try:
                messages = ray.get(asked)
            except ray.exceptions.RayError as error:
                raise ActorLost(f"{name} died: {error}") from None
            self._patience[name] = self._faults.heartbeat_timeout_s
            for method, arguments in messages:
                (warnings.warn if method == "warn" else getattr(display, method))(*arguments)

    def close(self) -> None:
        for member in self._members.values():
            ray.kill(member)
