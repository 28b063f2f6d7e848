import h5py
import numpy as np
import pytest

from tests.support import tiny
from vla_rl import load_policy
from vla_rl.data.hdf5 import read_demonstrations
from vla_rl.sim.robot import LIBERO_ROBOT


def test_collecting_is_the_same_for_any_number_of_workers(cli, tmp_path):
    for workers in (1, 3):
        cli(
            "collect",
            "--out",
            tmp_path / str(workers),
            env__tasks="0,can_on_mat",
            demos__episodes=3,
            env__workers=workers,
        )
    serial, parallel = (read_demonstrations(tmp_path / name, LIBERO_ROBOT.cameras) for name in "13")
    assert [demo.instruction for demo in serial] == ["pick up the red block"] * 3 + ["put the can on the mat"] * 3
    for first, second in zip(serial, parallel, strict=True):
        assert np.array_equal(first.images["wrist"], second.images["wrist"])
        assert not np.array_equal(first.actions, first.labels)
    with h5py.File(tmp_path / "1/00_lift_red_block_demo.hdf5") as file:
        assert np.array_equal(file["data/demo_0/obs/agentview_rgb"][0][::-1, ::-1], serial[0].images["scene"][0])


def test_bad_demonstrations(cli, tmp_path, libero_assets):
    assert "no scripted expert" in cli("collect", "--out", tmp_path / "out", env__suite="libero_10", status=2)
    assert "expert failed" in cli("collect", "--out", tmp_path / "out", env__max_steps=2, status=2)
    assert "holds no demonstrations" in cli("sft", tmp_path, "--out", tmp_path / "out", status=2)
    (tmp_path / "a.hdf5").write_text("nothing")
    assert "a.hdf5 cannot be read" in cli("sft", tmp_path, "--out", tmp_path / "out", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["a.hdf5"]


@pytest.mark.parametrize("kind", ["compact", "openvla", "oft-l1", "pi0"])
def test_imitation_brings_a_checkpoints_actions_closer(checkpoints, quickstart, cli, tmp_path, kind):
    folder, options = tiny.KINDS[kind]
    settings = {f"policy__{key}": value for key, value in options.items()}
    cli(
        "sft",
        quickstart / "demos",
        "--out",
        tmp_path,
        policy__path=checkpoints / folder,
        sft__steps=120,
        sft__batch_size=16,
        sft__lr=1e-2,
        **settings,
    )
    demos = read_demonstrations(quickstart / "demos", LIBERO_ROBOT.cameras)

    def error(policy):
        """Return the mean error of the policy's action at the first and last step of each demonstration."""
        noise = np.zeros((policy.horizon, 32))
        errors = []
        for demo in demos:
            for step in (0, -1):
                images = [demo.images[camera][step] for camera in LIBERO_ROBOT.cameras]
                action = policy.to_simulator(policy.predict(images, demo.instruction, demo.states[step], noise))[0]
                errors.append(np.abs(action - demo.labels[step]).mean())
        return np.mean(errors)

    assert error(load_policy(tmp_path / "merged")) < 0.7 * error(tiny.load(checkpoints, kind))
