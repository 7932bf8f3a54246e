"""Tensors from an env of arrays."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import has_float64, is_tensor, refuse_in_capture, to_numpy
from vecprep._arrays.checks import require
from vecprep._core.settings import fixed_settings
from vecprep.wrappers._base import AnyEnv, StepResult
from vecprep.wrappers._function import FunctionWrapper


@fixed_settings(["device"])
class NumpyToTorch(FunctionWrapper):
    """Returns tensors for all numbers, those in `info` included, and takes tensors or arrays.

    Dtypes stay as they are. To a GPU, a whole step goes in one copy from pinned memory.

    Args:
        env: A vector env that gives arrays.
        device: Where the tensors go. None is the CPU.

    Examples:
        >>> import gymnasium as gym, torch
        >>> envs = NumpyToTorch(gym.make_vec("CartPole-v1", num_envs=2))
        >>> _ = envs.reset(seed=0)
        >>> envs.step(torch.tensor([0, 1]))[1]
        tensor([1., 1.])
    """

    _paths = ("",)

    def __init__(self, env: AnyEnv, device: Any = None) -> None:
        self._wrap(env, device=device)
        try:
            self._device = require("torch", "torch").device("cpu" if device is None else device)
        except RuntimeError as error:
            raise ValueError(f"device must be one of torch's, got {device!r}: {error}") from None
        self._func = self._to_tensors
        self._check_stack()

    def reset(self, env_ids: Any = None, *, seed: Any = None, options: Any = None) -> Any:
        """Reset all envs, or those in `env_ids` or in the option "reset_mask" or "env_idx"."""
        env_ids, options = _to_arrays((env_ids, options))
        return self._to_tensors(super().reset(seed=seed, env_ids=env_ids, options=options))

    def step(self, actions: Any) -> StepResult:
        """Step the envs with arrays, and return tensors."""
        refuse_in_capture("a step of NumpyToTorch", "its env runs on the host")
        return self._to_tensors(self.env.step(_to_arrays(actions)))

    def _to_tensors(self, result: Any) -> Any:
        if self._device.type == "cpu":  # a copy, since the env may reuse its arrays
            return _map_numbers(lambda x: sys.modules["torch"].from_numpy(x.copy()), result)
        arrays: list[np.ndarray] = []
        _map_numbers(arrays.append, result)
        tensors = iter(_upload(arrays, self._device))
        return _map_numbers(lambda _: next(tensors), result)


def _to_arrays(value: Any) -> Any:
    return tree.map_leaves(lambda _, leaf: to_numpy(leaf) if is_tensor(leaf) else leaf, value)


def _map_numbers(function: Callable[[np.ndarray], Any], value: Any) -> Any:
    """Rebuild a step's containers with `function(array)` for each number or array of numbers."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:  # such as final observations
        mapped = value.copy()
        for index in np.ndindex(value.shape):
            if value[index] is not None:
                mapped[index] = _map_numbers(function, value[index])
        return mapped
    if isinstance(value, np.ndarray | np.generic | int | float) or is_tensor(value):
        array = to_numpy(value)
        return function(array) if array.dtype.kind in "biuf" else value
    if isinstance(value, Mapping):
        return {key: _map_numbers(function, child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        children = [_map_numbers(function, child) for child in value]
        return tree.tuple_like(value, children) if isinstance(value, tuple) else children
    return value


def _upload(arrays: list[np.ndarray], device: Any) -> list[Any]:
    """Send arrays to a device as one run of bytes."""
    torch = sys.modules["torch"]
    if not has_float64(device):
        arrays = [x.astype(np.float32) if x.dtype == np.float64 else x for x in arrays]
    sizes, is_cuda = [x.nbytes for x in arrays], device.type == "cuda"
    # Torch does not hand this memory out again before the GPU has read it.
    staged = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
    np.concatenate([x.ravel().view(np.uint8) for x in arrays], out=staged.numpy())
    # Each gets its own memory there, or a reward that is kept would keep the step's images.
    parts = torch.split_with_sizes_copy(staged.to(device, non_blocking=is_cuda), sizes)
    return [
        part.view(getattr(torch, x.dtype.name)).view(x.shape)
        for part, x in zip(parts, arrays, strict=True)
    ]
