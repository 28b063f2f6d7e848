"""The server with the keys of ALOHA's and DROID's clients, and with any robot's own."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import read_json, reference
from tests.support.joint_robots import (
    CAMERA_SIZES,
    INSTRUCTION,
    POSE,
    frames,
    joint_robot,
    with_assets,
    write_demonstrations,
)
from tests.support.serving import serving
from vla_rl.config import schema
from vla_rl.network.messages import pack
from vla_rl.serving.metadata import describe_policy
from vla_rl.serving.model import ServedPolicy
from vla_rl.serving.protocol import read_request

NOISE = np.random.default_rng(0).standard_normal((4, 32))
TOP, LEFT, RIGHT = frames(np.random.default_rng(0)).values()


@pytest.fixture(scope="module")
def serve_preset(checkpoints, tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    for family in ("pi0", "pi05"):
        with_assets(checkpoints / family, root / family)

    def load(preset, **options):
        family, _, _ = preset.partition("_")
        return ServedPolicy(str(root / family), schema.Policy(preset=preset, flow_steps=2, **options), None, "cpu")

    return load


def aloha_request(**images):
    channels_first = {name: image.transpose(2, 0, 1) for name, image in images.items()}
    return {"state": POSE, "images": channels_first, "prompt": INSTRUCTION, "noise": NOISE}


def reference_cases(robot):
    """Yield the settings, the request and the arrays of each of a robot's cases."""
    folder = reference("aloha")
    description = read_json(folder / "cases.json")
    with np.load(folder / "cases.npz") as file:
        all_arrays = dict(file)
    for index, case in enumerate(description["cases"]):
        if case["robot"] != robot:
            continue
        prefix = f"case{index}."
        arrays = {key.removeprefix(prefix): array for key, array in all_arrays.items() if key.startswith(prefix)}
        request = {"prompt": case["prompt"]}
        for key in case["request_keys"]:
            if key.startswith("images/"):
                request.setdefault("images", {})[key.removeprefix("images/")] = arrays[f"request.{key}"]
            else:
                request[key] = arrays[f"request.{key}"]
        yield description | case, request, arrays


def check_reference_case(served, client, case, request, arrays):
    """Serve a policy whose network answers with the case's actions, and compare all that lies around the network."""
    policy = served.policy
    policy.view = replace(policy.view, transform=None)  # the case's images are not resized yet
    normalizer = policy.action_normalizer
    chunk = arrays["model_actions"].copy()
    chunk[:, : policy.action_size] = (chunk[:, : policy.action_size] - normalizer.centre) / normalizer.scale
    received = []

    def answer(inputs, noise):
        received.append(inputs)
        return policy.pack(torch.from_numpy(chunk)[None, None], torch.zeros(1))

    policy.greedy = answer
    with serving(served) as port:
        reply = client(port).infer(request)

    tolerance = case["tolerance"]
    np.testing.assert_allclose(reply["actions"], arrays["reply_actions"], atol=tolerance["float64"], rtol=0)
    (inputs,) = received
    real_slots = [slot for slot, is_real in zip(case["slots"], arrays["image_mask"], strict=True) if is_real]
    np.testing.assert_array_equal(inputs.images[0], [arrays[f"image.{slot}"] for slot in real_slots])
    assert inputs.prompt[0].tolist() == policy.tokenize(case["prompt"])

    blank_images = torch.zeros((1, 1, 28, 28, 3), dtype=torch.uint8)
    normalized_state = policy.context(inputs._replace(images=blank_images)).state[0, : policy.state_size]
    state = policy._state_normalizer.unnormalize(normalized_state.numpy())
    np.testing.assert_allclose(state, arrays["state"], atol=tolerance["float32"], rtol=0)

    state_keys = [key for key in case["request_keys"] if "image" not in key]
    raw_state = np.hstack([request[key] for key in state_keys])[None]
    model_state = policy.transforms.state_to_model(torch.from_numpy(raw_state))
    np.testing.assert_allclose(model_state[0], arrays["state"], atol=tolerance["float64"], rtol=0)
    targets = policy.actions_to_model(arrays["target_actions"][None], raw_state)
    np.testing.assert_allclose(targets[0], arrays["model_targets"], atol=tolerance["float64"], rtol=0)


def reference_options(case, arrays):
    return {"delta_actions": case["delta_mask"] is not None, "horizon": len(arrays["model_actions"])}


@pytest.mark.parametrize("preset", ["pi0_aloha", "pi05_aloha", "pi0_aloha_sim"])
def test_aloha_matches_the_reference(serve_preset, client, preset):
    cases = list(reference_cases("aloha"))
    assert cases
    for case, request, arrays in cases:
        served = serve_preset(preset, adapt_to_pi=case["adapt_to_pi"], **reference_options(case, arrays))
        check_reference_case(served, client, case, request, arrays)


def test_droid_matches_the_reference(serve_preset, client):
    cases = list(reference_cases("droid"))
    assert cases
    for case, request, arrays in cases:
        served = serve_preset(f"{case['model']}_droid", **reference_options(case, arrays))
        check_reference_case(served, client, case, request, arrays)


def test_aloha_clients_may_send_any_of_its_cameras(serve_preset, client):
    served = serve_preset("pi05_aloha")
    policy = served.policy
    cases = [
        (aloha_request(cam_high=TOP, cam_low=LEFT), [TOP]),
        (aloha_request(cam_right_wrist=RIGHT, cam_left_wrist=LEFT, cam_high=TOP), [TOP, LEFT, RIGHT]),
        (aloha_request(cam_high=TOP, cam_right_wrist=RIGHT), [TOP, None, RIGHT]),
        (aloha_request(cam_high=LEFT), [LEFT]),
    ]
    with serving(served) as port:
        connection = client(port)
        assert connection.get_server_metadata()["reset_pose"] == [0, -1.5, 1.5, 0, 0, 0]
        replies = [connection.infer(request)["actions"] for request, _ in cases]
        with pytest.raises(RuntimeError, match="'cam_left', which is none of: cam_high"):
            client(port).infer(aloha_request(cam_high=TOP, cam_left=LEFT))
        with pytest.raises(RuntimeError, match="has no 'cam_high'"):
            client(port).infer(aloha_request(cam_left_wrist=LEFT))

    np.testing.assert_array_equal(replies, [policy.predict(images, INSTRUCTION, POSE, NOISE) for _, images in cases])
    one_batch = policy.predict_batch([policy.query(images, INSTRUCTION, POSE, NOISE) for _, images in cases])
    np.testing.assert_allclose(one_batch, replies, atol=1e-5)


def test_alohas_simulator_client_needs_no_prompt_and_reaches_renamed_cameras(serve_preset, client):
    served = serve_preset("pi0_aloha_sim", cameras=("top", "left"))
    for default_prompt, prompt in [(None, "Transfer cube"), (INSTRUCTION, INSTRUCTION)]:
        expected = served.policy.predict([TOP, LEFT], prompt, POSE, NOISE)
        with serving(served, prompt=default_prompt) as port:
            connection = client(port)
            assert "reset_pose" not in connection.get_server_metadata()
            for request in (aloha_request(cam_high=TOP, cam_left_wrist=LEFT), aloha_request(top=TOP, left=LEFT)):
                del request["prompt"]
                np.testing.assert_array_equal(connection.infer(request)["actions"], expected)


@pytest.mark.parametrize("cameras", [None, ("top", "left")])
def test_droid_clients_send_the_state_in_two_parts(serve_preset, client, cameras):
    served = serve_preset("pi0_droid", cameras=cameras)
    request = {
        "observation/exterior_image_1_left": TOP,
        "observation/wrist_image_left": LEFT,
        "observation/joint_position": POSE[:7],
        "prompt": INSTRUCTION,
        "noise": NOISE,
    }
    expected = served.policy.predict([TOP, LEFT], INSTRUCTION, POSE[:8], NOISE)
    with serving(served) as port:
        for gripper in (POSE[7:8], POSE[7], float(POSE[7])):
            reply = client(port).infer(request | {"observation/gripper_position": gripper})
            np.testing.assert_array_equal(reply["actions"], expected)
        with pytest.raises(RuntimeError, match="lacks 'observation/gripper_position'"):
            client(port).infer(request)
        with pytest.raises(RuntimeError, match=r"'observation/gripper_position' has the shape \(2,\)"):
            client(port).infer(request | {"observation/gripper_position": POSE[:2]})


@pytest.mark.parametrize(("family", "state_size"), [("compact", 14), ("compact", 0), ("pi0", 14), ("openvla-oft", 14)])
def test_any_robot_is_served_under_its_own_names(checkpoints, cli, client, tmp_path, family, state_size):
    write_demonstrations(tmp_path / "demos", joint_robot(state_size=state_size))
    cameras = "[top,left,right]"
    pretrained = {"policy__cameras": cameras, "sft__statistics": "dataset", "policy__chunk": 4}
    settings = {
        "compact": {"compact__cameras": cameras, "compact__image_size": 16},
        "pi0": pretrained | {"policy__path": checkpoints / "pi0", "policy__preset": "pi0_default"},
        "openvla-oft": pretrained | {"policy__path": checkpoints / "tokens", "policy__family": family},
    }
    out = tmp_path / "out"
    cli("sft", tmp_path / "demos", "--out", out, sft__steps=1, sft__batch_size=2, **settings[family])
    served = ServedPolicy(str(out if family == "compact" else out / "merged"), schema.Policy(), None, "cpu")

    images = {"right": RIGHT, "top": TOP, "left": LEFT, "unread": TOP}
    flat = {f"observation/{name}": image for name, image in images.items()}
    nested = {"images": images}
    if state_size:
        flat["observation/state"] = POSE
        nested["state"] = POSE
    expected = served.policy.predict([TOP, LEFT, RIGHT], INSTRUCTION, POSE, NOISE)
    with serving(served, prompt=INSTRUCTION) as port:
        connection = client(port)
        metadata = connection.get_server_metadata()
        for request in (flat, nested):
            np.testing.assert_array_equal(connection.infer(request | {"noise": NOISE})["actions"], expected)
        with pytest.raises(RuntimeError, match="lacks 'observation/left'"):
            client(port).infer({"images": {"top": TOP}})
    assert (metadata["action_size"], metadata["action_units"], metadata["control_hz"]) == (14, "robot", 50)
    assert metadata["camera_sizes"] == {camera: list(size) for camera, size in CAMERA_SIZES.items()}


def test_the_metadata_gives_the_units_of_the_replies(serve_preset):
    policy = serve_preset("pi0_libero").policy
    unknown = describe_policy(policy, simulator_actions=True)
    assert (unknown["action_units"], unknown["control_hz"], unknown["camera_sizes"]) == ("unit_range", None, {})
    policy.robot = joint_robot(7, 8)
    assert describe_policy(policy, simulator_actions=False)["action_units"] == "unit_range"
    assert describe_policy(policy, simulator_actions=True)["action_units"] == "robot"


def test_a_misnamed_optional_camera_is_named(serve_preset):
    request = {"state": POSE, "prompt": INSTRUCTION, "observation/cam_high": TOP, "observation/left_wrist": LEFT}
    with pytest.warns(UserWarning, match="observation/left_wrist is not read"):
        read_request(pack(request), serve_preset("pi05_aloha").policy, None)
