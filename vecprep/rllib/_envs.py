"""Normalising what a runner's envs produce, for one agent and for many."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

from vecprep._arrays.checks import listing
from vecprep.rllib import _ray
from vecprep.rllib._normalizers import OF_ENVS, Normalizers, normalize_each
from vecprep.wrappers import NormalizeObservation, NormalizeReward

AgentInEnv = tuple[int, Hashable]
"""An env's index, and an agent in it."""


def count_slots(env_runner: Any) -> int:
    """Count the running returns that a runner's reward scaler needs: one per agent and env."""
    env = env_runner.env
    many = env_runner.config.is_multi_agent
    return env.num_envs * (len(env.single_observation_spaces) if many else 1)


def _add_modules(normalizers: Normalizers, spaces: Mapping[str, Any], observed: Any) -> None:
    for module_id, space in spaces.items():
        normalizers.add_module(module_id, space)
    names = {name for (_, name, _), _ in normalizers.statistics()}
    if "observations" in normalizers.options.keys() - names:
        raise TypeError(
            f"NormalizeCallback needs a Box to normalise, but the observations are {observed}: "
            "pass NormalizeCallback.of(observations=False)"
        )


class SingleAgentEnvs:
    """Puts the two wrappers around a runner's new env. With `keeps_raw` they only learn."""

    def __init__(self, env_runner: Any, normalizers: Normalizers, keeps_raw: bool) -> None:
        if type(env_runner.env) is not DictInfoToList:  # another callback has wrapped it
            env_runner.env = DictInfoToList(_ListInfoToDict(env_runner.env))
        env: VectorEnv
        env = self._raw = _RecordRaw(env_runner.env.env)
        space = env.single_observation_space
        _add_modules(normalizers, {_ray.DEFAULT_MODULE: space}, space)
        self._wrappers: list[Any] = []
        for name, wrap in zip(OF_ENVS, (_NormalizeObservation, NormalizeReward), strict=True):
            if (normalizer := normalizers.get(_ray.DEFAULT_MODULE, name)) is not None:
                mode = normalizers.options[name].get("autoreset_mode")
                env = wrapper = wrap(env, normalizer=normalizer, autoreset_mode=mode)
                normalizers.replace(_ray.DEFAULT_MODULE, name, wrapper.normalizer)
                self._wrappers.append(wrapper)
        if "rewards" in normalizers.options:
            env = _PlainRawRewards(env)
        env_runner.env.env = _ReturnRaw(env, self._raw) if keeps_raw else env

    def set_learning(self, learning: bool) -> None:
        for wrapper in self._wrappers:
            wrapper.update_running_mean = learning

    def start_episode(self, env_index: int) -> None:
        self._raw.sums[env_index] = 0

    def raw_returns(self, env_index: int) -> dict[Hashable, float]:
        """Return the unscaled return so far, by agent."""
        return {None: float(self._raw.sums[env_index])}


class _NormalizeObservation(NormalizeObservation):
    def _require_statistics(self, *notes: str) -> None:
        """An algorithm may be evaluated before it has trained, and then rightly has none."""


class _RecordRaw(VectorWrapper):
    """Sums each env's rewards before they are scaled, and keeps the last step as it was."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.sums = np.zeros(env.num_envs)
        self.last: Any = None

    def reset(self, **kwargs: Any) -> Any:
        self.last = self.env.reset(**kwargs)
        return self.last

    def step(self, actions: Any) -> Any:
        self.last = self.env.step(actions)
        self.sums += self.last[1]
        return self.last


class _ReturnRaw(VectorWrapper):
    """Returns the observations and rewards that a `_RecordRaw` further in has kept."""

    def __init__(self, env: VectorEnv, raw: _RecordRaw) -> None:
        super().__init__(env)
        self._raw = raw
        self.observation_space = raw.observation_space
        self.single_observation_space = raw.single_observation_space

    def reset(self, **kwargs: Any) -> Any:
        _, info = self.env.reset(**kwargs)
        return self._raw.last[0], info

    def step(self, actions: Any) -> Any:
        step = self.env.step(actions)
        return *self._raw.last[:2], *step[2:]


class _PlainRawRewards(VectorWrapper):
    """Makes `raw_reward` Python floats, which pickle far faster: episodes keep every info."""

    def step(self, actions: Any) -> Any:
        step = self.env.step(actions)
        step[4]["raw_reward"] = step[4]["raw_reward"].astype(object)
        return step


class _ListInfoToDict(VectorEnv):
    """Undoes `DictInfoToList`. It is no wrapper, since vecprep's refuse a stack that has one."""

    def __init__(self, listing_env: Any) -> None:
        self._inner = listing_env
        for name in ("num_envs", "metadata", "observation_space", "action_space", "render_mode"):
            setattr(self, name, getattr(listing_env, name))
        self.single_observation_space = listing_env.single_observation_space
        self.single_action_space = listing_env.single_action_space

    @property
    def unwrapped(self) -> Any:
        return self._inner.unwrapped

    def reset(self, **kwargs: Any) -> Any:
        return self._with_dict(self._inner.reset(**kwargs))

    def step(self, actions: Any) -> Any:
        return self._with_dict(self._inner.step(actions))

    def render(self) -> Any:
        return self._inner.render()

    def close_extras(self, **kwargs: Any) -> None:
        self._inner.close(**kwargs)

    def _with_dict(self, result: Any) -> Any:
        info: dict[str, Any] = {}
        for index, own in enumerate(result[-1]):
            for key, value in own.items():
                info.setdefault(key, np.empty(self.num_envs, object))[index] = value
                info.setdefault(f"_{key}", np.zeros(self.num_envs, bool))[index] = True
        return *result[:-1], info


class MultiAgentEnvs:
    """Normalises each agent's data with its module's statistics.

    A module's reward scaler has a running return for every agent of every env, since the module
    of an agent may change between episodes.
    """

    def __init__(self, env_runner: Any, normalizers: Normalizers, keeps_raw: bool) -> None:
        self._runner, self._normalizers, self._keeps_raw = env_runner, normalizers, keeps_raw
        env, config = env_runner.env, env_runner.config
        self._spaces = dict(env.single_observation_spaces)
        self._columns = {agent: column for column, agent in enumerate(self._spaces)}
        self._no_slot = np.zeros(count_slots(env_runner), bool)  # a mask that selects nothing
        self._sums: list[dict[Hashable, float]] = [{} for _ in range(env.num_envs)]
        self._learning = True
        spaces = dict.fromkeys(config.policies)
        if "observations" in normalizers.options:
            spaces |= _spaces_by_module(config, self._spaces)
        _add_modules(normalizers, spaces, env.single_observation_space)
        if not keeps_raw:
            seen = {agent: normalizers.output_space(raw) for agent, raw in self._spaces.items()}
            env.single_observation_spaces = seen
            env.single_observation_space = gym.spaces.Dict(seen)
        _ray.surround(env, "reset", self._reset)
        _ray.surround(env, "step", self._step)

    def set_learning(self, learning: bool) -> None:
        self._learning = learning

    def start_episode(self, env_index: int) -> None:
        earlier, self._sums[env_index] = self._sums[env_index], {}
        if earlier and "rewards" in self._normalizers.options:
            slots = self._no_slot.copy()
            slots.reshape(len(self._sums), -1)[env_index] = True
            for module_id in self._normalizers.modules():
                scaler = self._normalizers.get(module_id, "rewards")
                if scaler.reset_on_done:
                    scaler.reset(slots)

    def raw_returns(self, env_index: int) -> dict[Hashable, float]:
        return self._sums[env_index]

    def _reset(self, reset: Callable[..., Any], **kwargs: Any) -> Any:
        observations, infos = reset(**kwargs)
        return self._normalize(observations), infos

    def _step(self, step: Callable[..., Any], actions: Any) -> Any:
        observations, rewards, terminated, truncated, infos = step(actions)
        # The step that resets an env gives every agent a 0, which is no reward.
        episodes = _ray.ongoing_episodes(self._runner)
        earned = [dict(own if e.is_reset else ()) for own, e in zip(rewards, episodes, strict=True)]
        observations = self._normalize(observations)
        for sums, own in zip(self._sums, earned, strict=True):
            own.pop("__all__", None)
            for agent, reward in own.items():
                sums[agent] = sums.get(agent, 0.0) + float(reward)
        if "rewards" in self._normalizers.options:
            scaled = self._scale(earned)
            rewards = rewards if self._keeps_raw else scaled
            infos = list(map(_with_raw_rewards, infos, earned, observations))
        return observations, rewards, terminated, truncated, infos

    def _group(self, by_env: Sequence[Mapping[Hashable, Any]]) -> dict[str, list[AgentInEnv]]:
        """List the agents that are present, by module."""
        groups = defaultdict(list)
        for index, episode in enumerate(_ray.ongoing_episodes(self._runner)):
            for agent in by_env[index]:
                if agent not in self._columns:
                    raise ValueError(
                        f"the env gave data for the agent {agent!r}, but has spaces only for "
                        f"{listing(self._columns)}: add it to the env's observation_spaces"
                    )
                groups[episode.module_for(agent)].append((index, agent))
        return groups

    def _normalize(self, observations: Any) -> Any:
        if "observations" not in self._normalizers.options:
            return observations
        results = [dict(own) for own in observations]
        for module_id, places in self._group(observations).items():
            space = self._spaces[places[0][1]]
            if (normalizer := self._normalizers.get(module_id, "observations", space)) is not None:
                samples = [observations[index][agent] for index, agent in places]
                normalized = normalize_each(normalizer, samples, self._learning)
                for (index, agent), sample in zip(places, normalized, strict=True):
                    results[index][agent] = sample
        return observations if self._keeps_raw else results

    def _scale(self, rewards: Sequence[Mapping[Hashable, Any]]) -> list[dict[Hashable, float]]:
        results: list[dict[Hashable, float]] = [{} for _ in rewards]
        agents, columns = len(self._columns), self._columns
        for module_id, places in self._group(rewards).items():
            scaler = self._normalizers.get(module_id, "rewards")
            slots = [index * agents + columns[agent] for index, agent in places]
            values, present = np.zeros(len(self._no_slot)), self._no_slot.copy()
            for slot, (index, agent) in zip(slots, places, strict=True):
                values[slot], present[slot] = rewards[index][agent], True
            if self._learning:
                scaled = scaler(values, self._no_slot, present)
            else:
                scaled = scaler.normalize(values)
            for slot, (index, agent) in zip(slots, places, strict=True):
                results[index][agent] = float(scaled[slot])
        return results


def _with_raw_rewards(infos: Any, rewards: Mapping[Hashable, Any], observers: Any) -> Any:
    infos = dict(infos)
    for agent, reward in rewards.items():
        if agent in observers:  # RLlib keeps an info only with an observation
            infos[agent] = {**(infos.get(agent) or {}), "raw_reward": float(reward)}
    return infos


def _spaces_by_module(config: Any, spaces: Mapping[Hashable, gym.Space]) -> dict[str, gym.Space]:
    """Work out what each module observes, as RLlib does: by asking for each agent's module."""
    first = next(iter(spaces.values()))
    if all(space == first for space in spaces.values()):
        return dict.fromkeys(config.policies, first)
    agents: dict[str, Hashable] = {}
    for agent, space in spaces.items():
        module_id = config.policy_mapping_fn(agent, _ray.MultiAgentEpisode())
        other = agents.setdefault(module_id, agent)
        if spaces[other] != space:
            raise ValueError(
                f"the agents {other!r} and {agent!r} share module {module_id!r}, and so its "
                f"statistics, but have different observation spaces, {spaces[other]} and {space}: "
                "give them separate modules, or one space in the env, or pass observations=False"
            )
    return {module_id: spaces[agent] for module_id, agent in agents.items()}
