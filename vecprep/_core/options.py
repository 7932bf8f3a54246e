"""The types of the normalisers' arguments, for classes that pass them on as `**options`."""

from typing import TypeAlias, TypedDict

from vecprep._arrays.types import DType, Keys, Nest
from vecprep._core.moments import DecayPer
from vecprep._core.normalizer import OnNonfinite
from vecprep._ops.normalization import EpsilonMode

Shape: TypeAlias = int | list[int] | Nest


class OptionsButEpsilon(TypedDict, total=False):
    """The keyword arguments of `Normalizer`, for a class that names `epsilon` itself."""

    clip: float | None
    epsilon_mode: EpsilonMode
    center: bool
    channel_axis: int | None
    decay: float | None
    decay_per: DecayPer
    keys: Keys | None
    update_first: bool
    on_nonfinite: OnNonfinite
    dtype: DType | None


class NormalizerOptions(OptionsButEpsilon, total=False):
    """The keyword arguments of `Normalizer`."""

    epsilon: float


class RewardOptions(TypedDict, total=False):
    """The options of `RewardNormalizer` that `NormalizeReward` passes on."""

    shape: int | tuple[int, ...] | None
    clip: float | None
    per_env: bool
    reset_on_done: bool
    dtype: DType | None


class ValueNormalizerOptions(TypedDict, total=False):
    """The keyword arguments of `ValueNormalizer`."""

    decay: float | None
    decay_per: DecayPer
    min_var: float
    dtype: DType | None
