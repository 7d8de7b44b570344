# Teaches a small model to multiply with a calculator. It needs no GPU.
#
#   hpc-rl eval calculator.yaml --limit 4    shows what the starting model does
#   hpc-rl run calculator.yaml

model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  # SmolLM2 was not trained on tools, so each prompt begins with a worked example. A model that
  # was trained on tools needs only the question.
  train: calculator/train.jsonl
  eval: calculator/eval.jsonl
  system: Use the tool.

rollout:
  workflow: tools
  workflow_kwargs: {max_turns: 2}
  tools: [calculator/tools.py:calculate]
  tool_parser: json  # the format of the model's tool calls; hermes for Qwen2.5 and Qwen3
  reward: calculator/reward.py:right_product
  group_size: 4
  max_staleness: 0
  sampling: {temperature: 1.0, max_new_tokens: 28}  # for one turn
  max_rollout_tokens: 96  # for all turns, including the tool's output

trainer:
  steps: 8
  batch_size: 4
  lr: 1e-5

eval:
  samples: 4
