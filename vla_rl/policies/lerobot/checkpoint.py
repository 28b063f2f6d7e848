"""A LeRobot checkpoint's config, processors, statistics and cameras."""

import warnings
from pathlib import Path

from vla_rl.errors import UserError
from vla_rl.files import read_json, write_json
from vla_rl.model_files.card import read_card
from vla_rl.policies.clients import ClientConventions
from vla_rl.policies.lerobot import processors
from vla_rl.policies.lerobot.cameras import find_cameras
from vla_rl.policies.lerobot.config import LeRobotConfig
from vla_rl.policies.lerobot.processors import POSTPROCESSOR_FILE, PREPROCESSOR_FILE, Processor, StepKinds
from vla_rl.policies.lerobot.statistics import StoredStatistics
from vla_rl.policies.source import CONFIG_FILE, Source


class LeRobotCheckpoint:
    """Making one reads and checks the files beside the weights. An adapter's own files replace its base's."""

    def __init__(self, source: Source, config: LeRobotConfig, step_kinds: StepKinds, legacy: bool = False) -> None:
        """With `legacy`, the files are read as vla-rl 0.1.0 read them."""
        self._source = source
        self._legacy = legacy
        self.folder = config_folder(source)
        self.config = config
        self.preprocessor, self.postprocessor = self._read_processors(step_kinds)
        self.statistics = StoredStatistics(config, self.preprocessor, self.postprocessor, source.weights, legacy)

        self._rename_map = self.preprocessor.step(processors.Rename).rename_map
        dataset_keys = () if legacy else self.statistics.inputs.keys()
        self.cameras = find_cameras(config.input_features, self._rename_map, dataset_keys)

    @property
    def clients(self) -> ClientConventions:
        return ClientConventions(camera_names={camera.name: camera.dataset_name for camera in self.cameras})

    def check_images(self, given_cameras: tuple[str, ...] | None) -> None:
        """`given_cameras` is `policy.cameras`."""
        mode = self.statistics.input_mode("VISUAL")
        if mode != "IDENTITY" and not self._legacy:
            raise UserError(
                f"{self.folder} normalises images by {mode} (VISUAL in normalization_mapping or norm_map). "
                "Only IDENTITY is supported."
            )
        own = tuple(camera.name for camera in self.cameras)
        if not (own or given_cameras):
            raise UserError(f"The input_features of {self.folder} list no camera. Set policy.cameras.")
        if given_cameras and given_cameras != own and sorted(given_cameras) == sorted(own):
            warnings.warn(
                f"{self.folder} was trained on the cameras {list(own)}, and policy.cameras gives them to the network "
                f"as {list(given_cameras)}. Remove policy.cameras, unless you mean to swap them.",
                stacklevel=1,
            )

    def warn_of_differences(self) -> None:
        for difference in self._differences():
            warnings.warn(f"{self.folder} {difference}", stacklevel=1)

    def _differences(self) -> list[str]:
        """Name the settings that LeRobot would act on, and that are left to the user here."""
        config = self.config
        messages = []
        if config.rtc_config and config.rtc_config.get("enabled", True):
            messages.append("enables real-time chunking (rtc_config). Here each chunk is predicted on its own.")
        if config.use_peft and self._source.adapter_folder is None and not read_card(self.folder).merged:
            messages.append("sets use_peft, and no adapter was given. Its weights are taken to be merged already.")
        if config.n_action_steps > config.chunk_size:
            messages.append(f"has more n_action_steps than its chunk_size, so all {config.chunk_size} actions are run.")
        return messages

    def _read_processors(self, step_kinds: StepKinds) -> tuple[Processor, Processor]:
        """There are none before LeRobot 0.4."""
        found = self._source.find(PREPROCESSOR_FILE) or self._source.find(POSTPROCESSOR_FILE)
        folder = found.parent if found else self.folder
        if found is None:
            return Processor(folder / PREPROCESSOR_FILE, {}), Processor(folder / POSTPROCESSOR_FILE, {})
        if folder == self._source.folder and self.folder != folder:
            raise UserError(
                f"{self.folder} lacks {PREPROCESSOR_FILE}, which names the statistics that it was trained with. "
                "Copy or download the whole checkpoint."
            )
        preprocessor = processors.read_preprocessor(folder / PREPROCESSOR_FILE, step_kinds.before, self._legacy)
        postprocessor = processors.read_postprocessor(folder / POSTPROCESSOR_FILE, step_kinds.after, self._legacy)
        return preprocessor, postprocessor


def config_folder(source: Source) -> Path:
    """Return the folder whose config.json counts: the adapter's, if that has one."""
    path = source.find(CONFIG_FILE)
    assert path is not None
    return path.parent


def mark_merged(folder: Path, family: str) -> None:
    """Stop LeRobot from looking for an adapter beside a merged model of this family."""
    path = folder / CONFIG_FILE
    config = read_json(path) if path.exists() else {}
    if config.get("type") == family and config.get("use_peft"):
        write_json(path, config | {"use_peft": False})
