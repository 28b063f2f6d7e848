# Learning a real LIBERO task on two CPU cores: a few scripted demonstrations, imitation, then PPO.
run:
  iterations: 40
  save_every: 1
env:
  suite: libero_object
  tasks: [0]
  episodes_per_worker: 8
compact:
  cameras: [wrist]  # rendering is most of the cost, and the wrist camera is both the cheaper and the more useful
  chunk: 8
demos:
  episodes: 4
sft:
  steps: 800
lora:
  rank: 16
rollout:
  episodes: 48
  max_steps: 160  # the expert needs about 100, and a failure would otherwise cost three times that
  batch_size: 8
algo:
  name: ppo
  gamma: 0.97
  gae_lambda: 0.9
learner:
  lr: 1.5e-3
  epochs: 4
  micro_batch: 128
eval:
  episodes: 50
  seeds: 4
  temperature: 1.0  # greedy, the four seeds would be one episode four times
  videos: 2
