"""The devices that a command's ranks and rollout actors compute on."""

from dataclasses import dataclass
from typing import Self

import torch

from vla_rl.cluster.settings import ClusterSettings
from vla_rl.errors import UserError
from vla_rl.runtime.cuda_support import CudaSupport, explain_missing_gpu
from vla_rl.runtime.devices import choose_device, default_threads


@dataclass(frozen=True)
class Devices:
    processes: int
    threads: int  # of each
    gpus: tuple[str, ...] = ()  # the name of each one's GPU. Empty if they compute on the CPU
    nodes: int | None = None  # None without `cluster.address`
    fallback_cause: str | None = None  # why `run.device=auto` came to the CPU, and the fix

    @property
    def cpu_was_chosen(self) -> bool:
        return not self.gpus and self.fallback_cause is None

    @classmethod
    def of_this_machine(cls, device: str, threads: int | None, processes: int = 1) -> Self:
        """`device` and `threads` are the values of `run.device` and `run.threads`."""
        threads = threads or default_threads(processes)
        if choose_device(device).type == "cuda":
            gpus = tuple(torch.cuda.get_device_name(index) for index in range(processes))
            return cls(processes, threads, gpus)
        cause = explain_missing_gpu() if device == "auto" else None
        return cls(processes, threads, fallback_cause=cause)

    @classmethod
    def of_cluster(cls, settings: ClusterSettings, found: list[CudaSupport], uses_gpus: bool, threads: int) -> Self:
        """`found` has what each rank and actor finds on its node."""
        nodes = len({support.node for support in found})
        if uses_gpus:
            return cls(len(found), threads, tuple(_require_gpu(support) for support in found), nodes)
        cause = _explain_cpu_cluster(found) if settings.device == "auto" else None
        return cls(len(found), threads, nodes=nodes, fallback_cause=cause)


def _require_gpu(support: CudaSupport) -> str:
    """Ray counts GPUs that torch may be unable to use. Such a rank would fail at its first step."""
    if support.gpu is None:
        raise UserError(
            f"Ray gave a rank a GPU on {support.node} that torch cannot use. {support.problem} "
            "To do without GPUs, set run.device=cpu."
        )
    return support.gpu


def _explain_cpu_cluster(found: list[CudaSupport]) -> str:
    for support in found:
        if support.has_nvidia_gpu:
            return f"Ray lists no GPU, though {support.node} has one. Start Ray there with `--num-gpus`."
    return f"The cluster has no GPU. On {found[0].node}: {found[0].problem}"
