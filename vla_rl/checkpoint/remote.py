"""A copy of a run in any storage that fsspec reaches, from which another machine can resume it.

The manifest `latest.json` lists the files of the copy. It is written last, so an upload that fails leaves the previous
copy whole.
"""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import fsspec

from vla_rl.errors import UserError
from vla_rl.files import atomic_write, check_format, new_folder, partial_path

FORMAT = 1
T = TypeVar("T")


class Remote:
    """The storage at `run.remote`. Every operation raises `OSError` if it fails or takes more than `timeout_s`."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.url = url
        self._timeout_s = timeout_s
        try:
            self._filesystem, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UserError(f"run.remote is {url}, which cannot be opened: {error}") from None
        self._root: str = root.rstrip("/")
        self._manifest = self._call_with_timeout(self._read_manifest)

    @property
    def iteration(self) -> int:
        """The iteration of the newest save in the copy, or 0 if nothing has been copied."""
        return int(self._manifest.get("iteration", 0))

    @property
    def identity(self) -> str | None:
        """The `run_identity` of the run that was copied."""
        return self._manifest.get("run")

    def read_config(self) -> bytes:
        """Return the content of the copy's `config.yaml`."""
        return self._call_with_timeout(self._read_file, "config.yaml")

    def check_writable(self) -> None:
        self._call_with_timeout(self._write_probe)

    def upload(self, run: Path, saves: list[Path], identity: str) -> None:
        """Copy the run with these `saves`, oldest first. Merged models are left out: they follow from the adapters."""
        self._call_with_timeout(self._upload, run, saves, identity)

    def download(self, run: Path) -> Path:
        """Fetch what the folder `run` lacks, and return its newest save."""
        self._call_with_timeout(self._download, run)
        return run / "saves" / f"{self.iteration:06d}"

    def _remote_path(self, name: str | Path) -> str:
        return f"{self._root}/{name}"

    def _read_file(self, name: str) -> bytes:
        return bytes(self._filesystem.cat_file(self._remote_path(name)))

    def _write_file(self, name: str, content: bytes) -> None:
        """Write under a scratch name and then rename, as `atomic_write` does on a local disk."""
        scratch = self._remote_path(partial_path(Path(name)))
        self._filesystem.pipe_file(scratch, content)
        self._filesystem.mv(scratch, self._remote_path(name))

    def _write_probe(self) -> None:
        probe = self._remote_path(".probe")
        self._filesystem.makedirs(self._root, exist_ok=True)
        self._filesystem.pipe_file(probe, b"")
        self._filesystem.rm(probe)

    def _read_manifest(self) -> dict[str, Any]:
        """Return the manifest, which is empty if nothing has been copied. Its `folders` lists each folder's files."""
        try:
            manifest = json.loads(self._read_file("latest.json"))
        except FileNotFoundError:
            return {}
        check_format(manifest.get("format"), FORMAT, Path("run.remote", "latest.json"))
        for folder, names in manifest["folders"].items():
            paths = [PurePosixPath(folder, name) for name in names]
            escapes_run = any(path.is_absolute() or ".." in path.parts for path in paths)
            if escapes_run or not _is_base_or_save(folder):
                raise UserError(f"{self.url}/latest.json names files outside a run.")
        return dict(manifest)

    def _upload(self, run: Path, saves: list[Path], identity: str) -> None:
        previous_manifest = self._read_manifest()
        if previous_manifest and previous_manifest != self._manifest:
            raise UserError(f"Another process is copying its saves to {self.url}. Stop it, or set another run.remote.")
        remote_folders = previous_manifest.get("folders", {})
        local_folders = {}
        for path in (run / "base", *saves):
            if path.is_dir():
                local_folders[str(path.relative_to(run))] = _list_files_to_upload(path)

        # A finished folder never changes, so only new ones are uploaded.
        for folder, names in local_folders.items():
            if folder not in remote_folders:
                self._upload_folder(run, folder, names)
        for name in ("config.yaml", "metrics.jsonl"):
            self._write_file(name, (run / name).read_bytes())

        manifest = {"format": FORMAT, "run": identity, "iteration": int(saves[-1].name), "folders": local_folders}
        self._write_file("latest.json", json.dumps(manifest).encode())
        self._manifest = manifest

        for folder in remote_folders.keys() - local_folders.keys():
            self._filesystem.rm(self._remote_path(folder), recursive=True)

    def _upload_folder(self, run: Path, folder: str, names: list[str]) -> None:
        for name in names:
            relative_path = Path(folder, name)
            self._filesystem.makedirs(self._remote_path(relative_path.parent), exist_ok=True)
            self._filesystem.put_file(str(run / relative_path), self._remote_path(relative_path))

    def _download(self, run: Path) -> None:
        with atomic_write(run / "metrics.jsonl") as scratch:
            self._filesystem.get_file(self._remote_path("metrics.jsonl"), str(scratch))
        for folder, names in sorted(self._manifest["folders"].items()):
            if not (run / folder).exists():
                self._download_folder(run, folder, names)

    def _download_folder(self, run: Path, folder: str, names: list[str]) -> None:
        with new_folder(run / folder) as scratch:
            for name in names:
                destination = scratch / name
                destination.parent.mkdir(parents=True, exist_ok=True)
                self._filesystem.get_file(self._remote_path(f"{folder}/{name}"), str(destination))

    def _call_with_timeout(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function in a thread, and turn a failure or a timeout into an `OSError`.

        fsspec's backends have no common timeout, nor common exceptions. The thread is a daemon, so that a call that
        hangs cannot keep the process from exiting.
        """
        future: Future[T] = Future()

        def call() -> None:
            try:
                future.set_result(function(*args))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        try:
            return future.result(self._timeout_s)
        except UserError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}" if future.done() else f"not done in {self._timeout_s:g} s"
            raise OSError(f"Cannot use run.remote, {self.url}: {cause}") from None


def _is_base_or_save(folder: str) -> bool:
    is_save = folder.startswith("saves/") and folder.removeprefix("saves/").isdecimal()
    return is_save or folder == "base"


def _list_files_to_upload(folder: Path) -> list[str]:
    """Return the relative paths of a folder's files, without those of a merged model."""
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return sorted(str(path) for path in paths if not path.is_relative_to("merged"))
