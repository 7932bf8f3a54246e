"""EnvPool's Procgen behind Gymnasium's vector API."""

import os
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from vecprep._arrays.backend import to_numpy
from vecprep._arrays.checks import check_bool, check_choice, check_int, check_mask, check_numbers
from vecprep._arrays.types import ArrayLike
from vecprep._ops.threads import get_num_threads
from vecprep.envs._qt import import_envpool

Difficulty = Literal["easy", "hard", "extreme", "memory", "exploration"]
_GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball"),
    *("fruitbot", "heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)
_DIFFICULTIES = get_args(Difficulty)
_INFO_KEYS = ("level_seed", "prev_level_seed", "prev_level_complete", "elapsed_step")
_INT32_MAX = 2**31 - 1


def make_procgen(
    game: str,
    num_envs: int,
    *,
    difficulty: Difficulty = "easy",
    num_levels: int = 0,
    start_level: int = 0,
    seed: int = 0,
    channels_first: bool = False,
    num_threads: int | None = None,
) -> VectorEnv[NDArray[np.uint8], ArrayLike, NDArray[Any]]:
    """Make a batch of Procgen games, as a `VectorEnv` with NEXT_STEP autoreset.

    Unlike EnvPool as it comes, its spaces are batched, `reset(seed=...)` reseeds, a partial reset
    returns the whole batch, and actions are checked. It needs the extra `vecprep[procgen]`.

    Args:
        game: One of the 16 games, such as `"starpilot"`.
        num_envs: How many to step at once.
        difficulty: `"easy"` or `"hard"`; some games have `"extreme"`, `"memory"` or
            `"exploration"`, which is one fixed level.
        num_levels: How many levels to draw from; 0 takes all from `start_level` on.
        start_level: The first of those levels.
        seed: Decides which levels each env draws, until `reset` is given another.
        channels_first: Return uint8 frames of shape (3, 64, 64), not (64, 64, 3).
        num_threads: The threads that step the games, `vecprep.get_num_threads()` by default.
            Results do not depend on it.

    Examples:
        >>> env = make_procgen("starpilot", 4, num_levels=200)
        >>> frames, info = env.reset(seed=1)
        >>> frames.shape, bool((info["level_seed"] < 200).all())
        ((4, 64, 64, 3), True)
        >>> env.close()
    """
    check_choice("game", game, _GAMES)
    check_choice("difficulty", difficulty, _DIFFICULTIES)
    start_level = check_int("start_level", start_level, 0)
    num_levels = check_int("num_levels", num_levels, 0)
    if difficulty == "exploration" and (num_levels or start_level):  # EnvPool would abort
        raise ValueError(
            'difficulty="exploration" plays one fixed level: leave out num_levels and start_level'
        )
    if start_level + max(num_levels, 1) > _INT32_MAX:
        raise ValueError(
            f"levels must be numbered below {_INT32_MAX}, got start_level={start_level} and "
            f"num_levels={num_levels}"
        )
    if start_level and not num_levels:  # Procgen would ignore start_level
        num_levels = _INT32_MAX - start_level
    num_envs = check_int("num_envs", num_envs, 1)
    threads = get_num_threads() if num_threads is None else check_int("num_threads", num_threads, 1)
    options = {
        "num_envs": num_envs,
        "num_levels": num_levels,
        "start_level": start_level,
        "channel_first": check_bool("channels_first", channels_first),
        "num_threads": min(threads, num_envs),
    }
    return ProcgenVectorEnv(_task_id(game, difficulty), options, _pool_seed(seed, num_envs))


def _task_id(game: str, difficulty: str) -> str:
    known = import_envpool().list_all_envs()
    tasks = {mode: f"{game.capitalize()}{mode.capitalize()}-v0" for mode in _DIFFICULTIES}
    offered = [mode for mode, task in tasks.items() if task in known]
    return tasks[check_choice(f"the difficulty of {game}", difficulty, offered)]


def _pool_seed(seed: Any, num_envs: int) -> int | list[int]:
    """Turn one Gymnasium seed, or one per env, into EnvPool's, which must fit in an int32."""

    def to_int32(value: Any) -> int:
        value = check_int("seed", value, 0)
        if value <= _INT32_MAX:
            return value
        return int(np.random.SeedSequence(value).generate_state(1)[0]) >> 1

    if not isinstance(seed, list | tuple):
        return to_int32(seed)
    if len(seed) != num_envs:
        raise ValueError(f"seed must be one integer or {num_envs}, one an env, got {len(seed)}")
    return [to_int32(value) for value in seed]


class ProcgenVectorEnv(VectorEnv):
    """The result of `make_procgen`. It is its own `unwrapped`, which hides the pool."""

    def __init__(self, task_id: str, options: dict[str, Any], seed: int | list[int]) -> None:
        self._task_id, self._options = task_id, options
        self._pool = self._new_pool(seed)
        self._frames: np.ndarray | None = None
        self._process = os.getpid()
        # Ctrl-C between a pool's send and its receive would leave it a step behind for good.
        self._in_call = False
        self.num_envs = options["num_envs"]
        self.autoreset_mode = AutoresetMode.NEXT_STEP
        self.render_mode = "rgb_array"
        self.metadata = {
            "autoreset_mode": self.autoreset_mode,
            "render_modes": [self.render_mode],
            "render_fps": 15,
        }
        self.single_observation_space = self._pool.observation_space
        self.single_action_space = self._pool.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._num_actions = int(self._pool.action_space.n)

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start new episodes, in all envs or in those of `options["reset_mask"]`."""
        self._check_open()
        mask = self._reset_mask(options or {})
        if not mask.all():
            if seed is not None:
                raise ValueError("the envs are seeded together: pass seed or reset_mask, not both")
            return self._reset_some(mask)
        if seed is None and self._in_call:
            seed = int(self.np_random.integers(_INT32_MAX))
        if seed is not None:  # a pool takes its seed only when it is built
            self._pool = self._new_pool(_pool_seed(seed, self.num_envs))
            super().reset(seed=int(seed[0] if isinstance(seed, Sequence) else seed))
        frames, info = self._call(self._pool.reset)
        self._frames = frames
        return frames, _with_masks(info, mask)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every env. One whose episode has just ended resets, and ignores its action."""
        self._last_frames("step")
        actions = self._checked(actions)
        frames, rewards, terminated, truncated, info = self._call(self._pool.step, actions)
        self._frames = frames
        everyone = np.ones(self.num_envs, np.bool_)
        return frames, rewards, terminated, truncated, _with_masks(info, everyone)

    def render(self) -> tuple[Any, ...]:
        """Return each env's latest frame, as (64, 64, 3)."""
        frames = self._last_frames("render")
        return tuple(
            (np.moveaxis(frames, 1, -1) if self._options["channel_first"] else frames).copy()
        )

    def close_extras(self, **kwargs: Any) -> None:
        self._pool = None  # its threads end when it is freed, not when it is closed

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._task_id}, num_envs={self.num_envs})"

    def _new_pool(self, seed: int | list[int]) -> Any:
        return import_envpool().make_gymnasium(self._task_id, seed=seed, **self._options)

    def _call(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._in_call = True
        result = method(*args, **kwargs)
        self._in_call = False
        return result

    def _reset_mask(self, options: dict[str, Any]) -> np.ndarray:
        if unknown := [key for key in options if key != "reset_mask"]:
            raise ValueError(f"Procgen's only reset option is 'reset_mask', got {unknown}")
        if options.get("reset_mask") is None:
            return np.ones(self.num_envs, np.bool_)
        return to_numpy(check_mask("reset_mask", options["reset_mask"], (self.num_envs,)))

    def _reset_some(self, mask: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        frames = self._last_frames("a partial reset").copy()
        info = {key: np.zeros(self.num_envs, np.int32) for key in _INFO_KEYS}
        if mask.any():
            new_frames, new_info = self._call(self._pool.reset, options={"reset_mask": mask})
            frames[new_info["env_id"]] = new_frames
            for key, values in info.items():
                values[new_info["env_id"]] = new_info[key]
        self._frames = frames
        return frames, _with_masks(info, mask)

    def _checked(self, actions: Any) -> np.ndarray:
        """Check actions here, because the games check nothing."""
        actions = to_numpy(check_numbers("actions", actions))
        if actions.dtype.kind not in "iu":
            raise TypeError(f"actions must be integers, got dtype {actions.dtype}")
        if actions.shape != (self.num_envs,):
            raise ValueError(f"actions must have shape ({self.num_envs},), got {actions.shape}")
        if actions.min() < 0 or actions.max() >= self._num_actions:
            raise ValueError(
                f"actions must be from 0 to {self._num_actions - 1}, got values from "
                f"{actions.min()} to {actions.max()}"
            )
        return actions

    def _check_open(self) -> None:
        if self._pool is None:
            raise ClosedEnvironmentError(f"{self} is closed; make a new one")
        if self._process != os.getpid():  # it would wait for ever for threads that are not here
            raise RuntimeError(
                f"{self} was made before a fork: make it in the process that uses it"
            )

    def _last_frames(self, operation: str) -> np.ndarray:
        self._check_open()
        if self._in_call:
            raise ResetNeeded(
                f"a call was interrupted: call reset() on all envs before {operation}"
            )
        if self._frames is None:
            raise ResetNeeded(f"call reset() on all envs before {operation}")
        return self._frames


def _with_masks(info: dict[str, Any], mask: np.ndarray) -> dict[str, Any]:
    """Return the info as Gymnasium does: for each key an array, and a mask of valid rows."""
    return {key: info[key] for key in _INFO_KEYS} | {f"_{key}": mask.copy() for key in _INFO_KEYS}
