"""Augmenting the images that a vector env gives."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Array, Batch, is_tensor, to_numpy
from vecprep._arrays.checks import check_bool, check_choice, check_int
from vecprep._arrays.out import overwritten
from vecprep._arrays.types import Keys
from vecprep._ops.generator import Generator, check_seed
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.saved import State, check_saved_array
from vecprep._persistence.stateful import locked
from vecprep.augment import Compose, Draws, Jobs, Transform, TransformLike
from vecprep.wrappers._base import AnyEnv, StepResult, Wrapper, map_space, nest_of
from vecprep.wrappers._episodes import Mode, Reset
from vecprep.wrappers._finals import FinalObservations, find_finals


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
        super().__init__(
            env, autoreset_mode, transform=transform, keys=keys, redraw=redraw, seed=seed
        )
        if isinstance(transform, type) or not callable(transform):
            raise TypeError(
                f"transform must be a vecprep one, such as Crop(), or a function, got {transform!r}"
            )
        self._transform = transform
        self._whole = Compose(transform, seed=0)  # which runs functions and overridden methods
        self._per_episode = check_choice("redraw", redraw, ("step", "episode")) == "episode"
        self._stream, self._shares_stream = Generator(check_seed(seed)), False
        if seed is None and isinstance(transform, Transform) and transform.random_stream.is_seeded:
            self._stream, self._shares_stream = transform.random_stream, True
        self._follows_reset = not self._stream.is_seeded
        self._enabled = True

        space = self.single_observation_space
        self._plans = _jobs_of_space(self._whole, space, tree.check_keys(keys)).plans
        self._paths = tuple(self._plans)
        self._keys = None if "" in self._plans else self._paths
        self._set_observation_space(map_space(self._transformed_space, space))
        # What a plain array must look like to skip the general checks.
        self._plain = None if self._keys else ((self._num_envs, *(space.shape or ())), space.dtype)

        self._draws: Draws = {}  # those in force
        self._check_stack()

    @property
    def transform(self) -> TransformLike:
        """The transform."""
        return self._transform

    @property
    def assumes_pixel_range(self) -> bool:
        """Internal: whether the transform takes float images as 0 to 1."""
        return self._whole.assumes_pixel_range

    @property
    def enabled(self) -> bool:
        """Set it to False for evaluation: observations then go through `transform.center`."""
        return self._enabled

    @enabled.setter
    def enabled(self, setting: bool) -> None:
        self._enabled = check_bool("enabled", setting)

    def _after_reset(self, observations: Batch, restart: Reset) -> Batch:
        envs = restart.listed(observations)
        jobs = self._find_jobs(observations, self._num_envs if envs is None else len(envs))
        seeds = [int(each) for each in np.ravel(restart.seed) if each is not None]
        if restart.mask is None and seeds and self._follows_reset:
            self._stream.reseed([each % 2**64 for each in seeds])
        if envs is None:
            self._redraw(jobs, restart.mask)
            return self._apply(jobs, self._draws)
        draws = jobs.draw(self._stream) if self._enabled or self._per_episode else {}
        kept = {key: to_numpy(drawn).copy() for key, drawn in self._draws.items()}
        for key in draws.keys() & kept.keys():
            kept[key][envs] = to_numpy(draws[key])
        self._keep(kept)
        return self._apply(jobs, draws)

    def step(self, actions: Any) -> StepResult:
        """Step the envs, and transform the new observations and any final ones."""
        with self._step_lock:
            observations, rewards, terminated, truncated, info = self.env.step(actions)
            has_finals = info and self._episodes.resets_same_step
            finals = find_finals(info, terminated, truncated) if has_finals else None
            if (
                finals is None
                and self._enabled
                and type(observations) is np.ndarray
                and (observations.shape, observations.dtype) == self._plain
                and type(terminated) is np.ndarray
            ):
                observations = self._step_plainly(observations, terminated, truncated)
                return observations, rewards, terminated, truncated, info

            jobs = self._find_jobs(observations, self._num_envs)
            with locked(self._lock):
                device = terminated.device if is_tensor(terminated) else None
                before = self._mark() if jobs.on_host else None
                try:
                    started = None
                    if self._per_episode:
                        started = self._episodes.advance(terminated, truncated, device).started
                    if finals is not None:
                        info = finals.replaced(info, self._transform_finals(finals))
                    if started is not None or not (self._per_episode and self._draws):
                        self._redraw(jobs, started)
                except BaseException:
                    if before:
                        run_atomically(partial(self._go_back, *before))
                    raise
            return self._apply(jobs, self._draws), rewards, terminated, truncated, info

    def _step_plainly(self, images: np.ndarray, terminated: Array, truncated: Array) -> Array:
        """Do the same for one array, which is known to fit."""
        plan, before = self._plans[""], self._mark()
        drawn = started = None
        try:
            if self._per_episode:
                drawn = self._draws.get(plan.key)
                started = self._episodes.advance(terminated, truncated, None).started
            if drawn is None:
                drawn = plan.draw(self._stream, images)
            elif started is not None:
                drawn = np.where(started[:, None], plan.draw(self._stream, images), to_numpy(drawn))
            self._draws = {plan.key: drawn}
        except BaseException:
            run_atomically(partial(self._go_back, *before))
            raise
        return plan.run(images, drawn)

    def _mark(self) -> tuple[int, Draws, np.ndarray | None]:
        """Give what `_go_back` needs to undo a step that Ctrl-C or an error cuts short."""
        waiting = self._episodes.needs_reset.read().copy() if self._episodes.stepped else None
        return self._stream.peek(), self._draws, waiting

    def _go_back(self, state: int, draws: Draws, waiting: np.ndarray | None) -> None:
        self._stream.state = state
        self._draws = draws
        self._episodes.resume(waiting)

    def _redraw(self, jobs: Jobs, envs: Array | None) -> None:
        """Draw anew for some envs, or for all."""
        if not (self._enabled or self._per_episode):
            self._draws = {}
        elif envs is not None and self._draws:
            self._keep(jobs.redraw(self._stream, self._draws, envs))
        else:
            self._keep(jobs.draw(self._stream))

    def _keep(self, draws: Draws) -> None:
        """Put draws in force. An episode's stay in the memory that a captured graph reads."""
        if self._per_episode:
            draws = {key: overwritten(self._draws.get(key), new) for key, new in draws.items()}
        self._draws = draws

    def _transform_finals(self, finals: FinalObservations) -> Batch:
        count = self._num_envs if finals.envs is None else len(finals.envs)
        jobs = self._find_jobs(finals.batch, count)
        rows = slice(None) if finals.envs is None else finals.envs
        if self._per_episode and self._draws:
            return self._apply(jobs, {key: drawn[rows] for key, drawn in self._draws.items()})
        return self._apply(jobs, jobs.draw(self._stream) if self._enabled else {})

    def _apply(self, jobs: Jobs, draws: Draws) -> Batch:
        if self._enabled:
            return jobs.run(jobs.by_path(draws), {})
        return self._whole.center(jobs.batch, keys=self._keys)

    def _find_jobs(self, batch: Batch, count: int) -> Jobs:
        jobs = self._whole.jobs_for(batch, self._keys)
        if jobs.plans.keys() != self._plans.keys():
            raise ValueError(
                f"the env's space has images {list(self._plans)}, got {list(jobs.plans)}"
            )
        for path, images in jobs.images.items():
            expected = (count, *self._plans[path].layout.shape)
            if images.shape != expected:
                raise ValueError(
                    f"the env's space promises observations of shape {expected}"
                    f"{tree.where(path)}, got {tuple(images.shape)}"
                )
        return jobs

    def _transformed_space(self, path: str, space: Any) -> gym.Space:
        plan = self._plans.get(path)
        if plan is None:
            return space
        bounds = self._whole.output_bounds(plan.layout, space.low.min(), space.high.max())
        low, high = (np.full(plan.result.shape, bound, space.dtype) for bound in bounds)
        return gym.spaces.Box(low, high, dtype=space.dtype)

    def _settings(self) -> dict[str, Any]:
        redraw = "episode" if self._per_episode else "step"
        own = {"transform": self._transform, "keys": self._keys, "redraw": redraw}
        return {**super()._settings(), **own, "seed": None if self._shares_stream else 0}

    def _contents(self) -> Any:
        draws = {key: to_numpy(drawn) for key, drawn in self._draws.items()}
        return self._stream.contents(), self._follows_reset, self._enabled, draws

    def _fill(self, contents: Any) -> None:
        stream, self._follows_reset, self._enabled, draws = contents
        self._stream.fill(stream)
        self._draws = {key: to_numpy(drawn).copy() for key, drawn in draws.items()}

    def _get_state(self) -> State:
        return {
            "random": self._stream.state,
            "enabled": self._enabled,
            "num_envs": self._num_envs,
            "tables": {
                name: to_numpy(self._draws[key]) for key, name in _names(self._draws).items()
            },
            "ended": self._episodes.needs_reset.read() if self._episodes.stepped else None,
        }

    def _prepare_load(self, state: State) -> Commit:
        load_stream = self._stream.prepare_load(state["random"])
        enabled = check_bool("enabled", state["enabled"])
        count = check_int("num_envs", state["num_envs"], 1)
        draws, ended, saved = {}, state["ended"], state["tables"]
        if ended is not None:
            check_saved_array("ends of episodes", ended, (count,), np.bool_)
        plans = {plan.key: plan for plan in self._plans.values()} if saved else {}
        for key, name in _names(plans).items():
            if name not in saved:
                raise ValueError(f"the state is for images of {list(saved)}, not {name}")
            shape = (count, plans[key].stage.columns)
            draws[key] = plans[key].check(
                check_saved_array("draws", saved[name], shape, np.float32)
            )

        def commit() -> None:
            load_stream()
            self._enabled = self._enabled and enabled  # an evaluation env stays one
            if count == self._num_envs:  # otherwise the saved episodes are not these
                self._keep(draws)
                self._episodes.resume(ended)

        return commit


def _names(keys: Iterable[tuple[Any, ...]]) -> dict[tuple[Any, ...], str]:
    """Name draws by their images' size, with a + for each earlier one of that size."""
    names, seen = {}, Counter[str]()
    for key in keys:
        size = f"{key[0]}x{key[1]}"
        names[key] = size + "+" * seen[size]
        seen[size] += 1
    return names


def _jobs_of_space(transform: Transform, space: gym.Space, keys: tuple[str, ...] | None) -> Jobs:
    """Find the images of a space, and check that the transform can take them."""
    leaves = tree.flatten(nest_of(space))
    stand_ins = {
        path: np.empty((0, *leaves[path].shape), leaves[path].dtype)
        for path in tree.select(leaves, keys)
        if isinstance(leaves[path], gym.spaces.Box)
    }
    for path in keys or [""]:
        if path in leaves and path not in stand_ins:
            raise TypeError(f"images must be a Box, got {leaves[path]}{tree.where(path)}")
    return transform.jobs_for(stand_ins.get("", stand_ins), keys and tree.select(stand_ins, keys))
