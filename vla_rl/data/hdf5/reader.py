"""Reading one HDF5 file of demonstrations, under LIBERO's names or robomimic's."""

import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np

from vla_rl.config import schema
from vla_rl.data.episodes import Demonstration, Signals, StoredDataset, StoredEpisode, pair_with_next_actions, reorient
from vla_rl.data.hdf5 import instructions, libero, robomimic
from vla_rl.data.hdf5.arrays import EpisodeGroup, follow, json_attribute
from vla_rl.data.hdf5.writer import FORMAT
from vla_rl.data.outcomes import find_outcomes, signal_keys
from vla_rl.data.values import choose_split, list_names, visible_files
from vla_rl.errors import UserError, name_some
from vla_rl.files import check_format
from vla_rl.sim.robot_record import robot_from_json

_FILE_PATTERNS = ("*.hdf5", "*/*.hdf5", "*.h5", "*/*.h5")


def find_files(path: Path) -> list[Path]:
    """Return the file itself, or a folder's files, or, if it has none, those of its subfolders."""
    if not path.is_dir():
        return [path]
    for pattern in _FILE_PATTERNS:
        files = visible_files(path, pattern)
        if files:
            return files
    return []


def find_other_files(folder: Path) -> list[Path]:
    """Return the HDF5 files that `find_files` passes over."""
    patterns = (*_FILE_PATTERNS, "*/*/*.hdf5", "*.HDF5", "*.H5")
    files = {file for pattern in patterns for file in visible_files(folder, pattern)}
    return sorted(files - set(find_files(folder)))


def open_file(path: Path, cameras: tuple[str, ...], settings: schema.Demos) -> StoredDataset:
    """Open a file's episodes, without reading their frames."""
    if not path.is_file():
        raise UserError(f"{path} is not a file, or is a link that leads to none. Mend or remove it.")
    with h5py.File(path, "r") as file:
        return _FileReader(path, file, cameras, settings).open()


def read_demonstrations(path: Path, cameras: tuple[str, ...]) -> list[Demonstration]:
    """Read whole episodes of vla-rl's files into memory, including the actions as they were executed."""
    demonstrations = []
    for file in find_files(path):
        stored = open_file(file, cameras, schema.Demos())
        successes = find_outcomes(file, "hdf5", {file: stored}, schema.Demos()).successes
        as_executed = open_file(file, (), schema.Demos(action_keys=("actions",))).episodes
        for episode, executed in zip(stored.episodes, as_executed, strict=True):
            images = {camera: reorient(load(), episode.orientation) for camera, load in episode.frame_loaders.items()}
            demo = Demonstration(episode.instruction, images, episode.states, executed.labels, episode.labels)
            success = successes[episode.name]
            demonstrations.append(replace(demo, success=success, later_instructions=episode.later_instructions))
    return demonstrations


class _FileReader:
    def __init__(self, path: Path, file: h5py.File, cameras: tuple[str, ...], settings: schema.Demos) -> None:
        if "data" not in file:
            raise UserError(
                f"{path} holds {name_some(file) or 'nothing'}, and no group 'data'. HDF5 files are read in LIBERO's "
                "and robomimic's layout: data/demo_N/actions and data/demo_N/obs. Convert it to that or to LeRobot's."
            )
        self._path = path
        self._file = file
        self._cameras = cameras
        self._settings = settings
        self._data = follow(file, "data", f"{path}:data")
        self._attributes = self._data.attrs
        self._is_own = "vla_rl_format" in self._attributes
        check_format(int(self._attributes.get("vla_rl_format", FORMAT)), FORMAT, path)
        self._env_args = robomimic.EnvArgs.read(path, self._attributes)

    def open(self) -> StoredDataset:
        masks = list(follow(self._file, "mask", f"{self._path}:mask")) if "mask" in self._file else []
        split = choose_split(self._path, masks, self._settings.split)
        action_keys = self._settings.action_keys
        groups = [EpisodeGroup(self._path, self._file, key, action_keys) for key in self._episode_keys(split)]
        empty_groups = [group.name for group in groups if group.steps == 0]
        if empty_groups:
            warnings.warn(f"Left out, for having no steps: {name_some(empty_groups)}.", stacklevel=1)
        groups = [group for group in groups if group.steps > 0]
        self._check_num_samples(groups)

        episodes = [self._episode(group) for group in groups]
        choices = [f"split {split}"] if split else []
        if self._is_observed_after_actions(groups):
            episodes = [pair_with_next_actions(episode) for episode in episodes]
            choices.append("observed after_action")

        robot = None
        if "vla_rl_robot" in self._attributes:
            robot = robot_from_json(json_attribute(self._attributes, "vla_rl_robot", self._path), self._path)
        return StoredDataset(
            episodes,
            robot,
            is_format_1=self._is_own and robot is None,
            fps=self._env_args.env_kwargs.control_freq,
            has_libero_controller=self._env_args.has_libero_controller,
            choices=tuple(choices),
            signals={group.name: self._signals(group) for group in groups},
            stored_keys=frozenset(key for group in groups for key in group.stored_keys()),
            holds_failures=robomimic.holds_failures(self._path),
        )

    def _episode_keys(self, split: str | None) -> list[str]:
        """Return the episodes in the order of their numbers, which can have gaps."""
        names = set(self._data)
        if split:
            listed = set(follow(self._file, f"mask/{split}", f"{self._path}:mask/{split}").asstr()[:])
            if not listed & names:
                problem = f"lists {name_some(listed - names)}, which it does not hold" if listed else "is empty"
                raise UserError(f"mask/{split} of {self._path} {problem}. Mend it, or set demos.split=all.")
            if listed - names:
                warnings.warn(
                    f"mask/{split} of {self._path} lists {name_some(listed - names)}, which it does not hold.",
                    stacklevel=1,
                )
            names &= listed
        ordered = sorted(names, key=lambda name: (len(name), name))  # so that demo_10 comes after demo_9
        return [f"data/{name}" for name in ordered]

    def _check_num_samples(self, groups: list[EpisodeGroup]) -> None:
        """robomimic reads only `num_samples` rows. More may be padding, or may have been added since."""
        for group in groups:
            stated = group.attributes.get("num_samples", group.steps)
            if isinstance(stated, np.number) and stated < group.steps:
                raise UserError(
                    f"{group.name} has {group.steps} actions, and its num_samples is {stated}. Cut the rows that are "
                    "padding, or correct the attribute."
                )

    def _signals(self, group: EpisodeGroup) -> Signals:
        signals = {key: group.signal(key) for key in signal_keys(self._settings)}
        return {key: values for key, values in signals.items() if values is not None}

    def _is_observed_after_actions(self, groups: list[EpisodeGroup]) -> bool:
        if self._settings.observed:
            return self._settings.observed == "after_action"
        return not self._is_own and libero.is_observed_after_actions(self._path, self._attributes, groups)

    def _episode(self, group: EpisodeGroup) -> StoredEpisode:
        image_keys = self._image_keys(group)
        by_step = self._instructions(group)
        return StoredEpisode(
            instruction=by_step.pop(0),
            frame_loaders={camera: group.frame_loader(f"obs/{key}") for camera, key in image_keys.items()},
            states=self._states(group),
            labels=group.actions(),
            orientation=self._orientation(group, list(image_keys.values())),
            part=self._path,
            later_instructions=by_step,
            name=group.name,
        )

    def _orientation(self, group: EpisodeGroup, read_keys: list[str]) -> str:
        """Without LIBERO's `problem_info`, the names of the images that are read tell whose convention holds."""
        if "problem_info" in self._attributes:
            return libero.orientation(self._attributes)
        libero_keys = [key for key in read_keys if key.endswith("_rgb")]
        robomimic_keys = [key for key in read_keys if key.endswith("_image")]
        if libero_keys and not set(robomimic_keys) & set(robomimic.IMAGE_KEYS.values()):
            orientation = libero.orientation(self._attributes)
        else:
            orientation = robomimic.orientation(self._env_args, group.observation_keys())
        if libero_keys and robomimic_keys and not self._settings.orientation:
            warnings.warn(
                f"{self._path} names {libero_keys[0]} as LIBERO does and {robomimic_keys[0]} as robomimic does. Both "
                f"are read with demos.orientation={orientation}. Check preview.png.",
                stacklevel=1,
            )
        return orientation

    def _image_keys(self, group: EpisodeGroup) -> dict[str, str]:
        """Return the name under `obs` for each camera."""
        stored_keys = group.observation_keys()
        if self._settings.image_keys and self._cameras:
            keys = [key.removeprefix("obs/") for key in self._settings.image_keys]
        else:
            keys = []
            for camera in self._cameras:
                candidates = (libero.image_key(camera), robomimic.image_key(camera), camera)
                keys.append(next((key for key in candidates if key in stored_keys), candidates[0]))

        if len(keys) != len(self._cameras):
            raise UserError(f"demos.image_keys should have one name for each camera: {list_names(self._cameras)}.")
        for camera, key in zip(self._cameras, keys, strict=True):
            if not group.has(f"obs/{key}"):
                images = [stored_key for stored_key in stored_keys if len(group.shape(f"obs/{stored_key}")) >= 3]
                raise UserError(
                    f"{group.name} has no camera '{camera}' (obs/{key}). Its images are: {list_names(images)}. "
                    "Set demos.image_keys, policy.cameras or compact.cameras."
                )
        return dict(zip(self._cameras, keys, strict=True))

    def _states(self, group: EpisodeGroup) -> np.ndarray:
        """A robot may have no state. But numbers under other names are not dropped in silence."""
        named = self._settings.state_keys
        if named is not None:
            return group.rows(*(f"obs/{key}" if group.has(f"obs/{key}") else key for key in named))
        for read_state in (libero.read_state, robomimic.read_state):
            states = read_state(group)
            if states is not None:
                return states
        candidates = [key for key in group.observation_keys() if len(group.shape(f"obs/{key}")) < 3]
        if candidates:
            raise UserError(
                f"{group.name} has neither ee_states and gripper_states, nor robot0_eef_pos and robot0_eef_quat. List "
                f"what makes the state, as in demos.state_keys=[{','.join(candidates)}], or give [] for none."
            )
        return group.rows()

    def _instructions(self, group: EpisodeGroup) -> dict[int, str]:
        """Return an episode's instructions, by the step from which each holds."""
        if self._settings.instruction is not None:
            return {0: self._settings.instruction}
        stated = instructions.of_episode(group)
        return stated if 0 in stated else {0: self._task_instruction} | stated

    @cached_property
    def _task_instruction(self) -> str:
        stated = instructions.of_file(self._attributes, self._path)
        if stated is not None:
            return stated
        if self._env_args.lang:
            return self._env_args.lang
        if self._env_args.env_name and not self._path.stem.endswith("_demo"):
            return robomimic.instruction_from_env(self._path, self._env_args.env_name)
        return libero.instruction_from_name(self._path)
