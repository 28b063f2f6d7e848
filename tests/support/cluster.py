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


class Nodes:
    def __init__(self, process):
        self._process = process
        self.address = self._answer()

    def _answer(self):
        return next(line for line in self._process.stdout if line.startswith("ok ")).split()[1]

    def tell(self, command):
        self._process.stdin.write(f"{command}\n")
        self._process.stdin.flush()
        self._answer()


@contextmanager
def loopback_cluster(*nodes):
    """Leaves this process's environment fit to connect, as a user's shell would be."""
    os.environ.update(SETTINGS)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    command = [sys.executable, "-m", "tests.support.cluster", json.dumps(nodes)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        yield Nodes(process)


def main():
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:1/"  # even "disabled" would be reported
    with confine_to_loopback() as folder:
        os.environ["RAY_TMPDIR"] = folder  # where it notes its address for `auto`
        Path(folder, "ray").mkdir()
        from ray.cluster_utils import Cluster

        common = {"object_store_memory": 300 * 2**20, "include_dashboard": False}
        head, *others = json.loads(sys.argv[1])
        cluster = Cluster(initialize_head=True, head_node_args=common | head | {"temp_dir": folder})
        nodes = [cluster.head_node, *(cluster.add_node(**common | node) for node in others)]
        sys.stdout.write(f"ok {cluster.address}\n")
        sys.stdout.flush()
        for line in sys.stdin:
            verb, argument = line.split(maxsplit=1)
            if verb == "kill":
                cluster.remove_node(nodes[int(argument)], allow_graceful=False)
            else:
                nodes.append(cluster.add_node(**common | json.loads(argument)))
            sys.stdout.write("ok .\n")
            sys.stdout.flush()
        cluster.shutdown()


if __name__ == "__main__":
    main()
