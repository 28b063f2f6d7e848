"""What a run starts from, and the files that it depends on, with their checksums."""

from pathlib import Path
from typing import NamedTuple

from vla_rl.checkpoint.inputs import Inputs
from vla_rl.config.schema import Config
from vla_rl.model_files.watched_files import WatchedFiles
from vla_rl.plugins import source_files
from vla_rl.policies.identity import checkpoint_files
from vla_rl.policies.loading import Checkpoint
from vla_rl.rewards.model import reward_model_files
from vla_rl.sim.protocol import Suite, View


class Start(NamedTuple):
    checkpoint: Checkpoint | None = None  # `policy.path`
    bare_view: View | None = None  # if that is a bare model: what the policy that is made of it will see

    @property
    def policy(self) -> Checkpoint | None:
        """The checkpoint that RL starts from, or None if the run must first imitate the expert."""
        return None if self.bare_view else self.checkpoint


def find_start(config: Config, suite: Suite, tasks: list[int]) -> Start:
    if config.policy.path is None:
        return Start()
    checkpoint = Checkpoint.to_train(config.policy)
    return Start(checkpoint, checkpoint.bare_view(config.policy, suite.statistics_name(tasks[0])))


def find_inputs(config: Config, suite: Suite, tasks: list[int], base: Checkpoint | None) -> dict[str, WatchedFiles]:
    """`base` is None while a run has yet to make its own."""
    inputs = {"env.suite": WatchedFiles.of(suite.user_files)}
    plugins = {
        "reward.function": config.reward.function,
        "algo.name": config.algo.name,
        "algo.loss": getattr(config.algo, "loss", None),
        "policy.family": config.policy.family,
    }
    for key, name in plugins.items():
        if name:
            inputs[key] = WatchedFiles.of(source_files(name))
    if config.reward.model:
        inputs["reward.model"] = WatchedFiles.of(reward_model_files(Path(config.reward.model)))
    if config.critic.path:
        inputs["critic.path"] = WatchedFiles(checkpoint_files(Checkpoint.trainable(config.critic.path)))
    if base is not None:
        policy = base.meta_model(config.policy, suite.statistics_name(tasks[0]))
        inputs["policy.path"] = WatchedFiles(checkpoint_files(base, policy.borrowed_files))
    return {key: files for key, files in inputs.items() if files.checksums}


def first_checksums(inputs: dict[str, WatchedFiles]) -> Inputs:
    return {key: files.checksums for key, files in inputs.items()}
