"""What ranks and rollout actors have in common as Ray actors."""

import os
import queue
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import ray
import torch
import torch.distributed as dist

from vla_rl.errors import UserError, WorkerError
from vla_rl.runtime.ranks import Ranks, use_network_interface

T = TypeVar("T")
CONTROL = "control"  # the concurrency group of the methods that answer while a member is at work


class ActorLost(WorkerError):
    """A member died, froze or lost its connection, which a restart may mend."""


class ClusterActor:
    """It is also its work's display: the driver fetches the messages, and so knows that it is alive."""

    def __init__(self, title: str, ranks: Ranks, threads: int | None, folder: str) -> None:
        self.title, self.ranks, self._threads = title, ranks, threads
        self._messages: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
        warnings.showwarning = lambda message, *_, **__: self._messages.put(("warn", (str(message),)))
        with suppress(OSError):
            os.chdir(folder)  # the driver's, for relative paths
        use_network_interface(ray.util.get_node_ip_address())

    def say(self, text: str) -> None:
        self._messages.put(("say", (text,)))

    def progress(self, label: str, done: int, total: int) -> None:
        self._messages.put(("progress", (label, done, total)))

    @ray.method(concurrency_group=CONTROL)
    def messages(self) -> list[tuple[str, tuple[Any, ...]]]:
        return [self._messages.get() for _ in range(self._messages.qsize())]

    def attempt(self, work: Callable[[], T]) -> T | Exception:
        """An error is returned, not raised, so that Ray does not rewrap it."""
        try:
            if not (shared := Path(self.ranks.rendezvous_file).parent).is_dir():
                node = ray.util.get_node_ip_address()
                raise UserError(f"The node {node} cannot see {shared.parent}. Use a folder that all nodes share.")
            torch.set_num_threads(self._threads or int(ray.get_runtime_context().get_assigned_resources()["CPU"]))
            if self.ranks.device == "cuda":
                torch.cuda.set_device(0)  # Ray shows each actor its own GPU alone
            return work()
        except (UserError, WorkerError) as error:
            return error
        except Exception as error:
            if isinstance(error, dist.DistError | ray.exceptions.RayError) or "/gloo/" in str(error):
                return ActorLost(f"{self.title} lost touch with the others: {error}")
            return WorkerError(f"{self.title} failed.\n{error if type(error) is OSError else traceback.format_exc()}")


def results(pending: list[Any], timeout_s: float) -> list[Any]:
    """Of calls that went through `attempt`."""
    values = ray.get(pending, timeout=timeout_s)
    for value in values:
        if isinstance(value, Exception):
            raise value
    return values
