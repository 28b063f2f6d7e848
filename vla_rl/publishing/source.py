"""What is published: a checkpoint, the run that trained it, and its evaluations."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vla_rl.checkpoint.saves import latest_save, run_of
from vla_rl.config import schema
from vla_rl.config.options import Trait
from vla_rl.config.recipes import is_run
from vla_rl.errors import UserError
from vla_rl.evaluation.results import RESULTS_FILE, Results, evaluation_folder, read_results
from vla_rl.files import expand_home
from vla_rl.model_files import save_info
from vla_rl.model_files.card import read_card
from vla_rl.model_files.checksums import checksum
from vla_rl.model_files.save_info import follow_lost_link, read_save_info
from vla_rl.model_files.weights import STEERING_FILE
from vla_rl.policies.base import Policy
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.lora.adapter import Adapter, is_adapter


@dataclass(frozen=True)
class PublishedSource:
    checkpoint: Checkpoint
    options: schema.Policy  # the keys that the user gave for loading it
    policy: Policy  # on the meta device
    job_folder: Path  # the save, or the output of `sft` or `offline`, or else the checkpoint's own folder
    run: Path | None  # that the save lies in
    named_evaluations: dict[Path, Results]

    @classmethod
    def find(cls, name: str | Path, options: schema.Policy, evaluations: Sequence[Path]) -> Self:
        """Check all that can be checked before the weights are written."""
        checkpoint = Checkpoint.find(_find_model(name))
        folder = checkpoint.adapter.folder if checkpoint.adapter else checkpoint.folder
        job_folder = folder.parent if folder.name in ("adapter", "merged") else folder
        run = run_of(job_folder, expand_home(name)) if (job_folder / save_info.FILE).is_file() else None
        folders = [evaluation_folder(path) for path in evaluations]
        named_evaluations = {folder: read_results(folder) for folder in folders}
        return cls(checkpoint, options, meta_model(checkpoint, options), job_folder, run, named_evaluations)

    @property
    def recorded_keys(self) -> dict[str, Any]:
        """Those of the user's `policy.*` keys that describe the model, and not this machine."""
        local_keys = {"path", "dtype", "quantization", "allow_mismatch", *schema.Policy.keys_with(Trait.LOCAL)}
        return self.options.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude=local_keys)

    @property
    def iteration(self) -> int | None:
        return read_save_info(self.job_folder).iteration if (self.job_folder / save_info.FILE).is_file() else None

    @property
    def adapter(self) -> Adapter | None:
        """The adapter that is being merged, or the one beside a merged model that it was made of."""
        if self.checkpoint.adapter:
            return self.checkpoint.adapter
        if not is_adapter(self.job_folder / "adapter"):
            return None
        adapter = Adapter(self.job_folder / "adapter")
        return adapter if adapter.fingerprint() in read_card(self.checkpoint.folder).merged[-1:] else None

    def evaluations_of(self, published: Checkpoint) -> list[Results]:
        """Return the evaluations that were named, or else the run's own, that are of this very policy."""
        if not self.named_evaluations:
            own = [read_results(path.parent) for path in self._run_evaluations()]
            return [results for results in own if self._find_mismatch(results, published) is None][:1]
        for folder, results in self.named_evaluations.items():
            mismatch = self._find_mismatch(results, published)
            if mismatch:
                raise UserError(f"{folder} is an evaluation {mismatch}.")
        return list(self.named_evaluations.values())

    def _find_mismatch(self, results: Results, published: Checkpoint) -> str | None:
        fingerprints = {published.fingerprint(), self.checkpoint.fingerprint()}
        adapter = self.adapter
        if adapter and adapter.card.base:
            fingerprints.add(f"{adapter.card.base.fingerprint}+{adapter.fingerprint()}")
        settings = results["suites"][0]["settings"]

        # Steering leaves a model's own weights, and so its fingerprint, as they were.
        files = settings.get("files", {}).get("checkpoint", {})
        evaluated_steering = files.get(f"adapter/{STEERING_FILE}") or files.get(STEERING_FILE)
        steering = checksum(published.folder / STEERING_FILE) if published.card.steering else None
        if weights_of(results) not in fingerprints or evaluated_steering != steering:
            return f"of other weights, those of {results['checkpoint']}"
        for key, value in self.recorded_keys.items():
            if settings["policy"].get(key) != value:
                return f"with policy.{key}={settings['policy'].get(key)}, not {value}"
        return None

    def base_evaluation(self) -> Results | None:
        """Return the run's evaluation of the policy that it started from."""
        if self.run is None or not (self.run / "eval/before" / RESULTS_FILE).exists():
            return None
        results = read_results(self.run / "eval/before")
        return results if weights_of(results) == read_save_info(self.job_folder).base else None

    def _run_evaluations(self) -> list[Path]:
        """An extended run has set its earlier ones aside, and they may be of this save."""
        if self.run is None:
            return []
        return sorted(self.run.glob(f"eval/after*/{RESULTS_FILE}"), key=lambda path: path.parent.name)


def meta_model(checkpoint: Checkpoint, options: schema.Policy) -> Policy:
    """A policy for several suites needs the statistics of one of them."""
    card = checkpoint.card
    return checkpoint.meta_model(options, next(iter(card.stats_keys), card.suite))


def weights_of(results: Results) -> str:
    return str(results["suites"][0]["settings"].get("weights"))


def _find_model(name: str | Path) -> str | Path:
    """A run stands for its latest save, and a folder with `adapter/` or `merged/` for that."""
    folder = follow_lost_link(expand_home(name) / "adapter").parent
    if not os.path.isdir(folder):  # noqa: PTH112  (pathlib's raises for a name that is too long)
        return name
    if is_run(folder):
        save = latest_save(folder)
        if save is None:
            raise UserError(f"{folder} has not saved yet.")
        folder = save
    return next((folder / part for part in ("merged", "adapter") if (folder / part / "vla_rl.json").exists()), folder)
