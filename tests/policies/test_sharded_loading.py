import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.training import open_cluster, quiz_config, quiz_spec
from vla_rl import UserError
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.trainer import Trainer


@pytest.mark.slow
def test_a_nan_that_only_the_last_rank_reads_stops_all_ranks_with_its_message(checkpoints, tmp_path):
    base = shutil.copytree(checkpoints / "compact", tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    name = max(tensors, key=lambda name: tensors[name].numel())
    tensors[name].view(-1)[-1] = torch.nan
    save_file(tensors, base / "model.safetensors")
    spec = quiz_spec(quiz_config(checkpoints, "compact", policy__path=base, learner__ranks=2))

    def job(ranks, display):
        Trainer(spec, tmp_path, ranks)
        ranks.barrier()

    two_ranks = load_config(None, ["learner.ranks=2", "run.device=cpu"])
    with open_cluster(two_ranks) as cluster, pytest.raises(UserError, match=f"{name} is not finite"):
        cluster.run(job, Silent())
