"""How an evaluation differs from another. Some differences are refused, and the rest are named."""

from typing import Any

from vla_rl.errors import UserError, name_some
from vla_rl.evaluation.identity import Settings, changed_policy_keys, env_files, knows_files, recorded_renderer
from vla_rl.evaluation.results import Results, settings_by_suite, tasks_by_name
from vla_rl.model_files.checksums import changed_names
from vla_rl.sim.registry import without_renderer


def require_same_rules(first: Results, second: Results) -> None:
    second_rules = _rules(second)
    for rule, value in _rules(first).items():
        if rule in second_rules and second_rules[rule] != value:
            raise UserError(
                f"The evaluations differ in {rule}: {value} and {second_rules[rule]}. Run both under one protocol."
            )


def describe_differences(first: Results, second: Results) -> list[str]:
    """Return a sentence for each difference that may account for some of the change in success."""
    differences = []
    second_settings = settings_by_suite(second)
    for suite, settings in settings_by_suite(first).items():
        if suite in second_settings:
            differences += _describe_env_files(suite, settings, second_settings[suite])
            differences += _describe_policy_keys(settings, second_settings[suite])
            differences += _describe_renderers(settings, second_settings[suite])
            if settings.get("settle_opens_gripper") != second_settings[suite].get("settle_opens_gripper"):
                differences.append("The sides differ in their starts: only one opens the gripper as the scene settles.")
    differences += _describe_prompts(first, second)
    differences += _describe_tasks(first, second)
    for package, version in first["versions"].items():
        other_version = second["versions"].get(package, version)
        if other_version != version:
            differences.append(f"The sides differ in their version of {package}: {version} and {other_version}.")
    return list(dict.fromkeys(differences))


def _rules(results: Results) -> dict[str, Any]:
    """Return the settings that two evaluations must share, under the names that an error message gives them."""
    rules = {"protocol": results["protocol"]}
    for suite, settings in settings_by_suite(results).items():
        for key in ("temperature", "top_k", "top_p"):
            rules[f"the {key} on {suite}"] = settings.get(key)
        options = without_renderer(settings.get("env", {}))
        options.pop("prompts", None)  # what the prompts' faults cost is worth comparing
        rules[f"the env on {suite}"] = options or None
    for (suite, name), task in tasks_by_name(results).items():
        rules[f"the step limit of {suite} task {name}"] = task["max_steps"]
    return rules


def _describe_env_files(suite: str, first: Settings, second: Settings) -> list[str]:
    names = changed_names(env_files(first), env_files(second))
    if not names:
        return []
    if not (knows_files(first) and knows_files(second)):
        return [f"One side recorded no checksums, so it is not known whether it ran the same {name_some(names)}."]
    return [f"The sides differ in their environment: {name_some(names)}, of {suite}, changed between them."]


def _describe_renderers(first: Settings, second: Settings) -> list[str]:
    first_name = recorded_renderer(first)
    second_name = recorded_renderer(second)
    return [f"The sides differ in env.renderer: {first_name} and {second_name}."] if first_name != second_name else []


def _describe_policy_keys(first: Settings, second: Settings) -> list[str]:
    differences = []
    both_resolved = knows_files(first) and knows_files(second)
    for key in changed_policy_keys(first, second):
        first_value = first["policy"].get(key)
        second_value = second["policy"].get(key)
        # Older formats left null what the checkpoint decided. No checkpoint decides the quantisation.
        if both_resolved or key == "quantization" or None not in (first_value, second_value):
            differences.append(f"The sides differ in policy.{key}: {first_value} and {second_value}.")
    return differences


def _describe_prompts(first: Results, second: Results) -> list[str]:
    first_prompts, second_prompts = (
        {suite["suite"]: suite["benchmark"]["prompts"] for suite in results["suites"] if suite.get("benchmark")}
        for results in (first, second)
    )
    return [
        f"The sides differ in env.prompts: {prompts} and {second_prompts[suite]}."
        for suite, prompts in first_prompts.items()
        if second_prompts.get(suite, prompts) != prompts
    ]


def _describe_tasks(first: Results, second: Results) -> list[str]:
    second_tasks = tasks_by_name(second)
    reworded = []
    for key, task in tasks_by_name(first).items():
        if key in second_tasks and second_tasks[key]["instruction"] != task["instruction"]:
            reworded.append(task["name"])
    return [f"The sides differ in the instruction of {name_some(reworded)}."] if reworded else []
