"""Demonstrations in HDF5 files, as vla-rl, LIBERO, OpenVLA, robomimic and MimicGen write them."""

from vla_rl.data.hdf5.reader import find_files, find_other_files, open_file, read_demonstrations
from vla_rl.data.hdf5.writer import write_task

__all__ = ["find_files", "find_other_files", "open_file", "read_demonstrations", "write_task"]
