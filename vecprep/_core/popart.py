"""The engine of `nn.PopArt`: keeping a linear head's outputs while its statistics change."""

from typing import Any, NamedTuple

from vecprep._core.moments import MomentsCore
from vecprep._core.normalizer import NormalizerCore
from vecprep._ops.normalization import prepare_rescaling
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
        table = self.statistics()[""].table
        return prepare_rescaling(table, self.normalizer.scaling, self.weight, self.bias)
