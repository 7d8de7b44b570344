# Trains two CartPole agents briefly, for ../warm-start.yaml to start from.
name: first
run_dir: ../runs/first

env:
  id: hpc_rl.control.envs:multi_cartpole
  kwargs: {agents: 2}

modules:
  policy_0: {}
  policy_1: {}

rollout:
  backend: torch:d2

trainer:
  steps: 100
  stop_at_reward: 150
