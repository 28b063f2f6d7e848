"""Making the cameras and columns of a dataset's shards mean the same."""

from dataclasses import replace
from pathlib import Path

from vla_rl.data.episodes import Parts
from vla_rl.data.values import list_names
from vla_rl.errors import UserError


def check_same_cameras(parts: Parts) -> None:
    (first_path, first), *others = parts.items()
    for path, part in others:
        for camera, key in part.image_keys.items():
            first_key = first.image_keys[camera]
            if key.rpartition(".")[2] != first_key.rpartition(".")[2]:
                raise UserError(
                    f"The camera '{camera}' would be {first_key} in {first_path}, and {key} in {path}. Keep them in "
                    "separate folders, or give the features one name if they are the same view."
                )


def in_one_order(parts: Parts) -> Parts:
    """Put the state's and the action's values in the order of the first part that names them."""
    named_actions = {path: part.action_names for path, part in parts.items() if part.action_names}
    named_states = {path: part.state_names for path, part in parts.items() if part.state_names}
    action_orders = _find_orders("action", named_actions)
    state_orders = _find_orders("state", named_states)

    ordered = dict(parts)
    for path in action_orders.keys() | state_orders.keys():
        action_order = action_orders.get(path, slice(None))
        state_order = state_orders.get(path, slice(None))
        episodes = []
        for episode in parts[path].episodes:
            labels = episode.labels[:, action_order]
            episodes.append(replace(episode, labels=labels, states=episode.states[:, state_order]))
        choices = (*parts[path].choices, "columns matched by name")
        ordered[path] = parts[path]._replace(episodes=episodes, choices=choices)
    return ordered


def _find_orders(subject: str, part_names: dict[Path, tuple[str, ...]]) -> dict[Path, list[int]]:
    """Return where the first part's columns are, for each part that has them elsewhere."""
    if not part_names:
        return {}
    (first_path, first_names), *others = part_names.items()
    orders = {}
    for path, names in others:
        if names == first_names:
            continue
        if sorted(names) != sorted(first_names) or len(set(names)) < len(names):
            raise UserError(
                f"The {subject}'s names are {list_names(first_names)} in {first_path}, and {list_names(names)} in "
                f"{path}. Keep them in separate folders, or make the names in meta/info.json agree."
            )
        orders[path] = [names.index(name) for name in first_names]
    return orders
