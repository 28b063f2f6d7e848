# One token OFT for all of LIBERO's 130 tasks, by GRPO, after RLinf's published settings. Meant for 8 GPUs of 80 GB;
# not yet run on one.
#   train-vla libero_130_oft_grpo policy.path=RLinf/RLinf-OpenVLAOFT-LIBERO-130-Base-Lora
run:
  iterations: 1000
  save_every: 25
  merge: end
policy:
  family: openvla-oft
  head: tokens
  dtype: bfloat16
  stats_key: libero_130_no_noops_trajall  # this checkpoint has one set for all suites
  eval_transform: false
tune:
  vision: full
  language: full
  head: full
env:
  suite: [libero_spatial, libero_object, libero_goal, libero_10, libero_90]
  workers: 8
  episodes_per_worker: 8
rollout:
  episodes: 4096
  starts: evaluation  # as RLinf does. Remove this line to keep the test states held out
  max_steps: 512
  temperature: 1.6
algo:
  name: grpo
  length_normalise: true
learner:
  ranks: 8
  lr: 2e-5
  weight_decay: 0.01
  epochs: 1
  minibatches: 16
  micro_batch: 16
  activation_checkpointing: auto
eval:
  protocol: rlinf
