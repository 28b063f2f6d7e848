"""From a `results.json` back to the settings that made it, so that an evaluation can be repeated or matched."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from vla_rl.config import schema
from vla_rl.config.options import Trait
from vla_rl.errors import UserError
from vla_rl.evaluation.results import Results
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.sim.registry import imports_code, is_real_robot

Keys = dict[str, Any]  # values by their keys, as in `{"eval.episodes": 50}`

_ARITHMETIC_KEYS = ("dtype", "quantization")


def given_keys(settings: EvalSettings) -> Keys:
    """Return what an evaluation was asked for, where its other records hold only what came of that."""
    policy = settings.policy.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    env = settings.env.model_dump(mode="json")
    selecting = schema.Env.keys_with(Trait.SELECTS).intersection(settings.env.changed_keys())
    keys = {f"policy.{key}": value for key, value in policy.items() if key not in _local_policy_keys()}
    keys |= {f"env.{key}": env[key] for key in ("tasks", "max_steps", *sorted(selecting))}
    keys["eval.protocol"] = settings.eval.protocol
    keys["rollout.batch_size"] = settings.batch_size  # float32 results move with the shape of a batch
    return {key: value for key, value in keys.items() if value is not None}


def repeating_keys(results: Results) -> Keys:
    """Return the settings under which the same checkpoint plays the same episodes."""
    all_settings = [suite["settings"] for suite in results["suites"]]
    first = all_settings[0]
    keys: Keys = {"env.suite": ",".join(suite["suite"] for suite in results["suites"])}
    for settings in all_settings:
        keys |= _env_keys(settings.get("env", {}))
    keys["eval.episodes"] = max(settings["episodes"] for settings in all_settings)
    keys |= {f"eval.{key}": first[key] for key in ("seeds", "top_k", "top_p") if first.get(key)}
    if all(settings["temperature"] == first["temperature"] for settings in all_settings):
        keys["eval.temperature"] = first["temperature"]
    if "given" not in results:
        return keys | _infer_given_keys(results)
    return keys | {key: value for key, value in results["given"].items() if _is_given_key(key)}


def trusted_keys(results: Results, path: Path, user_keys: Collection[str]) -> Keys:
    """Return `repeating_keys`, but for those that the user sets.

    A results file may come from anyone, so it gets to choose neither code to run nor a robot to move.
    """
    try:
        keys = {key: value for key, value in repeating_keys(results).items() if key not in user_keys}
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or edited: its settings cannot be read ({error}).") from None
    if "env.suite" in keys and (imports_code(keys["env.suite"]) or is_real_robot(keys["env.suite"])):
        effect = "imports code" if imports_code(keys["env.suite"]) else "moves a real robot"
        raise UserError(f"{path} is of a suite that {effect}. To allow that, add env.suite={keys['env.suite']}.")
    for key in keys:
        if key.startswith("env.wrapper") or (key == "policy.family" and ":" in str(keys[key])):
            raise UserError(f"{path} names code to import. To allow that, add {key}={format_value(keys[key])}.")
    return keys


def format_value(value: Any) -> str:
    """Write a value as it is typed after `key=`."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ": "), ensure_ascii=False)


def _env_keys(options: dict[str, Any]) -> Keys:
    """A map's entries are keys of their own, so that the user can replace one of them."""
    keys: Keys = {}
    for key, value in options.items():
        if isinstance(value, dict):
            keys |= {f"env.{key}.{entry}": inner for entry, inner in value.items()}
        else:
            keys[f"env.{key}"] = value
    return keys


def _local_policy_keys() -> set[str]:
    return {"path", *schema.Policy.keys_with(Trait.LOCAL)}


def _is_given_key(key: str) -> bool:
    section, _, name = key.partition(".")
    if section == "policy":
        return name not in _local_policy_keys()
    if section == "env":
        return name in ("tasks", "max_steps", *schema.Env.keys_with(Trait.SELECTS))
    return key in ("eval.protocol", "rollout.batch_size")


def _infer_given_keys(results: Results) -> Keys:
    """Formats 1 to 4 do not record what was given. A step limit that all tasks share may have been."""
    tasks = results["tasks"]
    if len(results["suites"]) > 1:
        keys: Keys = {"env.tasks": [f"{Path(task['suite']).name}/{task['task']}" for task in tasks]}
    else:
        keys = {"env.tasks": [task["task"] for task in tasks]}
    step_limits = {task["max_steps"] for task in tasks}
    if len(step_limits) == 1:
        keys["env.max_steps"] = step_limits.pop()
    policy = results["suites"][0]["settings"]["policy"]
    return keys | {f"policy.{key}": policy[key] for key in _ARITHMETIC_KEYS if policy.get(key)}
