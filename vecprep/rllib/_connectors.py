"""Connectors that normalise: for a served policy, for replayed batches, and for value targets."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from gymnasium.spaces import flatdim
from tree import flatten_with_path  # comes with RLlib, which flattens observations in its order

from vecprep._arrays import tree
from vecprep._core import core_of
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


def takes_rewards(connector: Any) -> bool:
    return bool(getattr(connector, "n_prev_rewards", 0))


def normalize_when_rebuilt(pipeline: Any, normalizers: Normalizers, keeps_raw: bool) -> None:
    """Have a runner's pipeline save itself with `NormalizeEpisodes` in front."""
    # Rewards stay raw unless the policy takes them, so that a served episode's return does.
    scales = any(map(takes_rewards, pipeline.connectors)) and not keeps_raw

    def with_ours(get_arguments: Callable[[], Any]) -> Any:
        args, kwargs = get_arguments()
        state = normalizers.get_state(OF_ENVS if scales else ["observations"])
        others = [each for each in kwargs["connectors"] if each[0] is not NormalizeBatch]
        return args, {**kwargs, "connectors": [(NormalizeEpisodes, (), {"state": state}), *others]}

    _ray.surround(pipeline, "get_ctor_args_and_kwargs", with_ours)


class NormalizeBatch(_ray.ConnectorV2):
    """The last connector of a runner or learner whose episodes are raw. It learns nothing.

    `dropped` holds the keys that `FlattenObservations` has left out, if that has run.
    """

    def __init__(
        self, normalizers: Normalizers, is_by_module: bool, dropped: set[str] | None
    ) -> None:
        super().__init__()
        self._normalizers, self._is_by_module, self._dropped = normalizers, is_by_module, dropped

    def __call__(self, *, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        parts = batch if self._is_by_module else {_ray.DEFAULT_MODULE: batch}
        for module_id, columns in parts.items():
            for column in columns.keys() & {Columns.OBS, Columns.NEXT_OBS, Columns.REWARDS}:
                name: Any = "rewards" if column == Columns.REWARDS else "observations"
                if (normalizer := self._normalizers.get(module_id, name)) is None:
                    continue
                raw, dropped = columns[column], self._dropped
                if name == "observations" and dropped is not None and torch.is_tensor(raw):
                    nest = _ray.nest_of(self._normalizers.spaces[module_id])
                    columns[column] = _normalize_flat(normalizer, raw, nest, dropped)
                else:
                    columns[column] = normalizer.normalize(raw)
        return batch


def _normalize_flat(normalizer: Any, flat: torch.Tensor, nest: Any, dropped: set[str]) -> Any:
    """Normalise flattened observations, with statistics for the entries that they were made of."""
    result, spaces, entries = flat.clone(), tree.flatten(nest), core_of(normalizer).entries
    views, start = {}, 0
    for keys, path in flatten_with_path(tree.map_leaves(lambda path, _: path, nest)):
        width = 0 if dropped.intersection(keys[:1]) else flatdim(spaces[path])
        if path in entries and width == math.prod(spaces[path].shape):  # neither gone nor one-hot
            views[path] = result[..., start : start + width]
        start += width

    def entry(path: str, space: Any) -> Any:
        if path in views:
            return views[path].reshape(-1, *space.shape)
        return flat.new_zeros(flat.shape[:-1].numel(), *space.shape) if path in entries else None

    normalized = tree.flatten(normalizer.normalize(tree.map_leaves(entry, nest)))
    for path, view in views.items():
        view.copy_(normalized[path].reshape_as(view))
    return result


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
