# Two agents, each with its own pole and policy. A return is at most 500, so when their mean
# reaches 450, both have at least 400.
name: multi-cartpole

env:
  id: hpc_rl.control.envs:multi_cartpole
  kwargs: {agents: 2}

modules:                    # assigned to the agents in order
  policy_0: {}
  policy_1: {}

rollout:
  backend: torch:d2

trainer:
  steps: 300
  stop_at_reward: 450
