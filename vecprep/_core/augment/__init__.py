"""The engine behind image transforms.

A transform describes itself as a `Plan` for each layout of images. The engine finds the images in
a batch, binds their plans to an implementation, and reuses that for batches of the same shapes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, dtype_name, is_compiling
from vecprep._arrays.checks import check_numbers
from vecprep._arrays.layout import ChannelAxis, Layout, find_layout
from vecprep._core.augment.batch import BoundPlans, ImageBatch
from vecprep._core.augment.plan import Plan
from vecprep._ops.binding import BoundStep, StepCache, guarded
from vecprep._ops.generator import Generator

_MAX_PLANS = 64


class Augmenter:
    """One transform's generator, plans and bound steps.

    Args:
        make_plan: Takes a layout, and whether the plan is for `center`.
        channel_axis: See `Transform`.
        seed: Seeds the generator.

    Attributes:
        center_generator: Serves `center`. Its ranges hold one value each, so it is not saved.
        assumes_pixel_range: Whether the transform takes float images to lie from 0 to 1, which
            normalised images do not.
    """

    def __init__(
        self, make_plan: Callable[[Layout, bool], Plan], channel_axis: ChannelAxis, seed: int | None
    ) -> None:
        self.generator, self.center_generator = Generator(seed), Generator(0)
        self.channel_axis, self.assumes_pixel_range = channel_axis, False
        self._make_plan = make_plan
        self._plans: dict[Any, Plan] = {}
        self._steps, self._center_steps = StepCache(), StepCache()

    def find_images(
        self, batch: Batch, out: Batch | None = None, keys: Any = None, centered: bool = False
    ) -> ImageBatch:
        """Check a call's arguments, and return its images, ready to draw for and transform."""
        # As a dict, since `signature` tells dicts apart by their keys.
        keys = None if keys is None else dict.fromkeys(tree.check_keys(keys) or ())
        steps = self._center_steps if centered else self._steps
        found = steps.last(batch, out, keys)
        if found is None and (found := steps.lookup(batch, out, keys)) is None:
            images, plans = self._check(batch, keys, centered)
            batch = images[""] if "" in images else tree.replace_leaves(batch, images)
            found = steps.bind(partial(_make_step, plans, images), batch, out, keys)
        return found

    def _check(
        self, batch: Batch, keys: Any, centered: bool
    ) -> tuple[dict[str, Array], dict[str, Plan]]:
        """Return the images of a batch and their plans, by path. A plain batch has the path ""."""
        is_plain = keys is None and not isinstance(batch, (Mapping, tuple))
        leaves, images, plans = tree.flatten(batch), {}, {}
        for path in [""] if is_plain else _image_paths(leaves, keys):
            with naming_key(path):
                images[path] = check_numbers("images", leaves[path])
                plans[path] = self._plan_for(images[path], centered)
        counts = [leaf.shape[0] for leaf in images.values()]
        if any(count != counts[0] for count in counts):
            raise ValueError(
                f"the entries {list(plans)} must be equally long, got {counts} samples"
            )
        return images, plans

    def _plan_for(self, images: Array, centered: bool) -> Plan:
        shape = tuple(images.shape)
        plan = None if is_compiling() else self._plans.get((shape[1:], images.dtype, centered))
        if plan is None:
            plan = self._make_plan(find_layout(shape, images.dtype, self.channel_axis), centered)
            if not is_compiling():
                if len(self._plans) >= _MAX_PLANS:
                    self._plans.clear()
                self._plans[shape[1:], images.dtype, centered] = plan
        return plan


def _make_step(
    plans: dict[str, Plan], images: dict[str, Array], batch: Batch, out: Batch | None, keys: Any
) -> BoundStep:
    bound = BoundPlans(plans, list(images.values()), list(tree.flatten(out).values()))
    if type(batch) is not np.ndarray or out is not None:
        return guarded(lambda batch, out, keys: ImageBatch(bound, batch, out), batch, out, keys)
    shape, dtype = batch.shape, batch.dtype

    def step(batch: Batch, out: Batch | None, keys: Any) -> ImageBatch | None:
        # An env's step on arrays is hot enough for a guard of its own. Any strides will do.
        fits = type(batch) is np.ndarray and batch.shape == shape and batch.dtype == dtype
        return ImageBatch(bound, batch, None) if fits and out is None and keys is None else None

    return step


def _image_paths(leaves: Mapping[str, Any], keys: Any) -> list[str]:
    """Return the paths at or beneath `keys` or, without them, those that can only be images."""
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


@contextmanager
def naming_key(path: str) -> Iterator[None]:
    """Add an entry's key to the errors that are raised for it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not path or type(error) not in (TypeError, ValueError):
            raise
        raise type(error)(f"{error} (under key {path!r})") from None
