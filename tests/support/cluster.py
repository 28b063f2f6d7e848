"""A Ray cluster of several nodes on loopback, in a process of its own.

    python -m tests.support.cluster '[{"num_cpus": 4}, {"num_cpus": 4, "num_gpus": 1}]'

It prints its address. Then each line of input, `kill N` or `add {...}`, changes a node.
"""

import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from vla_rl.cluster.embedded import SETTINGS, confine_to_loopback

ROOT = Path(__file__).parents[2]
NODE_DEFAULTS = {"object_store_memory": 300 * 2**20, "include_dashboard": False}
REPLY_PREFIX = "ok "  # tells the cluster's replies from whatever else Ray prints


class LoopbackCluster:
    """Controls the process that runs the cluster."""

    def __init__(self, process):
        self._process = process
        self.address = self._read_reply()

    def kill_node(self, index):
        self._send(f"kill {index}")

    def add_node(self, **resources):
        self._send(f"add {json.dumps(resources)}")

    def _send(self, command):
        self._process.stdin.write(f"{command}\n")
        self._process.stdin.flush()
        self._read_reply()

    def _read_reply(self):
        reply = next(line for line in self._process.stdout if line.startswith(REPLY_PREFIX))
        return reply.removeprefix(REPLY_PREFIX).strip()


@contextmanager
def loopback_cluster(*nodes):
    """Start a cluster whose head is the first node. Set this process's environment to connect, as a user would."""
    os.environ.update(SETTINGS)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, "-m", "tests.support.cluster", json.dumps(nodes)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
    with process:
        yield LoopbackCluster(process)


def _reply(text):
    sys.stdout.write(f"{REPLY_PREFIX}{text}\n")
    sys.stdout.flush()


def main():
    head, *others = json.loads(sys.argv[1])
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:1/"  # even "disabled" would be reported
    with confine_to_loopback() as folder:
        os.environ["RAY_TMPDIR"] = folder  # where Ray notes its address for `auto`
        Path(folder, "ray").mkdir()
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args=NODE_DEFAULTS | head | {"temp_dir": folder})
        nodes = [cluster.head_node]
        for resources in others:
            nodes.append(cluster.add_node(**NODE_DEFAULTS | resources))
        _reply(cluster.address)

        for line in sys.stdin:
            verb, argument = line.split(maxsplit=1)
            if verb == "kill":
                cluster.remove_node(nodes[int(argument)], allow_graceful=False)
            else:
                nodes.append(cluster.add_node(**NODE_DEFAULTS | json.loads(argument)))
            _reply("done")
        cluster.shutdown()


if __name__ == "__main__":
    main()
