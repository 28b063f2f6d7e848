"""A copy of a run in any storage that fsspec reaches, from which another machine can resume it.

The manifest `latest.json` lists the files of the copy. It is written last, so an upload that fails leaves the previous
copy whole. Before the first upload an empty one is written, which shows that the storage is this run's.
"""

import json
import re
import secrets
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ValidationError

from vla_rl.checkpoint.checksums import without_merged
from vla_rl.checkpoint.lease import LEASE_FILE, require_held
from vla_rl.checkpoint.snapshot import RUN_FILES, RunSnapshot
from vla_rl.checkpoint.storage import Storage
from vla_rl.errors import UserError, name_some
from vla_rl.files import atomic_write, check_format
from vla_rl.folders import has_content, is_content, new_folder
from vla_rl.model_files import save_info
from vla_rl.model_files.save_info import SaveInfo

FORMAT = 1
_MANIFEST_FILE = "latest.json"
_FOLDER_NAME = re.compile(r"base|saves/[0-9]+")


class _Manifest(BaseModel):
    format: int
    run: str | None = None
    iteration: int
    folders: dict[str, list[str]]  # each one's files


class Remote:
    """The storage at `run.remote`. Every operation raises `OSError` if it fails or takes more than `timeout_s`."""

    def __init__(self, url: str, timeout_s: float) -> None:
        """This refuses storage that holds anything but the copy of a run."""
        self.url = url
        self.storage = Storage(url, timeout_s)
        self._manifest = self.storage.call(self._read_manifest)

    @property
    def iteration(self) -> int:
        """The iteration of the newest save in the copy, or 0 if nothing has been copied."""
        return self._manifest.iteration if self._manifest else 0

    @property
    def identity(self) -> str | None:
        """The `run_identity` of the run that was copied."""
        return self._manifest.run if self._manifest else None

    def read(self, name: str) -> bytes | None:
        """Return the content of one of the copy's files, or None if it has none of that name."""
        return self.storage.call(self.storage.read, name)

    def check_writable(self) -> None:
        self.storage.call(self._write_probe)

    def upload(self, snapshot: RunSnapshot, claim: Callable[[Path], bool] = Path.is_dir) -> None:
        """Copy a run. `claim` is called before each folder is read, and returns whether that is still there."""
        self.storage.call(self._upload, snapshot, claim)

    def download(self, run: Path) -> None:
        """Fetch what the folder `run` lacks."""
        self.storage.call(self._download, run)

    def _write_probe(self) -> None:
        probe = f".probe.{secrets.token_hex(4)}.partial"
        self.storage.write(probe, b"")
        self.storage.remove([probe])

    def _read_manifest(self) -> _Manifest | None:
        """Return the manifest, or None if the storage is empty."""
        content = self.storage.read(_MANIFEST_FILE)
        if content is None:
            names = [name for name in self.storage.names() if is_content(name) and name != LEASE_FILE]
            if names:
                raise UserError(f"{self.url} holds {name_some(names)}, but no copy of a run. Set another run.remote.")
            return None

        try:
            manifest = _Manifest.model_validate_json(content)
        except ValidationError:
            raise UserError(
                f"{self.url}/{_MANIFEST_FILE} is damaged, or not a run's. Set another run.remote."
            ) from None
        check_format(manifest.format, FORMAT, Path("run.remote", _MANIFEST_FILE))
        for folder, names in manifest.folders.items():
            paths = [PurePosixPath(folder, name) for name in names]
            escapes_run = any(path.is_absolute() or ".." in path.parts for path in paths)
            if escapes_run or not _FOLDER_NAME.fullmatch(folder):
                raise UserError(f"{self.url}/{_MANIFEST_FILE} names files outside a run.")
        return manifest

    def _write_manifest(self, identity: str, iteration: int, folders: dict[str, list[str]]) -> None:
        manifest = _Manifest(format=FORMAT, run=identity, iteration=iteration, folders=folders)
        self.storage.write(_MANIFEST_FILE, json.dumps(manifest.model_dump()).encode())
        self._manifest = manifest

    def _upload(self, snapshot: RunSnapshot, claim: Callable[[Path], bool]) -> None:
        run = snapshot.run
        require_held(self.storage, run)
        previous = self._read_manifest()
        if previous is None:
            self._write_manifest(snapshot.identity, iteration=0, folders={})
        elif previous.iteration and previous.run and previous.run != snapshot.identity:
            raise UserError(f"{self.url} now holds another run than {run}. Set another run.remote.")
        remote_folders = previous.folders if previous else {}

        folders = {}
        for folder in snapshot.folders:
            if claim(run / folder):
                folders[folder] = self._upload_folder(snapshot, folder, remote_folders.get(folder))
            elif run / folder == snapshot.newest_save:
                raise FileNotFoundError(f"{snapshot.newest_save} is gone")
        require_held(self.storage, run)  # the folders may have taken hours
        for name, content in snapshot.run_files.items():
            self.storage.write(name, content)
        self._write_manifest(snapshot.identity, int(snapshot.newest_save.name), folders)

        for folder in remote_folders.keys() - folders.keys():
            self.storage.remove(f"{folder}/{name}" for name in remote_folders[folder])

    def _upload_folder(self, snapshot: RunSnapshot, folder: str, listed: list[str] | None) -> list[str]:
        """Copy what the storage lacks of a folder, whose files the manifest has `listed`. Return its new list."""
        names = snapshot.folders[folder]
        info = snapshot.save_infos.get(folder)
        if listed is not None and self._is_same_folder(folder, info):
            lost = set(listed) - self.storage.files(folder)
            names = [name for name in names if name in lost]
        else:
            listed = names
        # `state.json` tells saves apart, so it goes last.
        for name in sorted(names, key=lambda name: name == save_info.FILE):
            if name == save_info.FILE and info is not None:
                self.storage.write(f"{folder}/{name}", info)
            else:
                self.storage.put(snapshot.run / folder / name, f"{folder}/{name}")
        return listed

    def _is_same_folder(self, folder: str, local_content: bytes | None) -> bool:
        """A finished folder never changes, but a save is made again after a run has gone back to an earlier one."""
        if folder == "base":
            return True
        remote_info = _parse_save_info(self.storage.read(f"{folder}/{save_info.FILE}"))
        local_info = _parse_save_info(local_content)
        if remote_info is None:
            return False
        if local_info is None:  # the damage is on this side
            return True
        return without_merged(remote_info.checksums) == without_merged(local_info.checksums)

    def _download(self, run: Path) -> None:
        assert self._manifest
        for name in RUN_FILES:
            content = self.storage.read(name)
            if content is not None:
                with atomic_write(run / name) as scratch:
                    scratch.write_bytes(content)
        for folder, names in sorted(self._manifest.folders.items()):
            if not has_content(run / folder):
                self._download_folder(run, folder, names)

    def _download_folder(self, run: Path, folder: str, names: list[str]) -> None:
        with new_folder(run / folder) as scratch:
            for name in names:
                try:
                    self.storage.get(f"{folder}/{name}", scratch / name)
                except FileNotFoundError:
                    if folder == "base":  # in a save, the checksums tell, and an earlier one may be whole
                        raise


def _parse_save_info(content: bytes | None) -> SaveInfo | None:
    try:
        return SaveInfo.model_validate_json(content or "")
    except ValidationError:
        return None
