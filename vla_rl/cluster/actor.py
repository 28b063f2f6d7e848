"""The base class of the Ray actors that hold a model: the ranks and the rollout actors."""

import os
import queue
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ray
import torch
import torch.distributed as dist

from vla_rl.errors import UserError, WorkerError
from vla_rl.runtime.ranks import Ranks, use_network_interface

T = TypeVar("T")
CONTROL_GROUP = "control"  # the concurrency group of the methods that must answer while an actor is busy


class ActorLost(WorkerError):
    """An actor died, froze or lost its connection. A restart may fix that."""


class DisplayMessage(NamedTuple):
    """Output for the driver to show."""

    method: str  # the name of a `Display` method, or "warn" for a warning
    arguments: tuple[Any, ...]


class ClusterActor:
    """An actor that is also the `Display` of its own work.

    It queues what it is asked to show. The driver polls that queue, which doubles as the actor's heartbeat.
    """

    def __init__(self, name: str, ranks: Ranks, threads: int | None, working_dir: str) -> None:
        self.name = name
        self.ranks = ranks
        self._threads = threads
        self._messages: queue.SimpleQueue[DisplayMessage] = queue.SimpleQueue()
        warnings.showwarning = lambda message, *_, **__: self._warn(str(message))
        with suppress(OSError):
            os.chdir(working_dir)  # the driver's, so that relative paths mean the same
        use_network_interface(ray.util.get_node_ip_address())

    @property
    def device(self) -> torch.device:
        return torch.device(self.ranks.device or "cpu")

    def say(self, text: str) -> None:
        self._messages.put(DisplayMessage("say", (text,)))

    def progress(self, label: str, done: int, total: int) -> None:
        self._messages.put(DisplayMessage("progress", (label, done, total)))

    def _warn(self, text: str) -> None:
        self._messages.put(DisplayMessage("warn", (text,)))

    @ray.method(concurrency_group=CONTROL_GROUP)
    def pop_messages(self) -> list[DisplayMessage]:
        return [self._messages.get() for _ in range(self._messages.qsize())]

    def try_call(self, function: Callable[..., T], *arguments: Any) -> T | Exception:
        """Call the function. An error is returned rather than raised, so that Ray does not wrap it in its own."""
        try:
            self._check_shared_folder()
            self._configure_torch()
            return function(*arguments)
        except (UserError, WorkerError) as error:
            return error
        except Exception as error:
            if _is_connection_error(error):
                return ActorLost(f"{self.name} lost touch with the others: {error}")
            details = str(error) if type(error) is OSError else traceback.format_exc()
            return WorkerError(f"{self.name} failed.\n{details}")

    def _check_shared_folder(self) -> None:
        rendezvous_dir = Path(self.ranks.rendezvous_file).parent
        if not rendezvous_dir.is_dir():
            node = ray.util.get_node_ip_address()
            raise UserError(f"The node {node} cannot see {rendezvous_dir.parent}. Use a folder that all nodes share.")

    def _configure_torch(self) -> None:
        threads = self._threads or int(ray.get_runtime_context().get_assigned_resources()["CPU"])
        torch.set_num_threads(threads)
        if self.ranks.device == "cuda":
            torch.cuda.set_device(0)  # Ray shows each actor only its own GPU


def _is_connection_error(error: Exception) -> bool:
    """gloo raises a plain `RuntimeError`, which only the source path in its message tells apart."""
    return isinstance(error, dist.DistError | ray.exceptions.RayError) or "/gloo/" in str(error)


def get_results(calls: list[Any], timeout_s: float) -> list[Any]:
    """Wait for remote calls and return their results. Raise the first error that `try_call` returned."""
    results = ray.get(calls, timeout=timeout_s)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
