"""Asking a graphics driver a question in a process of its own, since a process cannot unload one."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

_PREFIX = "vla-rl probe: "  # tells the probe's answer from whatever a driver prints


class ProbeOutput(NamedTuple):
    answer: str  # empty if it gave none
    status: int
    stderr: str


def ask_new_process(module: str, environment: Mapping[str, str]) -> ProbeOutput:
    """Call the module's `run_probe` there, which answers by `print_answer`."""
    command = [sys.executable, "-P", "-c", f"from {module} import run_probe; run_probe()"]
    environment = {**environment, "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    _, _, after_prefix = process.stdout.partition(_PREFIX)
    answer, _, _ = after_prefix.partition("\n")
    return ProbeOutput(answer, process.returncode, process.stderr)


def print_answer(answer: str) -> None:
    sys.stdout.write(f"{_PREFIX}{answer}\n")
    sys.stdout.flush()
