# Teaches a small model to answer as a larger one does. No reward is in the loss.
#
#   hpc-rl run distill.yaml
#   hpc-rl run distill.yaml serve.teacher.model=runs/arithmetic/final    learn from the demo's model
#
# The student writes each reply, and the teacher says how likely it finds each token.

model: HuggingFaceTB/SmolLM2-135M-Instruct

serve:
  teacher:
    model: HuggingFaceTB/SmolLM2-360M-Instruct  # it must have the student's token ids

data:
  train: distill/train.jsonl
  eval: distill/eval.jsonl
  chat: false
  template: "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"

rollout:
  reward: distill/reward.py:correct_sum  # only reported; without data.eval it may be left out
  group_size: 4
  max_staleness: 0
  sampling: {temperature: 1.0, max_new_tokens: 12}

trainer:
  algorithm: distill  # with grpo, the teacher's signal is added to the reward's
  teacher: teacher
  steps: 16
  batch_size: 4
  lr: 1e-5

eval:
  samples: 4
