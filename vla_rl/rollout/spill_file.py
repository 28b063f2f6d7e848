"""A column of the buffer that is kept on the disk."""

import mmap
import os
import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor


class SpillFile:
    """A sparse file of rows. It has no name, so it goes when the process does.

    It is read through a mapping, but written by system calls: on a full disk, those raise an error, while a write to
    the mapping would kill the process with SIGBUS.
    """

    def __init__(self, folder: Path, rows: int, row_bytes: int) -> None:
        self._folder = folder
        self._row_bytes = row_bytes
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        try:
            self._file.truncate(rows * row_bytes)
        except OSError as error:
            raise self._explain(error) from None
        self.memory = mmap.mmap(self._file.fileno(), rows * row_bytes)

    def write(self, row: int, values: Tensor) -> None:
        remaining = values.contiguous().view(-1).view(torch.uint8).numpy().data
        offset = row * self._row_bytes
        try:
            while remaining:
                written = os.pwrite(self._file.fileno(), remaining, offset)
                remaining = remaining[written:]
                offset += written
        except OSError as error:
            raise self._explain(error) from None

    def _explain(self, error: OSError) -> OSError:
        return OSError(
            f"Cannot keep the buffer in {self._folder}: {error.strerror}. Make room, set rollout.spill_dir, or raise "
            "rollout.spill_gib to keep it in memory.\nEarlier saves are whole. The same command resumes."
        )
