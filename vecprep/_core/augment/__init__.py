"""The engine behind image transforms.

A transform describes itself as a `Plan` for each layout of images. The engine finds the images in
a batch, binds their plans to an implementation, and reuses that for batches of the same shapes.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, dtype_name, is_capturing, is_compiling, is_tensor
from vecprep._arrays.checks import check_numbers
from vecprep._arrays.layout import ChannelAxis, Layout, find_layout
from vecprep._arrays.out import check_outs
from vecprep._core.augment.plan import Plan, make_rules, shared_columns
from vecprep._ops import implementation_for
from vecprep._ops.binding import BoundStep, StepCache, guarded
from vecprep._ops.draws import skip
from vecprep._ops.generator import Generator
from vecprep._ops.mirrored import MirroredArray

DrawnByKey: TypeAlias = dict[tuple[Any, ...], Array]
"""The parameters of a batch: `drawn[sample, column]`, by the `key` of the plans that share it."""


class BoundPlans:
    """The plans of a batch's images, bound to an implementation. It serves batches like that one.

    Attributes:
        plans: The plan of each image, by path.
        count: The number of samples.
        shapes: The shape of one sample of each image, by path.
        device: Where the parameters are kept. None stands for NumPy arrays.
    """

    def __init__(self, plans: dict[str, Plan], batch: Batch, out: Batch | None) -> None:
        self.plans = plans
        self.shapes = {path: plan.layout.shape for path, plan in plans.items()}
        images, outs = self.images_in(batch), tree.flatten(out).values()
        is_built_in = all([plan.is_built_in for plan in plans.values()])  # noqa: C419
        stages = [plan.stage for plan in plans.values()] if is_built_in else []
        steps = implementation_for(*images, *outs, keeps_dtype=True).images.bind(stages, {}, images)
        self.count, self.device = images[0].shape[0], steps.device
        self._apply = steps.apply if is_built_in else [plan.run for plan in plans.values()]
        self._draw: Callable[[MirroredArray], DrawnByKey] | None = None

    def images_in(self, batch: Batch) -> list[Array]:
        leaves = tree.flatten(batch)
        return [leaves[path] for path in self.plans]

    def check_out(self, batch: Batch, out: Batch) -> None:
        leaves = tree.flatten(batch)
        results = {
            path: (leaves[path], (self.count, *plan.result.shape), plan.result.dtype)
            for path, plan in self.plans.items()
        }
        check_outs(out, results)

    def draw(self, batch: Batch, generator: Generator) -> DrawnByKey:
        """Draw the parameters of each sample, once for each image size."""
        if type(batch) is not np.ndarray and is_compiling():
            torch, plans = sys.modules["torch"], self.plans.values()
            if any([plan.fields for plan in plans]):  # noqa: C419 - a graph would repeat one draw
                return torch.compiler.disable(BoundPlans.draw)(self, batch, generator)
            return {plan.key: torch.empty(self.count, 0, device=self.device) for plan in plans}
        if self._draw is None:
            self._draw = self._bind_draw(batch)
        return self._draw(generator.array())

    def apply(self, batch: Batch, drawn: DrawnByKey, out: Batch | None = None) -> Batch:
        """Return the batch with its images transformed by what `draw` returned."""
        if "" in self.plans:
            return self._apply[0](batch, drawn[self.plans[""].key], out)
        return self.apply_each(batch, [drawn[plan.key] for plan in self.plans.values()], out)

    def apply_each(self, batch: Batch, drawn: list[Array], out: Batch | None) -> Batch:
        """Return the batch with each of its images transformed by parameters of its own."""
        if "" in self.plans:
            return self._apply[0](batch, drawn[0], out)
        leaves, outs = tree.flatten(batch), {} if out is None else tree.flatten(out)
        results = {
            path: apply(leaves[path], own, outs.get(path))
            for path, apply, own in zip(self.plans, self._apply, drawn, strict=True)
        }
        return tree.replace_leaves(batch, results)

    def _bind_draw(self, batch: Batch) -> Callable[[MirroredArray], DrawnByKey]:
        """Bind again for drawing, which neither autograd nor a compiler has to see."""
        plans = {plan.key: plan for plan in self.plans.values()}
        images = [leaf.detach() if is_tensor(leaf) else leaf for leaf in self.images_in(batch)]
        rules = {key: make_rules(plan.fields) for key, plan in plans.items()}
        draw = implementation_for(*images, keeps_dtype=True).images.bind([], rules, images).draw
        # A user's parameters may differ between entries of one size, such as RGB and depth. Those
        # that both declare, such as a crop's offsets, are copied from the first entry.
        firsts = {plan.layout.size: plan for plan in reversed(plans.values())}
        copies = [
            (key, columns, first.key, first_columns)
            for key, plan in plans.items()
            if (first := firsts[plan.layout.size]) is not plan
            for columns, first_columns in shared_columns(plan.fields, first.fields)
        ]

        def draw_and_share(state: MirroredArray) -> DrawnByKey:
            drawn = draw(state)
            for key, columns, first, first_columns in copies:
                drawn[key][:, columns] = drawn[first][:, first_columns]
            return drawn

        return draw_and_share if copies else draw


class Augmenter:
    """One transform's generator, plans and bound steps.

    Attributes:
        assumes_pixel_range: Whether the transform takes float images to lie from 0 to 1, which
            normalised images do not.
        converts: Whether it is or holds a `ToFloat`.
    """

    def __init__(
        self, make_plan: Callable[[Layout], Plan], channel_axis: ChannelAxis, seed: int | None
    ) -> None:
        self.generator = Generator(seed)
        self.assumes_pixel_range = self.converts = False
        self._channel_axis = channel_axis
        self._make_plan, self._cached_plan = make_plan, lru_cache(64)(make_plan)
        self._steps = StepCache()

    def augment(self, batch: Batch, out: Batch | None, keys: Any) -> Batch:
        """Draw and apply. If a user's code raises, the generator is rewound."""
        bound, batch = self.bind(batch, out, keys)
        drawn = bound.draw(batch, self.generator)
        try:
            return bound.apply(batch, drawn, out)
        except Exception:
            if not is_capturing():
                skip(self.generator, -sum(own.shape[0] * own.shape[1] for own in drawn.values()))
            raise

    def bind(
        self, batch: Batch, out: Batch | None = None, keys: Any = None
    ) -> tuple[BoundPlans, Batch]:
        """Check a call's arguments. Return their plans, and the batch with lists as arrays."""
        # As a dict, since `signature` tells dicts apart by their keys.
        keys = None if keys is None else dict.fromkeys(tree.check_keys(keys) or ())
        bound = self._steps.last(batch, out, keys)
        if bound is None and (bound := self._steps.lookup(batch, out, keys)) is None:
            images, plans = self._check(batch, keys)
            batch = images[""] if "" in images else tree.replace_leaves(batch, images)
            bound = self._steps.bind(partial(_make_step, plans), batch, out, keys)
        if out is not None:  # at every call, since a `signature` does not show overlapping memory
            bound.check_out(batch, out)
        return bound, batch

    def _check(self, batch: Batch, keys: Any) -> tuple[dict[str, Array], dict[str, Plan]]:
        """Return the images of a batch and their plans, by path. A plain batch has the path ""."""
        is_plain = keys is None and not isinstance(batch, (Mapping, tuple))
        plan_for = self._make_plan if is_compiling() else self._cached_plan
        leaves, images, plans = tree.flatten(batch), {}, {}
        for path in [""] if is_plain else _image_paths(leaves, keys):
            with naming_key(path):
                images[path] = leaf = check_numbers("images", leaves[path])
                layout = find_layout(tuple(leaf.shape), leaf.dtype, self._channel_axis)
                plans[path] = plan_for(layout)
        counts = [leaf.shape[0] for leaf in images.values()]
        if any(count != counts[0] for count in counts):
            raise ValueError(
                f"the entries {list(plans)} must be equally long, got {counts} samples"
            )
        return images, plans


def _make_step(plans: dict[str, Plan], batch: Batch, out: Batch | None, keys: Any) -> BoundStep:
    bound = BoundPlans(plans, batch, out)
    if type(batch) is not np.ndarray or out is not None or keys is not None:
        return guarded(lambda *args: bound, batch, out, keys)
    shape, dtype = batch.shape, batch.dtype

    def step(batch: Batch, out: Batch | None, keys: Any) -> BoundPlans | None:
        # An env's step on arrays is hot enough for a guard of its own. Any strides will do.
        fits = type(batch) is np.ndarray and batch.shape == shape and batch.dtype == dtype
        return bound if fits and out is None and keys is None else None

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
