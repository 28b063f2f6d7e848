"""Finding models and datasets by their names on the Hugging Face hub."""

import re
from pathlib import Path

from vla_rl.errors import UserError


def is_hub_name(name: str | Path) -> bool:
    """Return whether a name has the hub's form, `owner/repository`."""
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)) is not None


def download(name: str | Path, repo_type: str = "model") -> Path:
    """Download a repository to the hub's cache, and return its folder."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(name), repo_type=repo_type))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise UserError(
            f"There is no folder {name}, and it could not be downloaded from the hub ({type(error).__name__}). "
            "Check the name, the network and `hf auth login`."
        ) from None
