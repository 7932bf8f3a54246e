"""A stack behind rsl_rl's `VecEnv`."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode
from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, is_tensor, to_numpy, to_tensor
from vecprep._arrays.rows import pick_rows
from vecprep.wrappers._episodes import Reset, find_mode
from vecprep.wrappers._finals import FINAL_KEYS, find_finals
from vecprep.wrappers._resets import prepare_reset
from vecprep.wrappers._simulators import (
    AnyEnv,
    attribute,
    beneath,
    check_env,
    count_envs,
    identify,
    single_spaces,
)


class RslRlEnv(VecEnv):
    """Returns a stack's steps as new tensors, and restarts an env in its episode's last step."""

    def __init__(self, env: AnyEnv) -> None:
        check_env(env, "to_rsl_rl")
        self.env: Any = env
        self.unwrapped, self.num_envs = beneath(env)[-1], count_envs(env)
        self._kind, actions = identify(env), single_spaces(env)[1]
        self._resets = find_mode(env, None) is not AutoresetMode.SAME_STEP
        if self._resets and self._kind.partial_reset is None:
            raise ValueError(
                "rsl_rl needs envs that have the autoreset mode SAME_STEP or a partial reset. Make "
                'them with gymnasium.make_vec(env_id, num_envs, "sync")'
            )
        if not isinstance(actions, gym.spaces.Box):
            raise TypeError(f"rsl_rl's actions are continuous, but the envs take {actions}")
        self._action_shape, self.num_actions = actions.shape, math.prod(actions.shape)
        self.cfg = attribute(env, "cfg", {})
        limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        self.max_episode_length = attribute(env, "max_episode_length", limit or 1)
        self.reset()

    @property
    def episode_length_buf(self) -> Tensor:
        """Each episode's steps so far: the simulator's count if any, which rsl_rl randomises."""
        return getattr(self.unwrapped, "episode_length_buf", self._lengths)

    @episode_length_buf.setter
    def episode_length_buf(self, lengths: Tensor) -> None:
        if hasattr(self.unwrapped, "episode_length_buf"):  # no other env can start part-way
            self.unwrapped.episode_length_buf = lengths

    def get_observations(self) -> TensorDict:
        """Return what the last step or reset returned."""
        return self._observations

    def reset(self, seed: int | None = None) -> tuple[TensorDict, dict[str, Any]]:
        observations, info = self.env.reset(seed=seed)
        tensor = next(filter(is_tensor, tree.flatten(observations).values()), None)
        self._takes_arrays = tensor is None
        self.device = torch.device("cpu") if tensor is None else tensor.device
        self._lengths = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        self._observations = self._groups(observations)
        return self._observations, info

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        actions = actions.reshape(self.num_envs, *self._action_shape)
        observations, rewards, terminated, truncated, info = self.env.step(
            to_numpy(actions) if self._takes_arrays else actions
        )
        finals, rewards = find_finals(info, terminated, truncated), self._own(rewards).float()
        terminated, truncated = (to_tensor(x, self.device) != 0 for x in (terminated, truncated))
        dones, groups = terminated | truncated, self._groups(observations)
        extras = {key: value for key, value in info.items() if key not in FINAL_KEYS}
        if not getattr(self.cfg, "is_finite_horizon", False):  # where a time limit is terminal
            extras["time_outs"] = truncated & ~terminated
        if "_episode" in extras:  # rsl_rl would log these alone, averaged over all envs
            ended, episodes = to_tensor(extras.pop("_episode"), self.device), extras.pop("episode")
            if ended.any():
                log = {f"Episode/{key}": self._own(episodes[key])[ended] for key in "rl"}
                extras["log"] = {**extras.get("log", {}), **log}
        if self._resets and dones.any():
            extras["final_obs"], groups = groups, self._restart(dones, groups, extras)
        elif finals and finals.envs is None:
            extras["final_obs"] = self._groups(finals.batch)
        elif finals:
            extras["final_obs"] = groups.clone()
            extras["final_obs"][to_tensor(finals.envs, self.device)] = self._groups(finals.batch)
        self._observations, self._lengths = groups, (self._lengths + 1) * ~dones
        return groups, rewards.reshape(self.num_envs), dones.long(), extras

    def close(self) -> None:
        self.env.close()

    def _restart(self, dones: Tensor, groups: TensorDict, extras: dict[str, Any]) -> TensorDict:
        """Reset the envs that are done, and return the observations with their first ones."""
        options = {"reset_mask": to_numpy(dones)}
        mask, reset = prepare_reset(self.env, self._kind, self.num_envs, None, None, options)
        observations, info = reset()
        if "log" in info:  # mjlab sums an episode up as it resets
            extras["log"] = {**extras.get("log", {}), **info["log"]}
        first: Any = self._groups(Reset(mask, None).with_all_envs(observations))
        return first.apply(lambda new, old: pick_rows(dones, new, old), groups)

    def _own(self, values: Any) -> Tensor:
        """Copy, since rsl_rl keeps what the env may reuse. Its networks take no float64."""
        tensor = to_tensor(values, self.device)
        return tensor.float() if tensor.dtype is torch.float64 else tensor.clone()

    def _groups(self, batch: Batch) -> TensorDict:
        if not isinstance(batch, Mapping):
            batch = {path or "policy": leaf for path, leaf in tree.flatten(batch).items()}
        groups = tree.map_leaves(lambda _, leaf: self._own(leaf), batch)
        return TensorDict(groups, [len(next(iter(tree.flatten(groups).values())))])
