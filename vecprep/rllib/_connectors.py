"""Connectors that normalise: for a served policy, for replayed batches, and for value targets."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from vecprep.rllib import _ray
from vecprep.rllib._normalizers import (
    OF_ENVS,
    Normalizers,
    by_module,
    frozen_normalizer,
    normalize_each,
)
from vecprep.rllib._ray import Columns


class NormalizeEpisodes(_ray.ConnectorV2):
    """Takes the place of a runner's normalised env in a pipeline that is built from a checkpoint.

    It comes first, and normalises the newest step of each episode in place, frozen.
    """

    def __init__(self, *, state: Mapping[str, Any]) -> None:
        super().__init__()
        self._normalizers = {
            (module_id, name): frozen_normalizer(name, entry)
            for module_id, saved in by_module(state).items()
            for name, entry in saved.items()
        }

    def __call__(self, *, batch: dict[str, Any], episodes: Any, **kwargs: Any) -> dict[str, Any]:
        for episode in self.single_agent_episode_iterator(episodes):
            module_id = episode.module_id or _ray.DEFAULT_MODULE
            if (normalizer := self._normalizers.get((module_id, "observations"))) is not None:
                (sample,) = normalize_each(normalizer, [episode.get_observations(-1)], False)
                episode.set_observations(new_data=sample, at_indices=-1)
            scaler = self._normalizers.get((module_id, "rewards"))
            if scaler is not None and len(episode):
                (reward,) = scaler.normalize([episode.get_rewards(-1)])
                episode.set_rewards(new_data=reward, at_indices=-1)
        return batch


def normalize_when_rebuilt(pipeline: Any, normalizers: Normalizers, keeps_raw: bool) -> None:
    """Have a runner's pipeline save itself with `NormalizeEpisodes` in front."""
    # Rewards stay raw unless the policy takes them, so that a served episode's return does.
    takes_rewards = any(getattr(each, "n_prev_rewards", 0) for each in pipeline.connectors)
    scales = takes_rewards and not keeps_raw

    def with_ours(get_arguments: Callable[[], Any]) -> Any:
        args, kwargs = get_arguments()
        state = normalizers.get_state(OF_ENVS if scales else ["observations"])
        others = [each for each in kwargs["connectors"] if each[0] is not NormalizeBatch]
        return args, {**kwargs, "connectors": [(NormalizeEpisodes, (), {"state": state}), *others]}

    _ray.surround(pipeline, "get_ctor_args_and_kwargs", with_ours)


class NormalizeBatch(_ray.ConnectorV2):
    """The last connector of a runner or learner whose episodes are raw. It learns nothing."""

    def __init__(self, normalizers: Normalizers, is_by_module: bool) -> None:
        super().__init__()
        self._normalizers, self._is_by_module = normalizers, is_by_module

    def __call__(self, *, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        parts = batch if self._is_by_module else {_ray.DEFAULT_MODULE: batch}
        for module_id, columns in parts.items():
            for column in columns.keys() & {Columns.OBS, Columns.NEXT_OBS, Columns.REWARDS}:
                name: Any = "rewards" if column == Columns.REWARDS else "observations"
                if (normalizer := self._normalizers.get(module_id, name)) is not None:
                    columns[column] = normalizer.normalize(columns[column])
        return batch


class NormalizeValues(_ray.Advantages):
    """Wraps PPO's GAE connector: denormalises the critic for it, and normalises its targets."""

    def __init__(self, estimator: Any, normalizers: Normalizers) -> None:
        super().__init__(gamma=estimator.gamma, lambda_=estimator.lambda_)
        self._estimator, self._normalizers = estimator, normalizers

    def __call__(self, *, rl_module: Any, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        self._estimator.gamma, self._estimator.lambda_ = self.gamma, self.lambda_  # for schedules
        normalizers = {}
        with ExitStack() as undo:
            for module_id in batch.keys() & rl_module.keys():
                if isinstance(critic := rl_module[module_id].unwrapped(), _ray.ValueFunctionAPI):
                    normalizer = normalizers[module_id] = self._normalizers.get(module_id, "values")
                    _ray.surround(critic, "compute_values", partial(_denormalized, normalizer))
                    undo.callback(delattr, critic, "compute_values")
            batch = self._estimator(rl_module=rl_module, batch=batch, **kwargs)
        for module_id, normalizer in normalizers.items():
            columns = batch[module_id]
            normalizer.update(columns[Columns.VALUE_TARGETS], columns.get(Columns.LOSS_MASK))
            columns[Columns.VALUE_TARGETS] = normalizer.normalize(columns[Columns.VALUE_TARGETS])
        return batch


def _denormalized(normalizer: Any, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return normalizer.denormalize(compute(*args, **kwargs).detach())
