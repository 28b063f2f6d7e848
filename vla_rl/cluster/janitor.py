"""Removes a private Ray instance when its owner ends, however it ends. Ray's agents would linger for a minute.

    janitor.py FOLDER

Its standard input is a pipe from the owner, which closes when the owner ends. The instance's processes are recognised
by FOLDER, which has a random name.
"""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def _belongs_to_instance(process: psutil.Process, folder: str) -> bool:
    """Ray's daemons have the folder in their command lines.

    Its agents overwrite their command lines and outlive their parent, but they write their logs into the folder.
    """
    session_prefix = f"/{Path(folder).name}/session_"
    command = " ".join(process.cmdline())
    open_files = process.open_files() if command.startswith("ray::") else []
    return session_prefix in command or any(session_prefix in file.path for file in open_files)


def _find_processes(folder: str) -> list[psutil.Process]:
    """Return the instance's processes and all their descendants."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if _belongs_to_instance(process, folder):
                processes += [process, *process.children(recursive=True)]
    return processes


def main(folder: str) -> None:
    sys.stdin.read()  # blocks until the owner ends
    processes = _find_processes(folder)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
