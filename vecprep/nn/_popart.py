"""A value head whose outputs survive changes of its targets' scale."""

from typing import TYPE_CHECKING, Any, Unpack, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_compiling

from vecprep._arrays.backend import Array, to_numpy
from vecprep._arrays.checks import check_int, check_numbers
from vecprep._arrays.types import ArrayLike, ArrayT, Numbers
from vecprep._core import core_of
from vecprep._core.normalizer import NormalizerCore
from vecprep._core.options import ValueNormalizerOptions
from vecprep._core.settings import fixed_settings, refused
from vecprep._ops.normalization import prepare_rescaling
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State, check_saved_array
from vecprep._persistence.stateful import get_state, prepare_load
from vecprep.nn._statistics_module import StatisticsModule
from vecprep.stats import RunningMeanStd, ValueNormalizer


@fixed_settings(ValueNormalizerOptions.__annotations__)
class PopArt(StatisticsModule, torch.nn.Linear):
    """A linear head with normalised outputs (van Hasselt et al. 2016).

    When `update` moves the targets' mean and deviation from `m, s` to `m', s'`, it sets

        W' = W s / s'        b' = (b s + m - m') / s'

    so that `denormalize(head(x))` does not move, in float32 to about 1e-7 of the targets' mean.
    Call it before the forward pass of a loss.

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

    dtype = refused("dtype", "pass it to the constructor, or cast the module with to()")

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        **value_normalizer_options: Unpack[ValueNormalizerOptions],
    ) -> None:
        in_features = check_int("in_features", in_features, 1)
        out_features = check_int("out_features", out_features, 1)
        self._values = ValueNormalizer(out_features, **value_normalizer_options)
        super().__init__(in_features, out_features)  # second, since it reads the statistics

    @property
    def stats(self) -> RunningMeanStd:
        """The statistics of the targets, one for each output."""
        return self._values.stats

    def forward(self, input: Tensor) -> Tensor:
        """Return normalised values."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this very test)
            if is_compiling() or _is_tracing():
                self._check_export()
        return torch.nn.functional.linear(input, self.weight, self.bias)

    def update(self, targets: ArrayLike, mask: ArrayLike | None = None) -> None:
        """Learn from unnormalised targets, and rescale the head.

        Args:
            targets: Any sample axes, and then the outputs.
            mask: True for each sample, or for each target, that counts.
        """
        values = check_numbers("targets", targets)
        flag_each = mask is not None and check_numbers("mask", mask).ndim == values.ndim
        if self.out_features == 1 and (flag_each or values.shape[-1:] != (1,)):
            values = values[..., None]
        self._core.update(values, mask, (self.weight, self.bias))

    if TYPE_CHECKING:

        @overload
        def normalize(self, values: ArrayT) -> ArrayT: ...
        @overload
        def normalize(self, values: Numbers) -> NDArray[Any]: ...
        def normalize(self, values: Any) -> Any: ...
        @overload
        def denormalize(self, values: ArrayT) -> ArrayT: ...
        @overload
        def denormalize(self, values: Numbers) -> NDArray[Any]: ...
        def denormalize(self, values: Any) -> Any: ...

    else:  # TorchScript reads these annotations

        def normalize(self, values: Tensor) -> Tensor:
            """Bring targets to the scale of the head's outputs."""
            return self._convert(values, False)

        def denormalize(self, values: Tensor) -> Tensor:
            """Bring the head's outputs to the scale of returns."""
            return self._convert(values, True)

    def _convert(self, values: Tensor, inverse: bool) -> Tensor:
        if not torch.jit.is_scripting():
            return self._run(values, inverse)
        return self._scripted(values, "", inverse).reshape(values.shape)

    def _run(self, values: Array, inverse: bool) -> Array:
        if is_compiling() or _is_tracing():
            self._check_export()
        values, single = check_numbers("values", values), self.out_features == 1
        values = values[..., None] if single else values
        if torch.jit.is_tracing():
            result = self._traced(values, "", inverse)
        else:
            result = self._values.denormalize(values) if inverse else self._values.normalize(values)
        return result[..., 0] if single else result

    @property
    def _core(self) -> NormalizerCore:
        return core_of(self._values)

    def _prepare_sync(self) -> Commit:
        """Return the commit that keeps the unnormalised outputs once the statistics are merged."""
        table = self._core.statistics()[""].table
        return prepare_rescaling(table, self._core.scaling, self.weight, self.bias)

    def _settings(self) -> dict[str, Any]:
        return {"normalizer": self._values}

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
