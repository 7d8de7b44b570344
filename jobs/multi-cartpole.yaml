# Two agents, each with a pole and a policy of its own. A mean of 450 leaves neither under 400.
name: multi-cartpole

env:
  id: hpc_rl.control.envs:multi_cartpole
  kwargs: {agents: 2}

modules:                    # they go to the agents in order
  policy_0: {}
  policy_1: {}

rollout:
  backend: torch:d2

trainer:
  steps: 300
  stop_at_reward: 450
