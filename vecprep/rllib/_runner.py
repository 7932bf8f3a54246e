"""One env runner's side of normalising: its set-up, its state, and sharing its statistics."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from vecprep.rllib import _ray
from vecprep.rllib._connectors import NormalizeBatch, normalize_when_rebuilt
from vecprep.rllib._envs import MultiAgentEnvs, SingleAgentEnvs, count_slots
from vecprep.rllib._normalizers import OF_ENVS, Deltas, Normalizers, Options


class RunnerNormalization:
    """One runner's normalisers. They outlive its env, which is made anew if it fails."""

    envs: SingleAgentEnvs | MultiAgentEnvs

    def __init__(self, env_runner: Any, normalizers: Normalizers, keeps_raw: bool) -> None:
        self.normalizers, self._runner, self._keeps_raw = normalizers, env_runner, keeps_raw
        self._learning = not env_runner.config.in_evaluation
        self.has_sampled, self._wrapped = False, None
        self._raw_returns: dict[int, tuple[float, dict[str, float], dict[str, float]]] = {}
        self._unreported: list[Any] = []
        env_runner.vecprep_normalization = self

    def wrap_env(self) -> None:
        """Normalise the env that the runner has just made."""
        if self._runner.env is self._wrapped:
            return  # the callback is listed twice, which the driver refuses
        kind = MultiAgentEnvs if self._runner.config.is_multi_agent else SingleAgentEnvs
        self.envs = kind(self._runner, self.normalizers, self._keeps_raw)
        self.envs.set_learning(self._learning)
        self._wrapped = self._runner.env

    def set_learning(self, learning: bool) -> None:
        """Set whether what the env produces enters the statistics."""
        self._learning = learning
        if self._runner.env is not None:
            self.envs.set_learning(learning)

    def join_pipeline(self) -> None:
        """Have the statistics go wherever the runner's state and its connectors go."""
        runner, pipeline = self._runner, _ray.runner_pipeline(self._runner)
        if self._keeps_raw:
            dropped = _ray.keys_dropped_in_flattening(pipeline)
            pipeline.append(NormalizeBatch(self.normalizers, runner.config.is_multi_agent, dropped))
        normalize_when_rebuilt(pipeline, self.normalizers, self._keeps_raw)
        _ray.surround(runner, "get_state", self._get_state)
        _ray.surround(pipeline, "set_state", self._set_state)
        _ray.surround(runner, "_log_episode_metrics", self._log_episode_metrics)

    def end_episode(self, episode: Any, env_index: int, metrics_logger: Any) -> None:
        """Log an episode's raw returns, and keep them until RLlib logs its own."""
        config, by_agent = self._runner.config, self.envs.raw_returns(env_index)
        total, agents, modules = sum(by_agent.values()), {}, defaultdict[str, float](float)
        for agent, earned in by_agent.items() if config.is_multi_agent else ():
            agents[str(agent)] = earned
            modules[episode.module_for(agent)] += earned
        if "rewards" in self.normalizers.options and not self._keeps_raw:
            self._raw_returns[id(episode)] = total, agents, modules
        # The window of RLlib's own returns, so that both cover the same episodes.
        episodes = config.metrics_num_episodes_for_smoothing / (config.num_env_runners or 1)
        log = partial(metrics_logger.log_value, window=max(1, math.ceil(episodes)))
        for reduce in ("mean", "min", "max"):
            log(f"raw_episode_return_{reduce}", total, reduce=reduce)
        for kind, returns in (("agent", agents), ("module", modules)):
            for name, earned in returns.items():
                log((f"raw_{kind}_episode_return_mean", name), earned, reduce="mean")

    def _log_episode_metrics(
        self, log: Callable[..., None], length: int, total: float, seconds: float, *more: Any
    ) -> None:
        """Replace the sums of scaled rewards: the episode's, and any by agent and by module."""
        if self._raw_returns:
            self._unreported = self._unreported or _ray.unreported_episodes(self._runner)[::-1]
            total, *parts = self._raw_returns.pop(id(self._unreported.pop()))
            for scaled, raw in zip(more, parts, strict=False):
                scaled.update(raw)
        log(length, total, seconds, *more)

    def _get_state(
        self, get_state: Callable[..., Any], components: Any = None, **kwargs: Any
    ) -> Any:
        state = get_state(components, **kwargs)
        is_sync = _ray.is_routine_sync(self._runner, components, kwargs.get("not_components"))
        if _ray.PIPELINE in state and not is_sync:
            state[_ray.PIPELINE][_ray.STATE_KEY] = self.normalizers.get_state(OF_ENVS)
        return state

    def _set_state(self, set_state: Callable[..., Any], state: Mapping[str, Any]) -> None:
        if _ray.STATE_KEY in state:
            deliver(self._runner, state[_ray.STATE_KEY])
        set_state(state)


def normalization_of(env_runner: Any) -> Any:
    """Return a runner's `RunnerNormalization`, the error that prevented it, or None."""
    return getattr(env_runner, "vecprep_normalization", None)


def install(env_runner: Any, options: Options, keeps_raw: bool) -> None:
    """Normalise a runner's new env."""
    if isinstance(existing := normalization_of(env_runner), RunnerNormalization):
        existing.wrap_env()
        return
    try:
        normalizers = Normalizers(options, env_runner.config.gamma, count_slots(env_runner))
        normalization = RunnerNormalization(env_runner, normalizers, keeps_raw)
        normalization.wrap_env()
    except (TypeError, ValueError, RuntimeError) as error:
        if not env_runner.worker_index:
            raise
        # RLlib would only log a remote runner's error, and restart it for ever. The driver asks.
        env_runner.vecprep_normalization = error
        return

    def make_module_once(make_module: Callable[[], None]) -> None:
        env_runner.make_module = make_module
        normalization.join_pipeline()
        make_module()

    # A runner makes its env, then its pipeline, then its module.
    _ray.surround(env_runner, "make_module", make_module_once)
    catch_up(env_runner)


def describe(env_runner: Any) -> Normalizers | Exception | None:
    """Return a runner's normalisers, or why it has none. A runner without an env needs none."""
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
    if (state := _ray.Mailbox.fetch(env_runner)) is not None:
        deliver(env_runner, state)


def take_deltas(env_runner: Any) -> Deltas | None:
    """Return what a runner has seen since it was last asked."""
    if env_runner.env is None:
        return None
    return normalization_of(env_runner).normalizers.take_deltas(OF_ENVS)


def deliver(env_runner: Any, state: Mapping[str, Any]) -> None:
    """Have a runner go on from the merged statistics and the present gamma."""
    normalization_of(env_runner).normalizers.load(state, "vecprep's part of the runner's state")
