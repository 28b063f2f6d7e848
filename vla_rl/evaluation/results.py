"""`results.json`: what a finished evaluation found."""

import platform
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError
from vla_rl.evaluation.results_schema import check_results
from vla_rl.evaluation.statistics import summarize
from vla_rl.evaluation.variants import describe_benchmark, sampled_suites
from vla_rl.evaluation.video import Video
from vla_rl.files import check_format, read_json
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Ending, Suite
from vla_rl.sim.robot_record import robot_to_json

FORMAT = 5
RESULTS_FILE = "results.json"
MODEL_VIEW_FILE = "model_view.png"  # the first observation, as the policy sees it
_PACKAGES = ("vla-rl", "torch", "transformers", "peft", "timm", "numpy", "mujoco", "robosuite", "hf-libero")


Results = dict[str, Any]  # the content of `results.json`


def evaluation_folder(path: Path) -> Path:
    """Users name an evaluation by its folder or by its `results.json`."""
    return path.parent if path.name == RESULTS_FILE else path


def read_results(folder: Path) -> Results:
    if not (folder / RESULTS_FILE).is_file():
        final = folder / "eval/after"
        advice = f"This run's final one is {final}." if final.is_dir() else "`vla-rl eval` writes one."
        raise UserError(f"{folder} is not a finished evaluation: it has no results.json. {advice}")
    return read_results_file(folder / RESULTS_FILE)


def read_results_file(path: Path) -> Results:
    results = read_json(path)
    check_format(results.get("format"), FORMAT, path)
    check_results(results, path)
    return results


def settings_by_suite(results: Results) -> dict[str, dict[str, Any]]:
    return {suite["suite"]: suite["settings"] for suite in results["suites"]}


def tasks_by_name(results: Results) -> dict[tuple[str, str], dict[str, Any]]:
    """Return the tasks by their suites and names, since their numbers change when a user's file is reordered."""
    counts = Counter((task["suite"], task["name"]) for task in results["tasks"])
    tasks = {}
    for task in results["tasks"]:
        is_unique = counts[task["suite"], task["name"]] == 1
        name = task["name"] if is_unique else f"{task['name']} ({task['task']})"
        tasks[task["suite"], name] = task
    return tasks


def build_results(
    checkpoint_name: str,
    suite: Suite,
    tasks: list[int],
    recorded_settings: dict[str, Any],
    trajectories: list[Trajectory],
    videos: list[Video],
    max_videos: int,
) -> dict[str, Any]:
    """Return the results for one suite. Episodes in which the simulator broke down are listed, but not counted."""
    faults = [trajectory for trajectory in trajectories if trajectory.ending is Ending.FAULT]
    counted = [trajectory for trajectory in trajectories if trajectory.ending is not Ending.FAULT]
    totals = summarize([trajectory.success for trajectory in counted])
    step_limits = recorded_settings["step_limits"]
    outcomes: dict[int, list[bool]] = {task: [] for task in tasks}
    for trajectory in counted:
        outcomes[trajectory.episode.task].append(trajectory.success)
    benchmark = {"benchmark": describe_benchmark(suite, tasks, counted)} if suite.benchmark else {}
    if benchmark:
        totals = benchmark["benchmark"]["table"][0]["total"]
    return {
        "format": FORMAT,
        "checkpoint": checkpoint_name,
        "protocol": recorded_settings["protocol"],
        **totals,
        "suites": [
            {
                "suite": suite.name,
                "folder": ".",
                "picture": MODEL_VIEW_FILE,
                **totals,
                "settings": recorded_settings,
                "robot": robot_to_json(suite.robot),
                **benchmark,
            }
        ],
        "tasks": [_task_summary(suite, task, outcomes[task], step_limits[str(task)]) for task in tasks],
        "versions": _package_versions(),
        "filmed": max_videos,
        "videos": [_video_record(video) for video in videos],
        "faults": [_episode_record(suite, trajectory) for trajectory in faults],
        "records": [_episode_record(suite, trajectory) for trajectory in counted],
    }


def merge_results(results_by_folder: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Join the results of one checkpoint on several suites, each of which lies in its own subfolder."""
    rows: dict[str, list[dict[str, Any]]] = {"suites": [], "tasks": [], "videos": [], "faults": [], "records": []}
    for folder, results in results_by_folder.items():
        rows["suites"].append(results["suites"][0] | {"folder": folder})
        rows["videos"] += [video | {"file": f"{folder}/{video['file']}"} for video in results["videos"]]
        for key in ("tasks", "faults", "records"):
            rows[key] += results[key]

    all_results = list(results_by_folder.values())
    sampled = sampled_suites(rows["suites"])
    clusters = [
        (record["suite"], record["task"]) if record["suite"] in sampled else index
        for index, record in enumerate(rows["records"])
    ]
    totals = summarize([record["success"] for record in rows["records"]], clusters)
    distinct_protocols = dict.fromkeys(results["protocol"] for results in all_results)
    return all_results[0] | rows | totals | {"protocol": ", ".join(distinct_protocols)}


def _task_summary(suite: Suite, task: int, outcomes: list[bool], max_steps: int) -> dict[str, Any]:
    variant = suite.tasks[task].variant
    return {
        "suite": suite.name,
        "task": task,
        "name": suite.tasks[task].name,
        "instruction": suite.tasks[task].instruction,
        "max_steps": max_steps,
        **({"variant": asdict(variant)} if variant else {}),
        **summarize(outcomes),
    }


def _episode_record(suite: Suite, trajectory: Trajectory) -> dict[str, Any]:
    episode = trajectory.episode
    return {
        "suite": suite.name,
        "task": episode.task,
        "init_state": episode.init_state,
        "seed": episode.seed,
        "reset_index": episode.reset_index,
        "success": trajectory.success,
        "steps": trajectory.steps,
        **trajectory.progress.known_fields(),
    }


def _video_record(video: Video) -> dict[str, Any]:
    (clip,) = video.clips
    return {**video.describe(f"videos/{video.path.name}"), "success": clip.success}


def _package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
