"""Normalisation inside one env runner: its wrappers, and its side of sharing statistics."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from vecprep.rllib._ray import Mailbox, wrap_env
from vecprep.stats import Normalizer, RewardNormalizer, RunningMeanStd
from vecprep.stats.pooling import adopt, mark_shared, news
from vecprep.wrappers import NormalizeObservation, NormalizeReward

Options = dict[str, Any] | None
"""A wrapper's arguments, or None for no wrapper."""


@dataclass
class Normalizers:
    """What a runner learns. The driver has a copy, which holds the merged statistics."""

    observations: Normalizer | None = None
    rewards: RewardNormalizer | None = None

    def statistics(self) -> dict[tuple[str, str], RunningMeanStd]:
        """List the statistics by normaliser and path."""
        return {
            (name, path): stats
            for name, normalizer in vars(self).items()
            if normalizer is not None
            for path, stats in normalizer.statistics().items()
        }


@dataclass
class Update:
    """What the driver tells every runner."""

    snapshots: dict[tuple[str, str], np.ndarray]
    gamma: float | None
    """For the reward scaler; None if the user fixed it."""


class RawReturns(VectorWrapper):
    """Sums each env's rewards before they are scaled."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.sums = np.zeros(env.num_envs)

    def step(self, actions: Any) -> Any:
        step = self.env.step(actions)
        self.sums += step[1]
        return step


class PlainRawRewards(VectorWrapper):
    """Gives `raw_reward` as Python floats, which pickle far faster. Episodes keep every info."""

    def step(self, actions: Any) -> Any:
        step = self.env.step(actions)
        step[4]["raw_reward"] = step[4]["raw_reward"].astype(object)
        return step


class RunnerNormalization:
    """One runner's wrappers. Their statistics outlive its env, which is made anew if it fails."""

    def __init__(self, env_runner: Any, observations: Options, rewards: Options) -> None:
        # Runners in one process get the same options, which may hold a normaliser to start from.
        self._observation_options, self._reward_options = copy.deepcopy((observations, rewards))
        self._gamma = env_runner.config.gamma
        self._learning = not env_runner.config.in_evaluation
        self._wrappers: list[Any] = []
        self.normalizers = Normalizers()
        self.has_sampled = False
        wrap_env(env_runner, self.wrap)
        for stats in self.normalizers.statistics().values():
            mark_shared(stats)  # what a given normaliser brings is no news of each runner's

    def wrap(self, env: VectorEnv) -> VectorEnv:
        """Put the wrappers around an env."""
        env = self.returns = RawReturns(env)
        self._wrappers, known = [], self.normalizers
        if self._observation_options is not None:
            again = known.observations is not None
            options = {"normalizer": known.observations} if again else self._observation_options
            env = observed = NormalizeObservation(env, **options)
            known.observations = observed.normalizer
            self._wrappers.append(observed)
        if self._reward_options is not None:
            if known.rewards is not None:
                options = {"normalizer": known.rewards}
            else:
                options = {"gamma": self._gamma, **self._reward_options}
            scaled = NormalizeReward(env, **options)
            env = PlainRawRewards(scaled)
            known.rewards = scaled.normalizer
            self._wrappers.append(scaled)
        self.set_learning(self._learning)
        return env

    def set_learning(self, learning: bool) -> None:
        """Say whether what the env produces enters the statistics."""
        self._learning = learning
        for wrapper in self._wrappers:
            wrapper.update_running_mean = learning


def normalization_of(env_runner: Any) -> Any:
    """Give a runner's `RunnerNormalization`, the error that prevented it, or None."""
    return getattr(env_runner, "vecprep_normalization", None)


def install(env_runner: Any, observations: Options, rewards: Options) -> None:
    """Wrap a runner's new env."""
    if isinstance(existing := normalization_of(env_runner), RunnerNormalization):
        wrap_env(env_runner, existing.wrap)
        return
    try:
        env_runner.vecprep_normalization = RunnerNormalization(env_runner, observations, rewards)
    except (TypeError, ValueError, RuntimeError) as error:
        if not env_runner.worker_index:
            raise
        # RLlib would only log a remote runner's error, and restart it for ever. The driver asks.
        env_runner.vecprep_normalization = error
    else:
        catch_up(env_runner)


def describe(env_runner: Any) -> Normalizers | Exception | None:
    """Give a runner's normalisers, or why it has none. A runner without an env needs none."""
    if env_runner.env is None:
        return None
    found = normalization_of(env_runner)
    if isinstance(found, RunnerNormalization):
        return found.normalizers
    return found or ValueError(
        f"NormalizeCallback did not run in a {type(env_runner).__name__}, whose env would stay "
        "raw: keep it among evaluation_config's callbacks, and have a custom env runner call "
        "on_environment_created"
    )


def catch_up(env_runner: Any) -> None:
    """Take the latest update, if this runner replaces one that died."""
    if (update := Mailbox.fetch(env_runner)) is not None:
        deliver(env_runner, update)


def take_news(env_runner: Any) -> dict[tuple[str, str], np.ndarray] | None:
    """Give what a runner has seen since it was last asked, so that nothing is given twice."""
    if (normalization := normalization_of(env_runner)) is None:
        return None
    taken = {}
    for key, stats in normalization.normalizers.statistics().items():
        taken[key] = news(stats)
        mark_shared(stats)
    return taken


def deliver(env_runner: Any, update: Update) -> None:
    """Have a runner go on from the merged statistics and the present gamma."""
    if (normalization := normalization_of(env_runner)) is None:
        return
    normalizers = normalization.normalizers
    for key, stats in normalizers.statistics().items():
        adopt(stats, update.snapshots[key])
    if update.gamma is not None:
        normalizers.rewards.gamma = update.gamma


def raw_return(env_runner: Any, env_index: int) -> float | None:
    """Give the unscaled return so far in one of a runner's envs; None if nothing scales it."""
    normalization = normalization_of(env_runner)
    return None if normalization is None else float(normalization.returns.sums[env_index])
