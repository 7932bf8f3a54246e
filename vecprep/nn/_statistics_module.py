"""A torch module that holds running statistics."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from vecprep._batch.backend import has_float64, to_numpy
from vecprep._batch.stateful import all_of, get_state, prepare_load
from vecprep._ops.table import MEAN, VAR, WEIGHT, empty_table
from vecprep.stats import RunningMeanStd


class StatisticsModule(torch.nn.Module):
    """Puts statistics in `state_dict()` and moves them with `.to()`, without making them buffers.

    Buffers would be rounded by `.half()`, and overwritten with rank 0's by
    DistributedDataParallel.
    """

    _probe = torch.empty(0)  # takes every move and cast, to show what they were

    def statistics(self) -> dict[str, RunningMeanStd]:
        """Internal: give the statistics by path."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._probe = fn(self._probe)
        for stats in self.statistics().values():
            stats.table.move_to(self._probe.device)
        return super()._apply(fn, recurse)

    def _like_module(self, values: Any) -> Any:
        """Follow `.half()` or `.double()`, so that the next layer can take the output."""
        dtype = self._probe.dtype
        return values.to(dtype) if dtype != torch.float32 and torch.is_tensor(values) else values

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        device = self._probe.device if has_float64(self._probe.device) else "cpu"
        for path, stats in self.statistics().items():
            for name, values in _to_arrays(stats).items():
                destination[_key(prefix, path, name)] = torch.tensor(values, device=device)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest, commits, errors = dict(state_dict), [], len(error_msgs)
        for path, stats in self.statistics().items():
            keys = {name: _key(prefix, path, name) for name in _NAMES}
            found = {name: to_numpy(rest.pop(key)) for name, key in keys.items() if key in rest}
            missing_keys += [key for name, key in keys.items() if name not in found]
            if found.keys() >= {"mean", "var", "count"}:
                try:
                    commits.append(prepare_load(stats, _from_arrays(stats, found)))
                except ValueError as error:
                    error_msgs.append(f"{keys['mean']}: {error}")
        if len(error_msgs) == errors:
            all_of(*commits)()
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


_NAMES = ("mean", "var", "count", "ledger")


def _key(prefix: str, path: str, name: str) -> str:
    return f"{prefix}{path}.{name}" if path else f"{prefix}{name}"


def _to_arrays(stats: RunningMeanStd) -> dict[str, np.ndarray]:
    """Give the three values that people look for, and the two whole tables as the ledger."""
    state = get_state(stats)
    table, shared = state["table"], state["shared"]
    return {
        "mean": table[MEAN, :-1].reshape(stats.shape),
        "var": table[VAR, :-1].reshape(stats.shape),
        "count": np.array(table[WEIGHT, -1]),
        "ledger": np.stack([table, _empty_table(stats) if shared is None else shared]),
    }


def _from_arrays(stats: RunningMeanStd, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    blank = np.stack([_empty_table(stats)] * 2)
    arrays, ledger = {"ledger": blank, **arrays}, blank.shape
    for name, shape in zip(_NAMES, (stats.shape, stats.shape, (), ledger), strict=True):
        if arrays[name].shape != shape:
            raise ValueError(f"the saved {name} has shape {arrays[name].shape}, expected {shape}")
    table, shared = arrays["ledger"].astype(np.float64)
    table[MEAN, :-1], table[VAR, :-1] = arrays["mean"].ravel(), arrays["var"].ravel()
    if arrays["count"] != table[WEIGHT, -1]:
        table[WEIGHT] = stats.weights_for(arrays["count"])
    return get_state(stats) | {"table": table, "shared": shared if shared[WEIGHT].any() else None}


def _empty_table(stats: RunningMeanStd) -> np.ndarray:
    return empty_table(math.prod(stats.shape))
