# PPO with continuous actions: swing a pendulum up, until the last 100 episodes average -250.
name: pendulum

env:
  id: Pendulum-v1

rollout:
  backend: torch:d2

trainer:
  steps: 300
  stop_at_reward: -250
  gamma: 0.9                # the pendulum is up within a few dozen steps
  minibatches: 8
