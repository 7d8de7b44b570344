"""Stable-Baselines3's PPO on CartPole, until the last 100 episodes have a mean return of 450.

Usage: sb3_ppo.py SEED defaults|ours
"""

import sys
from statistics import fmean

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

seed, settings = int(sys.argv[1]), sys.argv[2]


class UntilSolved(BaseCallback):
    def _on_step(self):
        episodes = self.model.ep_info_buffer
        return not (any(self.locals["dones"]) and episodes and solved(episodes))


def solved(episodes):
    return fmean(episode["r"] for episode in episodes) >= 450


# Its own docs say that so small a network is slower on a GPU.
if settings == "defaults":
    model = PPO("MlpPolicy", "CartPole-v1", seed=seed, device="cpu")
else:
    model = PPO(
        "MlpPolicy",
        VecNormalize(make_vec_env("CartPole-v1", n_envs=16, seed=seed)),
        n_steps=128,
        batch_size=512,
        n_epochs=8,
        learning_rate=1e-3,
        max_grad_norm=1.0,
        seed=seed,
        device="cpu",
    )
model.learn(1_000_000, callback=UntilSolved())
if not solved(model.ep_info_buffer):
    sys.exit("It did not reach 450.")
print(model.num_timesteps)
