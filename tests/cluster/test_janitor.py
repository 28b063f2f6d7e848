import subprocess
import sys
from contextlib import ExitStack

from vla_rl.cluster import janitor


def test_an_orphaned_agent_is_ended_and_another_instances_is_not(tmp_path):
    with ExitStack() as stack:
        agents = []
        for name in ("ray-ours1234", "ray-theirs12"):
            logs = tmp_path / name / "session_1"
            logs.mkdir(parents=True)
            with (logs / "agent.out").open("w") as log:
                agents.append(subprocess.Popen(["ray::DashboardAgent", "600"], executable="sleep", stdout=log))
            stack.enter_context(agents[-1])
            stack.callback(agents[-1].kill)
        subprocess.run([sys.executable, "-P", janitor.__file__, tmp_path / "ray-ours1234"], input=b"", check=True)
        assert [agent.poll() for agent in agents] == [-9, None]
    assert [path.name for path in tmp_path.iterdir()] == ["ray-theirs12"]
