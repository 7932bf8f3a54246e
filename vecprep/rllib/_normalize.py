"""Normalised observations and scaled rewards, with one set of statistics for all env runners."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from vecprep._batch.stateful import Commit, all_of, from_state_dict, prepare_load
from vecprep.rllib import _ray, _runner
from vecprep.rllib._run import Callback, Run
from vecprep.stats.pooling import add_news, mark_shared, snapshot

_MULTI_AGENT = (
    "NormalizeCallback does not work with multi-agent envs, which are no Gymnasium vector envs: "
    "remove it, and call a vecprep.Normalizer for each agent inside the env"
)


class NormalizeCallback(Callback):
    """Run `NormalizeObservation` and `NormalizeReward` in every env runner.

    The runners' statistics are merged exactly after each iteration, reach evaluation runners
    frozen, and go into checkpoints. RLlib's `episode_return_*` become scaled returns; the raw ones
    are beside them as `raw_episode_return_mean`, `_min` and `_max`.

    Examples:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = PPOConfig().callbacks(NormalizeCallback.of(observations={"clip": 5.0}))
    """

    _state_name = "NormalizeCallback"

    def __init__(
        self,
        *,
        observations: bool | Mapping[str, Any] = True,
        rewards: bool | Mapping[str, Any] = True,
    ) -> None:
        super().__init__()
        self._observations = _check_options("observations", observations)
        self._rewards = _check_options("rewards", rewards)
        if self._observations is None and self._rewards is None:
            raise ValueError("with observations=False and rewards=False nothing is normalised")
        if self._rewards is not None and self._rewards.get("per_env"):
            raise ValueError(
                "rewards cannot have per_env=True here, because the runners share one scale and "
                "their envs are not the same ones: remove it"
            )

    @classmethod
    def of(
        cls,
        *,
        observations: bool | Mapping[str, Any] = True,
        rewards: bool | Mapping[str, Any] = True,
    ) -> type[Self]:
        """Give what `config.callbacks` takes.

        Args:
            observations: True, False, or the options of `NormalizeObservation`.
            rewards: True, False, or the options of `NormalizeReward`. Unless they fix `gamma`, it
                is the algorithm's, and follows when a callback moves that.
        """
        return cls._with(observations=observations, rewards=rewards)

    # In each env runner

    def on_environment_created(self, *, env_runner: Any, **kwargs: Any) -> None:
        if not env_runner.config.is_multi_agent:  # the driver refuses that
            _runner.install(env_runner, self._observations, self._rewards)

    def on_episode_created(self, *, env_runner: Any, **kwargs: Any) -> None:
        normalization = _runner.normalization_of(env_runner)
        if not normalization.has_sampled:  # updates sent while a runner was starting are dropped
            normalization.has_sampled = True
            _runner.catch_up(env_runner)

    def on_episode_start(self, *, env_runner: Any, env_index: int, **kwargs: Any) -> None:
        _runner.normalization_of(env_runner).returns.sums[env_index] = 0

    def on_episode_end(
        self, *, env_runner: Any, metrics_logger: Any, env_index: int, **kwargs: Any
    ) -> None:
        config, earned = env_runner.config, _runner.raw_return(env_runner, env_index)
        # The window of RLlib's own returns, so that both cover the same episodes.
        episodes = config.metrics_num_episodes_for_smoothing / (config.num_env_runners or 1)
        window = max(1, math.ceil(episodes))
        for reduce in ("mean", "min", "max"):
            key = f"raw_episode_return_{reduce}"
            metrics_logger.log_value(key, earned, reduce=reduce, window=window)

    # On the driver

    def on_evaluate_start(self, *, algorithm: Any, **kwargs: Any) -> None:
        if not algorithm.config.evaluation_parallel_to_training:  # else the runners are at work
            self._merge()
            self._send()
        _set_learning_of_evaluating_runner(algorithm, False)

    def on_evaluate_end(self, *, algorithm: Any, **kwargs: Any) -> None:
        _set_learning_of_evaluating_runner(algorithm, True)

    def _start(self, run: Run) -> None:
        algorithm = run.algorithm
        if algorithm.config.is_multi_agent:
            raise ValueError(_MULTI_AGENT)
        self._merged = copy.deepcopy(_common_normalizers(algorithm))
        self._mailbox = _ray.Mailbox(algorithm)
        _ray.surround(algorithm, "cleanup", self._cleanup)

    def _cleanup(self, cleanup: Callable[[], None]) -> None:
        cleanup()
        self._mailbox.close()

    def _learn(self, result: dict[str, Any]) -> None:
        self._merge()

    def _merge(self) -> None:
        algorithm = self._run.algorithm
        reports = algorithm.env_runner_group.foreach_env_runner(
            _runner.take_news, timeout_seconds=algorithm.config.sample_timeout_s
        )
        for key, stats in self._merged.statistics().items():
            add_news(stats, [report[key] for report in reports if report is not None])

    def _send(self) -> None:
        snapshots = {key: snapshot(stats) for key, stats in self._merged.statistics().items()}
        follows = self._rewards is not None and "gamma" not in self._rewards
        gamma = self._run.algorithm.config.gamma if follows else None
        self._mailbox.send(_runner.deliver, _runner.Update(snapshots, gamma))

    def _pieces(self) -> dict[str, Any]:
        """List what a checkpoint holds. Running returns end with their episodes at a restore."""
        observations, rewards = self._merged.observations, self._merged.rewards
        pieces = {"observations": observations, "rewards": rewards and rewards.stats}
        return {name: piece for name, piece in pieces.items() if piece is not None}

    def _get_state(self) -> dict[str, Any]:
        return {name: piece.state_dict() for name, piece in self._pieces().items()}

    def _prepare_load(self, state: Mapping[str, Any]) -> Commit:
        pieces = self._pieces()
        if pieces.keys() != state.keys():
            saved = ", ".join(f"{name}={name in state}" for name in ("observations", "rewards"))
            raise ValueError(
                f"the checkpoint was trained with NormalizeCallback.of({saved}), and its weights "
                "depend on that: build the algorithm in the same way"
            )
        load = all_of(*(prepare_load(pieces[key], from_state_dict(state[key])) for key in pieces))

        def commit() -> None:
            load()
            for stats in self._merged.statistics().values():
                mark_shared(stats)

        return commit


def _check_options(name: str, options: Any) -> _runner.Options:
    if isinstance(options, bool):
        return {} if options else None
    if not isinstance(options, Mapping):
        raise TypeError(f"{name} must be True, False or a dict of options, got {options!r}")
    return dict(options)


def _common_normalizers(algorithm: Any) -> _runner.Normalizers:
    """Require that every runner with an env normalises it, and all of them alike."""
    found = algorithm.env_runner_group.foreach_env_runner(_runner.describe)
    if algorithm.eval_env_runner_group is not None:
        found += algorithm.eval_env_runner_group.foreach_env_runner(_runner.describe)
    found = [each for each in found if each is not None]
    if not found:
        raise RuntimeError("no env runner came up with an env; the log above says why")
    for each in found:
        if isinstance(each, Exception):
            raise each
        if _shapes(each) != _shapes(found[0]):
            raise ValueError(
                "all env runners, those for evaluation too, must have observations of one shape "
                f"to share statistics, got {_shapes(found[0])} and {_shapes(each)}"
            )
    return found[0]


def _shapes(normalizers: _runner.Normalizers) -> dict[str, tuple[int, ...]]:
    statistics = normalizers.statistics()
    return {"/".join(filter(None, key)): stats.mean.shape for key, stats in statistics.items()}


def _set_learning_of_evaluating_runner(algorithm: Any, learning: bool) -> None:
    """Without runners for evaluation, RLlib evaluates on the local one that also trains."""
    if algorithm.eval_env_runner_group is None:
        normalization = _runner.normalization_of(algorithm.env_runner)
        if normalization is not None:
            normalization.set_learning(learning)
