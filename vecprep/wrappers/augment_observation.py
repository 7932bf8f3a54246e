"""Augmenting the images that a vector env gives."""

import sys
from collections.abc import Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from vecprep._batch import tree
from vecprep._batch.backend import Array, Batch, is_tensor, takes_device_path, to_numpy
from vecprep._batch.checks import check_bool, check_choice, check_int
from vecprep._batch.stateful import Commit, State, check_saved_array
from vecprep.augment._draws import Stream, check_seed, check_table, count_columns, to_device
from vecprep.augment._layout import Size
from vecprep.augment._plan import Plan
from vecprep.augment._transform import Jobs, Transform, draw_tables, pick_images, run_jobs
from vecprep.wrappers._base import StepResult, Wrapper, map_space, nest_of
from vecprep.wrappers._episodes import Restart
from vecprep.wrappers._finals import Finals, find_finals


class AugmentObservation(Wrapper):
    """Passes image observations, final ones included, through a transform.

    Each env gets its own draw. A partial reset leaves the other envs theirs.

    Args:
        env: A vector env that gives arrays or tensors.
        transform: One from `vecprep.augment`.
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
        env: VectorEnv,
        transform: Transform,
        *,
        keys: str | Sequence[str] | None = None,
        redraw: Literal["step", "episode"] = "step",
        seed: int | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        super().__init__(
            env, autoreset_mode, transform=transform, keys=keys, redraw=redraw, seed=seed
        )
        if not isinstance(transform, Transform):
            raise TypeError(f"transform must be a vecprep one, such as Crop(), got {transform!r}")
        self._transform = transform
        self._per_episode = check_choice("redraw", redraw, ("step", "episode")) == "episode"
        shares_stream = seed is None and transform._stream.is_seeded
        self._stream = transform._stream if shares_stream else Stream(check_seed(seed))
        self._follows_reset = not self._stream.is_seeded
        self._enabled = True

        space = self.single_observation_space
        self._plans = _plan_space(transform, space, tree.check_keys(keys))
        self._keys = None if "" in self._plans else tuple(self._plans)
        self._set_observation_space(map_space(self._transformed_space, space))
        # What a plain array must look like to skip the general checks.
        self._plain = None if self._keys else ((self._num_envs, *(space.shape or ())), space.dtype)

        self._tables: dict[Size, Array] = {}  # the draws in force
        self._check_stack()

    @property
    def transform(self) -> Transform:
        """The transform."""
        return self._transform

    @property
    def enabled(self) -> bool:
        """Set it to False for evaluation: observations then go through `transform.center`."""
        return self._enabled

    @enabled.setter
    def enabled(self, setting: bool) -> None:
        self._enabled = check_bool("enabled", setting)

    def _after_reset(self, observations: Batch, restart: Restart) -> Batch:
        envs = restart.listed(observations)
        jobs = self._find_jobs(observations, self._num_envs if envs is None else len(envs))
        seeds = [int(each) for each in np.ravel(restart.seed) if each is not None]
        if restart.mask is None and seeds and self._follows_reset:
            self._stream = Stream([each % 2**64 for each in seeds])
        if envs is None:
            self._redraw(jobs, restart.mask)
            return self._apply(observations, jobs, self._tables)
        tables = draw_tables(jobs, self._stream) if self._enabled or self._per_episode else {}
        for size in tables.keys() & self._tables.keys():
            self._tables[size] = to_numpy(self._tables[size]).copy()
            self._tables[size][envs] = tables[size]
        return self._apply(observations, jobs, tables)

    def step(self, actions: Any) -> StepResult:
        """Step the envs, and transform the new observations and any final ones."""
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        has_finals = info and self._episodes.has_finals
        finals = find_finals(info, terminated, truncated) if has_finals else None
        if (
            finals is None
            and self._enabled
            and not self._per_episode
            and type(observations) is np.ndarray
            and (observations.shape, observations.dtype) == self._plain
        ):
            plan = self._plans[""]
            table = self._tables[plan.size] = plan.draw(self._stream, self._num_envs)
            return plan.run_on_host(observations, table), rewards, terminated, truncated, info

        jobs = self._find_jobs(observations, self._num_envs)
        with self._changing():
            started, device = None, terminated.device if is_tensor(terminated) else None
            if self._per_episode:
                started = self._episodes.advance(terminated, truncated, device).started
            if finals is not None:
                info = finals.replaced(info, self._transform_finals(finals))
            if started is not None or not (self._per_episode and self._tables):
                self._redraw(jobs, started)
        return self._apply(observations, jobs, self._tables), rewards, terminated, truncated, info

    def _redraw(self, jobs: Jobs, envs: Array | None) -> None:
        """Draw anew for some envs, or for all."""
        if not (self._enabled or self._per_episode):
            self._tables = {}
            return
        tables = draw_tables(jobs, self._stream)
        if envs is not None and self._tables:
            images = next(iter(jobs.values()))[1]
            for size, table in tables.items():
                tables[size] = _where(envs[:, None], table, self._tables[size], images)
        self._tables = tables

    def _transform_finals(self, finals: Finals) -> Batch:
        count = self._num_envs if finals.envs is None else len(finals.envs)
        jobs = self._find_jobs(finals.batch, count)
        rows = slice(None) if finals.envs is None else finals.envs
        if self._per_episode and self._tables:
            tables = {size: table[rows] for size, table in self._tables.items()}
        else:
            tables = draw_tables(jobs, self._stream) if self._enabled else {}
        return self._apply(finals.batch, jobs, tables)

    def _apply(self, batch: Batch, jobs: Jobs, tables: dict[Size, Array]) -> Batch:
        if self._enabled:
            return run_jobs(batch, jobs, tables, {})
        return self._transform.center(batch, keys=self._keys)

    def _find_jobs(self, batch: Batch, count: int) -> Jobs:
        jobs = self._transform._find_jobs(batch, self._keys)
        if jobs.keys() != self._plans.keys():
            raise ValueError(f"the env's space has images {list(self._plans)}, got {list(jobs)}")
        for path, (_, images) in jobs.items():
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
        bounds = self._transform._value_range(space.low.min(), space.high.max(), plan.layout)
        low, high = (np.full(plan.result_shape, bound, space.dtype) for bound in bounds)
        return gym.spaces.Box(low, high, dtype=space.dtype)

    def _settings(self) -> dict[str, Any]:
        redraw = "episode" if self._per_episode else "step"
        own = {"transform": self._transform, "keys": self._keys, "redraw": redraw}
        return {**super()._settings(), **own}

    def _contents(self) -> Any:
        return self._stream, self._follows_reset, self._enabled, self._tables

    def _fill(self, contents: Any) -> None:
        self._stream, self._follows_reset, self._enabled, self._tables = contents

    def _upgrade(self, attributes: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        take = attributes.pop
        take("_plans"), take("_plain")
        redraw = "episode" if take("_per_episode") else "step"
        own = {"transform": take("_transform"), "keys": take("_keys"), "redraw": redraw}
        contents = take("_stream"), take("_follows_reset"), take("_enabled"), take("_tables")
        return {**super()._upgrade(attributes)[0], **own}, contents

    def _get_state(self) -> State:
        return {
            "random": self._stream.get_state(),
            "enabled": self._enabled,
            "num_envs": self._num_envs,
            "tables": {_name(size): to_numpy(table) for size, table in self._tables.items()},
            "ended": self._episodes.waiting.read() if self._episodes.stepped else None,
        }

    def _prepare_load(self, state: State) -> Commit:
        load_stream = self._stream.prepare_load(state["random"])
        enabled = check_bool("enabled", state["enabled"])
        count = check_int("num_envs", state["num_envs"], 1)
        tables, ended = {}, state["ended"]
        if ended is not None:
            check_saved_array("ends of episodes", ended, (count,), np.bool_)
        for plan in self._plans.values() if state["tables"] else ():
            name, shape = _name(plan.size), (count, count_columns(plan.fields))
            if name not in state["tables"]:
                raise ValueError(f"the state is for images of {list(state['tables'])}, not {name}")
            table = check_saved_array("table of draws", state["tables"][name], shape, np.float32)
            check_table(table, plan.fields)
            tables[plan.size] = np.ascontiguousarray(table)

        def commit() -> None:
            load_stream()
            self._enabled = self._enabled and enabled  # an evaluation env stays one
            if count == self._num_envs:  # otherwise the saved episodes are not these
                self._tables = tables
                self._episodes.resume(ended)

        return commit


def _name(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def _where(mask: Array, new: Any, old: Array, beside: Array) -> Array:
    """Pick between new and old values, on the path that `beside` takes."""
    if not takes_device_path(beside):
        return np.where(to_numpy(mask), new, to_numpy(old))
    mask, new, old = (to_device(value, beside.device) for value in (mask, new, old))
    return sys.modules["torch"].where(mask, new, old)


def _plan_space(
    transform: Transform, space: gym.Space, keys: tuple[str, ...] | None
) -> dict[str, Plan]:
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
    if "" in stand_ins:
        return {"": transform._find_jobs(stand_ins[""], None)[""][0]}
    chosen = pick_images(stand_ins, keys)
    jobs = transform._find_jobs({path: stand_ins[path] for path in chosen}, chosen)
    return {path: plan for path, (plan, _) in jobs.items()}
