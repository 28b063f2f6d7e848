"""Small datasets in other projects' layouts. Each value tells which episode and step it belongs to."""

import io
import json
from dataclasses import dataclass, field

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vla_rl.config.schema import Demos
from vla_rl.data.dataset import Dataset

STEPS = 6
FPS = 10
CAMERA = "observation.images.front"
SIZE = 16  # of a frame
OSC_POSE = {"type": "OSC_POSE", "control_delta": True, "input_max": 1, "output_max": [0.05] * 3 + [0.5] * 3}


def code(episode, step):
    """The grey level of a step's frame. It is also 1,000 times the first value of its state and of its action."""
    return 70 * (episode % 3) + 10 * step


def codes(episode, steps=range(STEPS)):
    return [code(episode, step) for step in steps]


def action(episode, step):
    return [code(episode, step) / 1000, 0, 0, 0, 0, 0, 1.0 if step % 2 else -1.0]


def state(episode, step):
    return [code(episode, step) / 1000, 0, 0, 0, 0, 0, 0.04, -0.04]


def frame(level):
    return np.full((SIZE, SIZE, 3), level, np.uint8)


def read(path, cameras=("scene",), env_robot=None, **settings):
    return Dataset.open(path, cameras, Demos(**settings), env_robot)


def decoded(dataset):
    """Return each episode's codes, as (frames, states, actions). A video may be off by a few levels."""
    episodes = []
    for episode in dataset.episodes:
        levels = dataset.frames(episode)["scene"].mean((1, 2, 3))
        columns = (levels, 1000 * episode.states[:, 0], 1000 * episode.labels[:, 0])
        episodes.append(tuple(np.round(column, -1).astype(int).tolist() for column in columns))
    return episodes


def aligned(*episodes, steps=range(STEPS)):
    """What `decoded` gives for these episodes, if each frame, state and action is in its place."""
    return [(codes(episode, steps),) * 3 for episode in episodes]


def successes(dataset):
    return [episode.success for episode in dataset.episodes]


# HDF5


def libero_demo(episode):
    states = np.array([state(episode, step) for step in range(STEPS)])
    return {
        "actions": np.array([action(episode, step) for step in range(STEPS)]),
        "rewards": (np.arange(STEPS) == STEPS - 1).astype(np.uint8),
        "obs/agentview_rgb": np.stack([frame(level) for level in codes(episode)]),
        "obs/ee_states": states[:, :6],
        "obs/gripper_states": states[:, 6:],
    }


def robomimic_demo(episode):
    demo = libero_demo(episode)
    return {
        "actions": demo["actions"],
        "rewards": demo["rewards"].astype(float),
        "obs/agentview_image": demo["obs/agentview_rgb"],
        "obs/robot0_eef_pos": demo["obs/ee_states"][:, :3],
        "obs/robot0_eef_quat": np.tile([1.0, 0, 0, 0], (STEPS, 1)),
        "obs/robot0_gripper_qpos": demo["obs/gripper_states"],
        "obs/object": np.zeros((STEPS, 10)),
    }


def env_args(env_name="Lift", **env_kwargs):
    env_kwargs = {"control_freq": 20, "controller_configs": OSC_POSE} | env_kwargs
    return json.dumps({"env_name": env_name, "type": 1, "env_kwargs": env_kwargs})


def write_hdf5(path, demos, masks=None, **attributes):
    """`demos` is a list, or a dict by number. A key that starts with @ is an attribute."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update(attributes)
        for number, demo in demos.items() if isinstance(demos, dict) else enumerate(demos):
            group = file.create_group(f"data/demo_{number}")
            for key, value in demo.items():
                if key.startswith("@"):
                    group.attrs[key[1:]] = value
                else:
                    group[key] = value
        for name, numbers in (masks or {}).items():
            file[f"mask/{name}"] = np.array([f"demo_{number}" for number in numbers], "S")
    return path


# LeRobot


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def make_parent(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_video(path, levels, rate, codec="libx264", options=None):
    with av.open(str(make_parent(path)), "w") as container:
        stream = container.add_stream(codec, rate, options or {"crf": "5", "g": "4"}, width=SIZE, height=SIZE)
        for level in levels:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame(level), format="rgb24")))
        container.mux(stream.encode())


def write_table(path, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), make_parent(path), **options)


def write_lines(path, records):
    make_parent(path).write_text("".join(json.dumps(record) + "\n" for record in records))


@dataclass
class LeRobotFiles:
    """A dataset of three episodes. A test edits its parts, and then writes it."""

    version: str = "v2.1"
    dtype: str = "image"
    video_rate: int = FPS
    frames_per_step: int = 1  # in the videos. Those between the steps are white.
    rows: list = field(default_factory=list)

    def __post_init__(self):
        self.is_v3 = self.version.startswith("v3")
        for episode in range(3):
            self.rows += [self._row(episode, step) for step in range(STEPS)]
        self.tasks = [{"task_index": 0, "task": "open the drawer"}, {"task_index": 1, "task": "lift the bowl"}]
        self.episodes = [self._record(episode) for episode in range(3)]
        self.features = {key: {"dtype": "float32"} for key in ("observation.state", "action", "timestamp")}
        self.features[CAMERA] = {"dtype": self.dtype, "shape": [SIZE, SIZE, 3]}
        v2_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        v3_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        self._video_path = v3_path if self.is_v3 else v2_path
        self.info = {
            "codebase_version": self.version,
            "fps": FPS,
            "chunks_size": 1000,
            "total_episodes": 3,
            "splits": {"train": "0:3"},
            "video_path": self._video_path,
            "features": self.features,
        }

    def add_column(self, key, dtype, value):
        """`value` is called with the episode and the step."""
        self.features[key] = {"dtype": dtype}
        for row in self.rows:
            row[key] = value(row["episode_index"], row["frame_index"])

    def grasp(self, opened, closed):
        """Command the gripper with these two values. The fingers close two steps after the second is first given."""
        self.add_column("action", "float32", lambda *at: [*action(*at)[:6], closed if at[1] >= 3 else opened])
        self.add_column("observation.state", "float32", lambda *at: [*state(*at)[:6], *[0.04 * (at[1] < 5)] * 2])
        return self

    def rename(self, old, new):
        self.features[new] = self.features.pop(old)
        for row in self.rows:
            row[new] = row.pop(old)

    def keep_steps(self, steps):
        """Cut rows from the tables, and leave the videos whole."""
        self.rows = [row for row in self.rows if row["frame_index"] in steps]
        for record in self.episodes:
            record["length"] = len(steps)

    def write(self, root):
        self.write_metadata(root)
        if self.is_v3:
            write_table(root / "data/chunk-000/file-000.parquet", self.rows, row_group_size=8)
        else:
            for episode in {row["episode_index"] for row in self.rows}:
                rows = [row for row in self.rows if row["episode_index"] == episode]
                write_table(root / f"data/chunk-000/episode_{int(episode):06d}.parquet", rows)
        if self.dtype == "video":
            for episodes in [[0, 1, 2]] if self.is_v3 else [[0], [1], [2]]:
                fields = {"episode_chunk": 0, "episode_index": episodes[0], "chunk_index": 0, "file_index": 0}
                filler = [255] * (self.frames_per_step - 1)
                levels = [level for episode in episodes for first in codes(episode) for level in (first, *filler)]
                write_video(root / self._video_path.format(video_key=CAMERA, **fields), levels, self.video_rate)
        return root

    def write_metadata(self, root):
        make_parent(root / "meta/info.json").write_text(json.dumps(self.info))
        if self.is_v3:
            write_table(root / "meta/tasks.parquet", self.tasks)
            write_table(root / "meta/episodes/chunk-000/file-000.parquet", self.episodes)
        else:
            write_lines(root / "meta/tasks.jsonl", self.tasks)
            write_lines(root / "meta/episodes.jsonl", self.episodes)

    def _row(self, episode, step):
        row = {"observation.state": state(episode, step), "action": action(episode, step), "task_index": episode % 2}
        row |= {"episode_index": episode, "frame_index": step, "timestamp": float(np.float32(step / FPS))}
        if self.dtype == "image":
            row[CAMERA] = {"bytes": png(frame(code(episode, step))), "path": None}
        return row

    def _record(self, episode):
        record = {"episode_index": episode, "length": STEPS}
        if self.is_v3:
            start_s = episode * STEPS / FPS
            place = {
                "chunk_index": 0,
                "file_index": 0,
                "from_timestamp": start_s,
                "to_timestamp": start_s + STEPS / FPS,
            }
            record |= {f"videos/{CAMERA}/{key}": value for key, value in place.items()}
        return record
