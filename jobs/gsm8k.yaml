# Grade-school maths on a GPU cluster: 4 SGLang replicas of 1 GPU each, and a trainer with 4 GPUs.
# These settings are a starting point, and have not been tuned. See docs/testing.md.
#
#   hpc-rl submit gsm8k.yaml rollout.python=PREFIX/sglang/bin/python cluster.sbatch.partition=gpu
#
# `make install-gpu PREFIX=...` installs that interpreter. Put settings that all your jobs on a
# cluster share, such as the account and the partition, into a site profile (cluster.site).

model: Qwen/Qwen2.5-1.5B-Instruct

data:
  # Downloaded at submission. Files work too, as in train: data/train.jsonl.
  train: openai/gsm8k
  eval: openai/gsm8k
  config: main
  prompt_key: question
  template: '{question} Think step by step, and put the final answer in \boxed{}.'
  max_prompt_tokens: 512

rollout:
  backend: sglang:d4t1
  reward: gsm8k
  group_size: 8
  max_staleness: 2
  sampling: {temperature: 1.0, max_new_tokens: 512}
  server_args: {mem-fraction-static: 0.8}
  sbatch: {time: 12:00:00, cpus-per-task: 8, mem: 48G}

trainer:
  steps: 500
  batch_size: 64
  lr: 1e-6
  zero: 2
  sbatch: {time: 12:00:00, nodes: 1, gpus-per-node: 4, cpus-per-task: 4, mem: 128G}

checkpoint: {every: 20, keep: 2, keep_best: 1}

eval:
  every: 50
  sampling: {temperature: 0}
