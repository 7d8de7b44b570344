# The arithmetic job, training a low-rank adapter instead of the whole model. It needs no GPU.
#
#   hpc-rl run lora.yaml
#
# runs/lora/final is the model with the adapter merged in, and final/adapter is only the adapter.

model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: lora/train.jsonl
  eval: lora/eval.jsonl
  # For another model, delete the next two lines to use its own chat template.
  chat: false
  template: "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"

rollout:
  reward: lora/reward.py:correct_sum
  group_size: 4
  max_staleness: 0
  sampling: {temperature: 1.0, max_new_tokens: 12}

trainer:
  steps: 16
  batch_size: 4
  lora: {rank: 16, alpha: 32}  # on every linear layer, unless `targets` names some
  lr: 3e-4  # an adapter needs a higher rate than the whole model
  kl_weight: 0.01  # the reference is the model with its adapter off, so it takes no memory

eval:
  samples: 4
