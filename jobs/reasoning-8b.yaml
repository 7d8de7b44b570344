# An 8B model with responses of 16,384 tokens, on 80 GB GPUs: 8 for the trainer, 16 for replicas.
# These settings are a starting point, and have not been tuned. See docs/testing.md.
# gsm8k.yaml says how to submit it. `hpc-rl check` shows how it uses the GPUs' memory.

model: Qwen/Qwen3-8B

data:
  # This model needs harder problems than these. Name your own, and their keys.
  train: openai/gsm8k
  eval: openai/gsm8k
  config: main
  prompt_key: question
  template: '{question} Put the final answer in \boxed{}.'
  max_prompt_tokens: 512

rollout:
  backend: sglang:d16t1
  reward: math
  group_size: 8
  max_staleness: 4
  timeout: 2h
  sampling: {temperature: 1.0, max_new_tokens: 16384}
  sbatch: {time: 24:00:00, cpus-per-task: 12, mem: 96G}

trainer:
  steps: 500
  batch_size: 64
  lr: 1e-6
  zero: 2
  sbatch: {time: 24:00:00, nodes: 1, gpus-per-node: 8, cpus-per-task: 8, mem: 512G}

weights: {via: delta}

checkpoint: {every: 20, keep: 2}

eval: {every: 50}

cluster: {gpu_memory: 80G}
