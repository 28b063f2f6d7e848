"""Train every case of `test_same_weights.py` in the working folder, with the copy of vla_rl that is named.

python -m tests.release.train_cases CODE RELEASE CHECKPOINTS

RELEASE holds the release's files. If CHECKPOINTS does not exist, the release's own builder writes it.
"""

import runpy
import sys
from pathlib import Path

from tests.release.support import assert_imported_from
from vla_rl import api
from vla_rl.display import Silent

COMMON = {
    "run.iterations": 2,
    "run.device": "cpu",
    "run.threads": 1,
    "env.tasks": "0,1",
    "env.workers": 1,
    "lora.rank": 2,
    "rollout.episodes": 4,
    "rollout.batch_size": 4,
    "algo.critic_warmup": 1,
    "learner.lr": 3e-3,
    "learner.epochs": 2,
    "learner.minibatches": 2,
    "learner.micro_batch": 5,
    "log.tensorboard": False,
    "eval.episodes": 1,
    "eval.videos": 0,
}
FROM_NOTHING = {"compact.image_size": 16, "compact.chunk": 2, "demos.episodes": 2, "sft.batch_size": 16}
REACH = {"env.suite": "gym:{release}/examples/reach.py:Reach"}
# A random network never succeeds, so it learns from this reward.
SMOOTHNESS = {"env.max_steps": 5, "reward.function": "{release}/examples/reward.py:smoothness"}
FLOW = SMOOTHNESS | {"policy.stats_key": "physical-intelligence/libero", "policy.flow_steps": 3, "policy.chunk": 2}
GROUPS = {"algo.name": "grpo", "algo.group_size": 2}

CASES = {
    "ppo_from_nothing": FROM_NOTHING | {"sft.steps": 10, "env.max_steps": 30, "rollout.max_steps": 5},
    "grpo_refills": {
        **FROM_NOTHING,
        **REACH,
        **GROUPS,
        "compact.cameras": ["scene"],
        "sft.steps": 100,
        "rollout.episodes": 16,
        "algo.refills": 2,
    },
    "prime": {
        **REACH,
        "policy.path": "grpo_refills/base",
        "algo.name": "prime",
        "algo.group_size": 4,
        "rollout.episodes": 16,
    },
    "ppo_critic_kl_replay": {
        **REACH,
        "policy.path": "grpo_refills/base",
        "run.iterations": 3,
        "critic.separate": True,
        "algo.kl_weight": 0.1,
        "rollout.keep_iterations": 2,
    },
    "pi0_flow_sde": FLOW | {"policy.path": "{checkpoints}/pi0", "policy.preset": "pi0_libero"},
    "pi05_flow_noise_bfloat16": {
        **FLOW,
        **GROUPS,
        "policy.path": "{checkpoints}/pi05",
        "policy.preset": "pi05_default",
        "policy.flow": "noise",
        "policy.dtype": "bfloat16",
    },
    "oft_tokens": {
        **SMOOTHNESS,
        **GROUPS,
        "policy.path": "{checkpoints}/tokens",
        "policy.family": "openvla-oft",
        "policy.stats_key": "quiz",
        "policy.chunk": 2,
    },
}


def build_checkpoints(release, folder):
    assert_imported_from(release)
    tiny = runpy.run_path(str(release / "tests/support/tiny.py"))
    tiny["openvla"](folder / "tokens")
    tiny["pi"](folder / "pi0", "pi0")
    tiny["pi"](folder / "pi05", "pi05")


def train_cases(code, release, checkpoints):
    assert_imported_from(code)
    if not checkpoints.exists():
        build_checkpoints(release, checkpoints)
    for name, case in CASES.items():
        settings = COMMON | case | {"run.dir": name}
        for key, value in settings.items():
            if isinstance(value, str):
                settings[key] = value.format(release=release, checkpoints=checkpoints)
        api.train("quickstart", settings, display=Silent())


if __name__ == "__main__":
    train_cases(*map(Path, sys.argv[1:]))
