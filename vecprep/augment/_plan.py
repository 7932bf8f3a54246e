"""A transform bound to one layout: what can be worked out once, and the choice of path."""

import sys
from functools import cached_property
from typing import Any

import numpy as np

from vecprep._batch.backend import Array, is_compiling, takes_device_path, to_numpy
from vecprep.augment import _host
from vecprep.augment._draws import Stream, make_rules, to_device
from vecprep.augment._layout import Layout


class Plan:
    """How one transform treats batches of one sample shape and dtype."""

    def __init__(self, transform: Any, layout: Layout) -> None:
        self.transform = transform
        self.layout = layout
        self.result: Layout = transform._result(layout)
        self.fields = tuple(transform._fields(layout))
        self.size = layout.size
        self.result_shape = self.result.shape

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.transform, self.layout)

    @cached_property
    def _rules(self) -> np.ndarray:
        return make_rules(self.fields)

    @cached_property
    def _step(self) -> _host.Step:
        return self.transform._host(self.layout, 0)

    @cached_property
    def _work(self) -> int:
        return self.transform._cost * self.result.nbytes

    @cached_property
    def _transposed(self) -> "Plan":
        axis = -1 if self.layout.channel_axis == -3 else -3
        return Plan(self.transform, self.layout.with_channels_at(axis))

    def draw(self, stream: Stream, count: int) -> np.ndarray:
        """Draw the table of a batch."""
        return stream.draw(self._rules, count)

    def run(self, images: Array, table: Array, out: Array | None = None) -> Array:
        """Transform a batch. All three arguments have been checked."""
        if isinstance(images, np.ndarray) and not is_compiling():
            return self.run_on_host(images, to_numpy(table), out)
        torch = sys.modules["torch"]
        if (
            takes_device_path(images)
            or takes_device_path(out)
            or images.dtype is torch.bfloat16  # NumPy cannot view it
        ):
            result = self._run_on_device(images, to_device(table, images.device))
            return result if out is None else out.copy_(result)
        if out is None:
            return torch.from_numpy(self.run_on_host(images.numpy(), to_numpy(table)))
        self.run_on_host(images.numpy(), to_numpy(table), out.numpy())
        torch.autograd.graph.increment_version(out)  # lets autograd notice the write
        return out

    def run_on_host(
        self, images: np.ndarray, table: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Transform an array. Where its channels are a transposed view, so are the result's."""
        if not images.flags.c_contiguous and (axis := self.layout.channel_axis):
            other = -1 if axis == -3 else -3
            moved = np.moveaxis(images, axis, other)
            if moved.flags.c_contiguous:
                target = None if out is None else np.moveaxis(out, axis, other)
                result = self._transposed.run_on_host(moved, table, target)
                return np.moveaxis(result, other, axis) if out is None else out
        if out is None:
            out = np.empty((len(images), *self.result_shape), images.dtype)
        if len(images):
            _host.run(self._step, self._work, images, out, table)
        return out

    def _run_on_device(self, images: Any, table: Any) -> Any:
        layout, count = self.layout, images.shape[0]
        if count == 0:
            return images.clone().reshape(0, *self.result_shape)
        keeps_channels_last = (
            layout.channel_axis == -3
            and not images.is_contiguous()
            and images.movedim(-3, -1).is_contiguous()
        )
        if keeps_channels_last:
            images, layout = images.movedim(-3, -1), layout.with_channels_at(-1)
        planes = images.reshape(count, layout.planes, layout.height, layout.width, layout.depth)
        if layout.dtype in ("uint16", "uint32", "uint64"):  # few torch operations take these
            signed = getattr(sys.modules["torch"], layout.dtype[1:])
            result = self.transform._device(planes.view(signed), table, layout).view(images.dtype)
        else:
            result = self.transform._device(planes, table, layout)
        result = result.reshape(count, *layout.resized(self.result.size).shape).contiguous()
        return result.movedim(-1, -3) if keeps_channels_last else result
