# Each rollout returns several samples, called siblings: the model answers again, in a fresh
# context, until two answers agree. It needs no GPU.
#
#   hpc-rl run fan-out.yaml

model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: fan-out/train.jsonl
  eval: fan-out/eval.jsonl
  # For another model, delete the next two lines to use its own chat template.
  chat: false
  template: "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"

rollout:
  workflow: fan-out/workflow.py:until_two_agree
  workflow_kwargs: {most: 3}
  reward: fan-out/reward.py:correct_sum  # scores each sibling
  group_size: 4
  max_staleness: 0
  sampling: {temperature: 1.0, max_new_tokens: 12}

trainer:
  steps: 16
  batch_size: 4
  lr: 1e-5
  average: rollout  # a rollout counts once, however many siblings it has

eval:
  samples: 4
