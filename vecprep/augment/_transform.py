"""What every transform shares: its public methods, and those that a subclass writes."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NoReturn, Self, TypeVar

from numpy.typing import NDArray

from vecprep._arrays.backend import is_compiling
from vecprep._arrays.layout import (
    ChannelAxis,
    Layout,
    Size,
    check_channel_axis,
    check_size,
    find_layout,
)
from vecprep._arrays.types import AnyArray, AnyBatch, Keys, Nest, Tensor
from vecprep._core import HasCore
from vecprep._core.augment import Augmenter, naming_key
from vecprep._core.augment.plan import Param, Plan, make_plan
from vecprep._ops.generator import check_seed
from vecprep._persistence.interrupts import Commit, run_or_repair
from vecprep._persistence.pickling import Pickled, own_class
from vecprep._persistence.saved import State
from vecprep._persistence.stateful import Stateful
from vecprep.augment._custom import methods_plan
from vecprep.augment._params import at_middle, check_declared, from_params, to_params

Images = TypeVar("Images", bound=AnyArray | Nest)

_METHODS = ("transform_numpy", "transform_torch")
_HOOKS = (*_METHODS, "parameters", "output_size")

_WRITE_A_METHOD = (
    "write transform_torch(self, images, params) or transform_numpy(self, images, params), where "
    "super() runs a built-in transform"
)
_WRAP_THE_CALL = "wrap the call in a plain function, such as lambda images: 255 - transform"
_FINAL = {
    "apply": _WRITE_A_METHOD,
    "__call__": f"{_WRITE_A_METHOD}, or {_WRAP_THE_CALL}(images)",
    "center": (
        "write output_size(self, image) and parameters(self, image), whose middle values center "
        f"passes to transform_torch or transform_numpy, or {_WRAP_THE_CALL}.center(images)"
    ),
    "sample": "write parameters(self, image), which declares what is drawn",
}
"""The methods that cannot be overridden, and what to do instead."""


class Transform(Stateful, Pickled, HasCore[Augmenter]):
    """The base of all image transforms.

    Axis 0 is the sample axis. Each sample gets its own draw, which the frames of a stack share.
    A result is new memory, of the input's kind and device. Only `ToFloat` changes the dtype or the
    order of axes. Settings are fixed once a transform is made.

    In a dict or tuple of batches, `keys` picks the images and the rest pass through. Without it,
    images are the entries with four or more axes, and those of dtype uint8 with three. Entries
    of the same height and width share a sample's draw, so colour and depth stay aligned.

    A subclass writes `transform_torch` or `transform_numpy`, or both, and `parameters` if it draws.
    Its constructor calls this one. Overriding `__call__`, `sample`, `apply` or `center` raises.
    In a dict, images of one size share each value for which `parameters` gives an equal `Param`.

    Args:
        channel_axis: -1 for channels last, -3 for channels first (or the same axes counted from
            the front), None if there is none. "auto" takes the shorter of the two axes.
        seed: Repeats the draws. None takes fresh entropy.

    Examples:
        >>> import numpy as np
        >>> from vecprep.augment import Crop
        >>> crop = Crop(4, seed=0)
        >>> obs = next_obs = np.ones((8, 64, 64, 3), np.uint8)
        >>> params = crop.sample(obs)
        >>> np.array_equal(crop.apply(obs, params), crop.apply(next_obs, params))
        True
    """

    channel_axis: ChannelAxis = "auto"
    _declared: dict[Layout, tuple[Size, list[Param]]]
    """What a subclass's `output_size` and `parameters` have returned for each layout."""
    _own_class: ClassVar[Any]
    _operation: Any = ()
    """A built-in transform's kind of stage, and its settings."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._own_class = own_class(cls)
        _check_final_methods(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        _check_final_methods(cls)  # again: cloudpickle makes an empty class, then sets its methods
        if not (cls._operation or _overridden(cls, Transform, _METHODS)):
            raise TypeError(f"{cls.__name__} needs a transform_torch or a transform_numpy method")
        return super().__new__(cls)

    def __init__(self, *, channel_axis: ChannelAxis = "auto", seed: int | None = None) -> None:
        channel_axis = check_channel_axis(channel_axis)
        # Through `vars`, since a subclass may be a frozen dataclass.
        vars(self).update(
            channel_axis=channel_axis,
            _core=Augmenter(self._plan, channel_axis, check_seed(seed)),
            # Each of its ranges holds one value, so its generator is not saved.
            _center_core=Augmenter(self._center_plan, channel_axis, 0),
            _declared={},
        )

    # For `inspect.signature` of a class with no constructor of its own.
    vars(__new__)["__wrapped__"] = __init__

    def _refuse_unconstructed(self) -> Augmenter:
        raise TypeError(
            f"{type(self).__name__} has not run Transform's constructor: call super().__init__() "
            "in its __init__, or in __post_init__ of a dataclass"
        )

    # `__init__` hides these by setting the attributes.
    _core = cached_property(_refuse_unconstructed)
    _center_core = cached_property(_refuse_unconstructed)

    def __call__(
        self, images: Images, out: Images | None = None, *, keys: Keys | None = None
    ) -> Images:
        """Draw parameters for each sample and apply them.

        Args:
            images: A batch of images, or a dict or tuple that holds some.
            out: Takes the result. It must not overlap `images`.
            keys: The entries of a nested batch to transform.
        """
        return self._core.augment(images, out, keys)

    def sample(self, images: AnyBatch, *, keys: Keys | None = None) -> dict[str, Any]:
        """Draw parameters for `apply`; only the shape and the device of `images` matter.

        Returns:
            Arrays or tensors by name, with one row a sample. For a nested batch, such a dict
            under the path of each image.
        """
        bound, images = self._core.bind(images, None, keys)
        drawn = bound.draw(images, self._core.generator)
        params: dict[str, Any] = {
            path: to_params(drawn[plan.key], plan.fields, plan.layout.size, leaf)
            for (path, plan), leaf in zip(bound.plans.items(), bound.images_in(images), strict=True)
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
        keys = _paths_in(params) if is_nested and keys is None else keys
        bound, images = self._core.bind(images, out, keys)
        drawn = []
        for (path, plan), leaf in zip(bound.plans.items(), bound.images_in(images), strict=True):
            if is_nested and path not in _paths_in(params):
                raise ValueError(f"params has no entry {path!r}: draw them with the same keys")
            with naming_key(path):
                own = params[path] if is_nested else params
                drawn.append(from_params(own, plan.fields, plan.layout.size, leaf))
        return bound.apply_each(images, drawn, out)

    def center(
        self, images: Images, out: Images | None = None, *, keys: Keys | None = None
    ) -> Images:
        """Return a result of the usual shape with no randomness, as evaluation needs.

        A transform that changes the size takes the middle of each parameter's range, so a crop
        takes the middle window. Every other transform copies.
        """
        return self._center_core.augment(images, out, keys)

    # What a subclass writes. `image` has `channels`, `height`, `width` and `dtype`, as "uint8".

    def parameters(self, image: Layout) -> Sequence[Param]:
        """List the `Param`s to draw for each sample. It is called once for each kind of image."""
        return []

    def transform_torch(self, images: Tensor, params: Mapping[str, Tensor]) -> Tensor:
        """Return the result for `images[sample, channel, height, width]`, in their dtype.

        They are a copy, which may be changed. Each frame of a stack comes as a sample, and each
        parameter as `[sample, ...]`. Without `transform_numpy`, this serves arrays too.
        """
        return self._run_kernel(images, params)

    def transform_numpy(
        self, images: NDArray[Any], params: Mapping[str, NDArray[Any]]
    ) -> NDArray[Any]:
        """Like `transform_torch`, for arrays, and for CPU tensors if you do not define that."""
        return self._run_kernel(images, params)

    def output_size(self, image: Layout) -> Size:
        """Return the result's height and width, or raise for images that do not fit."""
        return image.size

    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        """Return bounds of the result's values from the input's, for a wrapper's space.

        By default they widen to include 0 to 255 for uint8, and 0 to 1 for floats.
        """
        has_white = image.is_float or image.dtype == "uint8"
        return (min(low, 0), max(high, image.white)) if has_white else (low, high)

    # How the hooks above become a plan for the engine.

    def _plan(self, image: Layout) -> Plan:
        cls = type(self)
        _check_final_methods(cls)  # again: one may have been assigned to the class since
        if self._operation and not _overridden(cls, self._own_class, _HOOKS):
            return self._built_in_plan(image)
        if self._core.converts:
            raise TypeError(f"{cls.__name__} cannot change ToFloat: Compose your code with it")
        size, fields = self._declare(image)
        if not is_compiling():
            self._declared[image] = size, fields
        names = _overridden(cls, Transform, _METHODS) or _METHODS
        methods = {name: getattr(self, name) for name in names}
        return methods_plan(cls.__name__, methods, image, image.resized(size), fields)

    def _declare(self, image: Layout) -> tuple[Size, list[Param]]:
        size = check_size(f"{type(self).__name__}.output_size", self.output_size(image))
        return size, check_declared(type(self).__name__, self.parameters(image))

    def _built_in_plan(self, image: Layout) -> Plan:
        # vecprep's own hooks and not a subclass's, since the CPU kernels trust the ranges.
        result = image.resized(self._own_class.output_size(self, image))
        fields = self._own_class.parameters(self, image)
        return make_plan(self._operation[0], image, result, fields, *self._operation[1:])

    def _center_plan(self, image: Layout) -> Plan:
        plan = self._plan(image)
        if plan.result.size == image.size:
            return make_plan("copy", image, image, [])
        return Plan(plan.stage, at_middle(plan.fields))

    def _run_kernel(self, images: Any, params: Mapping[str, Any]) -> Any:
        if not self._operation:
            raise TypeError(
                f"{type(self).__name__} needs a transform_torch or a transform_numpy method"
            )
        plan = self._built_in_plan(find_layout(tuple(images.shape), images.dtype, -3))
        own = {field.name: params[field.name] for field in plan.fields if field.name in params}
        return plan.run(images, from_params(own, plan.fields, plan.layout.size, images))

    def _get_state(self) -> State:
        return {"random": self._core.generator.state}

    def _prepare_load(self, state: State) -> Commit:
        return self._core.generator.prepare_load(state["random"])

    def _setting_names(self) -> list[str]:
        names = inspect.signature(self._own_class.__init__).parameters
        return [name for name in names if name not in ("self", "seed")]

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names()}

    def _contents(self) -> Any:
        return self._core.generator.contents()

    def _fill(self, contents: Any) -> None:
        self._core.generator.fill(contents)

    def _restore(self, state: Any) -> Any:
        state = super()._restore(state)
        for name in _FINAL if isinstance(state, dict) else ():
            if callable(state.get(name)):
                _refuse_override(type(self), name)
        return state

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute, unless the change would be ignored: plans keep what was declared."""
        cls, before = type(self), dict(vars(self))
        if name in _FINAL and callable(value):
            _refuse_override(cls, name)
        if name.startswith("_") or "_core" not in before:
            super().__setattr__(name, value)
            return
        fixed = AttributeError(f"{name} is fixed: make a new {cls.__name__} to change it")
        if name in _HOOKS or (name in before and name in self._setting_names()):
            raise fixed
        if name == "seed" and name not in before and not _takes_own_seed(cls):
            raise fixed

        def change() -> None:
            super(Transform, self).__setattr__(name, value)
            if any(self._declare(image) != old for image, old in self._declared.items()):
                raise fixed

        def undo() -> None:
            vars(self).pop(name, None)
            vars(self).update(before)

        run_or_repair(change, undo)

    def __repr__(self) -> str:
        shown = [
            ", ".join(map(repr, value)) if name == "transforms" else f"{name}={value!r}"
            for name, value in vars(self).items()
            if name[0] != "_" and name != "channel_axis" and value is not None
        ]
        if self.channel_axis != "auto":
            shown.append(f"channel_axis={self.channel_axis}")
        return f"{type(self).__name__}({', '.join(shown)})"


def _overridden(cls: type, base: type, names: Iterable[str]) -> list[str]:
    return [name for name in names if getattr(cls, name) is not getattr(base, name)]


def _check_final_methods(cls: type) -> None:
    for name in _overridden(cls, Transform, _FINAL):
        _refuse_override(cls, name)


def _refuse_override(cls: type, name: str) -> NoReturn:
    raise TypeError(
        f"{cls.__name__} overrides {name}, which Compose, OneOf and wrappers would not call: "
        f"{_FINAL[name]}"
    )


def _takes_own_seed(cls: Any) -> bool:
    """Return whether a user's constructor names `seed`, and so may keep it as an attribute."""
    is_users = cls.__init__ is not own_class(cls).__init__
    return is_users and "seed" in inspect.signature(cls.__init__).parameters


def _paths_in(params: Any) -> list[str]:
    if not (isinstance(params, Mapping) and all(isinstance(p, Mapping) for p in params.values())):
        raise TypeError("a nested batch needs parameters by key: draw them with sample(batch)")
    return list(params)
