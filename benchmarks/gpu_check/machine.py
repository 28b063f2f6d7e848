"""What the check runs on: the versions, the GPU and its peak speed."""

import os
import platform
import subprocess
import time
from importlib.metadata import PackageNotFoundError, version

import psutil
import torch

import vla_rl
from benchmarks.gpu_check.process import ROOT
from benchmarks.gpu_check.recipes import single_gpu_recipes
from benchmarks.gpu_check.record import Failed, Record
from vla_rl.runtime.profiling import GIB

_PACKAGES = ("transformers", "peft", "timm", "tensordict", "numpy", "triton", "bitsandbytes", "flash-attn", "mujoco")
# NVIDIA's figures for dense bfloat16 with float32 accumulation, by the name that torch reports.
DATA_SHEET_TFLOPS = {
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA L40S": 362,
    "NVIDIA L4": 121,
    "NVIDIA GeForce RTX 4090": 165,
    "NVIDIA GeForce RTX 3090": 71,
}
_MATMUL_SIZE = {"cuda": 8192, "cpu": 512}
_MATMUL_REPEATS = 10


def describe(record: Record, toy: bool) -> None:
    driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    record.update(
        commit=_output("git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"),
        versions=_versions(),
        system=f"{platform.system()} {platform.machine()}",
        cores=os.cpu_count(),
        host_memory_gib=psutil.virtual_memory().total / GIB,
        driver=driver,
    )
    if not toy and not torch.cuda.is_available():
        raise Failed(
            f"There is no GPU that torch {torch.__version__} can use (NVIDIA driver: {driver or 'none found'}). "
            "To test the check itself on a CPU, run: python -m benchmarks.gpu_check --toy"
        )

    device = torch.device("cpu" if toy else "cuda")
    gpu = None if toy else torch.cuda.get_device_name(device)
    record.update(device=device.type, gpu=gpu, stage="multiplying matrices")
    if not toy:
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        record.update(gpu_memory_gib={"total": total_bytes / GIB, "free": free_bytes / GIB})
    record.update(peak_tflops={"data_sheet": DATA_SHEET_TFLOPS.get(gpu), "matmul": _matmul_tflops(device)})
    record.update(single_gpu_recipes=single_gpu_recipes())


def _versions() -> dict[str, str | None]:
    versions = {
        "python": platform.python_version(),
        "vla-rl": vla_rl.__version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    for package in _PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            versions[package] = None
    return versions


def _output(*command: str) -> str | None:
    """Return the first line that a program prints, or None if it is absent or fails."""
    try:
        finished = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return finished.stdout.partition("\n")[0].strip()


def _matmul_tflops(device: torch.device) -> float:
    """Time a large bfloat16 product. Its values are random, since a GPU multiplies zeros faster."""
    size = _MATMUL_SIZE[device.type]
    left, right = torch.randn(2, size, size, dtype=torch.bfloat16, device=device)

    def time_products() -> float:
        started = time.perf_counter()
        for _ in range(_MATMUL_REPEATS):
            torch.mm(left, right)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - started

    seconds = min(time_products() for _ in range(4))  # the first loads the kernel and raises the clock
    return _MATMUL_REPEATS * 2 * size**3 / seconds / 1e12
