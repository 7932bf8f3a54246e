"""What every transform shares: its public methods, and the few private ones that it supplies."""

import sys
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from vecprep._batch import tree
from vecprep._batch.backend import Array, Batch, dtype_name, is_compiling, is_tensor
from vecprep._batch.checks import check_numbers
from vecprep._batch.out import check_outs
from vecprep._batch.stateful import Commit, State, Stateful
from vecprep._ops.numba.jit import kernel
from vecprep.augment._draws import Field, Stream, check_seed, to_device, to_params, to_table
from vecprep.augment._host import Step
from vecprep.augment._layout import ChannelAxis, Layout, Size, check_channel_axis, find_layout
from vecprep.augment._moves import copy_sample, is_chosen
from vecprep.augment._plan import Plan

Keys = Any
"""None, a path such as `"camera/rgb"`, or several."""

Jobs = dict[str, tuple[Plan, Array]]
"""The images of a batch by path, each with its plan. A plain batch has the path `""`."""

_MAX_PLANS = 64


class Transform(Stateful):
    """The base of all image transforms.

    Axis 0 is the sample axis. Each sample gets its own draw, which the frames of a stack share.
    A result is new memory, of the input's kind, device, dtype and axis order. Settings are fixed
    once a transform is made.

    In a dict or tuple of batches, `keys` picks the images and the rest pass through. Without it,
    images are the entries with four or more axes, and those of dtype uint8 with three. Entries
    of the same height and width share a sample's draw, so colour and depth stay aligned.

    Args:
        channel_axis: -1 for channels last, -3 for channels first (or the same axes counted from
            the front), None if there is none. "auto" takes the shorter of the two axes.
        seed: Repeats the draws. None takes fresh entropy.

    Examples:
        >>> from vecprep.augment import Crop
        >>> crop = Crop(4, seed=0)
        >>> obs = next_obs = np.ones((8, 64, 64, 3), np.uint8)
        >>> params = crop.sample(obs)
        >>> np.array_equal(crop.apply(obs, params), crop.apply(next_obs, params))
        True
    """

    _cost = 1
    """The time of the host step, in plain copies."""
    _works_in_place = False
    """Whether the host step may be given the same memory as source and target."""

    def __init__(self, *, channel_axis: ChannelAxis = "auto", seed: int | None = None) -> None:
        self.channel_axis = check_channel_axis(channel_axis)
        self._stream = Stream(check_seed(seed))
        self._plans: dict[Any, Plan] = {}
        self._center: Transform | None = None

    def __call__(self, images: Batch, out: Batch | None = None, *, keys: Keys = None) -> Batch:
        """Draw parameters for each sample and apply them.

        Args:
            images: A batch of images, or a dict or tuple that holds some.
            out: Takes the result. It must not overlap `images`.
            keys: The entries of a nested batch to transform.
        """
        if out is None and keys is None:
            return self._augment(images, self._stream)
        jobs = self._find_jobs(images, keys)
        outs = _check_outs(jobs, out)
        return run_jobs(images, jobs, draw_tables(jobs, self._stream), outs)

    def sample(self, images: Batch, *, keys: Keys = None) -> dict[str, Any]:
        """Draw parameters for `apply`; only the shape and the device of `images` matter.

        Returns:
            Arrays or tensors by name, with one row a sample. For a nested batch, such a dict
            under the path of each image.
        """
        jobs = self._find_jobs(images, keys)
        tables = draw_tables(jobs, self._stream)
        drawn: dict[str, Any] = {}
        for path, (plan, leaf) in jobs.items():
            table = tables[plan.size]
            table = to_device(table, leaf.device) if is_tensor(leaf) else table
            drawn[path] = to_params(table, plan.fields, plan.size)
        return drawn.get("", drawn)

    def apply(
        self,
        images: Batch,
        params: Mapping[str, Any],
        out: Batch | None = None,
        *,
        keys: Keys = None,
    ) -> Batch:
        """Apply parameters from `sample`, or a dict like them, with no randomness.

        They fit any batch of as many images of the same height and width, in any layout and on
        any device. For a nested batch, `keys` defaults to the entries that they were drawn for.
        """
        is_nested = isinstance(images, (Mapping, tuple))
        if is_nested and keys is None:
            keys = _paths_in(params)
        jobs = self._find_jobs(images, keys)
        outs = _check_outs(jobs, out)
        tables = {}
        for path, (plan, leaf) in jobs.items():
            if is_nested and path not in _paths_in(params):
                raise ValueError(f"params has no entry {path!r}: draw them with the same keys")
            with _naming(path):
                own = params[path] if is_nested else params
                tables[path] = to_table(own, plan.fields, plan.size, leaf)
        results = {
            path: plan.run(leaf, tables[path], outs.get(path))
            for path, (plan, leaf) in jobs.items()
        }
        return tree.replace_leaves(images, results) if is_nested else results[""]

    def center(self, images: Batch, out: Batch | None = None, *, keys: Keys = None) -> Batch:
        """Give a result of the usual shape with no randomness, as evaluation needs.

        A crop or translation takes the middle position. Every other transform copies.
        """
        self._find_jobs(images, keys)  # refuses what a call would refuse
        if self._center is None:
            self._center = self._centered(self.channel_axis)
        return self._center(images, out, keys=keys)

    # What a transform supplies. `_host` and `_device` see only layouts that `_result` accepted.

    def _result(self, layout: Layout) -> Layout:
        """Refuse a layout that does not fit, and give that of the result."""
        return layout

    def _fields(self, layout: Layout) -> list[Field]:
        """Declare each sample's parameters. They may depend on the height and width alone."""
        return []

    @abstractmethod
    def _host(self, layout: Layout, column: int) -> Step:
        """Give the step for arrays. This transform's parameters start at `column` of its table."""

    @abstractmethod
    def _device(self, images: Any, table: Any, layout: Layout) -> Any:
        """Transform a tensor `[sample, plane, height, width, depth]` into a new one like it."""

    def _centered(self, channel_axis: ChannelAxis) -> "Transform":
        """Give the transform that `center` applies."""
        return Identity(channel_axis=channel_axis)

    def _value_range(self, low: float, high: float, layout: Layout) -> tuple[float, float]:
        """Give bounds of the result's values, from those of the input's."""
        return low, high

    # The rest is shared.

    def _augment(self, images: Batch, stream: Stream, keys: Keys = None) -> Batch:
        if type(images) is np.ndarray and keys is None:
            plan = self._plans.get((images.shape[1:], images.dtype))
            if plan is not None:
                return plan.run_on_host(images, plan.draw(stream, len(images)))
        jobs = self._find_jobs(images, keys)
        return run_jobs(images, jobs, draw_tables(jobs, stream), {})

    def _find_jobs(self, batch: Batch, keys: Keys) -> Jobs:
        if keys is None and not isinstance(batch, (Mapping, tuple)):
            images = check_numbers("images", batch)
            return {"": (self._plan(tuple(images.shape), images.dtype), images)}
        leaves = tree.flatten(batch)
        jobs = {}
        for path in pick_images(leaves, tree.check_keys(keys)):
            with _naming(path):
                images = check_numbers("images", leaves[path])
                jobs[path] = (self._plan(tuple(images.shape), images.dtype), images)
        counts = [images.shape[0] for _, images in jobs.values()]
        if any(count != counts[0] for count in counts):
            raise ValueError(f"the entries {list(jobs)} must be equally long, got {counts} samples")
        return jobs

    def _plan(self, shape: tuple[int, ...], dtype: Any) -> Plan:
        if is_compiling():
            return Plan(self, find_layout(shape, dtype, self.channel_axis))
        plan = self._plans.get((shape[1:], dtype))
        if plan is None:
            plan = Plan(self, find_layout(shape, dtype, self.channel_axis))
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[shape[1:], dtype] = plan
        return plan

    def _get_state(self) -> State:
        return {"random": self._stream.get_state()}

    def _prepare_load(self, state: State) -> Commit:
        return self._stream.prepare_load(state["random"])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}, "_center": None}

    def __setattr__(self, name: str, value: Any) -> None:
        # Plans hold settings that have been checked, and kernels trust them.
        if not name.startswith("_") and name in vars(self):
            raise AttributeError(f"{name} is fixed: make a new {type(self).__name__} to change it")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = [
            ", ".join(map(repr, value)) if name == "transforms" else f"{name}={value!r}"
            for name, value in vars(self).items()
            if not name.startswith("_") and name != "channel_axis" and value is not None
        ]
        if self.channel_axis != "auto":
            shown.append(f"channel_axis={self.channel_axis}")
        return f"{type(self).__name__}({', '.join(shown)})"


class Identity(Transform):
    """Copy the images unchanged, as one choice of a `OneOf` or to switch augmentation off.

    Examples:
        >>> Identity()(np.full((1, 1, 2), 7, np.uint8))
        array([[[7, 7]]], dtype=uint8)
    """

    _works_in_place = True

    def _host(self, layout: Layout, column: int) -> Step:
        return _copy_samples

    def _device(self, images: Any, table: Any, layout: Layout) -> Any:
        return images.clone()


@kernel
def _copy_samples(
    source: np.ndarray, target: np.ndarray, table: np.ndarray, chosen: np.ndarray
) -> None:
    for sample in range(len(source)):
        if is_chosen(chosen, sample):
            copy_sample(source, target, sample)


def pick_images(leaves: Mapping[str, Any], keys: tuple[str, ...] | None) -> list[str]:
    """Give the paths at or beneath `keys` or, without them, those that can only be images."""
    if keys is not None:
        return tree.select(leaves, keys)
    paths = [path for path, leaf in leaves.items() if _is_image(leaf)]
    if not paths:
        raise ValueError(
            f"none of the entries {list(leaves)} has four axes, or three and dtype uint8: "
            "name the images with keys="
        )
    return paths


def _is_image(leaf: Any) -> bool:
    axes = len(getattr(leaf, "shape", None) or ())
    return axes >= 4 or (axes == 3 and dtype_name(leaf.dtype) == "uint8")


def draw_tables(jobs: Jobs, stream: Stream) -> dict[Size, Array]:
    """Draw one table for each image size."""
    if is_compiling():  # a graph would repeat one draw for ever
        return sys.modules["torch"].compiler.disable(_draw_tables)(jobs, stream)
    return _draw_tables(jobs, stream)


def _draw_tables(jobs: Jobs, stream: Stream) -> dict[Size, Array]:
    tables = {}
    for plan, images in jobs.values():
        if plan.size not in tables:
            tables[plan.size] = plan.draw(stream, images.shape[0])
    return tables


def run_jobs(
    batch: Batch, jobs: Jobs, tables: Mapping[Size, Array], outs: Mapping[str, Array]
) -> Batch:
    """Give the batch with each of its images transformed by the table for its size."""
    results = {
        path: plan.run(images, tables[plan.size], outs.get(path))
        for path, (plan, images) in jobs.items()
    }
    return results[""] if "" in results else tree.replace_leaves(batch, results)


def _check_outs(jobs: Jobs, out: Batch | None) -> dict[str, Array]:
    if out is None:
        return {}
    results = {
        path: (images, (images.shape[0], *plan.result_shape), dtype_name(images.dtype))
        for path, (plan, images) in jobs.items()
    }
    return check_outs(out, results)


def _paths_in(params: Any) -> list[str]:
    if not (isinstance(params, Mapping) and all(isinstance(p, Mapping) for p in params.values())):
        raise TypeError("a nested batch needs parameters by key: draw them with sample(batch)")
    return list(params)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Add the key to the errors of one entry."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not path:
            raise
        raise type(error)(f"{error} (under key {path!r})") from None
