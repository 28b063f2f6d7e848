"""The commands as Python functions. The command line calls these too.

`settings` maps a recipe's keys to values, as in `{"run.seed": 1}`, or lists `key=value` words. Bad input raises
`vla_rl.UserError`. Heavy imports wait until the settings have been checked.
"""

from vla_rl.api.datasets import collect, label
from vla_rl.api.evaluation import compare, evaluate, render
from vla_rl.api.models import merge, publish, serve
from vla_rl.api.studies import report, sweep
from vla_rl.api.supervised import offline, sft, train_reward
from vla_rl.api.training import doctor, metrics, train

__all__ = [
    "collect", "compare", "doctor", "evaluate", "label", "merge", "metrics", "offline", "publish", "render", "report",
    "serve", "sft", "sweep", "train", "train_reward",
]  # fmt: skip
