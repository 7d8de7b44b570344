# Three agents share one policy, and learn to cover three landmarks. It needs `pip install mpe2`.
name: simple-spread

env:
  id: mpe2.simple_spread_v4:parallel_env
  fragment_steps: 25        # one episode of each copy

rollout:
  backend: torch:d2

trainer:
  steps: 150
  gamma: 0.9
  gae_lambda: 0.8           # much of an agent's reward depends on the other agents

eval:
  episodes: 100
