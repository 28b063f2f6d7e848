"""Noticing that an input changes while a command is using it."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from vla_rl.model_files.checksums import Checksums, changed_names, checksum, checksum_files, file_stamp, name_files


class WatchedFiles:
    """Files with the checksums that they had at first. A file is read again only if it has been written since."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._paths = dict(paths)
        self._names = {path: name for name, path in paths.items()}
        self._stamps = {name: file_stamp(path) for name, path in paths.items()}
        self.checksums = checksum_files(paths)

    @classmethod
    def of(cls, paths: Iterable[Path]) -> Self:
        return cls(name_files(paths))

    def only(self, paths: Iterable[Path]) -> Self:
        """Return a watch of some of the files, as they were at first."""
        names = [self._names[path] for path in paths]
        watch = copy.copy(self)
        watch._paths = {name: self._paths[name] for name in names}
        watch.checksums = {name: self.checksums[name] for name in names}
        return watch

    def current_checksums(self) -> Checksums:
        """A file that is gone is left out."""
        current = {}
        for name, path in self._paths.items():
            if path.is_file():
                is_untouched = file_stamp(path) == self._stamps[name]
                current[name] = self.checksums[name] if is_untouched else checksum(path)
        return current

    def changed(self) -> list[str]:
        return changed_names(self.checksums, self.current_checksums())
