"""Clears a private Ray instance away when its owner ends, however it ends. Ray's agents would linger for a minute.

    janitor.py FOLDER

Its standard input is a pipe from the owner. The instance's daemons are known by FOLDER, which has a random name, in
their command lines.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str) -> None:
    sys.stdin.read()
    doomed = []
    for process in psutil.process_iter(["cmdline"]):
        if f"{folder}/session_" in " ".join(process.info["cmdline"] or ()):
            with suppress(psutil.Error):
                doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(doomed, timeout=2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
