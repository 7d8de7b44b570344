# Three CartPole agents, whose modules start in three ways. Compare their rewards in metrics.jsonl.
name: warm-start

env:
  id: hpc_rl.control.envs:multi_cartpole
  kwargs: {agents: 3}

# warm-start/ is one saved module: the final/default of
#   hpc-rl run cartpole.yaml 'modules.default.hidden=[16]' trainer.lr=3e-3
modules:
  policy_0: {hidden: [16]}                                        # trained further
  policy_1: {hidden: [16], load_from: warm-start, frozen: true}   # only acts
  policy_2: {hidden: [64, 64]}                                    # fresh

warm_start:
  path: warm-start          # or a whole set, such as runs/multi-cartpole/final
  modules: [policy_0]

rollout:
  backend: torch:d2

trainer:
  steps: 300
  stop_at_reward: 450
