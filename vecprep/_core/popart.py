"""The engine of `nn.PopArt`: keeping a linear head's outputs while its statistics change."""

import sys
from typing import Any, NamedTuple

from vecprep._core.moments import MomentsCore
from vecprep._core.normalizer import NormalizerCore
from vecprep._persistence.interrupts import Commit


class PopArtCore(NamedTuple):
    """The statistics of the targets, and the parameters of the head."""

    normalizer: NormalizerCore
    weight: Any
    bias: Any

    def statistics(self) -> dict[str, MomentsCore]:
        return self.normalizer.statistics()

    def prepare_rescaling(self) -> Commit:
        """Return a commit that restores today's unnormalised outputs, under any new statistics."""
        old_mean, old_std = self._mean_and_std()
        weight, bias = (
            x.detach().to(old_std.device).to(old_std.dtype, copy=True)
            for x in (self.weight, self.bias)
        )

        def rescale() -> None:
            mean, std = self._mean_and_std()
            with sys.modules["torch"].no_grad():
                ratio = old_std / std
                self.weight.copy_((weight * ratio[:, None]).to(self.weight.dtype))
                self.bias.copy_((bias * ratio + (old_mean - mean) / std).to(self.bias.dtype))

        return rescale

    def _mean_and_std(self) -> tuple[Any, Any]:
        table = self.statistics()[""].table.on(self.weight.device)
        return self.normalizer.scaling.mean_and_spread(table)
