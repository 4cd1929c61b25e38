"""Stable-Baselines3."""

import stable_baselines3
import zoo

zoo.train(stable_baselines3)
