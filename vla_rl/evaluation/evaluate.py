"""Evaluating a checkpoint into a folder: `episodes.jsonl`, `results.json` and `videos/`."""

import dataclasses
import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from vla_rl.checkpoint.value_head import with_saved_value_head
from vla_rl.config import schema
from vla_rl.data.recording.rollouts import DATASET_FOLDER, RolloutRecorder
from vla_rl.display import Display
from vla_rl.errors import UserError, name_some
from vla_rl.evaluation.episode_log import LOG_FILE, EpisodeLog
from vla_rl.evaluation.folder import claim_folder, finished_results
from vla_rl.evaluation.identity import Settings, describe_changes, knows_files
from vla_rl.evaluation.pictures import has_videos, picture_keeper, replace_videos, save_model_view
from vla_rl.evaluation.plausibility import probe_simulator, warn_of_instant_successes
from vla_rl.evaluation.protocols import choose_protocol, episodes_per_task, evaluation_episodes
from vla_rl.evaluation.published import mention_published_score
from vla_rl.evaluation.repeat import given_keys
from vla_rl.evaluation.results import RESULTS_FILE, Results, build_results
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.files import write_json
from vla_rl.folders import HeldFolder, make_folder
from vla_rl.model_files.checksums import name_files
from vla_rl.model_files.training_env import warn_of_other_training_env
from vla_rl.model_files.watched_files import WatchedFiles
from vla_rl.plugins import source_files
from vla_rl.policies.base import Policy
from vla_rl.policies.identity import checkpoint_files, checkpoint_identity
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.task_statistics import TaskStatistics
from vla_rl.rollout.collector import Collector
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.ranks import Launch, Ranks, run_alone
from vla_rl.sim.pool.base import StepResult
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Ending, Episode, Suite
from vla_rl.sim.registry import episode_options, is_real_robot
from vla_rl.sim.task_selection import select_tasks
from vla_rl.sim.units import ActionUnits, units_coincide


class Evaluation:
    """One checkpoint on one suite. Making one checks the settings and the files, and runs nothing."""

    def __init__(
        self, settings: EvalSettings, suite: Suite, checkpoint: Checkpoint, tasks: list[int] | None = None
    ) -> None:
        """Without `tasks`, it runs those of `env.tasks`."""
        self.settings = settings
        self.suite = suite
        self._checkpoint = checkpoint
        self._tasks = tasks or select_tasks(suite, settings.env.tasks)
        self._statistics_name = suite.statistics_name(self._tasks[0])

        meta_model = checkpoint.meta_model(settings.policy, self._statistics_name)
        meta_model.check_robot(suite.name, suite.robot)
        self._action_units = meta_model.action_units
        family = checkpoint.family(settings.policy, self._statistics_name)
        self._protocol = choose_protocol(settings.eval, suite, family, meta_model)
        meta_model.truncate(settings.eval.top_k, settings.eval.top_p)  # refuses them for a policy without tokens
        self.episodes = evaluation_episodes(settings.eval, suite, self._tasks, self._protocol, settings.env.max_steps)
        self._temperature = self._choose_temperature()
        self._statistics = TaskStatistics.of(checkpoint, self._chosen_policy_options(), suite, self._tasks)
        self._policy_options = checkpoint.options(self._statistics.options, self._statistics_name)
        self._family = family
        policy_in_force = checkpoint.meta_model(self._policy_options, self._statistics_name)
        self._keys_in_force = self._resolved_policy_keys(policy_in_force)
        plugin_files = name_files(source_files(self._policy_options.family or ""))
        self._model_files = WatchedFiles(checkpoint_files(checkpoint, meta_model.borrowed_files) | plugin_files)
        self._env_files = WatchedFiles.of(suite.user_files)

    @property
    def protocol_name(self) -> str:
        return self._protocol.name

    def run(self, out: Path, display: Display, replace: bool = False, launch: Launch = run_alone) -> Results:
        """Evaluate into `out`, whose lock the caller holds, and return the results.

        The ranks of `launch` divide the episodes among them. If `out` holds this same evaluation, it is continued. If
        it holds another, that is refused or, with `replace`, set aside.
        """
        warn_of_other_training_env(self._checkpoint.card, self.suite.name, self.settings.env)
        recorded_settings = self._settings()
        claim_folder(out, partial(self._describe_changes, recorded_settings), replace, display)
        if self.settings.eval.record and (out / LOG_FILE).exists() and not (out / DATASET_FOLDER).exists():
            warnings.warn(
                f"eval.record keeps only the episodes that {out} has yet to play. For all, name a new folder.",
                stacklevel=1,
            )
        results = finished_results(out)
        if results is not None:
            self._require_own_results(results, recorded_settings, out)
        if results is None or not has_videos(results, out, self.settings.eval.videos):
            results = self._complete(out, recorded_settings, display, launch)
        if self._checkpoint.adapter is None:
            mention_published_score(self._checkpoint.name, self.suite, results, display)
        return results

    def _complete(self, out: Path, recorded_settings: Settings, display: Display, launch: Launch) -> Results:
        """Play the episodes that are missing, and write the videos and the results."""
        make_folder(out)
        held_folder = HeldFolder(out)
        episode_log = EpisodeLog(out)
        episode_log.begin(recorded_settings, self._action_units)
        finished = episode_log.read()
        if any(episode not in finished for episode in self.episodes):
            launch(partial(self._run_episodes, out.resolve(), held_folder), display)
            finished = episode_log.read()
        trajectories = [finished[episode] for episode in self.episodes]

        counted = [trajectory for trajectory in trajectories if trajectory.ending is not Ending.FAULT]
        faults = len(trajectories) - len(counted)
        if faults:
            cause = "The robot was lost or stopped" if is_real_robot(self.suite.name) else "The simulator broke down"
            display.say(f"{cause} in {faults} episodes. They are not counted.")
        warn_of_instant_successes(counted)
        videos = replace_videos(self.suite, counted, out, self.settings, display)

        adapter = self._checkpoint.adapter
        name = str(adapter.folder.resolve()) if adapter else self._checkpoint.name
        max_videos = self.settings.eval.videos
        results = build_results(name, self.suite, self._tasks, recorded_settings, trajectories, videos, max_videos)
        results["trained_on_perturbations"] = list(self._checkpoint.card.perturbations)
        results["given"] = given_keys(self.settings)
        held_folder.check()
        write_json(out / RESULTS_FILE, results)
        return results

    def _choose_temperature(self) -> float:
        temperature = self.settings.eval.temperature
        if temperature is None:
            temperature = self._protocol.temperature
        if (self.settings.eval.top_k or self.settings.eval.top_p) and temperature == 0:
            raise UserError("eval.top_k and eval.top_p have no effect on greedy actions. Set eval.temperature.")
        return temperature

    def _chosen_policy_options(self) -> schema.Policy:
        """The user's options come first, then those of a protocol that the user named. The checkpoint's come last."""
        overrides = self.settings.policy.model_dump(exclude_unset=True)
        if self.settings.eval.protocol:
            overrides = self._protocol.policy_options | overrides
        return self.settings.policy.model_copy(update=overrides)

    def _settings(self) -> Settings:
        """Return all that decides how the episodes go, in the form in which it reads back from JSON."""
        _require_unchanged(self._model_files)
        tasks = {number: self.suite.tasks[number] for number in self._tasks}
        recorded = {
            "weights": self._checkpoint.fingerprint(),
            "policy": self._given_policy_keys() | self._keys_in_force,
            "files": {"checkpoint": self._model_files.checksums, "env": self._env_files.checksums},
            "tasks": {number: [task.name, task.instruction] for number, task in tasks.items()},
            "suite": self.suite.name,
            "protocol": self._protocol.name,
            "temperature": self._temperature,
            "top_k": self.settings.eval.top_k,
            "top_p": self.settings.eval.top_p,
            "episodes": episodes_per_task(self.settings.eval, self.suite),
            "seeds": self.settings.eval.seeds,
            "step_limits": {episode.task: episode.max_steps for episode in self.episodes},
        }
        simulator_options = episode_options(self.suite.name, self.settings.env)
        if simulator_options:
            recorded["env"] = simulator_options
        if not self._protocol.settle_opens_gripper:
            recorded["settle_opens_gripper"] = False
        return dict(json.loads(json.dumps(recorded)))

    def _given_policy_keys(self) -> dict[str, Any]:
        return self._policy_options.model_dump(mode="json", exclude={"path"})

    def _resolved_policy_keys(self, policy: Policy) -> dict[str, Any]:
        """Return the values that are in force, of those keys that the checkpoint's family takes."""
        keys = {"family": self._policy_options.family or self._family.name, "action_units": policy.action_units}
        if policy.stats_key is not None:
            keys["stats_key"] = ", ".join(dict.fromkeys(self._statistics.keys(policy).values()))
        for key in ("chunk", "horizon"):
            if key in self._family.options.model_fields:
                keys[key] = getattr(policy, key)
        return keys

    def _run_episodes(self, out: Path, held_folder: HeldFolder, ranks: Ranks, display: Display) -> None:
        """Play this rank's unfinished episodes, and append each to the log as it ends. Every rank runs this."""
        settings = self.settings
        episode_log = EpisodeLog(out)
        episodes = self._unfinished_episodes(episode_log, ranks)
        if not episodes and not ranks.is_main:
            return

        device = choose_device(ranks.device or settings.device)
        policy = self._checkpoint.load(self._policy_options, self._statistics_name, device)
        policy.truncate(settings.eval.top_k, settings.eval.top_p)
        _require_unchanged(self._model_files)

        agent = with_saved_value_head(policy, self._checkpoint)
        recorder = RolloutRecorder(out, self.suite.robot, policy.view.cameras) if settings.eval.record else None
        weights = checkpoint_identity(self._model_files.checksums)

        def log_episode(trajectory: Trajectory) -> None:
            held_folder.check()
            task_files = self._env_files.only(self.suite.files_of(trajectory.episode.task))
            _require_unchanged(task_files)  # a worker may read them at any time
            if recorder:
                recorder.finish(trajectory, weights)
            episode_log.append(trajectory, with_values=agent.value_head is not None)

        batch_size = min(settings.batch_size, len(self.episodes))  # the same after an interruption
        workers = min(settings.env.workers, max(1, len(episodes)))
        pool_settings = dataclasses.replace(
            settings.pool, workers=workers, start_worker=ranks.start_worker, tracks_progress=True
        )
        instructions = self.suite.instructions(self._tasks)
        view = policy.view.rendered_at(self._protocol.render_size)
        with open_pool(self.suite, view, pool_settings) as pool:
            if ranks.is_main and pool.capabilities.replay:
                save_model_view(pool.first_images(self.episodes[0]), out)
            keep_pictures = picture_keeper(pool, self.episodes, out, keep_frames=settings.eval.videos > 0)

            def keep_observation(episode: Episode, result: StepResult) -> None:
                keep_pictures(episode, result)
                if recorder:
                    recorder.observe(episode, result)

            collector = Collector(pool, agent, instructions, batch_size, statistics=self._statistics)
            trajectories = collector.collect(
                episodes,
                self._temperature,
                progress=partial(display.progress, "Evaluating"),
                on_finished=log_episode,
                on_result=keep_observation,
            )
            if ranks.is_main and self.suite.needs_probing:
                probe_simulator(pool, self.episodes, trajectories, settings.env.episodes_per_worker)

    def _require_own_results(self, results: Results, recorded_settings: Settings, out: Path) -> None:
        stored_settings = results["suites"][0]["settings"]
        changes = ", ".join(self._describe_changes(recorded_settings, stored_settings, self._action_units))
        if changes:
            raise UserError(
                f"{out / RESULTS_FILE} is of an evaluation with other {changes}. Move it away, and the same command "
                "makes the right one."
            )

    def _unfinished_episodes(self, episode_log: EpisodeLog, ranks: Ranks) -> list[Episode]:
        """Return the episodes that this rank has left. The barriers keep any rank from reading while another writes."""
        if ranks.is_main:
            episode_log.drop_partial_line()
        ranks.barrier()
        finished = episode_log.read()
        ranks.barrier()
        return [episode for episode in ranks.shard(self.episodes) if episode not in finished]

    def _describe_changes(self, current: Settings, stored: Settings, stored_units: ActionUnits) -> list[str]:
        if not knows_files(stored):
            current = current | {"policy": self._given_policy_keys()}
        changes = describe_changes(stored, current)
        if stored_units != self._action_units and not units_coincide(self.suite.robot):
            changes.append("action_units")
        return changes


def _require_unchanged(files: WatchedFiles) -> None:
    changed = files.changed()
    if changed:
        raise UserError(
            f"{name_some(changed)} was changed during the evaluation. Restore it to continue, or name a new folder."
        )
