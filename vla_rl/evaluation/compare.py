"""Comparing two evaluations episode by episode."""

from pathlib import Path
from typing import Any

from vla_rl.display import Display
from vla_rl.errors import UserError
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.evaluate import FORMAT as RESULTS_FORMAT
from vla_rl.evaluation.evaluate import failures_first
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.statistics import paired
from vla_rl.evaluation.video import Clip, Video, render_videos
from vla_rl.files import check_format, new_folder, read_json, write_json
from vla_rl.sim.protocol import Ending
from vla_rl.sim.registry import find_suite, imports_code, suite_name

FORMAT = 1
_EPISODE = ("suite", "task", "init_state", "seed", "reset_index")


def compare(first: Path, second: Path, out: Path, config: EvalSettings, display: Display) -> dict[str, Any]:
    """Gains are the second's. Only episodes that both ran count."""
    a, b = _read(first), _read(second)
    _require_same_rules(a, b)
    outcomes = [
        {tuple(record[key] for key in _EPISODE): record["success"] for record in one["records"]} for one in (a, b)
    ]
    shared = {key: (outcomes[0][key], outcomes[1][key]) for key in outcomes[0] if key in outcomes[1]}
    if not shared:
        raise UserError(f"{first} and {second} have no episode in common. Evaluate both on the same suite and tasks.")

    def test(*prefix: object) -> dict[str, Any]:
        return paired([(key[:3], *pair) for key, pair in shared.items() if key[: len(prefix)] == prefix])

    tasks = [task for task in a["tasks"] if any(key[:2] == (task["suite"], task["task"]) for key in shared)]
    with new_folder(out) as folder:
        comparison = {
            "format": FORMAT,
            "checkpoints": [a["checkpoint"], b["checkpoint"]],
            "protocol": a["protocol"],
            **test(),
            "unpaired": len(outcomes[0]) + len(outcomes[1]) - 2 * len(shared),
            "tasks": [
                {key: t[key] for key in ("suite", "task", "instruction")} | test(t["suite"], t["task"]) for t in tasks
            ],
            "videos": [],
        }
        folders = [
            {suite["suite"]: root / suite["folder"] for suite in one["suites"]}
            for root, one in ((first, a), (second, b))
        ]
        for suite in dict.fromkeys(task["suite"] for task in tasks):
            films = _film(suite, folders[0][suite], folders[1][suite], folder / "videos", config, display)
            comparison["videos"] += [
                {"file": str(film.path.relative_to(folder)), "instruction": film.instruction} for film in films
            ]
        write_json(folder / "comparison.json", comparison)
    return comparison


def _read(folder: Path) -> dict[str, Any]:
    path = folder / "results.json"
    if not path.is_file():
        raise UserError(f"{folder} is not a finished evaluation: it has no results.json. `vla-rl eval` writes one.")
    results = read_json(path)
    check_format(results.get("format"), RESULTS_FORMAT, path)
    return results


def _require_same_rules(a: dict[str, Any], b: dict[str, Any]) -> None:
    def rules(results: dict[str, Any]) -> dict[str, Any]:
        found = {"protocol": results["protocol"]}
        for key in ("temperature", "top_k", "top_p"):
            found |= {f"the {key} on {one['suite']}": one["settings"].get(key) for one in results["suites"]}
        return found | {
            f"the step limit of {one['suite']} task {one['task']}": one["max_steps"] for one in results["tasks"]
        }

    ours, theirs = rules(a), rules(b)
    for rule, value in ours.items():
        if theirs.get(rule, value) != value:
            raise UserError(
                f"The evaluations differ in {rule}: {value} and {theirs[rule]}. Run both under one protocol."
            )


def _film(name: str, first: Path, second: Path, videos: Path, config: EvalSettings, display: Display) -> list[Video]:
    """Episodes whose outcome changed, losses first."""
    before, after = EpisodeLog(first).read(), EpisodeLog(second).read()
    sound = [one for _, one in sorted(after.items(), key=lambda item: repr(item[0])) if one.episode in before]
    pairs = [(before[one.episode], one) for one in failures_first(sound)]
    changed = [(a, b) for a, b in pairs if a.success != b.success and Ending.FAULT not in (a.ending, b.ending)]
    changed = changed[: config.eval.videos]
    if not changed:
        return []
    if imports_code(name) and suite_name(config.env.suite) != name:  # a results file does not get to run code
        display.say(f"No videos: replaying imports {name}. To allow that, add env.suite={name}.")
        return []
    suite = find_suite(name, config.env)
    if not suite.capabilities.replay:
        return []
    films = [
        Video.of(
            videos,
            suite,
            b.episode,
            "gained" if b.success else "lost",
            Clip(a.actions, a.success, "A: "),
            Clip(b.actions, b.success, "B: "),
        )
        for a, b in changed
    ]
    render_videos(suite, films, config.pool, display)
    return films
