"""A discount that follows the length of the episodes."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from vecprep._arrays.checks import check_bool, check_float, check_int
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import from_state_dict
from vecprep._persistence.stateful import prepare_load
from vecprep.rllib._hyperparameters import Value
from vecprep.rllib._run import Callback, Run, always, check_names, refuse_assignment
from vecprep.rllib._runner import normalization_of
from vecprep.schedules import AdaptiveDiscount

_EPISODES = "vecprep_episodes"


class DiscountOptions(TypedDict, total=False):
    """The arguments of `AdaptiveDiscount`."""

    gamma: float
    momentum: float
    horizon_multiplier: float
    bounds: tuple[float, float]


_OPTIONS = ("window", "quantile", "best_only", *DiscountOptions.__annotations__)


class AdaptiveDiscountCallback(Callback):
    """Move gamma, once an iteration, towards a horizon taken from recent episodes' lengths.

    `result["vecprep"]` holds `gamma`, and `horizon` if an episode ended in the iteration.

    Args:
        window: How many of the latest training episodes count, over all env runners.
        quantile: The quantile of their lengths that is the horizon.
        best_only: Count only those in the window that have its highest raw return.
        **options: For `AdaptiveDiscount`: `momentum`, `horizon_multiplier`, `bounds`, and
            `gamma` to start from another value than the config's.

    Examples:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = PPOConfig().callbacks(AdaptiveDiscountCallback.of(horizon_multiplier=3))
    """

    _state_name = "AdaptiveDiscountCallback"

    def __init__(
        self,
        *,
        window: int = 100,
        quantile: float = 0.8,
        best_only: bool = False,
        **options: Unpack[DiscountOptions],
    ) -> None:
        super().__init__()
        self._quantile = check_float("quantile", quantile, 0, 1)
        self._best_only = check_bool("best_only", best_only)
        self._episodes: deque[tuple[float, float]] = deque(maxlen=check_int("window", window, 1))
        check_names("AdaptiveDiscountCallback", options, _OPTIONS)
        self._options = options

    @always
    def on_episode_end(
        self,
        *,
        episode: Any,
        env_runner: Any,
        metrics_logger: Any,
        env_index: int,
        prev_episode_chunks: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if env_runner.config.in_evaluation:
            return
        if normalization := normalization_of(env_runner):
            raw_returns = normalization.envs.raw_returns(env_index).values()
        else:
            raw_returns = [chunk.get_return() for chunk in (*(prev_episode_chunks or ()), episode)]
        # Not the chunks' lengths: a learner in this process adds a step to each.
        length = episode.env_t if env_runner.config.is_multi_agent else episode.t
        record = (env_runner.worker_index or 0, length, float(sum(raw_returns)))
        metrics_logger.log_value(_EPISODES, record, reduce="item_series")

    def _start(self, run: Run) -> None:
        run.claim("gamma", self)
        options: DiscountOptions = {"gamma": run.algorithm.config.gamma, **self._options}
        self._discount = AdaptiveDiscount(**options)
        run.refuse_if_chosen("gamma", self._discount.gamma)

    def _learn(self, result: dict[str, Any]) -> None:
        records = np.reshape(result.get("env_runners", {}).pop(_EPISODES, ()), (-1, 3))
        if len(records) == 0:
            return
        self._episodes.extend(map(tuple, interleave(records)[:, 1:].tolist()))
        lengths, returns = np.transpose(self._episodes)
        if self._best_only:
            returns = np.nan_to_num(returns, nan=-np.inf)
            lengths = lengths[returns == returns.max()]
        horizon = float(np.quantile(lengths, self._quantile))
        self._discount.update(horizon)
        result.setdefault("vecprep", {})["horizon"] = horizon

    def _values(self, steps: int) -> dict[str, Value]:
        return {"gamma": Value(self._discount.gamma)}

    def _get_state(self) -> dict[str, Any]:
        episodes = [list(episode) for episode in self._episodes]
        configured = float(self._run.configured["gamma"])
        return {"discount": self._discount.state_dict(), "episodes": episodes, "config": configured}

    def _prepare_load(self, state: Mapping[str, Any]) -> Commit:
        saved, configured = from_state_dict(state["discount"]), self._run.configured["gamma"]
        is_new = configured not in (state.get("config", configured), saved["gamma"])
        if is_new and "gamma" not in self._options:  # as when PBT has changed it
            saved["gamma"] = configured
        load_discount = prepare_load(self._discount, saved)
        episodes = [
            (check_float("a saved episode's length", length, 0), float(total_reward))
            for length, total_reward in state["episodes"]
        ]

        def commit() -> None:
            load_discount()
            self._episodes = deque(episodes, self._episodes.maxlen)

        return commit


refuse_assignment(AdaptiveDiscountCallback, *_OPTIONS)


def interleave(records: np.ndarray) -> np.ndarray:
    """Spread each runner's rows evenly, so that the latest rows are not all from the last runner.

    The first column names the runner. Each runner's rows keep their order.
    """
    progress = np.empty(len(records))
    for runner in np.unique(records[:, 0]):
        rows = np.flatnonzero(records[:, 0] == runner)
        progress[rows] = (np.arange(len(rows)) + 0.5) / len(rows)
    return records[np.argsort(progress, kind="stable")]
