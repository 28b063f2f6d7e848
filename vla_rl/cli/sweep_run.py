"""One run of a sweep: `train-vla`, in a process that stops when its input closes, as it does when the sweep ends."""

import os
import signal
import sys
import threading

from vla_rl.cli import train_main


def _stop_with_sweep(descriptor: int) -> None:
    os.read(descriptor, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    from_sweep = os.dup(sys.stdin.fileno())
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())  # so that nothing else waits on the pipe
    threading.Thread(target=_stop_with_sweep, args=[from_sweep], daemon=True).start()
    sys.exit(train_main())
