"""Fit a value function, label each step by its advantage, and train the policy to follow the label.

Each stage leaves its result in the output folder, and is skipped when that is already there.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from vla_rl.checkpoint.export import Exporter
from vla_rl.checkpoint.job import OFFLINE_JOB_FILE, JobRecord, decisive_settings
from vla_rl.checkpoint.merge import merge, report_rounding_loss
from vla_rl.checkpoint.steps import StepCheckpointManager
from vla_rl.config.schema import Config
from vla_rl.data.episodes import LoadedEpisode
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.files import atomic_write, read_json, write_json
from vla_rl.folders import HeldFolder, has_content, lock_folder
from vla_rl.learner.conditioning.imitation import ConditionedImitation, check_reads_prompt
from vla_rl.learner.conditioning.labels import Labels, label_steps
from vla_rl.learner.conditioning.value import Returns, ValueRegression, make_value_network, predict_values
from vla_rl.learner.supervised.inputs import InputBuilder
from vla_rl.learner.supervised.loop import FitResult, SupervisedSettings, fit
from vla_rl.model_files.card import ModelCard
from vla_rl.model_files.save_info import warn_if_part_of_run
from vla_rl.model_files.tensor_files import save_tensors
from vla_rl.model_files.watched_files import WatchedFiles
from vla_rl.offline.episodes import OfflineData, open_data
from vla_rl.offline.folder import CHECKPOINTS, LOSSES_FILE, VALUE_WEIGHTS_FILE, VALUES_FILE
from vla_rl.offline.report import describe_value_fit, write_report
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy
from vla_rl.policies.identity import checkpoint_checksums, checkpoint_files, checkpoint_identity
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.prompts import ADVANTAGE_PROMPT
from vla_rl.policies.tuning import TuningSettings, make_trainable
from vla_rl.reporting.html import check_report
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.ranks import Launch, Ranks, run_alone
from vla_rl.sim.registry import suite_name


def improve(
    config: Config,
    experience: Sequence[Path],
    demos: Sequence[Path],
    out: Path,
    display: Display,
    launch: Launch = run_alone,
) -> None:
    """Improve `policy.path`, and write `adapter/`, `merged/` and `report.html` in `out`."""
    if config.policy.path is None:
        raise UserError("`vla-rl offline` improves a policy. Set policy.path to the one that played the episodes.")
    base = Checkpoint.trainable(config.policy.path)
    suite = _choose_suite(config, base.card)
    meta_model = base.meta_model(config.policy, suite)
    data = open_data(experience, demos, meta_model, config)
    check_reads_prompt(meta_model, data.dataset.instructions())
    warn_if_part_of_run(base.folder, "the new adapter")

    with lock_folder(out):
        check_report(out)
        base_checksum = checkpoint_identity(checkpoint_checksums(base))
        record = JobRecord(base_checksum, data.checksum(), decisive_settings(config, ("offline.",)))
        record.claim(out / OFFLINE_JOB_FILE)
        conventions = data.dataset.write_summary(out)
        display.say(f"Learning from {data.describe()} ({conventions}). preview.png shows them as read.")
        returns = Returns(data.dataset.episodes, config.offline.failure_cost)
        job = _Job(config, base, suite, data, returns, out.resolve(), HeldFolder(out))

        if not (out / VALUES_FILE).exists():
            if not (out / VALUE_WEIGHTS_FILE).exists():
                launch(job.fit_value, display)
            launch(job.predict_values, display)
        values = job.read_values()
        display.say(describe_value_fit(data, values, returns))
        labels = label_steps(data.dataset.episodes, values, data.demonstrations, returns, config.offline)

        if not has_content(out / "adapter"):
            launch(partial(job.train_policy, labels), display)
        shutil.rmtree(out / CHECKPOINTS, ignore_errors=True)
        if not has_content(out / "merged"):
            report_rounding_loss(merge(out / "adapter", out / "merged", base.name), display)
        write_report(out, data, values, returns, labels)
    display.say(f"Report: {out / 'report.html'}\nModel: {out / 'merged'}")


def _choose_suite(config: Config, card: ModelCard) -> str:
    """The suite decides the statistics, and where `vla-rl eval` runs the result. By default it is the base's."""
    if "suite" in config.env.model_fields_set or card.suite is None:
        return suite_name(config.env.suite)
    if len(set(card.stats_keys.values())) > 1:
        raise UserError(f"This policy has statistics for each of {card.suite}. Name the episodes' own in env.suite.")
    return card.suite


@dataclass(frozen=True)
class _Job:
    """It is sent to every rank, so it holds no weights. Every rank runs the methods that take `ranks`."""

    config: Config
    base: Checkpoint
    suite: str
    data: OfflineData
    returns: Returns
    out: Path
    held_folder: HeldFolder

    def fit_value(self, ranks: Ranks, display: Display) -> None:
        offline = self.config.offline
        network = self._value_network()
        training_set = self.data.value_training_set
        task = ValueRegression(network, InputBuilder(network, training_set, self.config.learner, ranks), self.returns)
        settings = self._fit_settings(offline.value_steps, offline.value_lr, "offline.value_lr")
        result = fit(network, task, training_set, settings, ranks, display, self._checkpoints("value", ranks, display))
        if ranks.is_main:
            self._record_losses("value", result)
            self._save(result.weights, VALUE_WEIGHTS_FILE)

    def predict_values(self, ranks: Ranks, display: Display) -> None:
        """Each rank holds the whole network, as in an evaluation, and reads its share of the episodes one by one."""
        network = self._value_network()
        network.read_weights(choose_device(ranks.device or self.config.run.device))
        network.load_state_dict(load_file(self.out / VALUE_WEIGHTS_FILE), strict=False)
        dataset = self.data.dataset
        without_reuse = self.config.learner.model_copy(update={"reuse_vision": False})
        build_inputs = InputBuilder(network, dataset, without_reuse, ranks)

        episodes = ranks.shard(dataset.episodes)
        values = []
        for episode in episodes:
            loaded = LoadedEpisode(episode, dataset.frames(episode))
            values.append(predict_values(network, build_inputs, loaded, self.config.learner.micro_batch))
            display.progress("Valuing the steps", len(values), len(episodes))
        all_values = torch.cat(ranks.concatenate(values))
        if ranks.is_main:
            self._save({"values": all_values}, VALUES_FILE)

    def read_values(self) -> Sequence[Tensor]:
        """Return each episode's values."""
        lengths = [len(episode.observed_steps) for episode in self.data.dataset.episodes]
        return load_file(self.out / VALUES_FILE)["values"].split(lengths)

    def train_policy(self, labels: Labels, ranks: Ranks, display: Display) -> None:
        config = self.config
        offline = config.offline
        dataset = self.data.dataset
        base_files = WatchedFiles(checkpoint_files(self.base)) if ranks.is_main else None
        policy = self._load_with_plain_prompt()
        torch.manual_seed(config.run.seed)
        make_trainable(policy, TuningSettings.from_config(config))
        policy.exploration.requires_grad_(False)  # imitation does not use it
        agent = Agent(policy).eval()

        build_inputs = InputBuilder(agent, dataset, config.learner, ranks, ADVANTAGE_PROMPT)
        task = ConditionedImitation(agent, build_inputs, labels, offline)
        settings = self._fit_settings(offline.steps, offline.lr, "offline.lr")
        result = fit(agent, task, dataset, settings, ranks, display, self._checkpoints("policy", ranks, display))
        if ranks.is_main:
            self._record_losses("policy", result)
            policy.advantage_prompt = ADVANTAGE_PROMPT
            exporter = self._make_exporter(policy, base_files)
            weights = {name.removeprefix("policy."): tensor for name, tensor in result.weights.items()}
            exporter.write_adapter(self.out, weights)
            exporter.check_base()

    def _load_with_plain_prompt(self) -> Policy:
        """The base may itself have been improved in this way."""
        policy = self.base.meta_model(self.config.policy, self.suite)
        policy.advantage_prompt = ""
        return policy

    def _value_network(self) -> Agent:
        tuning = TuningSettings.from_config(self.config)
        return make_value_network(self._load_with_plain_prompt(), tuning, self.config.run.seed)

    def _fit_settings(self, steps: int, lr: float, lr_key: str) -> SupervisedSettings:
        settings = SupervisedSettings.from_config(self.config.changed("sft", steps=steps, lr=lr))
        return replace(settings, lr_key=lr_key)

    def _checkpoints(self, stage: str, ranks: Ranks, display: Display) -> StepCheckpointManager:
        folder = self.out / CHECKPOINTS / stage
        return StepCheckpointManager(folder, self.config.offline.save_every, self.held_folder, ranks, display)

    def _make_exporter(self, policy: Policy, base_files: WatchedFiles | None) -> Exporter:
        """What the base recorded of its tasks and its robot still holds."""
        card = self.base.card
        is_same_suite = card.suite == self.suite
        return Exporter(
            self.base,
            policy,
            self.config.policy,
            self.config.lora,
            self.suite,
            tasks=card.tasks if is_same_suite else None,
            robot=card.robot or self.data.dataset.robot,
            env=card.env if is_same_suite else None,
            base_files=base_files,
        )

    def _save(self, tensors: dict[str, Tensor], name: str) -> None:
        self.held_folder.check()
        with atomic_write(self.out / name) as scratch:
            save_tensors(tensors, scratch)

    def _record_losses(self, stage: str, result: FitResult) -> None:
        self.held_folder.check()
        path = self.out / LOSSES_FILE
        losses = read_json(path) if path.exists() else {}
        write_json(path, losses | {stage: result.losses.tolist()})
