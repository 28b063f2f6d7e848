"""The model card, `README.md`: the base, the settings, the scores with their protocol, and how to repeat them."""

import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vla_rl.checkpoint.config_changes import changeable_options
from vla_rl.checkpoint.job import read_job_settings
from vla_rl.checkpoint.provenance import Provenance, read_provenance
from vla_rl.config import schema
from vla_rl.config.options import Trait
from vla_rl.config.recipes import flatten, load_config
from vla_rl.evaluation.repeat import format_value, repeating_keys
from vla_rl.evaluation.results import Results
from vla_rl.evaluation.statistics import describe
from vla_rl.evaluation.variants import describe_coverage, describe_perturbations
from vla_rl.model_files import hub
from vla_rl.policies.loading import Checkpoint
from vla_rl.publishing.local_paths import Scrubber
from vla_rl.publishing.source import PublishedSource, weights_of
from vla_rl.reporting.plots import printable

SETTINGS_FILE = "training.yaml"
# These name places and accounts, and decide nothing that is learned.
_PRIVATE_PREFIXES = ("run.dir", "run.fork", "run.remote", "rollout.spill_dir", "cluster.address", "log.")
# Their values may be relative paths, which look like any other text.
_FILE_KEYS = (
    "critic.path", "reward.model", "reward.function", "algo.name", "algo.loss", "policy.family",
    "env.wrapper", "env.perturb.paraphrases",
)  # fmt: skip
_MAX_TASK_ROWS = 130


class Score(NamedTuple):
    results: Results
    command: str
    before: Results | None  # of the policy that RL started from, on the same episodes
    is_of_adapter: bool


class ModelCardWriter:
    def __init__(
        self,
        source: PublishedSource,
        published: Checkpoint,
        scrubber: Scrubber,
        hub_name: str | None,
        folder_name: str,
        rounding_loss: float | None,
    ) -> None:
        self._source = source
        self._published = published
        self._scrubber = scrubber
        self._name = hub_name or folder_name
        self._location = hub_name or f"./{folder_name}"
        self._rounding_loss = rounding_loss
        self._base = self._find_base()
        self.settings = self._training_settings()
        self.scores = self._find_scores()

    def render(self) -> str:
        card = self._published.card
        provenance = read_provenance(self._source.run) if self._source.run else Provenance()
        iteration = self._source.iteration
        environment = Environment(
            loader=FileSystemLoader(Path(__file__).parent), undefined=StrictUndefined, trim_blocks=True
        )
        environment.filters |= {"text": _markdown_text, "value": format_value}
        return environment.get_template("model_card.md").render(
            metadata=yaml.safe_dump(self._metadata(), sort_keys=False).strip(),
            name=self._name,
            location=repr(self._location),
            card=card,
            family=card.policy.get("family") or self._source.policy.family,
            cameras=self._source.policy.view.cameras,
            base=self._base,
            iteration=iteration,
            settings=self.settings,
            settings_file=SETTINGS_FILE,
            scores=self.scores,
            max_task_rows=_MAX_TASK_ROWS,
            rounding_loss=self._rounding_loss,
            fork=provenance.fork,
            parent_settings=self._parent_settings(provenance),
            trained_on_test_starts=self.settings.get("rollout.starts") == "evaluation"
            or provenance.inherits_test_starts,
            setups=[setup for setup in provenance.setups if setup.after_iteration < (iteration or 0)],
            describe=describe,
            describe_coverage=describe_coverage,
            describe_perturbations=describe_perturbations,
        )

    def settings_yaml(self) -> str:
        """Write the settings as a recipe."""
        sections: dict[str, dict[str, Any]] = {}
        for key, value in self.settings.items():
            section, name, *entry = key.split(".", maxsplit=2)
            keys = sections.setdefault(section, {})
            if entry:
                keys.setdefault(name, {})[entry[0]] = value
            else:
                keys[name] = value
        header = (
            "# The settings that trained this model, where they are not the defaults. README.md says if it is a fork.\n"
            "# Files go by their names: point keys such as policy.path at your own copies.\n"
        )
        return header + yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)

    def _metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {"library_name": "vla-rl", "pipeline_tag": "robotics"}
        metadata["tags"] = ["vision-language-action", *(["reinforcement-learning"] if self._source.iteration else [])]
        if self._base and self._base["is_on_hub"]:
            metadata["base_model"], _ = hub.split_revision(self._base["name"])
        return metadata

    def _find_base(self) -> dict[str, Any] | None:
        adapter = self._source.adapter
        if adapter is None:
            return None
        reference = adapter.card.base
        path = reference.path if reference else adapter.base()
        is_own = self._source.run is not None and Path(adapter.base()) == self._source.run / "base"
        name = path if reference and hub.is_hub_name(path) else _model_name(path)
        return {
            "name": name,
            "is_on_hub": hub.is_hub_name(name),
            "is_own": is_own,
            "fingerprint": reference.fingerprint if reference else None,
        }

    def _training_settings(self) -> dict[str, Any]:
        """Return those that are not the defaults, of the run or else of the `sft` or `offline` that made it."""
        run = self._source.run
        settings = flatten(load_config(run / "config.yaml")) if run else read_job_settings(self._source.job_folder)
        defaults = flatten(schema.Config())
        local_keys = changeable_options() | {f"policy.{key}" for key in schema.Policy.keys_with(Trait.LOCAL)}
        shown = {}
        for key, value in settings.items():
            if value != defaults.get(key) and not key.startswith(_PRIVATE_PREFIXES) and key not in local_keys:
                shown[key] = self._scrub_setting(key, value)
        if "env.suite" in shown and self._published.card.suite:
            shown["env.suite"] = self._published.card.suite
        if "policy.path" in shown:
            given_base = self._base if self._base and not self._base["is_own"] else None
            shown["policy.path"] = given_base["name"] if given_base else _model_name(settings["policy.path"])
        return shown

    def _parent_settings(self, provenance: Provenance) -> dict[str, Any]:
        """Return the values that a fork's parent had, where they differ."""
        changes = provenance.fork.changed_settings if provenance.fork else {}
        settings = {key: self._scrub_setting(key, before) for key, (before, _) in changes.items()}
        if "policy.path" in settings:
            settings["policy.path"] = _file_names(settings["policy.path"])
        return settings

    def _scrub_setting(self, key: str, value: Any) -> Any:
        return _file_names(value) if key in _FILE_KEYS else self._scrubber.scrub(value, key)

    def _find_scores(self) -> list[Score]:
        before = self._source.base_evaluation()
        scores = []
        for results in self._source.evaluations_of(self._published):
            is_comparable = before is not None and repeating_keys(before) == repeating_keys(results)
            is_of_adapter = "+" in weights_of(results)
            scrubbed = self._scrubber.scrub(results)
            scores.append(Score(scrubbed, self._command(results), before if is_comparable else None, is_of_adapter))
        return scores

    def _command(self, results: Results) -> str:
        keys = repeating_keys(results)
        scrubbed = {key: self._scrub_setting(key, value) for key, value in keys.items()}
        stats_key = results["suites"][0]["settings"]["policy"].get("stats_key")
        if scrubbed["env.suite"] != keys["env.suite"] and stats_key and len(results["suites"]) == 1:
            scrubbed["policy.stats_key"] = self._scrubber.scrub(stats_key)  # the suite will have another path
        words = [printable(f"{key}={format_value(value)}") for key, value in scrubbed.items()]
        return shlex.join(["vla-rl", "eval", printable(self._location), *words, "--out", "results"])


def _file_names(value: Any) -> Any:
    if isinstance(value, list):
        return [_file_names(item) for item in value]
    return value.rstrip("/").rpartition("/")[2] if isinstance(value, str) else value


def _model_name(path: str) -> str:
    """A relative path has the form of a name on the hub. Only a model in the hub's cache is known to be one."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision = hub.split_revision(path)
    if hub.is_hub_name(path) and isinstance(try_to_load_from_cache(repository, "config.json", revision=revision), str):
        return path
    return hub.name_of_snapshot(path) or str(_file_names(path))


def _markdown_text(value: object) -> str:
    """Escape what Markdown would take for markup, a link, a formula or the end of a table's cell."""
    text = printable(str(value))
    return re.sub(r"[\\`*\[\]<>|~#&$!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
