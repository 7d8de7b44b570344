"""RLlib's PPO on CartPole, until the last 100 episodes have a mean return of 450.

Usage: rllib_ppo.py SEED defaults|ours, in a network namespace of its own
"""

import math
import os
import sys

import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

seed, settings = int(sys.argv[1]), sys.argv[2]

# Its two default runners and the learner each ask for a core.
cores = max(3, len(os.sched_getaffinity(0)))
ray.init(num_cpus=cores, include_dashboard=False, _node_ip_address="127.0.0.1")
config = PPOConfig().environment("CartPole-v1").debugging(seed=seed)
if settings == "ours":
    config.env_runners(
        num_envs_per_env_runner=8, env_to_module_connector=lambda *_, **__: MeanStdFilter()
    )
    config.rl_module(
        model_config=DefaultModelConfig(
            fcnet_hiddens=[64, 64], fcnet_activation="tanh", vf_share_layers=False
        )
    )
    config.training(
        train_batch_size_per_learner=2048,
        minibatch_size=512,
        num_epochs=8,
        lr=1e-3,
        lambda_=0.95,
        clip_param=0.2,
        use_kl_loss=False,
        vf_loss_coeff=0.5,
        vf_clip_param=math.inf,
        grad_clip=1.0,
    )
algorithm = config.build_algo()
runners = {}
while not runners.get("episode_return_mean", 0) >= 450:
    if runners.get("num_env_steps_sampled_lifetime", 0) > 1_000_000:
        sys.exit("It did not reach 450.")
    runners = algorithm.train()["env_runners"]
print(int(runners["num_env_steps_sampled_lifetime"]))
