"""What buffers return. The arrays are tensors if the buffer has a device."""

from typing import Any, Generic, Literal, NotRequired, TypeAlias, TypedDict, TypeVar

KindT = TypeVar("KindT")
"""`NDArray` for a buffer without a device, and `Tensor` for one with."""

Ends: TypeAlias = Literal["pad", "full", "cross"]
"""What a sequence does at an episode's end."""


class Sample(TypedDict, Generic[KindT]):
    """A batch of n-step transitions. Observations and actions are nested as they were added."""

    obs: Any
    action: Any
    reward: KindT
    next_obs: Any
    terminated: KindT
    truncated: KindT
    discount: KindT
    steps: KindT
    info: NotRequired[Any]


class SequenceSample(TypedDict, Generic[KindT]):
    """A batch of sequences, [batch, length, ...]. Where `mask` is False, all is zero."""

    obs: Any
    action: Any
    reward: KindT
    next_obs: Any
    terminated: KindT
    truncated: KindT
    mask: KindT
    first: KindT
    info: NotRequired[Any]


class PrioritizedSample(Sample[KindT]):
    """A `Sample`, with each transition's index and importance weight."""

    index: KindT
    weight: KindT


class PrioritizedSequenceSample(SequenceSample[KindT]):
    """A `SequenceSample`, with the index and importance weight of each one's first transition."""

    index: KindT
    weight: KindT
