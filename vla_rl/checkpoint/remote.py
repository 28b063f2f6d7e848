"""A copy of a run in any storage that fsspec reaches, from which another machine can resume it.

`latest.json` lists the files of the copy and is written last, so an upload that fails leaves the previous copy whole.
"""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import fsspec

from vla_rl.errors import UserError
from vla_rl.files import check_format, new_folder

FORMAT = 1
T = TypeVar("T")


class Remote:
    def __init__(self, url: str, timeout_s: float) -> None:
        self.url, self._timeout_s = url, timeout_s
        try:
            self._storage, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UserError(f"run.remote is {url}, which cannot be opened: {error}") from None
        self._root: str = root.rstrip("/")
        self._listing = self._in_time(self._read_listing)

    @property
    def iteration(self) -> int:
        """0 when nothing has been copied."""
        return int(self._listing.get("iteration", 0))

    @property
    def identity(self) -> str | None:
        return self._listing.get("run")

    def config(self) -> bytes:
        return self._in_time(lambda: bytes(self._storage.cat_file(f"{self._root}/config.yaml")))

    def check_writable(self) -> None:
        def probe() -> None:
            self._storage.makedirs(self._root, exist_ok=True)
            self._storage.pipe_file(f"{self._root}/.probe", b"")
            self._storage.rm(f"{self._root}/.probe")

        self._in_time(probe)

    def upload(self, run: Path, saves: list[Path], identity: str) -> None:
        """The last of `saves` is the newest. Merged models stay behind: they follow from the adapters."""
        self._in_time(lambda: self._upload(run, saves, identity))

    def download(self, run: Path) -> Path:
        """Fetch what `run` lacks. Returns the newest save."""
        self._in_time(lambda: self._download(run))
        return run / "saves" / f"{self.iteration:06d}"

    def _read_listing(self) -> dict[str, Any]:
        try:
            listing = json.loads(self._storage.cat_file(f"{self._root}/latest.json"))
        except FileNotFoundError:
            return {}
        check_format(listing.get("format"), FORMAT, Path("run.remote", "latest.json"))
        for folder, names in listing["folders"].items():
            paths = [PurePosixPath(folder, name) for name in names]
            if not _is_ours(folder) or any(path.is_absolute() or ".." in path.parts for path in paths):
                raise UserError(f"{self.url}/latest.json names files outside a run.")
        return dict(listing)

    def _upload(self, run: Path, saves: list[Path], identity: str) -> None:
        before = self._read_listing()
        if before not in (self._listing, {}):
            raise UserError(f"Another process is copying its saves to {self.url}. Stop it, or set another run.remote.")
        there = before.get("folders", {})
        folders = {
            str(folder.relative_to(run)): _contents(folder) for folder in [run / "base", *saves] if folder.is_dir()
        }
        new = [f"{folder}/{name}" for folder, names in folders.items() if folder not in there for name in names]
        for name in new:
            self._storage.makedirs(f"{self._root}/{name}".rpartition("/")[0], exist_ok=True)
            self._storage.put_file(str(run / name), f"{self._root}/{name}")
        listing = {"format": FORMAT, "run": identity, "iteration": int(saves[-1].name), "folders": folders}
        for name in ("config.yaml", "metrics.jsonl"):
            self._replace(name, (run / name).read_bytes())
        self._replace("latest.json", json.dumps(listing).encode())
        self._listing = listing
        for folder in there.keys() - folders.keys():
            self._storage.rm(f"{self._root}/{folder}", recursive=True)

    def _replace(self, name: str, content: bytes) -> None:
        self._storage.pipe_file(f"{self._root}/.{name}.partial", content)
        self._storage.mv(f"{self._root}/.{name}.partial", f"{self._root}/{name}")

    def _download(self, run: Path) -> None:
        self._storage.get_file(f"{self._root}/metrics.jsonl", str(run / ".metrics.partial"))
        (run / ".metrics.partial").replace(run / "metrics.jsonl")
        for folder, names in sorted(self._listing["folders"].items()):
            if not (run / folder).exists():
                with new_folder(run / folder) as scratch:
                    for name in names:
                        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                        self._storage.get_file(f"{self._root}/{folder}/{name}", str(scratch / name))

    def _in_time(self, work: Callable[[], T]) -> T:
        """fsspec has no common deadline, nor common exceptions. Failures become `OSError`."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            return outcome.result(self._timeout_s)
        except UserError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}" if outcome.done() else f"not done in {self._timeout_s:g} s"
            raise OSError(f"Cannot use run.remote, {self.url}: {cause}") from None


def _is_ours(folder: str) -> bool:
    return folder == "base" or (folder.startswith("saves/") and folder.removeprefix("saves/").isdecimal())


def _contents(folder: Path) -> list[str]:
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(str(name) for name in names if name.parts[0] != "merged")
