# A 30B mixture of experts with responses of 16,384 tokens, on 80 GB GPUs: 16 for the trainer, and
# 8 replicas of 2.
# These settings are a starting point, and have not been tuned. See docs/testing.md.
# gsm8k.yaml says how to submit it. `hpc-rl check` shows how it uses the GPUs' memory.

model: Qwen/Qwen3-30B-A3B

data:
  # This model needs harder problems than these. Name your own, and their keys.
  train: openai/gsm8k
  eval: openai/gsm8k
  config: main
  prompt_key: question
  template: '{question} Put the final answer in \boxed{}.'
  max_prompt_tokens: 512

rollout:
  backend: sglang:d8t2
  reward: math
  group_size: 8
  max_staleness: 4
  timeout: 2h
  routing_replay: true
  sampling: {temperature: 1.0, max_new_tokens: 16384}
  sbatch: {time: 24:00:00, cpus-per-task: 12, mem: 256G}

trainer:
  steps: 500
  batch_size: 64
  lr: 1e-6
  zero: 3
  expert_parallel: 8  # the GPUs of one node
  sbatch: {time: 24:00:00, nodes: 2, gpus-per-node: 8, cpus-per-task: 8, mem: 512G}

weights: {via: delta}

checkpoint: {every: 20, keep: 2}

eval: {every: 50}

cluster: {gpu_memory: 80G}
