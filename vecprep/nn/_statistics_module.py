"""A torch module that holds running statistics."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from vecprep._arrays.backend import has_float64, is_capturing, is_compiling, to_numpy
from vecprep._core import HasCore, core_of
from vecprep._core.moments import MomentsCore
from vecprep._core.normalizer import NormalizerCore
from vecprep._ops.table import MEAN, VAR, WEIGHT, empty_table, spread
from vecprep._persistence.interrupts import run_atomically
from vecprep._persistence.pickling import reduce_by_name
from vecprep.pickles import Lock

_FLOAT32 = np.finfo(np.float32)
# Looking at a device's statistics waits for it, so each module is looked at once.
_examined: "WeakSet[StatisticsModule]" = WeakSet()


class StatisticsModule(torch.nn.Module, HasCore[Any]):
    """Puts statistics in `state_dict()` and moves them with `.to()`, without making them buffers.

    Buffers would be rounded by `.half()`, and overwritten with rank 0's by
    DistributedDataParallel.
    """

    _probe = torch.empty(0)  # goes through every `to`, and so has the module's device and dtype

    __jit_unused_properties__: ClassVar = ["_core", "stats", "dtype", "frozen", "shape"]

    def _held(self) -> NormalizerCore:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_by_name(self, self.__getstate__())

    def _locks(self) -> tuple[Lock, ...]:
        return (self._held().lock,)

    def _output_dtype(self) -> torch.dtype:
        return getattr(torch, self._held().scaling.dtype)

    def _note_use(self) -> None:
        """Warn once of a use in `eval()` that has no statistics behind it."""
        if self.training:
            return
        if not is_compiling():
            _examine(self)
        else:
            from vecprep._arrays.exporting import untraced

            untraced(_examine, id(self))

    def _traced(self, x: Tensor, path: str, inverse: bool) -> Tensor:
        """Normalise for `torch.jit.trace`: with the present statistics as constants, unchecked."""
        normalizer = self._held()
        terms, limit = _constant_terms(normalizer)[path], normalizer.scaling.limit
        return _scale(x, terms, limit, self._output_dtype(), inverse)

    def __prepare_scriptable__(self) -> Self:
        # Torch puts the result in this module's place, also in the model that it was given.
        self._note_use()
        normalizer = self._held()
        terms, device = _constant_terms(normalizer), self._probe.device
        self._terms = {p: x.to(device) if has_float64(device) else x for p, x in terms.items()}
        self._limit, self._dtype = normalizer.scaling.limit, self._output_dtype()
        return self

    def _scripted(self, x: Tensor, path: str, inverse: bool) -> Tensor:
        return _scale(x, self._terms[path], self._limit, self._dtype, inverse)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._probe = fn(self._probe)
        for stats in self._held().statistics().values():
            stats.table.move_to(self._probe.device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        device = self._probe.device if has_float64(self._probe.device) else "cpu"
        for path, stats in self._held().statistics().items():
            state = stats.get_state()
            synced = empty_table(stats.features) if state["shared"] is None else state["shared"]
            tables = torch.tensor(np.stack([state["table"], synced]), device=device)
            for name, view in _views(stats.table.share(self._probe.device), stats.shape).items():
                # A storage for each, since libraries that save models drop tensors that share one.
                destination[_key(prefix, path, name)] = (
                    view if view.is_meta else torch.from_dlpack(view)
                )
            destination[_key(prefix, path, "ledger")] = tables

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
        for path, stats in self._held().statistics().items():
            keys = {name: _key(prefix, path, name) for name in _NAMES}
            found = {name: to_numpy(rest.pop(key)) for name, key in keys.items() if key in rest}
            missing_keys += [keys[name] for name in _NAMES[:-1] if name not in found]
            if found.keys() >= {"mean", "var", "count"}:
                try:
                    commits.append(stats.prepare_load(_from_arrays(stats, found)))
                except ValueError as error:
                    error_msgs.append(f"{keys['mean']}: {error}")
        if len(error_msgs) == errors:
            run_atomically(*commits)
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


# "ledger" is the whole table and that of the last sync. "feature_counts" repeats a row of it, so a
# `state_dict` may lack that.
_NAMES = ("mean", "var", "count", "ledger", "feature_counts")


def _examine(module: StatisticsModule) -> None:
    if module in _examined or is_capturing() or module._probe.is_meta:  # noqa: SLF001
        return
    _examined.add(module)
    if all(stats.is_empty() for stats in core_of(module).statistics().values()):
        warnings.warn(
            f"this {type(module).__name__} is used in eval() but has never seen data, so it has "
            "mean 0 and variance 1. If it is a copy, give it the statistics with load_state_dict: "
            "they are not among parameters() or buffers()",
            RuntimeWarning,
            stacklevel=4,
        )


def _key(prefix: str, path: str, name: str) -> str:
    return f"{prefix}{path}.{name}" if path else f"{prefix}{name}"


def _views(table: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    """View the parts of a table that people look for."""
    return {
        "mean": table[MEAN, :-1].reshape(shape),
        "var": table[VAR, :-1].reshape(shape),
        "count": table[WEIGHT, -1:].reshape(()),
        "feature_counts": table[WEIGHT, :-1].reshape(shape),
    }


def _from_arrays(stats: MomentsCore, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    tables = np.stack([empty_table(stats.features)] * 2)
    (table, synced), count_was_set = tables, False
    for name, place in {"ledger": tables, **_views(table, stats.shape)}.items():
        values = arrays.get(name, place)
        if values.shape != place.shape:
            raise ValueError(f"the saved {name} has shape {values.shape}, expected {place.shape}")
        if name in ("count", "feature_counts") and (values != place).any():
            count_was_set = name == "count"  # it differs and feature_counts does not
        place[...] = values
    if count_was_set:
        table[WEIGHT] = stats.check_row(WEIGHT, arrays["count"])
    return stats.get_state() | {"table": table, "shared": synced if synced[WEIGHT].any() else None}


def _constant_terms(normalizer: NormalizerCore) -> dict[str, Tensor]:
    """Return for each path the mean in float32, its rounding error, and the spread."""
    scaling, found = normalizer.scaling, {}
    for path, entry in normalizer.entries.items():
        table = entry.moments.table.read()[:, :-1]
        mean = table[MEAN] * scaling.center
        rounded = mean.clip(_FLOAT32.min, _FLOAT32.max).astype(np.float32)
        divisor = np.maximum(spread(table[VAR], *scaling.terms), _FLOAT32.tiny)
        terms = np.stack([rounded, mean - rounded, divisor]).reshape(3, *entry.broadcast_shape)
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            found[path] = torch.tensor(terms, device="cpu")  # a trace is meant to keep it as it is
    return found


def _scale(x: Tensor, terms: Tensor, limit: float, dtype: torch.dtype, inverse: bool) -> Tensor:
    """Normalise by the terms of one path, or do the inverse. TorchScript compiles this."""
    if torch.jit.is_scripting():
        for axis in range(1, terms.dim()):
            if terms.size(-axis) != 1 and (x.dim() < axis or x.size(-axis) != terms.size(-axis)):
                raise ValueError(f"statistics of shape {terms.shape[1:]} do not fit {x.shape}")
    wide = dtype == torch.float64 or x.dtype in [torch.float64, torch.int32, torch.int64]
    values = x.double() if wide else x.float()
    terms = terms.type_as(values)
    if inverse:
        return torch.addcmul(terms[0] + terms[1], values, terms[2]).to(dtype)
    return ((values - terms[0] - terms[1]) / terms[2]).clamp(-limit, limit).to(dtype)
