# Three CartPole agents, whose networks start in three different ways. First train the networks
# that they start from:
#   hpc-rl run warm-start/first.yaml
#   hpc-rl run warm-start.yaml
name: warm-start

env:
  id: hpc_rl.control.envs:multi_cartpole
  kwargs: {agents: 3}

modules:
  policy_0: {}                                                    # trained further
  policy_1: {load_from: runs/first/final/policy_1, frozen: true}  # only acts
  policy_2: {hidden: [96]}                                        # new

warm_start:
  path: runs/first/final
  modules: [policy_0]

rollout:
  backend: torch:d2

trainer:
  steps: 300
  stop_at_reward: 450
