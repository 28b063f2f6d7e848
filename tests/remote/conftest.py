import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import words
from vla_rl.cli import main
from vla_rl.sim.remote import client
from vla_rl.sim.remote.listener import stop_listening

ROBOTS = Path(__file__).with_name("robots.py")


class Client:
    """A copy of the client's file, running in a process of its own."""

    def __init__(self, folder, name, url, flags, labels, variables):
        folder.mkdir()
        self._log = folder / "log.jsonl"
        self._log.touch()
        (folder / "labels.txt").write_text(labels)
        command = [sys.executable, shutil.copy(client.__file__, folder), f"{ROBOTS}:{name}", url, *flags]
        environment = os.environ | {"ROBOT_LOG": str(self._log)} | variables
        with (folder / "labels.txt").open() as stdin:
            self.process = subprocess.Popen(command, env=environment, stdin=stdin, stderr=subprocess.PIPE, text=True)

    def events(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def seeds(self):
        return [event[1] for event in self.events() if event[0] == "reset"]

    def steps(self):
        return sum(event[0] == "step" for event in self.events())

    def finish(self):
        """Wait for it to end by itself, and return its status and what it said."""
        _, said = self.process.communicate(timeout=60)
        return self.process.returncode, said


@pytest.fixture
def port(monkeypatch):
    """A port that is this test's own: it stays bound, without listening, so that no other process is given it."""
    monkeypatch.delenv("VLA_RL_API_KEY", raising=False)
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]
        stop_listening()


@pytest.fixture
def remote(port):
    """The settings that choose the robots at `port`."""
    return words(env__suite="remote", env__port=port, env__connect_timeout_s=60, env__tasks="all")


@pytest.fixture
def start_robot(port, tmp_path):
    clients = []

    def start(name, *flags, labels="", **variables):
        folder = tmp_path / f"robot{len(clients)}"
        clients.append(Client(folder, name, f"ws://127.0.0.1:{port}", flags, labels, variables))
        return clients[-1]

    yield start
    for started in clients:
        started.process.kill()
        started.process.wait()
        started.process.stderr.close()


@pytest.fixture(scope="session")
def dial_policy(build_once):
    """A compact policy for `Dial` that has hardly been trained. Its dataset, from `gym:`, is beside it."""

    def build(folder):
        settings = words(
            env__suite=f"gym:{ROBOTS}:Dial",
            env__workers=1,
            compact__cameras="[top,scene]",
            compact__image_size=16,
            compact__chunk=2,
            demos__episodes=2,
            sft__steps=1,
            sft__batch_size=4,
        )
        assert main(["collect", *settings, "--out", str(folder / "demos")]) == 0
        assert main(["sft", str(folder / "demos"), *settings, "--out", str(folder / "policy")]) == 0

    return build_once("dial", build) / "policy"
