"""Evaluating a checkpoint into a folder: `results.json`, `videos/` and `report.html`."""

import platform
import shutil
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from vla_rl.config.schema import Config
from vla_rl.display import Display
from vla_rl.evaluation import video
from vla_rl.evaluation.protocols import evaluation_episodes
from vla_rl.evaluation.report import write_report
from vla_rl.evaluation.statistics import summarise
from vla_rl.files import new_folder, read_json, safe_name, write_json
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.ranks import choose_device, release_memory
from vla_rl.rollout.collector import Collector, Trajectory
from vla_rl.sim.pool import WorkerPool
from vla_rl.sim.protocol import Suite, View
from vla_rl.sim.suites import configured_suite, select_tasks

FORMAT = 1
_PACKAGES = ("vla-rl", "torch", "transformers", "peft", "timm", "numpy", "mujoco", "robosuite", "hf-libero")


class Evaluation:
    """Making one checks the settings, and runs nothing."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.suite = configured_suite(config.env)
        self.tasks = select_tasks(self.suite, config.env.tasks)
        self._protocol, self._episodes = evaluation_episodes(config, self.suite, self.tasks)

    def run(self, checkpoint: Checkpoint, out: Path, display: Display) -> dict[str, Any]:
        """Returns the results. An earlier evaluation in `out` is kept if it is this same one, and replaced if not."""
        settings, earlier = self._settings(checkpoint), out / "results.json"
        if earlier.is_file():
            if (results := read_json(earlier)).get("settings") == settings:
                return results
            shutil.rmtree(out)
        with new_folder(out) as folder:
            trajectories = self._play(checkpoint, display)
            videos = self._film(trajectories, folder, display)
            results = {
                "format": FORMAT,
                "checkpoint": str(checkpoint.adapter.folder.resolve()) if checkpoint.adapter else checkpoint.name,
                "suite": self.suite.name,
                "protocol": self._protocol,
                **summarise([one.success for one in trajectories]),
                "tasks": [_task_summary(self.suite, task, trajectories) for task in self.tasks],
                "settings": settings,
                "versions": _versions(),
                "videos": videos,
                "records": [_record(one) for one in trajectories],
            }
            write_json(folder / "results.json", results)
            write_report(folder, "Evaluation", {".": results})
        return results

    def _settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return {
            "weights": checkpoint.fingerprint(),
            "policy": checkpoint.options(self._config.policy, self.suite.name).model_dump(
                mode="json", exclude={"path"}
            ),
            "eval": self._config.eval.model_dump(mode="json"),
            "suite": self.suite.name,
            "step_limits": {str(episode.task): episode.max_steps for episode in self._episodes},
        }

    def _play(self, checkpoint: Checkpoint, display: Display) -> list[Trajectory]:
        config = self._config
        policy = checkpoint.load(config.policy, self.suite.name, choose_device(config.run.device))
        workers, batch_size = (min(n, len(self._episodes)) for n in (config.env.workers, config.rollout.batch_size))
        with WorkerPool(self.suite, policy.view, workers, config.env.episodes_per_worker) as pool:
            trajectories = Collector(pool, Agent(policy), self.tasks, batch_size).collect(
                self._episodes, config.eval.temperature, progress=partial(display.progress, "Evaluating")
            )
        del policy
        release_memory()  # ranks in other processes may need the GPU next
        return trajectories

    def _film(self, trajectories: list[Trajectory], folder: Path, display: Display) -> list[dict[str, Any]]:
        (folder / "videos").mkdir()
        films = []
        for one in _varied(trajectories)[: self._config.eval.videos]:
            task, outcome = self.suite.tasks[one.episode.task], "success" if one.success else "failure"
            name = f"{one.episode.task:02d}_{safe_name(task.name)}_{one.episode.init_state:03d}_{outcome}.mp4"
            films.append(video.Film(folder / "videos" / name, one.episode, task.instruction, one.actions, one.success))
        if films:
            display.progress("Filming", 0, len(films))
            with WorkerPool(
                self.suite, View((video.CAMERA,), video.SIZE), min(len(films), self._config.env.workers)
            ) as pool:
                for done, _ in enumerate(pool.map(video.record, films), start=1):
                    display.progress("Filming", done, len(films))
        return [
            {"file": f"videos/{film.path.name}", "instruction": film.instruction, "success": film.success}
            for film in films
        ]


def _varied(trajectories: list[Trajectory]) -> list[Trajectory]:
    """Failures and successes by turns, a failure first, each spread over the tasks."""
    by_outcome: list[tuple[int, Trajectory]] = []
    for success in (False, True):
        seen: Counter[int] = Counter()
        turns = []
        for one in trajectories:
            if one.success == success:
                seen[one.episode.task] += 1
                turns.append((seen[one.episode.task], one))
        by_outcome += enumerate(one for _, one in sorted(turns, key=lambda turn: turn[0]))
    return [one for _, one in sorted(by_outcome, key=lambda turn: turn[0])]


def _task_summary(suite: Suite, task: int, trajectories: list[Trajectory]) -> dict[str, Any]:
    outcomes = [one.success for one in trajectories if one.episode.task == task]
    return {"task": task, "name": suite.tasks[task].name, "instruction": suite.tasks[task].instruction} | summarise(
        outcomes
    )


def _record(trajectory: Trajectory) -> dict[str, Any]:
    start = {key: getattr(trajectory.episode, key) for key in ("task", "init_state", "seed", "reset_index")}
    return start | {"success": trajectory.success, "steps": trajectory.steps}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
