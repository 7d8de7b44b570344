# Teaches a small model to write functions that pass their tests. It needs no GPU.
#
#   hpc-rl check code.yaml    also tries the sandbox, which needs bubblewrap
#   hpc-rl run code.yaml
#
# Each program runs with no network, and with none of your files or variables.

model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: code/train.jsonl
  eval: code/eval.jsonl
  answer_key: tests  # Python with asserts, or a list of {"input": ..., "output": ...}
  system: Reply with one block of Python.

rollout:
  reward: code  # 1 if the reply's last block of Python passes all the tests
  group_size: 4
  max_staleness: 0
  sampling: {temperature: 1.0, max_new_tokens: 96}

sandbox: {time: 2s, memory: 512M}

trainer:
  steps: 8
  batch_size: 4
  lr: 1e-5

eval:
  samples: 4
