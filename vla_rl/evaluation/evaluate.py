"""Evaluating a checkpoint into a folder: `episodes.jsonl`, `results.json` and `videos/`."""

import dataclasses
import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vla_rl.config import schema
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.frames import FrameWriter, frames_path
from vla_rl.evaluation.protocols import choose_protocol, evaluation_episodes
from vla_rl.evaluation.results import MODEL_VIEW_FILE, RESULTS_FILE, build_results
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.video import Clip, Video, failures_first, render_stored_videos, render_videos
from vla_rl.files import make_folder, read_json, require_new, write_json
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.rollout.collector import Collector, OnResult
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.ranks import Launch, Ranks, run_alone
from vla_rl.sim.pool.base import EnvPool, StepResult
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Ending, Episode, Suite
from vla_rl.sim.registry import episode_options, is_real_robot, select_tasks
from vla_rl.sim.units import units_coincide


class Evaluation:
    """One checkpoint on one suite. Making one checks the settings and the files, and runs nothing."""

    def __init__(self, settings: EvalSettings, suite: Suite, checkpoint: Checkpoint) -> None:
        self.settings = settings
        self.suite = suite
        self._checkpoint = checkpoint
        self._tasks = select_tasks(suite, settings.env.tasks)

        meta_model = checkpoint.meta_model(settings.policy, suite.name)
        meta_model.check_robot(suite.name, suite.robot)
        self._action_units = meta_model.action_units
        family = checkpoint.family(settings.policy, suite.name)
        self._protocol = choose_protocol(settings.eval, suite, family, meta_model)
        meta_model.truncate(settings.eval.top_k, settings.eval.top_p)  # refuses them for a policy without tokens
        self.episodes = evaluation_episodes(settings.eval, suite, self._tasks, self._protocol, settings.env.max_steps)
        self._temperature = self._choose_temperature()
        self._policy_options = self._choose_policy_options()

    def run(self, out: Path, display: Display, replace: bool = False, launch: Launch = run_alone) -> dict[str, Any]:
        """Evaluate into `out`, and return the results. The ranks of `launch` divide the episodes among them.

        If `out` holds this same evaluation, it is continued. If it holds another, that is refused or, with `replace`,
        removed.
        """
        recorded_settings = self._settings()
        self._claim_folder(out, recorded_settings, replace)
        results_path = out / RESULTS_FILE
        max_videos = self.settings.eval.videos
        if results_path.exists():
            results = read_json(results_path)
            if results["filmed"] == max_videos:
                return results

        make_folder(out)
        episode_log = EpisodeLog(out)
        episode_log.begin(recorded_settings, self._action_units)
        finished = episode_log.read()
        if any(episode not in finished for episode in self.episodes):
            launch(partial(self._run_episodes, out.resolve()), display)
            finished = episode_log.read()
        trajectories = [finished[episode] for episode in self.episodes]

        counted = [trajectory for trajectory in trajectories if trajectory.ending is not Ending.FAULT]
        faults = len(trajectories) - len(counted)
        if faults:
            cause = "The robot was lost or stopped" if is_real_robot(self.suite.name) else "The simulator broke down"
            display.say(f"{cause} in {faults} episodes. They are not counted.")
        videos = self._render_videos(counted, out, display)

        adapter = self._checkpoint.adapter
        name = str(adapter.folder.resolve()) if adapter else self._checkpoint.name
        results = build_results(name, self.suite, self._tasks, recorded_settings, trajectories, videos, max_videos)
        write_json(results_path, results)
        return results

    def _choose_temperature(self) -> float:
        temperature = self.settings.eval.temperature
        if temperature is None:
            temperature = self._protocol.temperature
        if (self.settings.eval.top_k or self.settings.eval.top_p) and temperature == 0:
            raise UserError("eval.top_k and eval.top_p have no effect on greedy actions. Set eval.temperature.")
        return temperature

    def _choose_policy_options(self) -> schema.Policy:
        """The user's options come first, then those of a protocol that the user named, then the checkpoint's."""
        overrides = self.settings.policy.model_dump(exclude_unset=True)
        if self.settings.eval.protocol:
            overrides = self._protocol.policy_options | overrides
        return self._checkpoint.options(self.settings.policy.model_copy(update=overrides), self.suite.name)

    def _settings(self) -> dict[str, Any]:
        """Return all that decides how the episodes go, in the form in which it reads back from JSON."""
        recorded = {
            "weights": self._checkpoint.fingerprint(),
            "policy": self._policy_options.model_dump(mode="json", exclude={"path"}),
            "suite": self.suite.name,
            "protocol": self._protocol.name,
            "temperature": self._temperature,
            "top_k": self.settings.eval.top_k,
            "top_p": self.settings.eval.top_p,
            "episodes": self.settings.eval.episodes,
            "seeds": self.settings.eval.seeds,
            "step_limits": {episode.task: episode.max_steps for episode in self.episodes},
        }
        simulator_options = episode_options(self.suite.name, self.settings.env)
        if simulator_options:
            recorded["env"] = simulator_options
        return dict(json.loads(json.dumps(recorded)))

    def _run_episodes(self, out: Path, ranks: Ranks, display: Display) -> None:
        """Play this rank's unfinished episodes, and append each to the log as it ends. Every rank runs this."""
        settings = self.settings
        episode_log = EpisodeLog(out)
        episodes = self._unfinished_episodes(episode_log, ranks)
        if not episodes and not ranks.is_main:
            return

        device = choose_device(ranks.device or settings.device)
        policy = self._checkpoint.load(self._policy_options, self.suite.name, device)
        policy.truncate(settings.eval.top_k, settings.eval.top_p)

        batch_size = min(settings.batch_size, len(self.episodes))  # the same after an interruption
        workers = min(settings.env.workers, max(1, len(episodes)))
        pool_settings = dataclasses.replace(settings.pool, workers=workers, start_worker=ranks.start_worker)
        instructions = [self.suite.tasks[task].instruction for task in self._tasks]
        view = policy.view.rendered_at(self._protocol.render_size)
        with open_pool(self.suite, view, pool_settings) as pool:
            if ranks.is_main and pool.capabilities.replay:
                _save_model_view(pool.first_images(self.episodes[0]), out)
            collector = Collector(pool, Agent(policy), instructions, batch_size)
            collector.collect(
                episodes,
                self._temperature,
                progress=partial(display.progress, "Evaluating"),
                on_finished=episode_log.append,
                on_result=self._picture_keeper(pool, out),
            )

    def _picture_keeper(self, pool: EnvPool, out: Path) -> OnResult:
        """Return a function that keeps what videos and the model's view need of episodes that cannot be replayed."""
        if pool.capabilities.replay:
            return lambda episode, result: None
        frame_writer = FrameWriter(out, pool.view.cameras[0])

        def keep_pictures(episode: Episode, result: StepResult) -> None:
            if episode == self.episodes[0] and result.steps == 0:
                _save_model_view(result.images, out)
            if self.settings.eval.videos:
                frame_writer.add(episode, result)

        return keep_pictures

    def _unfinished_episodes(self, episode_log: EpisodeLog, ranks: Ranks) -> list[Episode]:
        """Return the episodes that this rank has left. The barriers keep any rank from reading while another writes."""
        if ranks.is_main:
            episode_log.drop_partial_line()
        ranks.barrier()
        finished = episode_log.read()
        ranks.barrier()
        return [episode for episode in ranks.shard(self.episodes) if episode not in finished]

    def _render_videos(self, trajectories: list[Trajectory], out: Path, display: Display) -> list[Video]:
        """Replace the evaluation's videos by those of up to `eval.videos` episodes."""
        folder = out / "videos"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        can_replay = self.suite.capabilities.replay
        if not can_replay:
            trajectories = self._with_stored_frames(trajectories, out, display)

        videos = []
        for trajectory in failures_first(trajectories)[: self.settings.eval.videos]:
            outcome = "success" if trajectory.success else "failure"
            if can_replay:
                clip = Clip.of(trajectory, self.suite)
            else:
                clip = Clip.stored(trajectory, frames_path(out, trajectory.episode))
            videos.append(Video.of(folder, self.suite, trajectory.episode, outcome, clip))
        if can_replay:
            render_videos(self.suite, videos, self.settings.pool, display)
        else:
            render_stored_videos(videos, self.suite.robot.fps, display)
        return videos

    def _with_stored_frames(self, trajectories: list[Trajectory], out: Path, display: Display) -> list[Trajectory]:
        stored = [trajectory for trajectory in trajectories if frames_path(out, trajectory.episode).exists()]
        missing = len(trajectories) - len(stored)
        if missing and self.settings.eval.videos:
            display.say(f"{missing} episodes can have no video: their frames were not kept, as with eval.videos=0.")
        return stored

    def _claim_folder(self, out: Path, recorded_settings: dict[str, Any], replace: bool) -> None:
        """Make sure that `out` holds either nothing, or an evaluation with these settings."""
        episode_log = EpisodeLog(out)
        stored_settings = episode_log.read_settings()
        if stored_settings is None:
            if replace:  # remove what an interrupted start or removal left
                shutil.rmtree(out, ignore_errors=True)
            require_new(out)
            return

        stored_settings = _with_policy_defaults(stored_settings)
        all_keys = recorded_settings | stored_settings
        changed = [key for key in all_keys if recorded_settings.get(key) != stored_settings.get(key)]
        if episode_log.read_action_units() != self._action_units and not units_coincide(self.suite.robot):
            changed.append("action_units")
        if changed:
            if not replace:
                raise UserError(f"{out} holds an evaluation with other {', '.join(changed)}. Name a new folder.")
            shutil.rmtree(out)


def _save_model_view(images: np.ndarray, out: Path) -> None:
    Image.fromarray(np.hstack(list(images))).save(out / MODEL_VIEW_FILE)


def _with_policy_defaults(stored_settings: dict[str, Any]) -> dict[str, Any]:
    """Stored settings list every family's keys. Fill in those of any family that was added since they were written."""
    defaults = schema.Policy().model_dump(mode="json", exclude={"path"})
    return stored_settings | {"policy": defaults | stored_settings.get("policy", {})}
