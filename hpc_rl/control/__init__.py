"""Gymnasium and PettingZoo environments: modules, the actor and the objective."""
