"""Every key of a recipe, with its default. `docs/configuration.md` is generated from this file."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from vla_rl.config.parsing import Section
from vla_rl.errors import suggest

FORMAT = 1


def _task_list(given: Any) -> Any:
    """Accepts `all`, `3`, `0,2`, `[0, 2]` and names."""
    if given is None or given == "all":
        return None
    items = given if isinstance(given, list | tuple) else str(given).split(",")
    words = [str(item).strip() for item in items]
    return [int(word) if word.isdecimal() else word for word in words]


def _joined(given: Any) -> Any:
    """An evaluation takes several suites, as `a,b` or `[a, b]`."""
    return ",".join(map(str, given)) if isinstance(given, list | tuple) else given


def _one_of(*built_in: str) -> AfterValidator:
    """Or a plug-in, which has a colon."""

    def check(given: str) -> str:
        if given not in built_in and ":" not in given:
            raise ValueError(f"there is no '{given}'. {suggest(given, built_in)} Your own goes by file.py:name.")
        return given

    return AfterValidator(check)


def _address(given: str) -> str:
    """Ray takes other words too, and `local` would start an instance with its defaults."""
    found = re.fullmatch(r"auto|[\w.-]+:(\d{1,5})", given)
    if not found or int(found[1] or 0) > 65535:
        raise ValueError(f"'{given}' should be `auto`, or the head node's HOST:PORT.")
    return given


def _switched_off(given: Any) -> Any:
    """A name is wanted, and `false` must not become one."""
    if str(given).lower() in ("true", "yes", "on"):
        raise ValueError(f"it takes a name, not '{given}'.")
    return None if str(given).lower() in ("false", "no", "off", "none") else given


Location = Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)]
Tasks = Annotated[Annotated[tuple[int | str, ...], Field(min_length=1)] | None, BeforeValidator(_task_list)]


class Run(Section):
    dir: Location | None = Field(None, description="The run's folder. Default: `checkpoints/<recipe name>`.")
    seed: int = Field(0, ge=0, lt=2**32, description="Decides starts, sampling, shuffling and new weights.")
    iterations: int = Field(100, ge=1, description="Rounds of collecting and updating, critic warmup included.")
    save_every: int = Field(5, ge=1, description="Iterations between saves. The last one is always saved.")
    keep_saves: int = Field(2, ge=1, description="Saves to keep. Only the newest keeps its merged model.")
    keep_best: bool = Field(True, description="Also keep the save whose training episodes succeeded most often.")
    remote: Annotated[Location | None, BeforeValidator(_switched_off)] = Field(
        None, description="An fsspec URL. Saves are copied there, and resumed from there."
    )
    patience: int | None = Field(5, ge=1, description="Stop after so many iterations in a row with nothing to learn.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto` takes CUDA where there is one.")
    threads: int | None = Field(None, ge=1, description="Torch threads per rank. Default: the cores, shared out.")


class Policy(Section):
    path: Location | None = Field(None, description="A folder or a hub name. Unset: imitate the expert first.")
    family: str | None = Field(
        None, description="Needed only where the checkpoint's files cannot tell. Your own: `file.py:name`."
    )
    stats_key: str | None = Field(None, description="Which action statistics. Default: those of `env.suite`.")
    dtype: Literal["float32", "bfloat16"] = Field("float32", description="Of frozen weights and matrix products.")
    attention: Literal["sdpa", "eager", "flash"] = Field("sdpa", description="`flash` is for OpenVLA and OFT.")
    cameras: Annotated[tuple[str, ...], Field(min_length=1)] | None = Field(
        None, description="OFT, pi0: the images that it reads, in order. Default: as published for LIBERO."
    )
    chunk: int | None = Field(None, ge=1, description="OFT: actions predicted. pi0: how many of them are executed.")
    normalization: Literal["zscore", "quantile", "bounds"] | None = Field(
        None, description="Which statistics scale states and actions. Default: quantiles, or the preset's."
    )
    eval_transform: bool = Field(True, description="OpenVLA, OFT: apply the JPEG round trip and the centre crop.")
    head: Literal["tokens", "l1"] | None = Field(None, description="OFT: the head that you expect the files to hold.")
    stop_token: bool = Field(True, description="OFT: false for checkpoints that RLinf's own variant tuned.")
    distribution: Literal["laplace", "gaussian"] = Field("laplace", description="OFT's L1 head: the noise for RL.")
    initial_scale: float = Field(0.1, gt=0, description="OFT's L1 head: where that noise's learned scale starts.")
    preset: str | None = Field(None, description="pi0: the conventions that it was trained with.")
    tokenizer: Location | None = Field(None, description="pi0: PaliGemma's SentencePiece file.")
    stats_path: Location | None = Field(None, description="pi0: a `norm_stats.json` from elsewhere.")
    horizon: int | None = Field(None, ge=1, description="pi0: actions predicted. Default: from the files or preset.")
    action_size: int | None = Field(None, ge=1, description="pi0: values per action. Default: the preset's.")
    delta_actions: bool | None = Field(None, description="pi0: add the state's first 6 values to each action.")
    state_in_prompt: bool | None = Field(None, description="pi0.5: write the state into the prompt as digits.")
    max_tokens: int | None = Field(None, ge=2, description="pi0: prompts are cut here. Default: the preset's.")
    bf16_rope: bool = Field(False, description="pi0: round the rotary frequencies to bfloat16, as openpi does.")
    flow: Literal["sde", "noise"] = Field("sde", description="pi0: explore by flow-SDE or by flow-noise.")
    flow_steps: int | None = Field(None, ge=1, description="pi0: denoising steps, in evaluation too. Default: 10.")
    noise_level: float = Field(0.5, gt=0, description="pi0: flow-SDE's eta.")


class Compact(Section):
    cameras: tuple[Literal["scene", "wrist"], ...] = Field(
        ("scene", "wrist"), min_length=1, description="What a new compact policy sees, and what demonstrations record."
    )
    image_size: int = Field(64, ge=16, le=512, description="Its image size, which is also that of demonstrations.")
    chunk: int = Field(4, ge=1, le=64, description="Actions per query.")


Mode = Literal["lora", "full", "frozen"]


class Tune(Section):
    vision: Mode = Field("lora", description="The vision towers.")
    language: Mode = Field("lora", description="The language model and the projectors into it.")
    head: Mode = Field("lora", description="The output head, or pi0's action expert.")

    @model_validator(mode="after")
    def _something_trains(self) -> Self:
        if {self.vision, self.language, self.head} == {"frozen"}:
            raise ValueError("every part is frozen. Set one to lora or full.")
        return self


class Lora(Section):
    rank: int = Field(16, ge=1, description="Of the adapters.")
    alpha: float | None = Field(None, gt=0, description="They are scaled by alpha / rank. Default: the rank.")

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class Env(Section):
    suite: Annotated[Location, BeforeValidator(_joined)] = Field(
        "tabletop", description="A built-in suite, your scene or BDDL files, or `gym:...`."
    )
    tasks: Tasks = Field(None, description="Numbers or names. Default: `all`.")
    workers: int = Field(2, ge=1, le=1024, description="Simulator processes for each rank, or each rollout actor.")
    episodes_per_worker: int = Field(16, ge=1, le=256, description="Episodes that a worker hosts at once.")
    max_steps: int | None = Field(None, ge=1, description="Replaces each task's step limit, in evaluation too.")
    assets: Location | None = Field(None, description="LIBERO's asset folder. Default: download it.")
    stepping: Literal["compiled", "stock"] = Field(
        "compiled", description="LIBERO's control loop. The results are equal."
    )


class Rollout(Section):
    episodes: int = Field(128, ge=1, description="Per iteration, over all ranks.")
    starts: Literal["drawn", "evaluation"] = Field(
        "drawn", description="`evaluation` trains on the test states, as the papers do."
    )
    max_steps: int | None = Field(None, ge=1, description="A step limit for training episodes alone.")
    temperature: float = Field(1.0, gt=0, description="For acting and scoring in training.")
    top_k: int | None = Field(None, ge=1, description="Token policies: sample among the k likeliest bins.")
    top_p: float | None = Field(None, gt=0, le=1, description="And among the likeliest that together reach p.")
    batch_size: int = Field(16, ge=1, description="Every inference batch is padded to this size.")
    keep_iterations: int = Field(1, ge=1, description="The learner samples this many of the last iterations.")
    spill_gib: float = Field(4.0, ge=0, description="A rank's buffer moves to memory-mapped files above this size.")
    actors: int = Field(0, ge=0, description="Separate processes that collect, each with a device. 0: the ranks do.")
    staleness: int = Field(0, ge=0, description="How many updates the actors may lag by. 0 is synchronous.")
    sync: Literal["store", "broadcast"] = Field("store", description="Weights go by Ray's object store, or by gloo.")
    bucket_mib: float = Field(64.0, ge=1e-3, description="The most weights that are on their way at once.")

    @model_validator(mode="after")
    def _someone_overlaps(self) -> Self:
        if self.staleness and not self.actors:
            raise ValueError("collecting can overlap updating only in other processes. Set rollout.actors.")
        return self


class Algo(Section):
    name: Annotated[str, _one_of("ppo", "grpo", "rloo", "gpg", "prime")] = Field(
        "ppo", description="The advantage estimator: `ppo` (GAE), `grpo`, `rloo`, `gpg`, `prime`, or `file.py:name`."
    )
    step: Literal["chunk", "action"] = Field("chunk", description="What gets one value, reward and advantage.")
    gamma: float = Field(0.99, gt=0, le=1, description="PPO, PRIME: the discount per step.")
    gae_lambda: float = Field(0.95, ge=0, le=1, description="PPO: GAE's lambda.")
    critic_warmup: int = Field(2, ge=0, description="PPO: first iterations in which only the critic changes.")
    value_weight: float = Field(1.0, gt=0, description="PPO: weight of the value loss.")
    value_clip: float = Field(0.2, gt=0, description="PPO: clip range of the value, in units of return.")
    huber_delta: float = Field(10.0, gt=0, description="PPO: where the value loss turns linear.")
    group_size: int = Field(8, ge=2, description="All but PPO: attempts from one start.")
    group_low: float = Field(0.1, description="Where success is the only reward, groups with less of it are left out.")
    group_high: float = Field(0.9, description="So are groups with more than this.")
    refills: int = Field(0, ge=0, le=100, description="Further rounds of collecting, to replace groups left out.")
    divide_by_std: bool = Field(True, description="GRPO: divide by the group's deviation.")
    loss: Annotated[str, _one_of("ppo", "gpg", "sapo", "clip_cov", "kl_cov")] = Field(
        "ppo", description="The policy loss: `ppo`, `gpg`, `sapo`, `clip_cov`, `kl_cov`, or `file.py:name`."
    )
    ratio: Literal["token", "action", "chunk"] = Field("token", description="What one probability ratio covers.")
    clip_low: float = Field(0.2, gt=0, lt=1, description="The ratio is clipped below 1 - clip_low.")
    clip_high: float = Field(0.28, gt=0, description="The ratio is clipped above 1 + clip_high.")
    dual_clip: float | None = Field(3.0, gt=1, description="Caps the ratio where the advantage is negative.")
    tau_positive: float = Field(1.0, gt=0, description="SAPO: how fast the gate closes for positive advantages.")
    tau_negative: float = Field(1.05, gt=0, description="SAPO: the same for the rest.")
    cov_fraction: float = Field(2e-4, gt=0, le=1, description="clip_cov, kl_cov: the share of ratios singled out.")
    cov_low: float = Field(1.0, description="clip_cov: their covariance is above this.")
    cov_high: float = Field(5.0, description="clip_cov: and below this.")
    cov_penalty: float = Field(0.1, gt=0, description="kl_cov: the weight of their penalty.")
    aggregate: Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"] | None = (
        Field(None, description="Of the policy loss. Default: `token-mean`, and for SAPO `seq-mean-token-mean`.")
    )
    length_normalise: bool = Field(False, description="Scale each episode's loss by the step limit over its length.")
    stale_weights: Literal["truncate", "normalise", "drop"] = Field(
        "truncate", description="Cap importance weights; cap them and make their mean 1; or drop those above the cap."
    )
    stale_cap: float = Field(2.0, gt=1, description="The largest importance weight of an action from an older policy.")
    entropy_bonus: float = Field(0.0, ge=0, description="Weight of the mean entropy per token.")
    kl_weight: float = Field(0.0, ge=0, description="Weight of the KL from the starting policy. It needs LoRA only.")
    kl_as: Literal["loss", "reward"] = Field("loss", description="A mean per token in the loss, or a cost per token.")
    kl_estimator: Literal["k1", "abs", "k2", "k3"] | None = Field(
        None, description="Default: `k3` in the loss, `k1` in the reward."
    )
    target_kl: float | None = Field(None, gt=0, description="An update stops once the policy has moved this far.")

    @property
    def grouped(self) -> bool:
        return self.name != "ppo"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.group_low > self.group_high:
            raise ValueError("group_low is above group_high, so no group would be kept.")
        if self.cov_low >= self.cov_high:
            raise ValueError("cov_low should be below cov_high.")
        if self.step == "action" and self.ratio == "chunk":
            raise ValueError("a chunk's ratio cannot have an advantage for each action. Set ratio to action or token.")
        if self.refills and not self.grouped:
            raise ValueError("refills replace groups, and PPO has none. Set name to grpo.")
        return self


class Critic(Section):
    separate: bool = Field(False, description="PPO: a second network under the value head, tuned as the policy is.")
    path: Location | None = Field(
        None, description="Its checkpoint, which takes the same inputs. Default: the policy's."
    )
    lr: float | None = Field(None, gt=0, description="Its learning rate. Default: `learner.lr`.")


class Reward(Section):
    success: float = Field(1.0, ge=0, description="The weight of the task's own success.")
    function: str | None = Field(None, description="Your reward, as `file.py:name` or `module:name`.")
    arguments: dict[str, JsonValue] = Field({}, description="Its keyword arguments, as in `reward.arguments.scale=2`.")
    function_weight: float = Field(1.0, description="Its weight.")
    model: Location | None = Field(None, description="A reward model from `vla-rl train-reward`.")
    model_weight: float = Field(1.0, gt=0, description="Its weight.")
    model_frames: int = Field(2, ge=1, le=16, description="How many last observations a new reward model reads.")

    @property
    def success_only(self) -> bool:
        return self.function is None and self.model is None

    @model_validator(mode="after")
    def _something_rewards(self) -> Self:
        if self.success_only and not self.success:
            raise ValueError("success is 0, and there is no function or model, so nothing would be rewarded.")
        if self.arguments and self.function is None:
            raise ValueError("there are arguments, but no function to take them.")
        return self


class Prime(Section):
    weight: float | None = Field(
        None, ge=0, description="Of the process reward. Default: 1 for `algo.name=prime`, else 0."
    )
    loss: Literal["ce", "dpo"] = Field("ce", description="What its adapter learns from outcomes by.")
    update: Literal["before", "after", "never"] = Field("after", description="It learns before or after it rewards.")
    reference: Literal["base", "old"] = Field("base", description="It is compared with the start, or with the policy.")
    granularity: Literal["step", "whole"] = Field("step", description="A reward for each step, or the sum on the last.")
    beta: float = Field(0.05, gt=0, description="Scales its log-ratios in its loss.")
    lr: float | None = Field(None, gt=0, description="Its learning rate. Default: `learner.lr`.")


class Learner(Section):
    ranks: int = Field(1, ge=1, description="More than one shards the policy with FSDP2, on Ray.")
    replicas: int = Field(1, ge=1, description="Hybrid sharding: groups of ranks that each hold the whole policy.")
    tensor_parallel: int = Field(1, ge=1, description="Ranks that split each large layer between them.")
    offload: bool = Field(False, description="Keep weights, gradients and Adam's state in host memory.")
    lr: float = Field(1e-4, gt=0, description="The policy's learning rate (AdamW).")
    value_lr: float = Field(1e-3, gt=0, description="The value head's learning rate.")
    warmup_steps: int = Field(0, ge=0, description="Each learning rate rises linearly over its first steps.")
    schedule: Literal["constant", "cosine"] = Field("constant", description="Of the rates, over `run.iterations`.")
    final_lr_ratio: float = Field(0.1, ge=0, le=1, description="Where the cosine ends, as a share of each rate.")
    beta2: float = Field(0.999, gt=0, lt=1, description="AdamW's decay of the second moment.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's.")
    max_grad_norm: float = Field(1.0, gt=0, description="Gradients are clipped to this norm.")
    epochs: int = Field(2, ge=1, description="Passes over the buffer per iteration.")
    minibatches: int = Field(4, ge=1, description="Optimizer steps per pass.")
    micro_batch: int = Field(64, ge=1, description="Chunks per forward pass on a rank. Sets memory, not the gradient.")
    activation_checkpointing: bool = Field(False, description="Recompute each block in the backward pass.")
    reuse_vision: bool = Field(
        False, description="Where the vision towers are frozen, store their output while acting."
    )
    compile: bool = Field(False, description="Run each block through `torch.compile`.")

    @model_validator(mode="after")
    def _ranks_divide(self) -> Self:
        if self.ranks % (self.replicas * self.tensor_parallel):
            raise ValueError(
                f"ranks ({self.ranks}) should be a multiple of replicas ({self.replicas}) "
                f"times tensor_parallel ({self.tensor_parallel})."
            )
        return self


class Cluster(Section):
    address: Annotated[str, AfterValidator(_address)] | None = Field(
        None, description="A running Ray cluster: `HOST:PORT`, or `auto`. Default: a private one, on loopback."
    )
    strategy: Literal["pack", "spread"] = Field("pack", description="Put ranks and actors on few nodes, or on many.")
    simulators: Literal["beside", "cpu_nodes"] = Field(
        "beside", description="On the node that they serve, or on the nodes that have no GPU."
    )
    placement_timeout_s: float = Field(60.0, gt=0, description="The wait for busy resources, or for a lost node.")


class Faults(Section):
    simulator_timeout_s: float = Field(300.0, gt=0, le=1e6, description="A silent simulator is restarted after this.")
    simulator_restarts: int = Field(3, ge=0, description="In a row, for one worker, before the run stops.")
    heartbeat_timeout_s: float = Field(120.0, gt=0, le=1e6, description="A silent rank or actor is lost after this.")
    timeout_s: float = Field(7200.0, gt=0, le=1e6, description="Other waits: collectives, rollouts, remote copies.")
    rank_restarts: int = Field(5, ge=0, description="Restarts of all ranks in one command, before the run stops.")


class Log(Section):
    tensorboard: bool = Field(True, description="Write the metrics to `tensorboard/` in the run's folder too.")
    wandb: Annotated[str | None, BeforeValidator(_switched_off)] = Field(
        None, description="A Weights & Biases project to send them to. It needs the `wandb` extra."
    )
    profile: int | None = Field(
        None, ge=1, description="The iteration to write a profiler trace and a CUDA memory snapshot of."
    )


class Eval(Section):
    episodes: int = Field(50, ge=1, description="Per task.")
    seeds: int = Field(1, ge=1, description="Runs of each start, with consecutive seeds.")
    protocol: str | None = Field(None, description="Limits, seeding and decoding. Default: the family's own.")
    temperature: float | None = Field(None, ge=0, description="0 is greedy. Default: the protocol's.")
    top_k: int | None = Field(None, ge=1, description="Token policies: sample among the k likeliest bins.")
    top_p: float | None = Field(None, gt=0, le=1, description="And among the likeliest that together reach p.")
    videos: int = Field(4, ge=0, description="Episodes to film, failures first.")


class Demos(Section):
    episodes: int = Field(20, ge=1, description="Episodes to record for each task.")
    source: Literal["expert", "policy"] = Field("expert", description="The scripted expert, or `policy.path`.")
    keep: Literal["successes", "all"] = Field("successes", description="`all` gives a reward model its failures.")
    format: Literal["hdf5", "lerobot"] = Field("hdf5", description="Write LIBERO's HDF5, or LeRobot v3.0.")
    image_size: int | None = Field(None, ge=16, le=2048, description="Default: the policy's, or `compact.image_size`.")
    noise: float = Field(0.2, ge=0, description="Deviation of the noise on the expert's executed motion.")
    orientation: Literal["upright", "rotate", "flip", "mirror"] | None = Field(
        None, description="Reading: what the stored images need. Default: by the format."
    )
    image_keys: tuple[str, ...] | None = Field(
        None, description="Reading LeRobot: the feature for each of the policy's cameras. Default: by their names."
    )
    gripper: Literal["signed", "one_opens", "one_closes"] | None = Field(
        None, description="Reading: -1 opens and +1 closes, or it runs from 0 to 1. Default: from the data."
    )


class Sft(Section):
    steps: int = Field(1000, ge=1, description="Optimizer steps, also of `vla-rl train-reward`.")
    batch_size: int = Field(64, ge=1, description="Examples per step, rounded up to a multiple of the ranks.")
    lr: float = Field(2e-3, gt=0, description="The peak of a warmup and cosine schedule.")
    window_gib: float = Field(4.0, gt=0, description="Decoded frames that a rank holds, and samples from, at a time.")
    statistics: Literal["checkpoint", "dataset"] | None = Field(
        None, description="Which scale states and actions. Default: the checkpoint's, if it has any for `env.suite`."
    )


class Config(Section):
    format: int = Field(FORMAT, ge=1, le=FORMAT)
    run: Run = Run()
    policy: Policy = Policy()
    compact: Compact = Compact()
    tune: Tune = Tune()
    lora: Lora = Lora()
    env: Env = Env()
    rollout: Rollout = Rollout()
    algo: Algo = Algo()
    critic: Critic = Critic()
    reward: Reward = Reward()
    prime: Prime = Prime()
    learner: Learner = Learner()
    cluster: Cluster = Cluster()
    faults: Faults = Faults()
    log: Log = Log()
    eval: Eval = Eval()
    demos: Demos = Demos()
    sft: Sft = Sft()

    @property
    def prime_weight(self) -> float:
        return float(self.algo.name == "prime") if self.prime.weight is None else self.prime.weight

    def changed(self, section: str, **keys: Any) -> Self:
        """A copy with other values, which are not checked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.critic.separate and self.algo.grouped:
            raise ValueError(f"critic.separate is for PPO. {self.algo.name} has no critic.")
        if (self.critic.path or self.critic.lr) and not self.critic.separate:
            raise ValueError("critic.path and critic.lr need critic.separate=true.")
        if self.prime.weight is None and self.algo.name != "prime" and self.prime != Prime():
            raise ValueError("the prime.* keys have no effect unless you set algo.name=prime or prime.weight.")
        if self.sft.statistics and self.policy.path is None:
            raise ValueError("sft.statistics chooses between a checkpoint's and the dataset's. Set policy.path.")
        modes = set(self.tune.model_dump().values())
        if (self.algo.kl_weight or self.prime_weight) and "full" in modes:
            raise ValueError("algo.kl_weight and PRIME switch adapters on one base, so no tune.* key may be full.")
        if self.prime_weight and self.prime.loss == "dpo" and not self.algo.grouped:
            raise ValueError("prime.loss=dpo compares within groups, and PPO has none. Use ce.")
        if self.prime_weight and (self.prime.update, self.prime.reference) == ("never", "base"):
            raise ValueError("with prime.update=never, it equals its reference. Set prime.reference=old.")
        if not self.reward.success_only and (self.algo.group_low, self.algo.group_high) != (0.1, 0.9):
            raise ValueError(
                "algo.group_low and group_high bound success alone. Other rewards keep groups that differ."
            )
        return self

    @model_validator(mode="after")
    def _batches_fit(self) -> Self:
        episodes = self.rollout.episodes
        if self.algo.grouped and episodes % self.algo.group_size:
            raise ValueError(
                f"rollout.episodes ({episodes}) should be a multiple of algo.group_size ({self.algo.group_size})."
            )
        for key, count in (("learner.ranks", self.learner.ranks), ("rollout.actors", self.rollout.actors)):
            if episodes < count:
                raise ValueError(f"rollout.episodes ({episodes}) should be at least {key} ({count}).")
        return self
