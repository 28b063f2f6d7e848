"""The server, against openpi's own client."""

import http.client
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from tests.support import tiny
from tests.support.serving import announced_port, serving
from tests.support.training import graded_reward, quiz_config, run_quiz
from vla_rl import UserError, load_policy
from vla_rl.network.messages import pack
from vla_rl.policies.flow import FlowPolicy
from vla_rl.serving.model import ServedPolicy


def served_policy(checkpoints, kind="compact"):
    config = quiz_config(checkpoints, kind)
    return ServedPolicy(config.policy.path, config.policy, None, config.run.device)


def observation(seed=0, prompt="go left", **changes):
    rng = np.random.default_rng(seed)
    scene, wrist = rng.integers(256, size=(2, 40, 40, 3), dtype=np.uint8)
    images = {"observation/image": scene, "observation/wrist_image": wrist}
    rest = {"observation/state": rng.uniform(-0.5, 0.5, 8), "prompt": prompt, "noise": rng.standard_normal((4, 32))}
    return images | rest | changes


def predicted(policy, request):
    """Return the actions that a policy gives for a request without a server."""
    images = [request["observation/image"], request["observation/wrist_image"]]
    return policy.predict(images, request["prompt"], state=request["observation/state"], noise=request["noise"])


@pytest.mark.parametrize("kind", tiny.KIND_CASES)
def test_the_client_gets_what_predict_gives_alone_and_in_a_batch(checkpoints, client, kind):
    served = served_policy(checkpoints, kind)
    requests = [observation(seed, prompt) for seed, prompt in enumerate(["go left", "go right now", "pick up it"] * 2)]
    policy = tiny.load(checkpoints, kind)
    if isinstance(policy, FlowPolicy):
        requests = [request | {"noise": request["noise"][: policy.horizon, : policy.width]} for request in requests]
    expected = [predicted(policy, request) for request in requests]
    predict_batch = served.policy.predict_batch

    def predict_slowly(queries):
        time.sleep(0.3)  # so that the other requests queue up
        return predict_batch(queries)

    with serving(served, max_batch=4) as port, ThreadPoolExecutor(6) as pool:
        clients = [client(port) for _ in requests]
        assert clients[0].get_server_metadata()["family"] == policy.family
        assert np.array_equal(clients[0].infer(requests[0])["actions"], expected[0])
        served.policy.predict_batch = predict_slowly
        replies = list(pool.map(lambda connection, request: connection.infer(request), clients, requests))
    assert 1 < max(reply["policy_timing"]["batch_size"] for reply in replies) <= 4
    np.testing.assert_allclose([reply["actions"] for reply in replies], expected, atol=1e-4)


def test_bad_requests_harm_no_other_client(checkpoints, client):
    served, good = served_policy(checkpoints, "pi0"), observation()
    predict_batch = served.policy.predict_batch

    def fail_on_black_images(queries):
        time.sleep(0.1)
        if any(query.images.max() == 0 for query in queries):
            raise RuntimeError("secret detail")
        if any(query.images.min() == 255 for query in queries):
            raise UserError("The output is not finite.")
        return predict_batch(queries)

    served.policy.predict_batch = fail_on_black_images
    expected = predicted(served.policy, good)
    objects = {b"__ndarray__": True, b"data": bytes(8), b"dtype": "O", b"shape": [1]}
    black = np.zeros((40, 40, 3), np.uint8)
    bad = [
        ({"prompt": "go"}, "lacks 'observation/image'"),
        (observation(prompt="go " * 400), "up to 1000 characters"),
        (observation(noise=np.full((4, 32), np.nan)), "not finite"),
        (observation(noise="loud"), "'noise' should be an array of numbers"),
        (observation(noise=np.zeros(3)), "noise should have the shape"),
        (observation(**{"observation/state": np.full(8, 1e39)}), "state has a value of size 1e"),
        (observation(**{"observation/state": np.zeros(1)}), "8 values"),
        (observation(**{"observation/image": objects}), "not accepted"),
        (observation(**{"observation/image": np.zeros((0, 5, 3), np.uint8)}), "uint8 images"),
        (observation(**{"observation/image": np.full((8, 8, 3), 200.0)}), r"outside \[0, 1\]"),
        ([1, 2], "not a map"),
    ]
    with serving(served, max_message_mib=1) as port, ThreadPoolExecutor(4) as pool:
        steady = client(port)
        for request, message in bad:
            with pytest.raises(RuntimeError, match=message):
                client(port).infer(request)
        with pytest.raises(ConnectionClosedError):
            client(port).infer(observation(**{"observation/image": np.zeros((700, 700, 3), np.uint8)}))
        with connect(f"ws://127.0.0.1:{port}") as raw:
            raw.recv()
            raw.send(b"\xc1")
            assert "not an observation" in raw.recv()
        with connect(f"ws://127.0.0.1:{port}") as impatient:
            impatient.send(pack(good))
        fatal = observation(**{"observation/image": black, "observation/wrist_image": black})
        blinding = observation(**{"observation/image": black + 255, "observation/wrist_image": black + 255})
        senders = [(client(port), good), (client(port), fatal), (client(port), blinding), (steady, good)]
        replies = [pool.submit(connection.infer, request) for connection, request in senders]
        assert "The policy failed on this request (RuntimeError)" in str(replies.pop(1).exception())
        assert "The output is not finite." in str(replies.pop(1).exception())
        for reply in replies:
            np.testing.assert_allclose(reply.result()["actions"], expected, atol=1e-4)


def test_keys_health_and_openpis_other_spellings(checkpoints, client, cli):
    served, plain = served_policy(checkpoints, "openvla"), observation()
    with serving(served, api_key="sesame", prompt="go left", simulator_actions=True) as port:
        health = http.client.HTTPConnection("127.0.0.1", port)
        health.request("GET", "/healthz")
        assert health.getresponse().read() == b"OK\n"
        for key in (None, "wrong"):
            with pytest.raises(InvalidStatus, match="401"):
                client(port, api_key=key)
        with pytest.raises(InvalidStatus, match="403"):
            connect(
                f"ws://127.0.0.1:{port}", origin="http://page", additional_headers={"Authorization": "Api-Key sesame"}
            )
        floats = (plain["observation/image"].transpose(2, 0, 1) + 0.5).clip(max=255) / 255
        actions = client(port, api_key="sesame").infer({"observation/image": floats})["actions"]
    assert np.array_equal(actions, served.policy.to_simulator(predicted(served.policy, plain)))
    assert "needs an API key" in cli("serve", checkpoints / "compact", "--host", "0.0.0.0", status=2)


def test_the_command_follows_a_run_without_dropping_its_client(checkpoints, client, tmp_path, monkeypatch):
    run, request = tmp_path / "run", observation()

    def train(iterations):
        config = quiz_config(checkpoints, "oft-l1", run__iterations=iterations, tune__head="full")
        run_quiz(config, run, graded_reward)
        return predicted(load_policy(run / "latest/adapter"), request)

    first = train(1)
    (run / "config.yaml").touch()
    monkeypatch.setenv("VLA_RL_API_KEY", "sesame")
    command = [Path(sys.executable).with_name("vla-rl"), "serve", run, "--port", "0", "run.device=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            announcement = next(line for line in server.stdout if line.startswith("Serving"))
            port = announced_port(announcement)
            with pytest.raises(InvalidStatus, match="401"):
                client(port)
            connected = client(port, api_key="sesame")
            np.testing.assert_allclose(connected.infer(request)["actions"], first, atol=1e-6)
            second = train(2)
            assert "000002" in server.stdout.readline()
            shutil.copytree(run / "saves/000002", run / "saves/000003")
            os.truncate(run / "saves/000003/adapter/adapter_model.safetensors", 100)
            (run / "next").symlink_to("saves/000003")
            (run / "next").replace(run / "latest")
            assert "Still serving 000002" in server.stdout.readline()
            np.testing.assert_allclose(connected.infer(request)["actions"], second, atol=1e-6)
            assert np.abs(second - first).max() > 1e-3
        finally:
            server.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                server.wait(120)
            server.kill()
        assert server.stdout.read() == "Stopped.\n"
