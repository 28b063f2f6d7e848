"""Clears a private Ray instance away when its owner ends, however it ends. Ray's agents would linger for a minute.

    janitor.py FOLDER

Its standard input is a pipe from the owner. The instance's processes are known by FOLDER, which has a random name.
"""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def _belongs(process: psutil.Process, folder: str) -> bool:
    """Daemons have it in their command lines. Agents overwrite theirs and outlive their parent, but log into it."""
    command = " ".join(process.cmdline())
    logs = [file.path for file in process.open_files()] if command.startswith("ray::") else []
    return any(f"/{Path(folder).name}/session_" in text for text in (command, *logs))


def main(folder: str) -> None:
    sys.stdin.read()
    doomed = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if _belongs(process, folder):
                doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(doomed, timeout=2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
