"""The process that runs one part: `python -m benchmarks.gpu_check.worker MODULE:FUNCTION ARGUMENTS RECORD_FILE`."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
import traceback
from pathlib import Path

from benchmarks.gpu_check.record import Failed, Record, Skipped

_TRACEBACK_FRAMES = 12


def main(function: str, arguments: str, record_file: str) -> None:
    stderr = os.dup(sys.stderr.fileno())  # pytest redirects the original
    faulthandler.enable(stderr, all_threads=False)
    faulthandler.register(signal.SIGTERM, stderr, all_threads=False, chain=True)  # shows where a part hung

    record = Record(Path(record_file))
    try:
        pkgutil.resolve_name(function)(record, **json.loads(arguments))
    except Skipped as reason:
        record.update(status="skipped", message=str(reason))
    except Failed as reason:
        record.update(status="failed", message=str(reason))
    except Exception as error:
        frames = traceback.format_exc(limit=-_TRACEBACK_FRAMES)
        record.update(status="failed", message=f"{type(error).__name__}: {error}", traceback=frames)
    else:
        record.update(status="passed", stage="done")


if __name__ == "__main__":
    main(*sys.argv[1:])
