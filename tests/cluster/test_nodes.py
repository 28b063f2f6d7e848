"""A cluster by address: a head node with a pretended GPU, and a node with only CPUs."""

import sys
import time
from functools import partial

import psutil
import pytest
import torch

from tests.support import worker_calls
from tests.support.cluster import loopback_cluster
from tests.support.quiz import QuizSuite
from tests.support.training import graded_reward, open_cluster, quiz_config, run_quiz, run_quizzes, saved_state
from vla_rl import UserError
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.reporting.hardware import describe_devices
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.pool.worker_pool import WorkerPool
from vla_rl.sim.protocol import Episode, View
from vla_rl.sim.rendering.info import probe_opengl

pytestmark = pytest.mark.slow


@pytest.fixture
def nodes():
    with loopback_cluster({"num_cpus": 2, "num_gpus": 1}, {"num_cpus": 3}) as cluster:
        yield cluster


def cluster_config(nodes, *settings):
    return load_config(None, [f"cluster.address={nodes.address}", "run.device=cpu", "env.workers=1", *settings])


def test_what_cannot_be_placed_fails_fast_and_says_what_is_missing(nodes):
    for settings, message in [
        (["learner.ranks=2", "run.device=cuda"], "1 GPU and 2 CPU on one node for each of its 2 .* room for 1"),
        (["env.workers=4", "cluster.simulators=cpu_nodes"], "need 4 CPU on nodes without a GPU, and there are 3"),
    ]:
        config = cluster_config(nodes, "cluster.placement_timeout_s=300", *settings)
        started = time.monotonic()
        with pytest.raises(UserError, match=message), open_cluster(config):
            pass
        assert time.monotonic() - started < 150  # not the placement timeout


def test_simulators_on_cpu_nodes_are_replaced_and_give_the_same_weights(nodes, checkpoints, tmp_path):
    def probe(ranks, display):
        settings = PoolSettings(workers=1, episodes_per_worker=2, start_worker=ranks.start_worker)
        with WorkerPool(QuizSuite(), View(("scene",), 8), settings) as pool:
            (worker,) = pool.map(worker_calls.describe_ray_worker, [None])
            assert "GPU" not in worker.node_resources
            assert not worker.loaded_torch
            pool.submit([(0, Episode(0, 1, 5))])
            state = pool.ready()[0].state.copy()
            psutil.Process(worker.pid).kill()
            pool.submit([(0, -torch.ones(2, 7).numpy())])
            with pytest.warns(UserWarning, match="replaying 1 episodes"):
                (result,) = pool.ready()
            assert result.steps == 2
            assert result.state == pytest.approx(state + 0.02)

    config = quiz_config(checkpoints, "compact", env__max_steps=5)
    with open_cluster(cluster_config(nodes, "cluster.simulators=cpu_nodes", "run.threads=1")) as cluster:
        cluster.run(probe, Silent())
        cluster.run(partial(run_quizzes, [(config, tmp_path / "apart")], suite=QuizSuite()), Silent())
    run_quiz(config, tmp_path / "here", graded_reward)
    torch.testing.assert_close(saved_state(tmp_path / "apart"), saved_state(tmp_path / "here"), atol=0, rtol=0)


def test_a_lost_node_restarts_the_ranks_from_the_last_save(nodes, checkpoints, tmp_path):
    class NodeKiller(Silent):
        done = False

        def say(self, text):
            if text.startswith("Iteration 3/") and not self.done:
                self.done = True
                nodes.kill_node(1)
                nodes.add_node(num_cpus=3)

    config = quiz_config(checkpoints, "compact", run__iterations=40, run__save_every=2, learner__minibatches=1)
    spread = cluster_config(nodes, "learner.ranks=2", "cluster.strategy=spread", "run.threads=1")
    with open_cluster(spread, tmp_path) as cluster:
        cluster.run(partial(run_quizzes, [(config, tmp_path / "whole")]), Silent())
        with pytest.warns(UserWarning, match="Restarting the ranks"):
            cluster.run(partial(run_quizzes, [(config, tmp_path / "harmed")]), NodeKiller())
    torch.testing.assert_close(saved_state(tmp_path / "harmed"), saved_state(tmp_path / "whole"), atol=0, rtol=0)


def test_the_ranks_nodes_report_their_hardware_and_do_not_spin(monkeypatch, tmp_path):
    def node_cpus():
        import ray

        node_id = ray.get_runtime_context().get_node_id()
        (node,) = [node for node in ray.nodes() if node["NodeID"] == node_id]
        return node["Resources"]["CPU"]

    def job(ranks, display):
        loaded = list(sys.modules)
        assert loaded.index("vla_rl") < loaded.index("torch._C")  # so OpenMP sees the wait policy that vla_rl sets

    monkeypatch.setenv("VLA_RL_RENDERER", "osmesa")  # the nodes inherit it, so that they differ from this process
    with loopback_cluster({"num_cpus": 2, "num_gpus": 1}, {"num_cpus": 3}) as nodes:
        monkeypatch.delenv("VLA_RL_RENDERER")
        with open_cluster(cluster_config(nodes, "learner.ranks=2"), tmp_path) as cluster:
            assert describe_devices(cluster.devices()).startswith("CPU, 2 processes of 2 threads, on ")
            assert [renderer.description[:6] for renderer in cluster.renderers(probe_opengl)] == ["osmesa"] * 2
            cluster.run(job, Silent())
        with open_cluster(cluster_config(nodes, "cluster.simulators=cpu_nodes")) as cluster:
            assert cluster.renderers(node_cpus) == [3]
        if not torch.cuda.is_available():
            config = cluster_config(nodes, "run.device=auto")
            with open_cluster(config) as cluster, pytest.raises(UserError, match="that torch cannot use"):
                cluster.devices()
