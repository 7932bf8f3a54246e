"""Augmenting the images that a vector env returns."""

from collections.abc import Iterable
from functools import partial
from numbers import Real
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_capturing, is_tensor, to_numpy
from vecprep._arrays.checks import check_bool, check_choice, check_int
from vecprep._arrays.layout import Layout
from vecprep._arrays.out import overwritten
from vecprep._arrays.rows import pick_rows
from vecprep._arrays.types import Keys
from vecprep._core import core_of
from vecprep._core.augment import Augmenter, BoundPlans, DrawnByKey, naming_key
from vecprep._core.augment.plan import check_values
from vecprep._core.augment.ranges import parts_of, range_mistake
from vecprep._core.settings import FixedSetting, refused
from vecprep._ops.generator import Generator, check_seed
from vecprep._persistence.interrupts import Commit, all_of, run_or_repair
from vecprep._persistence.saved import State, check_saved_array
from vecprep.augment import (
    ColorJitter,
    Compose,
    Cutout,
    Grayscale,
    RandomConv,
    Transform,
    TransformLike,
)
from vecprep.wrappers._base import AnyEnv, StepResult, Wrapper
from vecprep.wrappers._episodes import Mode, Reset
from vecprep.wrappers._finals import FinalObservations, find_finals
from vecprep.wrappers._order import frames_in
from vecprep.wrappers._spaces import leaf_spaces, map_space


class AugmentObservation(Wrapper):
    """Passes image observations, final ones included, through a transform.

    Each env gets its own draw. A partial reset leaves the other envs theirs.

    Args:
        env: A vector env that gives arrays or tensors.
        transform: One from `vecprep.augment`, one of your own, or a plain function of a batch of
            images that keeps their shape and dtype.
        keys: The entries of a Dict or Tuple space to transform. None takes each Box with three
            or more axes, or two and dtype uint8.
        redraw: "step" draws for every observation. With "episode" an env keeps its draw up to its
            final observation.
        seed: Repeats the draws. None takes the transform's own generator if that has a seed, and
            otherwise follows the seed given to `reset`.
        autoreset_mode: The env's mode, if it does not say so itself.

    Examples:
        >>> from vecprep.augment import Crop
        >>> from vecprep.envs import make_procgen
        >>> envs = AugmentObservation(make_procgen("starpilot", 4), Crop(0, size=56), seed=0)
        >>> envs.reset()[0].shape, envs.single_observation_space
        ((4, 56, 56, 3), Box(0, 255, (56, 56, 3), uint8))
    """

    keys = FixedSetting[tuple[str, ...] | None]()
    redraw = FixedSetting[str]()
    seed: Any = refused("seed", "pass one to the constructor, or to reset")

    def __init__(
        self,
        env: AnyEnv,
        transform: TransformLike,
        *,
        keys: Keys | None = None,
        redraw: Literal["step", "episode"] = "step",
        seed: int | None = None,
        autoreset_mode: Mode = None,
    ) -> None:
        self._follows_episodes = check_choice("redraw", redraw, ("step", "episode")) == "episode"
        super().__init__(
            env, autoreset_mode, transform=transform, keys=keys, redraw=redraw, seed=seed
        )
        if isinstance(transform, type) or not callable(transform):
            raise TypeError(
                f"transform must be a vecprep one, such as Crop(), or a function, got {transform!r}"
            )
        self._transform = transform
        self._composed = Compose(transform, seed=0)  # so that a plain function is a transform too
        self._augmenter = core_of(self._composed)
        self._assumes_pixel_range = self._augmenter.assumes_pixel_range
        self._generator, self._shares_generator = Generator(check_seed(seed)), False
        given = core_of(transform).generator if isinstance(transform, Transform) else None
        if seed is None and given is not None and given.is_seeded:
            self._generator, self._shares_generator = given, True
        self._follows_reset = not self._generator.is_seeded
        self._enabled, self._is_captured = True, False

        space = self.single_observation_space
        bound = _bind_space(self._augmenter, space, tree.check_keys(keys))
        self._plans, self._shapes, self._paths = bound.plans, bound.shapes, tuple(bound.plans)
        self._keys = None if "" in self._plans else self._paths
        self._set_observation_space(map_space(self._transformed_space, space))
        self._drawn: DrawnByKey = {}  # the parameters of each env's latest observation
        self._check_stack()
        for path, plan in () if self._is_checked else self._plans.items():
            with naming_key(path):
                box = leaf_spaces(space)[path]
                if mistake := range_mistake(transform, plan.layout, box.low.min(), box.high.max()):
                    raise ValueError(mistake)
                _check_colors(transform, plan.layout, frames_in(env, path))

    @property
    def transform(self) -> TransformLike:
        """The transform."""
        return self._transform

    @property
    def enabled(self) -> bool:
        """Whether it augments. If False, it applies the transform's `center`. It is not saved."""
        return self._enabled

    @enabled.setter
    def enabled(self, setting: bool) -> None:
        if check_bool("enabled", setting) != self._enabled and self._is_captured:
            raise RuntimeError(
                "a captured CUDA graph could not follow a change of AugmentObservation.enabled: "
                "evaluate on a stack of its own, or set update_running_mean to stop only learning"
            )
        self._enabled = bool(setting)

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        envs = reset.returned_envs(observations)
        bound, batch = self._bind(observations, self._num_envs if envs is None else len(envs))
        seeds = [int(each) for each in np.ravel(reset.seed) if each is not None]
        if reset.mask is None and seeds and self._follows_reset:
            self._generator.reseed([each % 2**64 for each in seeds])
        if envs is None:
            self._redraw(bound, batch, reset.mask)
            return self._apply(bound, batch, self._drawn)
        drawn = self._draw(bound, batch)
        kept = {key: to_numpy(own).copy() for key, own in self._drawn.items()}
        for key in drawn.keys() & kept.keys():
            kept[key][envs] = to_numpy(drawn[key])
        self._keep(kept)
        return self._apply(bound, batch, drawn)

    def _needs_episodes(self) -> bool:
        return self._follows_episodes and self._enabled

    def _after_step(self, result: StepResult) -> StepResult:
        observations, rewards, terminated, truncated, info = result
        bound, batch = self._bind(observations, self._num_envs)
        with self._lock:
            ends = self._episodes.by_env(terminated, truncated)[:2]
            advance = partial(self._advance, bound, batch, *ends, info)
            # An undo needs a copy of the state, for which a device would make each step wait.
            can_undo = bound.device is None
            info = run_or_repair(advance, self._prepare_undo()) if can_undo else advance()
        return self._apply(bound, batch, self._drawn), rewards, terminated, truncated, info

    def _draw(self, bound: BoundPlans, batch: Batch) -> DrawnByKey:
        """Draw parameters. With redraw="episode" always, since `enabled` may change mid-episode."""
        return bound.draw(batch, self._generator) if self._enabled or self._follows_episodes else {}

    def _advance(
        self, bound: BoundPlans, batch: Batch, terminated: Array, truncated: Array, info: Any
    ) -> Any:
        """Draw for a step's observations. Return `info` with its final observations transformed."""
        started = None
        if self._follows_episodes:
            device = terminated.device if is_tensor(terminated) else None
            started = self._episodes.advance(terminated, truncated, device).started
        may_have_finals = info and self._episodes.resets_same_step
        if may_have_finals and (finals := find_finals(info, terminated, truncated)):
            info = finals.replaced(info, self._transform_finals(finals))
        if not self._follows_episodes:
            self._drawn = self._draw(bound, batch)
        elif started is not None or not self._drawn:
            self._redraw(bound, batch, started)
        return info

    def _prepare_undo(self) -> Commit:
        """Return a commit that restores what `_advance` changes."""
        state, drawn, episodes = self._generator.peek(), self._drawn, self._episodes
        needs_reset = episodes.needs_reset.read().copy() if episodes.stepped else None

        def undo() -> None:
            self._generator.state, self._drawn = state, drawn
            episodes.resume(needs_reset)

        return undo

    def _redraw(self, bound: BoundPlans, batch: Batch, envs: Array | None) -> None:
        """Draw anew for the flagged envs, or for all."""
        drawn = self._draw(bound, batch)
        if envs is not None and drawn and self._drawn:
            if type(envs) is np.ndarray and not np.count_nonzero(envs):  # as in most steps
                return
            drawn = {key: pick_rows(envs, new, self._drawn[key]) for key, new in drawn.items()}
        self._keep(drawn)

    def _keep(self, drawn: DrawnByKey) -> None:
        """Store parameters. An episode's are written in place, where a CUDA graph reads them."""
        if self._follows_episodes:
            drawn = {key: overwritten(self._drawn.get(key), new) for key, new in drawn.items()}
        self._drawn = drawn

    def _transform_finals(self, finals: FinalObservations) -> Batch:
        count = self._num_envs if finals.envs is None else len(finals.envs)
        bound, batch = self._bind(finals.batch, count)
        if self._follows_episodes and self._drawn:
            rows = slice(None) if finals.envs is None else finals.envs
            drawn = {key: own[rows] for key, own in self._drawn.items()}
        else:
            drawn = bound.draw(batch, self._generator) if self._enabled else {}
        return self._apply(bound, batch, drawn)

    def _apply(self, bound: BoundPlans, batch: Batch, drawn: DrawnByKey) -> Batch:
        if bound.device is not None and is_capturing():
            self._is_captured = True
        if self._enabled:
            return bound.apply(batch, drawn)
        return self._composed.center(batch, keys=self._keys)

    def _bind(self, batch: Batch, count: int) -> tuple[BoundPlans, Batch]:
        """Bind to the observations of `count` envs, which must be as the space promises."""
        bound, batch = self._augmenter.bind(batch, None, self._keys)
        if bound.count == count and bound.shapes == self._shapes:
            return bound, batch
        if bound.shapes.keys() != self._shapes.keys():
            raise ValueError(
                f"the env's space has images {list(self._shapes)}, got {list(bound.shapes)}"
            )
        found = {path: (bound.count, *shape) for path, shape in bound.shapes.items()}
        path = next(path for path in found if found[path] != (count, *self._shapes[path]))
        raise ValueError(
            f"the env's space promises observations of shape {(count, *self._shapes[path])}"
            f"{tree.where(path)}, got {found[path]}"
        )

    def _transformed_space(self, path: str, space: Any) -> gym.Space:
        plan = self._plans.get(path)
        if plan is None:
            return space
        if (dtype := plan.result.dtype) == "bfloat16":
            raise ValueError("no Gymnasium space has dtype bfloat16: use float16 or float32")
        bounds = self._composed.output_bounds(plan.layout, space.low.min(), space.high.max())
        low, high = (np.full(plan.result.shape, bound, dtype) for bound in bounds)
        return gym.spaces.Box(low, high, dtype=low.dtype.type)

    def _settings(self) -> dict[str, Any]:
        redraw = "episode" if self._follows_episodes else "step"
        own = {"transform": self._transform, "keys": self._keys, "redraw": redraw}
        return {**super()._settings(), **own, "seed": None if self._shares_generator else 0}

    def _contents(self) -> Any:
        drawn = {key: to_numpy(own) for key, own in self._drawn.items()}
        return self._generator.contents(), self._follows_reset, self._enabled, drawn

    def _fill(self, contents: Any) -> None:
        generator, self._follows_reset, self._enabled, drawn = contents
        self._generator.fill(generator)
        self._drawn = {key: to_numpy(own).copy() for key, own in drawn.items()}

    def _get_state(self) -> State:
        return {
            "random": self._generator.state,
            "num_envs": self._num_envs,
            "tables": {
                name: to_numpy(self._drawn[key]) for key, name in _names(self._drawn).items()
            },
            **self._episodes.saved("ended"),
            **({} if self._episodes.stepped else {"ended": None}),
        }

    def _prepare_load(self, state: State) -> Commit:
        load_generator = self._generator.prepare_load(state["random"])
        count = check_int("num_envs", state["num_envs"], 1)
        drawn, saved = {}, state["tables"]
        plans = {plan.key: plan for plan in self._plans.values()} if saved else {}
        for key, name in _names(plans).items():
            if name not in saved:
                raise ValueError(f"the state is for images of {list(saved)}, not {name}")
            shape = (count, plans[key].stage.columns)
            values = check_saved_array("draws", saved[name], shape, np.float32)
            drawn[key] = check_values(values, plans[key].fields)
        resume = self._episodes.prepare_resume(state, partial(self._keep, drawn), key="ended")
        return all_of(load_generator, resume) if count == self._num_envs else load_generator


def _names(keys: Iterable[tuple[Any, ...]]) -> dict[tuple[Any, ...], str]:
    """Name the draws in a saved state: "64x64", then "64x64+" for a second of that size."""
    names: dict[tuple[Any, ...], str] = {}
    for key in keys:
        names[key] = f"{key[0]}x{key[1]}" + "+" * sum(other[:2] == key[:2] for other in names)
    return names


def _check_colors(transform: Any, image: Layout, frames: int) -> None:
    """Refuse to take grey frames of a stack for the colours of one image."""
    if image.is_rgb and image.planes * image.depth == frames:
        for part in parts_of(transform):
            is_colored = isinstance(part, Cutout) and not isinstance(part.color, Real)
            if is_colored or isinstance(part, ColorJitter | Grayscale | RandomConv):
                raise ValueError(
                    f"{part} would take {frames} stacked grey frames for RGB: give it colour "
                    "frames, or give a Cutout channel_axis=None or one value as its color"
                )


def _bind_space(augmenter: Augmenter, space: gym.Space, keys: tuple[str, ...] | None) -> BoundPlans:
    """Find the images of a space, and check that the transform can take them."""
    leaves = leaf_spaces(space)
    stand_ins = {
        path: np.empty((0, *leaves[path].shape), leaves[path].dtype)
        for path in tree.select(leaves, keys)
        if isinstance(leaves[path], gym.spaces.Box)
    }
    for path in keys or [""]:
        if path in leaves and path not in stand_ins:
            raise TypeError(f"images must be a Box, got {leaves[path]}{tree.where(path)}")
    paths = keys and tree.select(stand_ins, keys)
    return augmenter.bind(stand_ins.get("", stand_ins), None, paths)[0]
