"""A value head whose outputs survive changes of its targets' scale."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Unpack, overload

import numpy as np
import torch
from numpy.typing import NDArray

from vecprep._batch.backend import Array, to_numpy
from vecprep._batch.checks import check_int, check_numbers
from vecprep._batch.stateful import Commit, State, check_saved_array, get_state, prepare_load
from vecprep._batch.types import ArrayLike, ArrayT, Numbers
from vecprep.nn._statistics_module import StatisticsModule
from vecprep.stats import RunningMeanStd, ValueNormalizer
from vecprep.stats.value import ValueNormalizerOptions


class PopArt(StatisticsModule, torch.nn.Linear):
    """A linear head with normalised outputs (van Hasselt et al. 2016).

    When `update` moves the targets' mean and deviation from `m, s` to `m', s'`, it sets

        W' = W s / s'        b' = (b s + m - m') / s'

    so that `denormalize(head(x))` does not move. Call it before the forward pass of a loss.

    Args:
        in_features: The size of the input.
        out_features: The number of values, each with its own statistics. With one, targets may
            come with or without their last axis.
        **value_normalizer_options: Those of `ValueNormalizer`.

    Examples:
        >>> head, x = PopArt(4), torch.ones(1, 4)
        >>> before = head.denormalize(head(x))
        >>> head.update(torch.tensor([10.0, 50.0]))
        >>> torch.allclose(head.denormalize(head(x)), before, atol=1e-4)
        True
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        **value_normalizer_options: Unpack[ValueNormalizerOptions],
    ) -> None:
        in_features = check_int("in_features", in_features, 1)
        super().__init__(in_features, check_int("out_features", out_features, 1))
        self._values = ValueNormalizer(out_features, **value_normalizer_options)

    @property
    def stats(self) -> RunningMeanStd:
        """The statistics of the targets, one for each output."""
        return self._values.stats

    def update(self, targets: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Learn from unnormalised targets, or those where `mask` is True, and rescale the head."""
        values = check_numbers("targets", targets)
        flag_each = mask is not None and check_numbers("mask", mask).ndim == values.ndim
        if self.out_features == 1 and (flag_each or values.shape[-1:] != (1,)):
            values = values[..., None]
        with self.keeping_outputs():
            self._values.update(values, mask)

    @overload
    def normalize(self, values: ArrayT) -> ArrayT: ...
    @overload
    def normalize(self, values: Numbers) -> NDArray[Any]: ...
    def normalize(self, values: Any) -> Any:
        """Bring targets to the scale of the head's outputs."""
        return self._convert(self._values.normalize, values)

    @overload
    def denormalize(self, values: ArrayT) -> ArrayT: ...
    @overload
    def denormalize(self, values: Numbers) -> NDArray[Any]: ...
    def denormalize(self, values: Any) -> Any:
        """Bring the head's outputs to the scale of returns."""
        return self._convert(self._values.denormalize, values)

    def _convert(self, function: Any, values: Array) -> Array:
        values = check_numbers("values", values)
        return function(values[..., None])[..., 0] if self.out_features == 1 else function(values)

    @contextmanager
    def keeping_outputs(self) -> Iterator[None]:
        """Internal: rescale the head by however the statistics change inside."""
        old_mean, old_std = self._values.mean_and_spread(self.weight.device)
        try:
            yield
        finally:  # a warning that is raised as an error comes after the statistics have moved
            mean, std = self._values.mean_and_spread(self.weight.device)
            with torch.no_grad():
                weight, bias = (x.to(std.device).to(std.dtype) for x in (self.weight, self.bias))
                ratio = old_std / std
                self.weight.copy_((weight * ratio[:, None]).to(self.weight.dtype))
                self.bias.copy_((bias * ratio + (old_mean - mean) / std).to(self.bias.dtype))

    def statistics(self) -> dict[str, RunningMeanStd]:
        """Internal: give the statistics by path."""
        return self._values.statistics()

    def _get_state(self) -> State:
        head = {name: to_numpy(x).astype(np.float64) for name, x in self.named_parameters()}
        return {"values": get_state(self._values), "head": head}

    def _prepare_load(self, state: State) -> Commit:
        load_values = prepare_load(self._values, state["values"])
        head = [
            (x, check_saved_array(name, state["head"][name], tuple(x.shape), np.float64))
            for name, x in self.named_parameters()
        ]

        def commit() -> None:
            load_values()
            with torch.no_grad():
                for parameter, saved in head:
                    parameter.copy_(torch.tensor(saved, dtype=parameter.dtype))

        return commit
