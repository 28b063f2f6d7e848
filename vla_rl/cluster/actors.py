"""Ranks as Ray actors, joined in one torch process group. Import this only once Ray is confined and running."""

import os
import queue
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist

from vla_rl.cluster.launch import Job
from vla_rl.display import Display, Silent
from vla_rl.errors import UserError, WorkerError
from vla_rl.ranks import Ranks

# Ranks wait for each other's episodes and for the merge of a save, either of which can take many minutes.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)
_POLL_S = 0.2


class _Rank:
    """It is also its job's display: the driver fetches the messages while the job runs in another thread."""

    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def say(self, text: str) -> None:
        self._messages.put(("say", (text,)))

    def progress(self, label: str, done: int, total: int) -> None:
        self._messages.put(("progress", (label, done, total)))

    def messages(self) -> list[tuple[str, tuple[Any, ...]]]:
        return [self._messages.get() for _ in range(self._messages.qsize())]

    def run(self, job: Job, ranks: Ranks, device: torch.device, threads: int, meeting: str) -> Exception | None:
        try:
            torch.set_num_threads(threads)
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
            if device.type == "cuda":
                torch.cuda.set_device(0)  # Ray shows each actor its own GPU alone
            store = dist.FileStore(meeting, ranks.size)  # a TCP store would listen on every interface
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(
                backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=_COLLECTIVE_TIMEOUT
            )
            job(ranks, self if ranks.first else Silent())
            dist.destroy_process_group()
        except (UserError, WorkerError) as error:
            return error
        except Exception:
            return WorkerError(f"Rank {ranks.rank} failed.\n{traceback.format_exc()}")
        return None


def run_actors(job: Job, size: int, device: torch.device, threads: int, display: Display) -> None:
    """Returns when every rank has finished, and raises as soon as one fails."""
    actor: Any = ray.remote(_Rank)
    actors = [
        actor.options(num_cpus=1, num_gpus=int(device.type == "cuda"), max_concurrency=2).remote() for _ in range(size)
    ]
    with tempfile.TemporaryDirectory() as folder:
        meeting = str(Path(folder, "store"))
        pending = [one.run.remote(job, Ranks(rank, size), device, threads, meeting) for rank, one in enumerate(actors)]
        try:
            while pending:
                finished, pending = ray.wait(pending, timeout=_POLL_S)
                for method, arguments in ray.get(actors[0].messages.remote()):
                    getattr(display, method)(*arguments)
                for error in ray.get(finished):
                    if error is not None:
                        raise error
        except ray.exceptions.RayError as error:
            raise WorkerError(f"A rank died. The same command resumes from the last save.\n{error}") from None
        finally:
            for one in actors:
                ray.kill(one)
