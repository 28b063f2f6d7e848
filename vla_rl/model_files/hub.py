"""Finding models and datasets by their names on the Hugging Face hub."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@\w[\w.-]*(/\w[\w.-]*)*)?")
_SNAPSHOT_FOLDER = re.compile(
    r"(.*/)?models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})/?"
)
# The same weights for other runtimes, which are never read. They can be several times the size of the model.
EXPORTED_FILES = [
    "onnx/*", "openvino/*", "coreml/*", "original/*",
    "*.onnx", "*.gguf", "*.tflite", "*.msgpack", "*.ot", "tf_model*.h5", "consolidated*",
]  # fmt: skip
# A model loads without these, so a cache that lacks only them is good enough when the hub cannot be reached.
_OPTIONAL_MODEL_FILES = [
    "lora_adapter/*", "*dcp_checkpoint/*", "*training_state/*", "*optimizer.pt",
    ".git*", "LICENSE*", "*.md", "*.py", "*.png", "*.jpg", "*.gif", "*.mp4",
]  # fmt: skip


def is_hub_name(name: str | Path) -> bool:
    """Return whether a name has the hub's form: `owner/repository`, or `owner/repository@revision`."""
    return _HUB_NAME.fullmatch(str(name)) is not None


def split_revision(name: str | Path) -> tuple[str, str | None]:
    """Return a hub name's repository, and its branch, tag or commit if it has one. A path is returned whole."""
    if not is_hub_name(name):
        return str(name), None
    repository, _, revision = str(name).partition("@")
    return repository, revision or None


def name_of_snapshot(path: str) -> str | None:
    """Return the hub name of what a folder of some machine's hub cache holds, or None if it is no such folder."""
    match = _SNAPSHOT_FOLDER.fullmatch(path)
    return f"{match['owner']}/{match['name']}@{match['commit']}" if match else None


def download(name: str | Path, repo_type: str = "model", only: Sequence[str] | None = None) -> Path:
    """Download a repository to the hub's cache, or `only` the files that match some patterns. Return its folder."""
    from huggingface_hub.errors import LocalEntryNotFoundError, RevisionNotFoundError

    try:
        return _download_or_find_in_cache(name, repo_type, only)
    except RevisionNotFoundError:
        repository, revision = split_revision(name)
        raise UserError(f"{repository} has no branch, tag or commit '{revision}' on the hub.") from None
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        if isinstance(error, LocalEntryNotFoundError) and hasattr(error, "snapshot_path"):
            raise UserError(str(error)) from None  # which lists the files that the cache lacks
        raise UserError(
            f"There is no folder {name}, and it could not be downloaded from the hub ({type(error).__name__}). "
            "Check the name, the network and `hf auth login`."
        ) from None


def _download_or_find_in_cache(name: str | Path, repo_type: str, only: Sequence[str] | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    repository, revision = split_revision(name)
    arguments: dict[str, Any] = {"repo_type": repo_type}
    if revision:
        arguments["revision"] = revision
    if only:
        arguments["allow_patterns"] = list(only)
    if repo_type != "model":
        return Path(snapshot_download(repository, **arguments))
    with suppress(LocalEntryNotFoundError):
        return Path(snapshot_download(repository, ignore_patterns=EXPORTED_FILES, **arguments))
    not_needed = [*EXPORTED_FILES, *_OPTIONAL_MODEL_FILES]
    return Path(snapshot_download(repository, local_files_only=True, ignore_patterns=not_needed, **arguments))
