"""The control family: PPO on Gymnasium and PettingZoo environments."""
