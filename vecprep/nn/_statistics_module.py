"""A torch module that holds running statistics."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from vecprep._arrays.backend import has_float64, is_compiling
from vecprep._core import HasCore
from vecprep._core.normalizer import NormalizerCore
from vecprep._ops.table import MEAN, VAR, spread
from vecprep._persistence.interrupts import run_atomically
from vecprep._persistence.pickling import fill_slots, reduce_by_name, slots_of
from vecprep.nn import _state_dicts
from vecprep.nn._state_dicts import MOMENTS, live_moments
from vecprep.pickles import Lock

_FLOAT32 = np.finfo(np.float32)
# The tables that each module's buffers view. Kept outside the module, so that a copy has none.
_viewed_tables: "WeakKeyDictionary[StatisticsModule, dict[str, Tensor]]" = WeakKeyDictionary()


class CoreModule(torch.nn.Module, HasCore[Any]):
    """A module with statistics in its buffers, which pickles by its public name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_by_name(self, self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | slots_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(fill_slots(self, state))

    def _statistics_buffers(self) -> dict[str, Tensor | None]:
        return self._buffers


class StatisticsModule(CoreModule):
    """Shows a normaliser's statistics in `buffers()` and `state_dict()`, and moves them with it.

    The buffers are views of the statistics' own memory, so a copy into them takes effect.
    """

    _probe = torch.empty(0)  # goes through every `to`, and so has the module's device and dtype

    __jit_unused_properties__: ClassVar = ["_buffers", "_core", "stats", "dtype", "frozen", "shape"]

    def __getstate__(self) -> dict[str, Any]:
        # Without the views: torch.multiprocessing would move them away from the statistics.
        state = super().__getstate__()
        views = [name for name in state["_buffers"] if name.startswith(MOMENTS)]
        return state | {"_buffers": state["_buffers"] | dict.fromkeys(views)}

    def _statistics_buffers(self) -> dict[str, Tensor | None]:
        return {name: view for name, view in self._buffers.items() if name.startswith(MOMENTS)}

    def _locks(self) -> tuple[Lock, ...]:
        return (self._core.lock,)

    def _output_dtype(self) -> torch.dtype:
        return getattr(torch, self._core.scaling.dtype)

    @property
    def _buffers(self) -> dict[str, Tensor | None]:
        """Torch's buffers, renewed first: a wrapper that shares the statistics may move them."""
        buffers = vars(self)["_buffers"]
        if is_compiling():
            return buffers
        viewed = _viewed_tables.setdefault(self, {})
        for index, stats in enumerate(self._core.statistics().values()):
            name, table = f"{MOMENTS}_{index}", stats.table.share(self._probe.device)
            if viewed.get(name) is not table:
                viewed[name], buffers[name] = table, live_moments(stats, self._probe.device)
                self._non_persistent_buffers_set.add(name)  # saved by path, not by index
        return buffers

    @_buffers.setter
    def _buffers(self, buffers: dict[str, Tensor | None]) -> None:
        vars(self)["_buffers"] = buffers

    def _check_export(self, learns: bool = False) -> None:
        """Call this while torch traces or scripts the module. A plain `torch.compile` passes."""
        if is_compiling():
            from vecprep._arrays.exporting import is_exporting, untraced

            if is_exporting():
                untraced(StatisticsModule._refuse_wrong_export, id(self), learns)
        else:
            self._refuse_wrong_export(learns)

    def _refuse_wrong_export(self, learns: bool) -> None:
        """Refuse an export that would not do what this module does, or has nothing to apply."""
        normalizer, name = self._core, type(self).__name__
        if learns and not normalizer.frozen:
            raise RuntimeError(
                f"an exported or scripted {name} cannot learn, but this one is in train(): "
                "call eval() first"
            )
        if not self._probe.is_meta and normalizer.is_empty():
            raise RuntimeError(
                f"cannot export this {name}: it has never seen data, so it has no statistics. "
                "Give it those of training with load_state_dict first"
            )

    def _traced(self, x: Tensor, path: str, inverse: bool) -> Tensor:
        """Normalise for `torch.jit.trace`: with the present statistics as constants, unchecked."""
        normalizer = self._core
        terms, limit = _constant_terms(normalizer)[path], normalizer.scaling.limit
        return _scale(x, terms, limit, self._output_dtype(), inverse)

    def __prepare_scriptable__(self) -> Self:
        # Torch puts the result in this module's place, also in the model that it was given.
        self._check_export()
        normalizer = self._core
        terms, device = _constant_terms(normalizer), self._probe.device
        self._terms = {p: x.to(device) if has_float64(device) else x for p, x in terms.items()}
        self._limit, self._dtype = normalizer.scaling.limit, self._output_dtype()
        return self

    def _scripted(self, x: Tensor, path: str, inverse: bool) -> Tensor:
        return _scale(x, self._terms[path], self._limit, self._dtype, inverse)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (trial := fn(self._probe.new_empty(1))).is_cpu and trial.is_shared():
            raise RuntimeError(
                f"the statistics of a {type(self).__name__} cannot be put in shared memory: "
                "give each process its own module, and merge them with vecprep.sync"
            )
        self._probe = fn(self._probe)
        for stats in self._core.statistics().values():
            stats.table.move_to(self._probe.device)
        own = {id(view) for view in self._statistics_buffers().values()}
        return super()._apply(lambda x: x if id(x) in own else fn(x), recurse)  # they stay float64

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(_state_dicts.save(self._core, prefix, self._probe.device))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        *_, missing_keys, _, errors = args
        rest = dict(state_dict)
        try:
            run_atomically(_state_dicts.prepare_load(self._core, prefix, rest, missing_keys))
        except ValueError as error:
            errors.append(str(error))
        super()._load_from_state_dict(rest, prefix, *args)


def keep_statistics_local(parent: torch.nn.Module, _: str, model: torch.nn.Module | None) -> None:
    """Stop DistributedDataParallel from overwriting each rank's statistics with rank 0's.

    It reads its list of buffers to ignore from the root module alone, which a layer cannot reach.
    So this runs as a hook, when it takes the model as its child.
    """
    if isinstance(parent, DistributedDataParallel) and model is not None:
        for prefix, module in model.named_modules():
            if isinstance(module, CoreModule):
                for name in module._statistics_buffers():  # noqa: SLF001
                    parent.parameters_to_ignore.add(f"{prefix}.{name}" if prefix else name)


register_module_module_registration_hook(keep_statistics_local)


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
