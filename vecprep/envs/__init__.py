"""Procgen as a well-behaved Gymnasium vector env."""

from vecprep.envs._procgen import make_procgen

__all__ = ["make_procgen"]
