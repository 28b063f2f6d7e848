"""LeRobot datasets as LeRobot and RLinf write them, and as users edit them."""

import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.data.foreign import (
    CAMERA,
    STEPS,
    LeRobotFiles,
    aligned,
    code,
    codes,
    decoded,
    frame,
    png,
    read,
    successes,
    write_table,
    write_video,
)
from vla_rl import UserError, load_policy
from vla_rl.sim.robot import LIBERO_ROBOT

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

each_version = pytest.mark.parametrize("version", ["v2.1", "v3.0"])
each_dtype = pytest.mark.parametrize("dtype", ["image", "video"])


@each_version
@each_dtype
def test_rows_out_of_order_are_sorted(tmp_path, version, dtype):
    files = LeRobotFiles(version, dtype)
    np.random.default_rng(0).shuffle(files.rows)
    dataset = read(files.write(tmp_path))
    assert decoded(dataset) == aligned(0, 1, 2)
    assert [episode.instruction for episode in dataset.episodes[:2]] == ["open the drawer", "lift the bowl"]
    assert decoded(pickle.loads(pickle.dumps(dataset))) == aligned(0, 1, 2)  # as other ranks get it


def test_an_episode_may_continue_in_another_file(tmp_path):
    files = LeRobotFiles("v3.0")
    files.write(tmp_path)
    write_table(tmp_path / "data/chunk-000/file-000.parquet", files.rows[9:])
    write_table(tmp_path / "data/chunk-000/file-001.parquet", files.rows[:9])
    assert decoded(read(tmp_path)) == aligned(0, 1, 2)


@each_version
def test_trimmed_rows_find_their_frames_by_timestamp(tmp_path, version):
    files = LeRobotFiles(version, "video")
    files.keep_steps([2, 3, 4])
    for row in files.rows:
        row["frame_index"] -= 2
    assert decoded(read(files.write(tmp_path))) == aligned(0, 1, 2, steps=[2, 3, 4])


def test_missing_rows_are_told_of(tmp_path):
    files = LeRobotFiles("v3.0", "video")
    files.keep_steps([0, 1, 4, 5])
    with pytest.warns(UserWarning, match="gaps in 3 episodes"):
        assert decoded(read(files.write(tmp_path))) == aligned(0, 1, 2, steps=[0, 1, 4, 5])


@each_version
def test_a_faster_video_gives_the_frames_at_the_timestamps(tmp_path, version):
    files = LeRobotFiles(version, "video", video_rate=30, frames_per_step=3)
    assert decoded(read(files.write(tmp_path))) == aligned(0, 1, 2)


@each_version
def test_a_video_encoded_at_the_wrong_rate_is_refused(tmp_path, version):
    with pytest.raises(UserError, match=r"timestamps of episode \d .* another rate"):
        read(LeRobotFiles(version, "video", video_rate=30).write(tmp_path))
    with pytest.raises(UserError, match=r"no frame for the timestamp at 0\.100 s.* 5 fps.*demos\.tolerance_s"):
        decoded(read(LeRobotFiles(version, "video", video_rate=5).write(tmp_path)))


def test_timestamps_may_jitter_within_the_tolerance(tmp_path):
    files = LeRobotFiles("v3.0", "video")
    files.rows[8]["timestamp"] += 0.02
    assert decoded(read(files.write(tmp_path))) == aligned(0, 1, 2)
    files.rows[8]["timestamp"] += 0.02
    with pytest.raises(UserError, match="no frame for the timestamp"):
        decoded(read(files.write(tmp_path)))
    assert decoded(read(tmp_path, tolerance_s=0.045)) == aligned(0, 1, 2)


def test_rows_do_not_borrow_the_next_episodes_frames(tmp_path):
    files = LeRobotFiles("v3.0", "video")
    files.rows[STEPS - 1]["timestamp"] += 0.1
    with pytest.raises(UserError, match="timestamps of episode 0"):
        read(files.write(tmp_path))


def test_a_rate_that_is_in_doubt_is_named(tmp_path):
    files = LeRobotFiles()
    files.info["fps"] = 20
    with pytest.warns(UserWarning, match=r"fps of 20, but its timestamps are 0\.1 s apart"):
        read(files.write(tmp_path))
    files.info["fps"] = 50
    files.add_column("timestamp", "float32", lambda episode, step: step / 50)
    with pytest.warns(UserWarning, match="fps of 50.*20 Hz"):
        read(files.write(tmp_path))
    assert read(tmp_path, control_hz=50).robot.control_hz == 50


def rlinf_files():
    files = LeRobotFiles()
    for old, new in ((CAMERA, "image"), ("observation.state", "state"), ("action", "actions")):
        files.rename(old, new)
    files.add_column("extra_view_image", "image", lambda episode, step: {"bytes": png(frame(255))})
    files.add_column("is_success", "bool", lambda episode, step: episode != 1)
    files.add_column("done", "bool", lambda episode, step: step == STEPS - 1)
    return files


def test_rlinfs_failures_and_shards(tmp_path):
    for rank in range(2):
        rlinf_files().write(tmp_path / f"rank_{rank}/id_0")
    assert successes(read(tmp_path / "rank_0/id_0")) == [True, False, True]
    dataset = read(tmp_path)
    assert (decoded(dataset), successes(dataset)) == (aligned(0, 1, 2) * 2, [True, False, True] * 2)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("next.success", lambda episode, step: episode != 1 and step == 5),
        ("is_success", lambda episode, step: [episode != 1]),
        ("success", lambda episode, step: float(episode != 1)),
        ("success", lambda episode, step: episode != 1 if step == 5 else None),
        ("success", lambda episode, step: [episode != 1] if step == 5 else None),
        ("success", lambda episode, step: "failure" if episode == 1 else "Success"),
        ("next.reward", lambda episode, step: float(episode != 1 and step == 5)),
    ],
)
def test_failures_are_told_apart(tmp_path, key, value):
    files = LeRobotFiles()
    files.add_column(key, "float32", value)
    assert successes(read(files.write(tmp_path))) == [True, False, True]


@each_version
def test_a_label_may_be_in_the_list_of_episodes(tmp_path, version):
    files = LeRobotFiles(version)
    files.add_column("next.reward", "float32", lambda episode, step: 0.0)
    assert successes(read(files.write(tmp_path))) == [True] * 3  # such a reward is only a placeholder
    for record in files.episodes:
        record["is_success"] = record["episode_index"] == 2
    assert successes(read(files.write(tmp_path))) == [False, False, True]


def test_droids_label_counts_over_its_reward(tmp_path):
    files = LeRobotFiles()
    files.add_column("is_episode_successful", "bool", lambda episode, step: episode > 0)
    files.add_column("reward", "float32", lambda episode, step: float(step == 5))
    assert successes(read(files.write(tmp_path))) == [False, True, True]


@each_version
@pytest.mark.parametrize(("key", "values"), [("episode_success", [0, 1, 1]), ("success", ["fail", "success", "yes"])])
def test_other_labels_in_the_list_of_episodes(tmp_path, version, key, values):
    files = LeRobotFiles(version)
    for record, value in zip(files.episodes, values, strict=True):
        record[key] = value
    assert successes(read(files.write(tmp_path))) == [False, True, True]


def test_an_unread_column_or_field_about_success_is_named(tmp_path):
    files = LeRobotFiles()
    files.add_column("task_success", "bool", lambda episode, step: episode > 0)
    del files.features["task_success"]
    files.episodes[0]["Success_by_eye"] = False
    with pytest.warns(UserWarning, match=r"Success_by_eye, task_success, which is not read.*demos\.success_key"):
        assert successes(read(files.write(tmp_path))) == [True] * 3
    assert successes(read(tmp_path, success_key="task_success")) == [False, True, True]


@pytest.mark.parametrize(
    ("key", "value", "expected", "message"),
    [
        ("reward", lambda episode, step: float(step == 5 and episode != 1) if step else np.nan, [1, 0, 1], "NaN"),
        ("reward", lambda episode, step: "none", [1, 1, 1], "text"),
        ("next.reward", lambda episode, step: -1.0, [1, 1, 1], "is -1 throughout"),
        ("success", lambda episode, step: True if episode != 1 else None, [1, 0, 1], "never true or false: episode 1"),
        ("success", lambda episode, step: "to be checked", [1, 1, 1], "should be true or false"),
    ],
)
def test_outcomes_with_gaps_are_read_with_a_warning(tmp_path, key, value, expected, message):
    files = LeRobotFiles()
    files.add_column(key, "float32", value)
    with pytest.warns(UserWarning, match=message):
        assert successes(read(files.write(tmp_path))) == expected


@each_version
def test_discarded_episodes_stay_out(tmp_path, version):
    files = LeRobotFiles(version)
    files.info["discarded_episode_indices"] = [1]
    with pytest.warns(UserWarning, match="discarded_episode_indices: episode 1"):
        assert decoded(read(files.write(tmp_path))) == aligned(0, 2)
    assert decoded(read(tmp_path, split="all")) == aligned(0, 1, 2)


def write_indices_as_text(files):
    for record in (*files.episodes, *files.tasks, *files.rows):
        record.update({key: str(record[key]) for key in record if key.endswith("_index")})


@each_version
@pytest.mark.parametrize(
    "edit",
    [
        write_indices_as_text,
        lambda files: files.info.update(chunks_size=None, video_path=None, total_episodes=None),
        lambda files: files.features["action"].update(info="deltas", names="joints"),
        lambda files: files.tasks.append({"task_index": 9, "task": None}),
        lambda files: files.add_column("is_success", "bool", lambda *_: None),
    ],
)
def test_metadata_that_is_not_needed_may_be_odd(tmp_path, version, edit):
    files = LeRobotFiles(version)
    edit(files)
    dataset = read(files.write(tmp_path))
    assert (decoded(dataset), successes(dataset)) == (aligned(0, 1, 2), [True] * 3)
    assert dataset.episodes[1].instruction == "lift the bowl"


def delete_last_episode(files):
    del files.rows[2 * STEPS :]
    files.info.update(total_episodes=2, splits=None)


@each_version
@pytest.mark.parametrize(
    ("edit", "expected", "message"),
    [
        (delete_last_episode, aligned(0, 1), "disagrees .* about episode 2"),
        (lambda files: files.episodes.pop(), aligned(0, 1, 2), "disagrees .* about episode 2"),
        (lambda files: files.info.update(total_episodes=5), aligned(0, 1, 2), "its total_episodes is 5"),
        (lambda files: files.rows.pop(), aligned(0, 1) + aligned(2, steps=range(5)), "5 rows .* length is 6"),
        (lambda files: files.episodes[1].update(episode_index=None), aligned(0, 1, 2), "list of episodes is not read"),
        (lambda files: files.info.update(fps="fast"), aligned(0, 1, 2), "fps in .* is 'fast'"),
        (lambda files: files.info.update(splits={"train": "80%", "val": "20%"}), aligned(0, 1, 2), "read whole"),
        (lambda files: files.rows[8].update(timestamp=None), aligned(0, 1, 2), "'timestamp' .* is not read"),
    ],
)
def test_stale_or_damaged_metadata_is_passed_over_with_a_warning(tmp_path, version, edit, expected, message):
    files = LeRobotFiles(version)
    edit(files)
    with pytest.warns(UserWarning, match=message):
        assert decoded(read(files.write(tmp_path))) == expected


def test_a_frame_just_before_an_open_groups_keyframe_is_found(tmp_path):
    LeRobotFiles("v3.0", "video").write(tmp_path)
    options = {"crf": "5", "x265-params": "keyint=4:min-keyint=4:b-adapt=0:log-level=none:pools=none"}
    write_video(next(tmp_path.rglob("*.mp4")), codes(0) + codes(1) + codes(2), 10, "libx265", options)
    assert decoded(read(tmp_path)) == aligned(0, 1, 2)


def test_labels_that_disagree_need_a_key(tmp_path):
    files = rlinf_files()
    files.add_column("next.success", "bool", lambda episode, step: False)
    with pytest.raises(UserError, match=r"disagree.*demos\.success_key"):
        read(files.write(tmp_path))
    assert successes(read(tmp_path, success_key="is_success")) == [True, False, True]


def test_splits(tmp_path):
    files = LeRobotFiles()
    files.info["splits"] = {"train": "0:2", "test": "2:3"}
    assert decoded(read(files.write(tmp_path))) == aligned(0, 1)
    assert decoded(read(tmp_path, split="test")) == aligned(2)
    assert decoded(read(tmp_path, split="all")) == aligned(0, 1, 2)
    del files.info["splits"]["test"]
    with pytest.warns(UserWarning, match=r"demos\.split=train"):
        assert decoded(read(files.write(tmp_path))) == aligned(0, 1, 2)


@each_version
def test_an_episode_that_was_deleted_from_the_list_stays_out(tmp_path, version):
    files = LeRobotFiles(version, "video")
    del files.episodes[1]
    files.info["total_episodes"] = 2
    with pytest.warns(UserWarning, match="not in its list of episodes: episode 1"):
        assert decoded(read(files.write(tmp_path))) == aligned(0, 2)


@each_version
def test_tasks_are_found_by_their_index_under_pandas_name_too(tmp_path, version):
    files = LeRobotFiles(version)
    files.tasks = [{"task_index": index, "__index_level_0__": f"task {index}"} for index in (1, 0)]
    assert [episode.instruction for episode in read(files.write(tmp_path)).episodes] == ["task 0", "task 1", "task 0"]


def set_in(records, index, key, value):
    records[index][key] = value


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda files: files.add_column("action", "string", lambda *_: "[0.1, 0.2]"), "'action' of episode 0 .* text"),
        (lambda files: files.add_column("action", "float32", lambda *_: ["0.1"] * 7), "'action' of episode 0 .* text"),
        (lambda files: files.add_column("action", "float32", lambda *_: [[0.0] * 7] * 4), r"shape \[4, 7\]"),
        (lambda files: set_in(files.rows, 8, "timestamp", 0.0), "timestamps .* do not rise"),
        (lambda files: set_in(files.rows, 8, "action", [np.nan] * 7), "'action' of episode 1 .* nan in row 2"),
        (lambda files: set_in(files.rows, 8, "action", [None] * 7), "'action' of episode 1 .* nan in row 2"),
        (lambda files: set_in(files.rows, 8, "action", None), "missing or differ in length"),
        (lambda files: set_in(files.rows, 8, "action", [0.0] * 6), "missing or differ in length"),
        (lambda files: set_in(files.rows, 8, "task_index", 5), "task_index 5 of episode 1"),
        (lambda files: files.rows.append(files.rows[8]), "two rows with the frame_index 2 in episode 1"),
        (lambda files: files.rows.__delitem__(slice(6, 12)), "2 of its 3 episodes, and lacks 1"),
        (lambda files: set_in(files.tasks, 1, "task_index", 0), "two different entries with the task_index 0"),
        (lambda files: set_in(files.tasks, 1, "task", None), "Task 1 .* has no text"),
        (lambda files: files.info.update(video_path="{video_key.__class__}"), "video_path"),
        (lambda files: files.rename("action", "action.joints"), r"action\.joints.*demos\.action_keys"),
    ],
)
@each_version
def test_damage_is_refused_by_name_before_any_frame_is_read(tmp_path, version, edit, message):
    files = LeRobotFiles(version, "video")
    edit(files)
    with pytest.raises(UserError, match=message):
        read(files.write(tmp_path))


def test_depth_is_no_camera(tmp_path):
    files = LeRobotFiles()
    depth = {"bytes": png(np.full((16, 16), 1000, np.uint16))}
    files.add_column("observation.images.range", "image", lambda *_: depth)
    with pytest.raises(UserError, match="holds depth"):
        decoded(read(files.write(tmp_path), image_keys=["observation.images.range"]))
    files.features["observation.images.range"]["info"] = {"is_depth_map": True}
    assert decoded(read(files.write(tmp_path))) == aligned(0, 1, 2)
    with pytest.raises(UserError, match="is a depth map"):
        read(tmp_path, image_keys=["observation.images.range"])


def test_images_may_be_files_and_described_as_channels_first(tmp_path):
    files = LeRobotFiles()
    for number, row in enumerate(files.rows):
        (tmp_path / f"{number}.png").write_bytes(row[CAMERA]["bytes"])
        row[CAMERA] = {"bytes": None, "path": f"{number}.png"}
    files.features[CAMERA] |= {"shape": [3, 16, 16], "names": ["channels", "height", "width"]}
    assert decoded(read(files.write(tmp_path))) == aligned(0, 1, 2)


@each_version
def test_what_macos_adds_to_a_folder_is_ignored(tmp_path, version):
    root = LeRobotFiles(version).write(tmp_path / "dataset")
    shutil.copytree(root, tmp_path / "__MACOSX")
    for table in list(root.rglob("*.parquet")):
        table.with_name(f"._{table.name}").write_bytes(b"\x00\x05\x16\x07")
    assert decoded(read(root)) == decoded(read(tmp_path)) == aligned(0, 1, 2)


def test_an_so_100s_gripper_from_0_to_100_is_read(tmp_path):
    files = LeRobotFiles()
    files.add_column("action", "float32", lambda episode, step: [-90.0, 45, 10, 0, 170, 20 * step])
    files.write(tmp_path)
    for gripper in (None, "none"):
        assert read(tmp_path, gripper=gripper).episodes[0].labels[:, 5].tolist() == [0, 20, 40, 60, 80, 100]
    signed = read(tmp_path, gripper="percent_opens").episodes[0].labels[:, 5]
    np.testing.assert_allclose(signed, [1, 0.6, 0.2, -0.2, -0.6, -1])
    with pytest.raises(UserError, match="percent_opens"):
        read(tmp_path, gripper="one_opens")


def test_large_actions_are_refused_for_liberos_arm(tmp_path):
    files = LeRobotFiles()
    files.add_column("action", "float32", lambda episode, step: [code(episode, step), 0, 0, 0, 0, 0, -1.0])
    with pytest.raises(UserError, match="outside the range of -1 to 1"):
        read(files.write(tmp_path), env_robot=LIBERO_ROBOT)


def test_a_new_policy_learns_joint_targets_beyond_one(tmp_path, cli):
    pose = [0.0, 0.4, 0.0, -2.0, 0.0, 2.4, 0.8, 1.0]
    files = LeRobotFiles()
    files.add_column("action", "float32", lambda *_: pose)
    settings = {"compact__cameras": "scene", "compact__image_size": 16, "sft__steps": 2, "sft__batch_size": 2}
    cli("sft", files.write(tmp_path / "demos"), "--out", tmp_path / "out", **settings)
    actions = load_policy(tmp_path / "out").predict([frame(0)], "open the drawer", state=np.zeros(8))
    np.testing.assert_allclose(actions[0], pose, atol=1e-5)


def test_a_tables_footer_and_row_groups_are_read_once_for_all_of_its_episodes(tmp_path, monkeypatch):
    """Or else an episode's cost would grow with the size of its file."""
    dataset = read(LeRobotFiles("v3.0").write(tmp_path))
    parsed_footers = []
    read_groups = []

    class CountingFile(pq.ParquetFile):
        def __init__(self, file, metadata=None, **options):
            parsed_footers.append(metadata is None)
            super().__init__(file, metadata=metadata, **options)

        def read_row_group(self, group, *arguments, **options):
            read_groups.append(group)
            return super().read_row_group(group, *arguments, **options)

    monkeypatch.setattr(pq, "ParquetFile", CountingFile)
    monkeypatch.setattr(pq.core, "ParquetFile", CountingFile)
    assert decoded(dataset) == aligned(0, 1, 2)
    assert (sum(parsed_footers), read_groups) == (1, [0, 1, 2])
