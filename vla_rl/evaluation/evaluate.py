"""Evaluating a checkpoint into a folder: `results.json`, `videos/` and `report.html`."""

import dataclasses
import json
import platform
import shutil
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vla_rl.config import schema
from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.protocols import choose_protocol, evaluation_episodes
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.statistics import summarize
from vla_rl.evaluation.video import Clip, Video, render_videos
from vla_rl.files import make_folder, read_json, require_new, write_json
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.rollout.collector import Collector
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.ranks import Launch, Ranks, run_alone
from vla_rl.sim.pool.factory import open_pool
from vla_rl.sim.protocol import Ending, Suite
from vla_rl.sim.registry import select_tasks

FORMAT = 1
_PACKAGES = ("vla-rl", "torch", "transformers", "peft", "timm", "numpy", "mujoco", "robosuite", "hf-libero")
_PICTURE = "model_view.png"


class Evaluation:
    """One checkpoint on one suite. Making one checks the settings and the files, and runs nothing."""

    def __init__(self, config: EvalSettings, suite: Suite, checkpoint: Checkpoint) -> None:
        self._config, self.suite, self._checkpoint = config, suite, checkpoint
        self._tasks = select_tasks(suite, config.env.tasks)
        outline = checkpoint.meta_model(config.policy, suite.name)
        outline.check_robot(suite.name, suite.robot)
        self._protocol = protocol = choose_protocol(
            config.eval, suite, checkpoint.family(config.policy, suite.name), outline
        )
        outline.truncate(config.eval.top_k, config.eval.top_p)
        self.episodes = evaluation_episodes(config.eval, suite, self._tasks, protocol, config.env.max_steps)
        self._temperature = protocol.temperature if config.eval.temperature is None else config.eval.temperature
        if (config.eval.top_k or config.eval.top_p) and not self._temperature:
            raise UserError("eval.top_k and eval.top_p have no effect on greedy actions. Set eval.temperature.")
        asked = (protocol.policy_options if config.eval.protocol else {}) | config.policy.model_dump(exclude_unset=True)
        self._options = checkpoint.options(config.policy.model_copy(update=asked), suite.name)

    def run(self, out: Path, display: Display, replace: bool = False, launch: Launch = run_alone) -> dict[str, Any]:
        """Returns the results. If `out` holds this same evaluation, it is continued. If it holds another, that is
        refused or, with `replace`, removed. The ranks of `launch` share the episodes out."""
        episode_log, settings, finished = EpisodeLog(out), self._settings(), out / "results.json"
        if (earlier := episode_log.settings()) is None:
            if replace:  # what an interrupted start or removal left
                shutil.rmtree(out, ignore_errors=True)
            require_new(out)
        elif changed := [key for key in settings if settings[key] != _with_new_defaults(earlier).get(key)]:
            if not replace:
                raise UserError(f"{out} holds an evaluation with other {', '.join(changed)}. Name a new folder.")
            shutil.rmtree(out)
        elif finished.exists() and (results := read_json(finished))["filmed"] == self._config.eval.videos:
            return results
        make_folder(out)
        episode_log.begin(settings)
        if not (done := episode_log.read()).keys() >= set(self.episodes):
            launch(partial(self._play, out.resolve()), display)
            done = episode_log.read()
        results = self._results([done[episode] for episode in self.episodes], settings, out, display)
        write_json(finished, results)
        return results

    def _settings(self) -> dict[str, Any]:
        """All that decides the records."""
        settings = {
            "weights": self._checkpoint.fingerprint(),
            "policy": self._options.model_dump(mode="json", exclude={"path"}),
            "suite": self.suite.name,
            "protocol": self._protocol.name,
            "temperature": self._temperature,
            "top_k": self._config.eval.top_k,
            "top_p": self._config.eval.top_p,
            "episodes": self._config.eval.episodes,
            "seeds": self._config.eval.seeds,
            "step_limits": {episode.task: episode.max_steps for episode in self.episodes},
        }
        return dict(json.loads(json.dumps(settings)))  # as they read back

    def _play(self, out: Path, ranks: Ranks, display: Display) -> None:
        config, env, episode_log = self._config, self._config.env, EpisodeLog(out)
        if ranks.is_main:
            episode_log.mend()
        ranks.barrier()
        done = episode_log.read()
        ranks.barrier()
        episodes = [episode for episode in ranks.shard(self.episodes) if episode not in done]
        if not episodes and not ranks.is_main:
            return
        policy = self._checkpoint.load(self._options, self.suite.name, choose_device(ranks.device or config.device))
        policy.truncate(config.eval.top_k, config.eval.top_p)
        batch_size = min(config.batch_size, len(self.episodes))  # the same after an interruption
        workers = min(env.workers, max(1, len(episodes)))
        pool_settings = dataclasses.replace(config.pool, workers=workers, start_worker=ranks.start_worker)
        instructions = [self.suite.tasks[task].instruction for task in self._tasks]
        with open_pool(self.suite, policy.view, pool_settings) as pool:
            if ranks.is_main:
                Image.fromarray(np.hstack(list(pool.first_images(self.episodes[0])))).save(out / _PICTURE)
            Collector(pool, Agent(policy), instructions, batch_size).collect(
                episodes,
                self._temperature,
                progress=partial(display.progress, "Evaluating"),
                on_finished=episode_log.append,
            )

    def _results(
        self, every: list[Trajectory], settings: dict[str, Any], out: Path, display: Display
    ) -> dict[str, Any]:
        suite, adapter, count = self.suite, self._checkpoint.adapter, self._config.eval.videos
        sound = [one for one in every if one.ending is not Ending.FAULT]
        if len(sound) < len(every):
            display.say(f"The simulator broke down in {len(every) - len(sound)} episodes. They are not counted.")
        shutil.rmtree(out / "videos", ignore_errors=True)
        (out / "videos").mkdir()
        films = [
            Video.of(
                out / "videos",
                suite,
                one.episode,
                "success" if one.success else "failure",
                Clip(one.actions, one.success),
            )
            for one in failures_first(sound)[: count if suite.capabilities.replay else 0]
        ]
        render_videos(suite, films, self._config.pool, display)
        totals = summarize([one.success for one in sound])
        return {
            "format": FORMAT,
            "checkpoint": str(adapter.folder.resolve()) if adapter else self._checkpoint.name,
            "protocol": self._protocol.name,
            **totals,
            "suites": [{"suite": suite.name, "folder": ".", "picture": _PICTURE, **totals, "settings": settings}],
            "tasks": [self._task_summary(task, sound, settings["step_limits"][str(task)]) for task in self._tasks],
            "versions": _versions(),
            "filmed": count,
            "videos": [
                {"file": f"videos/{film.path.name}", "instruction": film.instruction, "success": film.takes[0].success}
                for film in films
            ],
            "faults": [self._record(one) for one in every if one.ending is Ending.FAULT],
            "records": [self._record(one) for one in sound],
        }

    def _task_summary(self, task: int, trajectories: list[Trajectory], max_steps: int) -> dict[str, Any]:
        named = {"name": self.suite.tasks[task].name, "instruction": self.suite.tasks[task].instruction}
        outcomes = [one.success for one in trajectories if one.episode.task == task]
        return {"suite": self.suite.name, "task": task, **named, "max_steps": max_steps, **summarize(outcomes)}

    def _record(self, trajectory: Trajectory) -> dict[str, Any]:
        start = {key: getattr(trajectory.episode, key) for key in ("task", "init_state", "seed", "reset_index")}
        return {"suite": self.suite.name, **start, "success": trajectory.success, "steps": trajectory.steps}


def _with_new_defaults(recorded: dict[str, Any]) -> dict[str, Any]:
    """Recorded settings list every family's keys. Those of a family that was added since count as unset."""
    defaults = schema.Policy().model_dump(mode="json", exclude={"path"})
    return recorded | {"policy": defaults | recorded.get("policy", {})}


def failures_first(trajectories: list[Trajectory]) -> list[Trajectory]:
    """Within each outcome, the tasks take turns."""
    seen: Counter[tuple[bool, int]] = Counter()
    turns = []
    for one in trajectories:
        seen[one.success, one.episode.task] += 1
        turns.append((one.success, seen[one.success, one.episode.task]))
    return [trajectories[index] for index in sorted(range(len(turns)), key=turns.__getitem__)]


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
