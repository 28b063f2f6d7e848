# Token OFT by GRPO with every weight trained, after SimpleVLA-RL's published settings. Meant for 8 GPUs of 80 GB;
# not yet run on one.
#   train-vla libero_oft_grpo policy.path=Haozhan72/Openvla-oft-SFT-libero10-traj1
run:
  merge: end
policy:
  family: openvla-oft
  head: tokens
  dtype: bfloat16
tune:
  vision: full
  language: full
  head: full
env:
  suite: libero_10
  workers: 8
  episodes_per_worker: 8
rollout:
  episodes: 512
  temperature: 1.6
algo:
  name: grpo
  dual_clip: null
learner:
  ranks: 8
  lr: 5e-6
  epochs: 1
  minibatches: 4
  micro_batch: 16
  activation_checkpointing: auto
eval:
  protocol: simplevla
