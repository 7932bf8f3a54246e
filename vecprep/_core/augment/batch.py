"""Drawing for all the images of a batch, and transforming them."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, dtype_name, is_capturing, is_compiling, is_tensor
from vecprep._arrays.out import check_outs
from vecprep._core.augment.columns import make_rules, shared_columns
from vecprep._core.augment.plan import Plan
from vecprep._ops import implementation_for
from vecprep._ops.contract import ImageSteps
from vecprep._ops.draws import skip
from vecprep._ops.generator import Generator
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.stage import for_each_leaf

DrawnByKey: TypeAlias = dict[tuple[Any, ...], Array]
"""The parameters of a batch: `drawn[sample, column]`, by the `key` of the plans that share it."""


class BoundPlans:
    """The plans of a batch's images, bound to an implementation. It keeps none of the images.

    Attributes:
        plans: The plan of each image, by path.
        count: The number of samples.
        shapes: The shape of one sample of each image, by path.
        apply: See `ImageSteps`.
        draw: See `ImageSteps`. It is None until the first draw.
        device: Where the parameters are kept. None stands for NumPy arrays.
    """

    def __init__(self, plans: dict[str, Plan], images: list[Array], outs: list[Any]) -> None:
        self.plans, self.count = plans, images[0].shape[0]
        self.shapes = {path: plan.layout.shape for path, plan in plans.items()}
        self.keys = [plan.key for plan in plans.values()]
        self.no_outs = [None] * len(plans)
        is_built_in = all([plan.is_built_in for plan in plans.values()])  # noqa: C419
        self._stages = [plan.stage for plan in plans.values()] if is_built_in else []
        steps = self._bind(images, outs, {})
        self.device = steps.device
        self.apply = steps.apply if is_built_in else for_each_leaf([p.run for p in plans.values()])
        self.draw: Callable[[MirroredArray], DrawnByKey] | None = None

    def _bind(self, images: list[Array], outs: list[Any], rules: dict[Any, Any]) -> ImageSteps:
        return implementation_for(*images, *outs, keeps_dtype=True).images.bind(
            self._stages, rules, images
        )

    def bind_draw(self, images: list[Array]) -> Callable[[MirroredArray], DrawnByKey]:
        """Bind again for drawing, which neither autograd nor a compiler has to see."""
        plans = {plan.key: plan for plan in self.plans.values()}
        detached = [leaf.detach() if is_tensor(leaf) else leaf for leaf in images]
        rules = {key: make_rules(plan.fields) for key, plan in plans.items()}
        draw = self._bind(detached, [], rules).draw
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


class ImageBatch:
    """One call's batch, its images, and the checked memory for their results."""

    __slots__ = ("_outs", "batch", "bound", "images")

    def __init__(self, bound: BoundPlans, batch: Batch, out: Batch | None) -> None:
        self.bound, self.batch = bound, batch
        if "" in bound.plans:
            self.images = [batch]
        else:
            leaves = tree.flatten(batch)
            self.images = [leaves[path] for path in bound.plans]
        self._outs = bound.no_outs if out is None else self._check_out(out)

    def draw(self, generator: Generator) -> DrawnByKey:
        """Draw the parameters of each sample, once for each image size."""
        if type(self.batch) is not np.ndarray and is_compiling():  # a graph would repeat one draw
            return sys.modules["torch"].compiler.disable(ImageBatch.draw)(self, generator)
        bound = self.bound
        if bound.draw is None:
            bound.draw = bound.bind_draw(self.images)
        return bound.draw(generator.array())

    def apply(self, drawn: DrawnByKey) -> Batch:
        """Return the batch with its images transformed by what `draw` returned."""
        bound = self.bound
        if "" in bound.plans:
            return bound.apply(self.images, [drawn[bound.keys[0]]], self._outs)[0]
        return self.apply_each([drawn[key] for key in bound.keys])

    def apply_each(self, drawn: list[Array]) -> Batch:
        """Return the batch with each of its images transformed by parameters of its own."""
        plans, results = self.bound.plans, self.bound.apply(self.images, drawn, self._outs)
        if "" in plans:
            return results[0]
        return tree.replace_leaves(self.batch, dict(zip(plans, results, strict=True)))

    def augment(self, generator: Generator) -> Batch:
        """Draw and apply. If a user's code raises, the generator is rewound."""
        drawn = self.draw(generator)
        try:
            return self.apply(drawn)
        except Exception:
            if not is_capturing():
                skip(generator, -sum(own.shape[0] * own.shape[1] for own in drawn.values()))
            raise

    def _check_out(self, out: Batch) -> list[Any]:
        """Check `out` at every call, since a `signature` does not show overlapping memory."""
        results = {
            path: (leaf, (leaf.shape[0], *plan.result.shape), dtype_name(leaf.dtype))
            for (path, plan), leaf in zip(self.bound.plans.items(), self.images, strict=True)
        }
        outs = check_outs(out, results)
        return [outs[path] for path in results]
