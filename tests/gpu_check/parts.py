"""Parts of a check that end badly, each in its own way."""

import os
import resource
import signal
import subprocess
import sys
import time

from benchmarks.gpu_check.record import Skipped


def raises(record):
    record.update(stage="warming up", build_seconds=3)
    raise MemoryError("CUDA out of memory")


def skips(record):
    raise Skipped("It needs a larger card.")


def crashes(record):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    record.update(stage="timing")
    os.kill(os.getpid(), signal.SIGSEGV)


def hangs(record):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    record.update(stage="timing", child=child.pid)
    time.sleep(60)


def hangs_deaf(record):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    record.update(pid=os.getpid())
    time.sleep(60)
