"""What every transform shares: its public methods, and those that a subclass writes."""

import inspect
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays.backend import Array, is_compiling
from vecprep._arrays.layout import (
    ChannelAxis,
    Layout,
    Size,
    check_channel_axis,
    check_size,
    find_axis,
    find_layout,
)
from vecprep._arrays.types import AnyArray, AnyBatch, Keys, Nest, Tensor
from vecprep._ops.generator import Generator, check_seed
from vecprep._ops.stage import Stage
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.pickling import Pickled, own_class
from vecprep._persistence.saved import State
from vecprep._persistence.stateful import Stateful
from vecprep.augment import _custom
from vecprep.augment._params import (
    Param,
    at_middle,
    check_declared,
    count_columns,
    from_params,
    to_params,
)
from vecprep.augment._planning import Jobs, Plan, naming

Images = TypeVar("Images", bound=AnyArray | Nest)

_MAX_PLANS = 64
_METHODS = ("transform_numpy", "transform_torch")
_HOOKS = (*_METHODS, "parameters", "output_size")

_handed: ContextVar[Any] = ContextVar("vecprep_handed", default=None)
"""A combination's draw for the part whose overridden `__call__` it is running."""


class Transform(Stateful, Pickled):
    """The base of all image transforms.

    Axis 0 is the sample axis. Each sample gets its own draw, which the frames of a stack share.
    A result is new memory, of the input's kind, device, dtype and axis order. Settings are fixed
    once a transform is made.

    In a dict or tuple of batches, `keys` picks the images and the rest pass through. Without it,
    images are the entries with four or more axes, and those of dtype uint8 with three. Entries
    of the same height and width share a sample's draw, so colour and depth stay aligned.

    A subclass writes `transform_torch` or `transform_numpy`, or both, and `parameters` if it draws.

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

    channel_axis: ChannelAxis = "auto"
    random_stream: Generator
    _center_stream: Generator  # a centre's ranges hold one value each, and its draws are not saved
    _plans: dict[Any, Plan]
    _declared: dict[Layout, Any]
    _own_class: ClassVar[Any]
    _overridden: ClassVar[tuple[str, ...]] = ()
    """The methods that a user's subclass has written."""
    _operation: Any = ()
    """A built-in transform's kind of stage, and its settings."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = cls._own_class = own_class(cls)
        names = (*_HOOKS, "__call__", "sample", "apply", "center")
        cls._overridden = tuple(n for n in names if getattr(cls, n) is not getattr(own, n))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if not (cls._operation or {*_METHODS, "__call__", "apply"} & {*cls._overridden}):
            raise TypeError(f"{cls.__name__} needs a transform_torch or a transform_numpy method")
        made = super().__new__(cls)  # so that a subclass's constructor need not call this one's
        vars(made).update(
            random_stream=Generator(None), _center_stream=Generator(0), _plans={}, _declared={}
        )
        return made

    def __init__(self, *, channel_axis: ChannelAxis = "auto", seed: int | None = None) -> None:
        vars(self)["channel_axis"] = check_channel_axis(channel_axis)
        self.random_stream.reseed(check_seed(seed))

    # For `inspect.signature` of a class with no constructor of its own.
    vars(__new__)["__wrapped__"] = __init__

    def __call__(
        self, images: Images, out: Images | None = None, *, keys: Keys | None = None
    ) -> Images:
        """Draw parameters for each sample and apply them.

        Args:
            images: A batch of images, or a dict or tuple that holds some.
            out: Takes the result. It must not overlap `images`.
            keys: The entries of a nested batch to transform.
        """
        if self._overridden:
            return self._call_as_subclass(images, out, keys)
        if type(images) is np.ndarray and out is None and keys is None:
            plan = self._plans.get((images.shape[1:], images.dtype, False))  # type: ignore[union-attr]
            if plan is not None and plan.is_built_in:
                return plan.run(images, plan.draw(self.random_stream, images))
        return self.jobs_for(images, keys).augment(self.random_stream, out)

    def sample(self, images: AnyBatch, *, keys: Keys | None = None) -> dict[str, Any]:
        """Draw parameters for `apply`; only the shape and the device of `images` matter.

        Returns:
            Arrays or tensors by name, with one row a sample. For a nested batch, such a dict
            under the path of each image.
        """
        jobs = self.jobs_for(images, keys)
        draws = jobs.draw(self.random_stream)
        params: dict[str, Any] = {
            path: to_params(draws[plan.key], plan.fields, plan.layout.size, jobs.images[path])
            for path, plan in jobs.plans.items()
        }
        return params.get("", params)

    def apply(
        self,
        images: Images,
        params: Mapping[str, Any],
        out: Images | None = None,
        *,
        keys: Keys | None = None,
    ) -> Images:
        """Apply parameters from `sample`, or a dict like them, with no randomness.

        They fit any batch of as many images of the same height and width, in any layout and on
        any device. For a nested batch, `keys` defaults to the entries that they were drawn for.
        """
        is_nested = isinstance(images, (Mapping, tuple))
        jobs = self.jobs_for(images, _paths_in(params) if is_nested and keys is None else keys)
        outs, drawn = jobs.check_out(out), {}
        for path, plan in jobs.plans.items():
            if is_nested and path not in _paths_in(params):
                raise ValueError(f"params has no entry {path!r}: draw them with the same keys")
            with naming(path):
                own = params[path] if is_nested else params
                drawn[path] = from_params(own, plan.fields, plan.layout.size, jobs.images[path])
        return jobs.run(drawn, outs)

    def center(
        self, images: Images, out: Images | None = None, *, keys: Keys | None = None
    ) -> Images:
        """Give a result of the usual shape with no randomness, as evaluation needs.

        A transform that changes the size takes the middle of each parameter's range, so a crop
        takes the middle window. Every other transform copies.
        """
        return Jobs(images, keys, lambda x: self._plan(x, True)).augment(self._center_stream, out)

    # What a subclass writes. `image` has `channels`, `height`, `width` and `dtype`, as "uint8".

    def parameters(self, image: Layout) -> Sequence[Param]:
        """Declare what is drawn for each sample. It is asked once for each kind of image."""
        return []

    def transform_torch(self, images: Tensor, params: Mapping[str, Tensor]) -> Tensor:
        """Give the result for `images[sample, channel, height, width]`, in their dtype.

        They are a copy, which may be changed. Each frame of a stack comes as a sample, and each
        parameter as `[sample, ...]`. Without `transform_numpy`, this serves arrays too.
        """
        return self._run_kernel(images, params)

    def transform_numpy(
        self, images: NDArray[Any], params: Mapping[str, NDArray[Any]]
    ) -> NDArray[Any]:
        """Do as `transform_torch` on arrays. Without that method, this serves CPU tensors too."""
        return self._run_kernel(images, params)

    def output_size(self, image: Layout) -> Size:
        """Give the result's height and width, or raise for images that do not fit."""
        return image.size

    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        """Give bounds of the result's values from the input's, for a wrapper's space.

        By default they take in 0 to 255 for uint8, and 0 to 1 for floats.
        """
        return image.widened(low, high)

    # What combinations, wrappers and callbacks use.

    @property
    def assumes_pixel_range(self) -> bool:
        """Internal: whether float images are taken as 0 to 1, which normalised ones are not."""
        return False

    def jobs_for(self, batch: Any, keys: Keys | None = None) -> Jobs:
        """Internal: find and check the images of a batch."""
        return Jobs(batch, keys, self._plan)

    def plan_as_part(self, image: Layout, centered: bool) -> Plan:
        """Internal: give a plan that runs an overridden `apply`, `__call__` or `center`."""
        plan = self._centered(image) if centered else self._described(image)
        wanted = ("center",) if centered else ("apply", "__call__")
        methods = [name for name in wanted if name in self._overridden]
        if not methods:
            return plan
        name = f"{type(self).__name__}.{methods[0]}"
        # The subclass's own call finds the channels anew.
        if find_axis((1, *image.shape), self.channel_axis) != image.channel_axis:
            raise ValueError(
                f"{name} is overridden, so it cannot be told where the channels are: pass "
                f"channel_axis={image.channel_axis} to {type(self).__name__} itself"
            )

        def run(images: Array, drawn: Array) -> Array:
            def method(given: Array) -> Array:
                if methods[0] == "apply":
                    return self.apply(given, to_params(drawn, plan.fields, image.size, given))
                if centered:
                    return self.center(given)
                token = _handed.set((self, plan, drawn))
                try:
                    return self(given)
                finally:
                    _handed.reset(token)

            return _custom.call(name, method, images, plan.result.shape)

        return _custom.plan_of(run, image, plan.result, plan.fields)

    def _call_as_subclass(self, images: Any, out: Any, keys: Keys | None) -> Any:
        if "__call__" not in self._overridden and (
            "apply" in self._overridden or "sample" in self._overridden
        ):
            named: dict[str, Any] = {} if keys is None else {"keys": keys}
            params = self.sample(images, **named)
            return self.apply(images, params, **named, **({} if out is None else {"out": out}))
        jobs = self.jobs_for(images, keys)
        if "__call__" in self._overridden and "" in jobs.plans and (handed := _handed.get()):
            (owner, plan, drawn), count = handed, len(jobs.images[""])
            if owner is self and plan.fields == jobs.plans[""].fields and len(drawn) == count:
                _handed.set(None)
                return jobs.run({"": drawn}, jobs.check_out(out))
        return jobs.augment(self.random_stream, out)

    def _plan(self, images: Array, centered: bool = False) -> Plan:
        shape = tuple(images.shape)
        plan = None if is_compiling() else self._plans.get((shape[1:], images.dtype, centered))
        if plan is None:
            image = find_layout(shape, images.dtype, self.channel_axis)
            plan = self._described(image)  # so a centre refuses what a call would refuse
            plan = self._centered(image) if centered else plan
            if not is_compiling():
                if len(self._plans) >= _MAX_PLANS:
                    self._plans.clear()
                self._plans[shape[1:], images.dtype, centered] = plan
        return plan

    def _described(self, image: Layout) -> Plan:
        if self._operation and not any(name in self._overridden for name in _HOOKS):
            return self._built_in(image)
        size, fields = self._declare(image)
        if not is_compiling():
            self._declared[image] = size, fields
        written = [name for name in _METHODS if name in self._overridden] or _METHODS
        methods = {name: getattr(self, name) for name in written}
        return _custom.on_frames(type(self).__name__, methods, image, image.resized(size), fields)

    def _declare(self, image: Layout) -> tuple[Size, list[Param]]:
        size = check_size(f"{type(self).__name__}.output_size", self.output_size(image))
        return size, check_declared(type(self).__name__, self.parameters(image))

    def _built_in(self, image: Layout) -> Plan:
        # Not a subclass's hooks, since the host's kernels trust the ranges.
        result = image.resized(self._own_class.output_size(self, image))
        fields = self._own_class.parameters(self, image)
        return Plan(
            Stage(self._operation[0], image, result, count_columns(fields), self._operation[1:]),
            fields,
        )

    def _centered(self, image: Layout) -> Plan:
        plan = self._described(image)
        if plan.result.size == image.size:
            return Plan(Stage("copy", image, image))
        return Plan(plan.stage, at_middle(plan.fields))

    def _run_kernel(self, images: Any, params: Mapping[str, Any]) -> Any:
        if not self._operation:
            raise TypeError(
                f"{type(self).__name__} needs a transform_torch or a transform_numpy method"
            )
        plan = self._built_in(find_layout(tuple(images.shape), images.dtype, -3))
        own = {field.name: params[field.name] for field in plan.fields if field.name in params}
        return plan.run(images, from_params(own, plan.fields, plan.layout.size, images))

    def _get_state(self) -> State:
        return {"random": self.random_stream.state}

    def _prepare_load(self, state: State) -> Commit:
        return self.random_stream.prepare_load(state["random"])

    def _setting_names(self) -> list[str]:
        names = inspect.signature(self._own_class.__init__).parameters
        return [name for name in names if name not in ("self", "seed")]

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names()}

    def _contents(self) -> Any:
        return self.random_stream.contents()

    def _fill(self, contents: Any) -> None:
        self.random_stream.fill(contents)

    def __setattr__(self, name: str, value: Any) -> None:
        # Plans hold what was declared, and kernels trust it.
        if name.startswith("_") or not (self._declared or name in vars(self)):
            super().__setattr__(name, value)
            return
        before = dict(vars(self))
        try:
            super().__setattr__(name, value)
            if name in self._setting_names() or any(
                self._declare(image) != old for image, old in self._declared.items()
            ):
                raise AttributeError(
                    f"{name} is fixed: make a new {type(self).__name__} to change it"
                )
        except BaseException:
            vars(self).pop(name, None)
            vars(self).update(before)
            raise

    def __repr__(self) -> str:
        shown = [
            ", ".join(map(repr, value)) if name == "transforms" else f"{name}={value!r}"
            for name, value in vars(self).items()
            if name[0] != "_"
            and name not in ("channel_axis", "random_stream")
            and value is not None
        ]
        if self.channel_axis != "auto":
            shown.append(f"channel_axis={self.channel_axis}")
        return f"{type(self).__name__}({', '.join(shown)})"


def _paths_in(params: Any) -> list[str]:
    if not (isinstance(params, Mapping) and all(isinstance(p, Mapping) for p in params.values())):
        raise TypeError("a nested batch needs parameters by key: draw them with sample(batch)")
    return list(params)
