# Teaches a small model a text game of three turns, with a reward for each. It needs no GPU.
#
#   hpc-rl check game.yaml    plays one episode with scripted replies
#   hpc-rl run game.yaml      trains
#
# There is no data set. Each task is a seed, from which the game makes an episode.

model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  system: Reply with one word.

rollout:
  workflow: env
  env: game/treasure_hunt.py:TreasureHunt
  env_kwargs: {coins: 3}
  group_size: 4  # episodes with the same seed, which are compared turn by turn
  max_staleness: 0
  sampling: {temperature: 1.0, max_new_tokens: 6}  # for one turn

trainer:
  steps: 24
  batch_size: 4  # seeds in each step
  lr: 3e-5

eval:
  episodes: 40  # seeds that training never uses; scored at the start and the end
