"""A transform bound to one layout, and to the images of one batch."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import (
    Array,
    Batch,
    dtype_name,
    is_capturing,
    is_compiling,
    is_tensor,
    to_numpy,
    to_tensor,
)
from vecprep._arrays.checks import check_numbers
from vecprep._arrays.out import check_outs
from vecprep._arrays.rows import copy_of, pick_rows
from vecprep._ops import host, implementation_for
from vecprep._ops.contract import Implementation
from vecprep._ops.contract_images import Apply, Draw
from vecprep._ops.generator import Generator
from vecprep._ops.numba.splitmix import STEP
from vecprep._ops.stage import Stage, chain
from vecprep.augment._params import Param, check_values, make_rules, spans

Draws: TypeAlias = dict[tuple[Any, ...], Array]
"""The parameters of a batch, by the `key` of the plans that share them."""


class Plan:
    """How one transform treats batches of one sample shape and dtype.

    A user's code is a stage of the kind "custom", whose one setting is `function(images, drawn)`.
    """

    def __init__(self, stage: Stage, fields: Sequence[Param] = ()) -> None:
        self.stage, self.fields = stage, tuple(fields)
        self.layout, self.result = stage.layout, stage.result
        self.is_built_in = _is_built_in(stage)
        # Only a user's parameters can depend on more than the size.
        self.key: tuple[Any, ...] = (
            self.layout.size if self.is_built_in else (*self.layout.size, self.fields)
        )
        self._draws: dict[Any, Draw] = {}
        self._applies: dict[Any, Apply] = {}

    def draw(self, stream: Generator, images: Array) -> Array:
        """Draw the parameters of a batch, where its images are."""
        ops: Implementation = host
        device = None
        if type(images) is not np.ndarray:
            if is_compiling():  # a graph would repeat one draw for ever
                return sys.modules["torch"].compiler.disable(Plan.draw)(self, stream, images)
            ops = implementation_for(images.detach() if images.requires_grad else images)
            device = images.device
        draw = self._draws.get(ops)
        if draw is None:
            draw = self._draws[ops] = ops.images.bind_draw(make_rules(self.fields))
        return draw(stream.array(), images.shape[0], device)

    def run(self, images: Array, drawn: Array, out: Array | None = None) -> Array:
        """Transform a batch. All three arguments have been checked."""
        if not self.is_built_in:
            return self._run_custom(images, drawn, out)
        ops = host if type(images) is np.ndarray else implementation_for(images, out)
        if ops is not host and is_compiling():
            return ops.images.bind(self.stage)(images, drawn, out)
        apply = self._applies.get(ops)
        if apply is None:
            apply = self._applies[ops] = ops.images.bind(self.stage)
        return apply(images, drawn, out)

    def check(self, drawn: np.ndarray) -> np.ndarray:
        """Require parameters within their ranges, and give a copy that kernels can take."""
        return check_values(drawn, self.fields)

    def _run_custom(self, images: Array, drawn: Array, out: Array | None) -> Array:
        if images.shape[0] == 0:
            result = copy_of(images).reshape(0, *self.result.shape)
        elif self.stage.kind == "custom":
            result = self.stage.settings[0](images, drawn)
        else:
            result = images
            parts = self._split() if is_compiling() else self._parts
            for index, (plan, columns) in enumerate(parts):
                own = drawn[:, columns]
                own = own.contiguous() if is_tensor(own) else np.ascontiguousarray(own)
                if self.stage.kind == "chain" or index == 0:
                    result = plan.run(result, own)
                else:
                    result = pick_rows(drawn[:, 0] == index, plan.run(images, own), result)
        if out is None:
            return result
        out[...] = result
        return out

    def _split(self) -> list[tuple["Plan", slice]]:
        """Give the parts, with each run of built-in ones in a chain as one."""
        parts = list(self.stage.parts)
        if self.stage.kind == "chain":
            runs = [(built_in, list(run)) for built_in, run in groupby(parts, key=_is_built_in)]
            parts = [p for built_in, run in runs for p in ([chain(run)] if built_in else run)]
        placed = self.stage._replace(parts=tuple(parts)).placed()
        return [(Plan(part), columns) for part, columns in placed]

    _parts = cached_property(_split)


def _is_built_in(stage: Stage) -> bool:
    return stage.kind != "custom" and all([_is_built_in(part) for part in stage.parts])  # noqa: C419


def skip(stream: Generator, values: int) -> int:
    """Move a stream on, or back, by some values, and give where it was."""
    state = stream.peek()
    stream.state = state + values * int(STEP)
    return state


class Jobs:
    """The images of a batch by path, and the plan of each. A plain batch has the path `""`."""

    def __init__(self, batch: Batch, keys: Any, plan_for: Callable[[Array], Plan]) -> None:
        self.batch = batch
        if keys is None and not isinstance(batch, (Mapping, tuple)):
            self.images = {"": check_numbers("images", batch)}
            self.plans = {"": plan_for(self.images[""])}
            return
        leaves, self.images, self.plans = tree.flatten(batch), {}, {}
        for path in _pick_images(leaves, tree.check_keys(keys)):
            with naming(path):
                self.images[path] = check_numbers("images", leaves[path])
                self.plans[path] = plan_for(self.images[path])
        counts = [images.shape[0] for images in self.images.values()]
        if any(count != counts[0] for count in counts):
            raise ValueError(
                f"the entries {list(self.plans)} must be equally long, got {counts} samples"
            )

    @property
    def on_host(self) -> bool:
        """Whether the host's kernels serve, so that reading the draws keeps no device waiting."""
        return implementation_for(*self.images.values()) is host

    def check_out(self, out: Batch | None) -> dict[str, Array]:
        """Require memory of its own for each result, and give it by path."""
        if out is None:
            return {}
        results = {
            path: (
                images,
                (images.shape[0], *self.plans[path].result.shape),
                dtype_name(images.dtype),
            )
            for path, images in self.images.items()
        }
        return check_outs(out, results)

    def redraw(self, stream: Generator, draws: Draws, samples: Array) -> Draws:
        """Draw anew for the flagged samples, and leave the others their draws."""
        return {key: pick_rows(samples, new, draws[key]) for key, new in self.draw(stream).items()}

    def draw(self, stream: Generator) -> Draws:
        """Draw for each image size."""
        draws: Draws = {}
        for path, plan in self.plans.items():
            if plan.key not in draws:
                draws[plan.key] = plan.draw(stream, self.images[path])
                if not plan.is_built_in:
                    self._align(plan, draws)
        return draws

    def _align(self, plan: Plan, draws: Draws) -> None:
        """Give a plan the parameters that it has in common with the first of its size."""
        first = next(p for p in self.plans.values() if p.layout.size == plan.layout.size)
        known, own, given = dict(spans(first.fields)), draws[plan.key], draws[first.key]
        given = to_tensor(given, own.device) if is_tensor(own) else to_numpy(given)
        common = set(first.fields) & set(plan.fields) if first is not plan else set()
        names = {None, *(field.name for field in common)}
        for field, columns in spans(plan.fields):
            if field in common and field.minus in names:
                own[:, columns] = given[:, known[field]]

    def by_path(self, draws: Draws) -> dict[str, Array]:
        """Give each entry its parameters."""
        return {path: draws[plan.key] for path, plan in self.plans.items()}

    def run(self, drawn: Mapping[str, Array], outs: Mapping[str, Array]) -> Batch:
        """Give the batch with each of its images transformed."""
        results = {
            path: plan.run(self.images[path], drawn[path], outs.get(path))
            for path, plan in self.plans.items()
        }
        return results[""] if "" in results else tree.replace_leaves(self.batch, results)

    def augment(self, stream: Generator, out: Batch | None) -> Batch:
        """Draw and run. If a user's code fails, the draw is taken back."""
        outs = self.check_out(out)
        draws = self.draw(stream)
        try:
            return self.run(self.by_path(draws), outs)
        except Exception:
            if not is_capturing():
                skip(stream, -sum(drawn.shape[0] * drawn.shape[1] for drawn in draws.values()))
            raise


def _pick_images(leaves: Mapping[str, Any], keys: tuple[str, ...] | None) -> list[str]:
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


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Add the key to the errors of one entry."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not path or type(error) not in (TypeError, ValueError):
            raise
        raise type(error)(f"{error} (under key {path!r})") from None
