# A second, frozen model scores the replies. The run starts it, heals it and stops it.
#
#   hpc-rl run judge.yaml
#
# This judge is small enough for a laptop, and so is a poor one. On a cluster, name a larger:
#
#   serve:
#     judge: {model: Qwen/Qwen2.5-32B-Instruct, backend: "sglang:d1t2", sbatch: {partition: old}}

model: HuggingFaceTB/SmolLM2-135M-Instruct

serve:
  judge:
    model: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  train: judge/train.jsonl
  eval: judge/eval.jsonl

rollout:
  reward: judge/reward.py:on_topic
  group_size: 4
  max_staleness: 0
  sampling: {temperature: 1.0, max_new_tokens: 32}

trainer:
  steps: 8
  batch_size: 4
  lr: 1e-5

eval:
  samples: 4
