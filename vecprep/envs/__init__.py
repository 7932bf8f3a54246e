"""Procgen as a well-behaved Gymnasium vector env, and a stack as Stable-Baselines3's."""

from vecprep.envs._procgen import make_procgen
from vecprep.wrappers import to_sb3

__all__ = ["make_procgen", "to_sb3"]
