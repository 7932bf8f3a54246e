"""One batch from several buffers."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, overload

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.checks import check_float, check_int
from vecprep._arrays.formulas import library_of
from vecprep._core import core_of
from vecprep.replay._prioritized import PrioritizedReplayBuffer
from vecprep.replay._samples import Ends, KindT, Sample, SequenceSample
from vecprep.replay._transitions import TransitionBuffer


@overload
def mix(
    buffers: Sequence[TransitionBuffer[KindT]], weights: Sequence[float], batch_size: int
) -> Sample[KindT]: ...
@overload
def mix(
    buffers: Sequence[TransitionBuffer[KindT]], weights: Sequence[float], batch_size: int, *,
    length: int, ends: Ends = "pad",
) -> SequenceSample[KindT]: ...  # fmt: skip
def mix(
    buffers: Sequence[TransitionBuffer[KindT]], weights: Sequence[float], batch_size: int, *,
    length: int | None = None, ends: Ends = "pad",
) -> Any:  # fmt: skip
    """Draw one batch from several buffers, in exact proportions.

    Buffer i gives `batch_size * weights[i] / sum(weights)` rows, with its own `n_step`.
    Where that is no whole number, the largest remainders are rounded up.

    Args:
        buffers: `ReplayBuffer`s and `DemoBuffer`s with the same device, gamma, keys and shapes.
            Floats of different precision come out in the higher one.
        weights: One for each buffer. A buffer whose share is no row may be empty.
        batch_size: The rows in all.
        length: Makes each row a sequence of so many steps. Then `gamma` may differ.
        ends: That of `sample_sequences`.

    Returns:
        What `sample` or `sample_sequences` does: the first buffer's rows, then the second's.

    Examples:
        >>> from vecprep.replay import ReplayBuffer
        >>> good, bad = ReplayBuffer(1, 10), ReplayBuffer(1, 10)
        >>> good.add([0.0], [0], [1.0], [0.0], [True], [False])
        >>> bad.add([0.0], [0], [-1.0], [0.0], [True], [False])
        >>> mix([good, bad], [1, 3], 4)["reward"]
        array([ 1., -1., -1., -1.], dtype=float32)
    """
    is_list = isinstance(buffers, Sequence)
    if not is_list or not all(isinstance(buffer, TransitionBuffer) for buffer in buffers):
        raise TypeError(f"buffers must be a list of ReplayBuffers and DemoBuffers, got {buffers!r}")
    if any(isinstance(buffer, PrioritizedReplayBuffer) for buffer in buffers):
        raise TypeError(
            "mix has no place for the index and weight of a PrioritizedReplayBuffer: "
            "sample it yourself, and join the batches"
        )
    if np.shape(weights) != (len(buffers),):
        raise ValueError(f"expected one weight for each of {len(buffers)} buffers, got {weights!r}")
    shares = _shares(
        tuple(check_float("each weight", weight, 0.0) for weight in weights),
        check_int("batch_size", batch_size, 1),
    )
    drawn = [index for index, share in enumerate(shares) if share]
    if length is None and ends != "pad":
        raise ValueError("ends has no effect without length: pass that too")
    length = None if length is None else check_int("length", length, 1)
    _check_alike(buffers, drawn, length, ends)
    first, *others = (
        each.sample(share) if length is None else each.sample_sequences(share, length, ends=ends)
        for each, share in zip(buffers, shares, strict=True)
        if share
    )
    leaves = [tree.flatten(batch) for batch in others]
    return tree.map_leaves(
        lambda path, leaf: library_of(leaf).concatenate([leaf, *(o[path] for o in leaves)]), first
    )


@lru_cache(maxsize=16)
def _shares(weights: tuple[float, ...], batch_size: int) -> tuple[int, ...]:
    total = sum(map(Fraction, weights))
    if not total:
        raise ValueError(f"at least one weight must be above 0, got {list(weights)}")
    exact = [batch_size * Fraction(weight) / total for weight in weights]
    shares = [int(share) for share in exact]
    by_remainder = sorted(range(len(shares)), key=lambda index: shares[index] - exact[index])
    for index in by_remainder[: batch_size - sum(shares)]:
        shares[index] += 1
    return tuple(shares)


def _check_alike(
    buffers: Sequence[TransitionBuffer[KindT]], drawn: list[int], length: int | None, ends: Ends
) -> None:
    """Check everything before any buffer's generator advances."""
    stores = {}
    for index in drawn:
        try:
            stores[index] = (core := core_of(buffers[index])).filled_stores(buffers[index].__len__)
            if length is not None:
                with core.lock:
                    core.join()
                    core.find_starts(length, ends)
        except ValueError as error:
            raise ValueError(f"buffer {index}: {error}, or give it weight 0") from None
    first, *others = drawn
    for index in others:
        if buffers[index].device != buffers[first].device:
            raise ValueError(
                f"buffer {index} has device={buffers[index].device} and buffer {first} has "
                f"device={buffers[first].device}: construct them with the same one"
            )
        if length is None and buffers[index].gamma != buffers[first].gamma:
            raise ValueError(
                f"buffer {index} has gamma={buffers[index].gamma} and buffer {first} has "
                f"gamma={buffers[first].gamma}, but one critic learns one discount: give all the "
                "same gamma, and when it changes, set it on each"
            )
        shapes = [buffers[each].reward_shape for each in (index, first)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"a reward of buffer {index} has shape {shapes[0]}, not {shapes[1]} as in "
                f"buffer {first}"
            )
        for name, own, other in zip(("obs", "action"), stores[first], stores[index], strict=True):
            if difference := own.schema.difference(other.schema):
                raise ValueError(f"the {name} of buffer {index} {difference} as in buffer {first}")
