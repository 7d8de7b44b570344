# Teaches a small model to answer sums of two digits with only the number. It needs no GPU.
#
#   hpc-rl check arithmetic.yaml    shows one prompt, and tests the reward on it
#   hpc-rl run arithmetic.yaml      trains; add key=value to change a setting
#
# Paths are relative to this file. Results go to runs/arithmetic, under the working directory.

model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name or a folder

data:
  # One row on each line: {"prompt": "...", "answer": "..."}. JSON, CSV and Parquet work too.
  train: arithmetic/train.jsonl
  eval: arithmetic/eval.jsonl  # held out; scored at the start and the end
  # SmolLM2's chat template adds a system message that is longer than these prompts, so the chat
  # is written out here. For another model, delete the next two lines to use its own template.
  chat: false
  template: "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"

rollout:
  reward: arithmetic/reward.py:correct_sum  # or a built-in: gsm8k, math
  group_size: 4  # replies to each prompt, which are compared with one another
  max_staleness: 0  # synchronous; above 0, generation runs ahead of training
  sampling: {temperature: 1.0, max_new_tokens: 12}

trainer:
  steps: 16
  batch_size: 4  # prompts in each step
  lr: 1e-5

eval:
  samples: 4  # replies to each held-out prompt
