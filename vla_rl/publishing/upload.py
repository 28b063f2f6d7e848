"""Uploading a folder to the Hugging Face hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from vla_rl.display import Display
from vla_rl.errors import UserError, name_some
from vla_rl.model_files import hub

_FILES_OF_NEW_REPOSITORY = {".gitattributes"}


class Repository:
    """Making one checks the name, the login and what is there already. It changes nothing on the hub."""

    def __init__(self, name: str, public: bool, replace: bool) -> None:
        if not hub.is_hub_name(name) or "@" in name:
            raise UserError(f"'{name}' is not a repository's name. It should look like OWNER/NAME.")
        self._name = name
        self._public = public
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
        with self._explain_errors(UserError):
            self._api.whoami()
            self._exists = self._api.repo_exists(name)
            files = set(self._api.list_repo_files(name)) if self._exists else set()
        self._old_files = files - _FILES_OF_NEW_REPOSITORY
        if self._old_files and not replace:
            raise UserError(f"{name} already holds {name_some(self._old_files)}. To replace its files, add --replace.")

    def upload(self, folder: Path, display: Display) -> str:
        """Return the repository's address. Its old files go, since one could be taken for part of the model."""
        with self._explain_errors(OSError):
            url = str(self._api.create_repo(self._name, private=not self._public, exist_ok=True))
            self._api.upload_folder(
                repo_id=self._name,
                folder_path=folder,
                commit_message="Publish with vla-rl",
                delete_patterns="*" if self._old_files else None,
            )
        visibility = "public" if self._public else "private"
        if self._exists:
            visibility = "as public or private as it was"
        display.say(f"Uploaded to {url}, which is {visibility}.")
        return url

    @contextmanager
    def _explain_errors(self, error_type: type[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
            cause = " ".join(str(error).split())[:300]
            raise error_type(
                f"Cannot upload to {self._name}: {cause}\nCheck the name, the network and `hf auth login`."
            ) from None
