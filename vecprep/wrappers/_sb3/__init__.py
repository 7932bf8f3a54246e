"""A stack behind Stable-Baselines3's `VecEnv`; `vecprep.envs.to_sb3` makes one."""

from vecprep.wrappers._sb3.checkpoints import SavedVecNormalize
from vecprep.wrappers._sb3.env import StackVecEnv
from vecprep.wrappers._sb3.evaluation import replace_sync_function
from vecprep.wrappers._sb3.normalize import StackVecNormalize

__all__ = ["SavedVecNormalize", "StackVecEnv", "StackVecNormalize"]

replace_sync_function()
