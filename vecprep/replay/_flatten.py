"""Between rollouts, [time, env, ...], and batches of samples, [sample, ...]."""

from typing import Any, overload

from numpy.typing import NDArray

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch
from vecprep._arrays.checks import check_bool, check_int, leaves_of
from vecprep._arrays.types import ArrayT, NestT


def rollout_shape(name: str, rollout: Batch) -> tuple[int, int]:
    """Return the steps and envs of a rollout's first array."""
    path, leaf = next(iter(leaves_of(name, rollout, ()).items()))
    if len(shape := tuple(leaf.shape)) < 2:
        raise ValueError(f"{name}{tree.where(path)} must have shape (time, env, ...), got {shape}")
    return shape[0], shape[1]


@overload
def flatten_rollout(x: ArrayT, *, env_major: bool = False) -> ArrayT: ...
@overload
def flatten_rollout(x: NestT, *, env_major: bool = False) -> NestT: ...
@overload
def flatten_rollout(x: list[Any], *, env_major: bool = False) -> NDArray[Any]: ...
def flatten_rollout(x: Batch, *, env_major: bool = False) -> Batch:
    """Merge the time and env axes of a rollout into one axis of samples.

    Args:
        x: An array or tensor, [time, env, ...], or dicts and tuples of them.
        env_major: Keep each env's steps together, and not each step's envs.

    Returns:
        The same nesting, [time * env, ...]. As with `reshape`, it is a view where the memory
        order allows, and gradients flow through it.

    Examples:
        >>> import numpy as np
        >>> rollout = np.array([[0, 10], [1, 11], [2, 12]])
        >>> flatten_rollout(rollout)
        array([ 0, 10,  1, 11,  2, 12])
        >>> flatten_rollout(rollout, env_major=True)
        array([ 0,  1,  2, 10, 11, 12])
    """
    env_major = check_bool("env_major", env_major)
    steps, num_envs = rollout_shape("x", x)

    def flatten(leaf: Array) -> Array:
        ordered = leaf.swapaxes(0, 1) if env_major else leaf
        return ordered.reshape(steps * num_envs, *leaf.shape[2:])

    leaves = leaves_of("x", x, (steps, num_envs))
    return tree.map_leaves(lambda path, _: flatten(leaves[path]), tree.nesting_of(x))


@overload
def unflatten_rollout(
    x: ArrayT, steps: int, num_envs: int, *, env_major: bool = False
) -> ArrayT: ...
@overload
def unflatten_rollout(x: NestT, steps: int, num_envs: int, *, env_major: bool = False) -> NestT: ...
@overload
def unflatten_rollout(
    x: list[Any], steps: int, num_envs: int, *, env_major: bool = False
) -> NDArray[Any]: ...
def unflatten_rollout(x: Batch, steps: int, num_envs: int, *, env_major: bool = False) -> Batch:
    """Undo `flatten_rollout`.

    Args:
        x: An array or tensor, [steps * num_envs, ...], or dicts and tuples of them.
        steps: The length of the time axis.
        num_envs: The length of the env axis.
        env_major: Whether `x` keeps each env's steps together.

    Returns:
        The same nesting, [steps, num_envs, ...].

    Examples:
        >>> import numpy as np
        >>> unflatten_rollout(np.array([0, 1, 2, 10, 11, 12]), 3, 2, env_major=True).tolist()
        [[0, 10], [1, 11], [2, 12]]
    """
    env_major = check_bool("env_major", env_major)
    steps, num_envs = check_int("steps", steps, 0), check_int("num_envs", num_envs, 0)

    def unflatten(leaf: Array) -> Array:
        if env_major:
            return leaf.reshape(num_envs, steps, *leaf.shape[1:]).swapaxes(0, 1)
        return leaf.reshape(steps, num_envs, *leaf.shape[1:])

    leaves = leaves_of(f"x, of {steps} steps in {num_envs} envs,", x, (steps * num_envs,))
    return tree.map_leaves(lambda path, _: unflatten(leaves[path]), tree.nesting_of(x))
