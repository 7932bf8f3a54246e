"""Sampling n-step transitions, which live replay and demonstrations share."""

from typing import Any

import numpy as np

from vecprep._batch.backend import Array, Batch, is_tensor, takes_device_path, to_tensor
from vecprep._batch.checks import check_float, check_int
from vecprep._batch.stateful import Commit, State, Stateful
from vecprep.replay import _host
from vecprep.replay._column import check_device
from vecprep.replay._draws import check_saved_count, first_draw
from vecprep.replay._ring import HELD
from vecprep.replay._store import Store

_INT64, _FLOAT32, _BOOL = map(np.dtype, (np.int64, np.float32, np.bool_))


class Sampler(Stateful):
    """Rings of transitions, as `_ring` lays them out, and `sample`."""

    _cursors: Array
    _table: Array
    _slots: int
    _stores: tuple[Store, Store] | None
    """Observations and actions, once their shapes are known."""

    def __init__(self, n_step: int, gamma: float, device: Any, seed: int | None) -> None:
        self._n_step = self._window = check_int("n_step", n_step, 1)
        self.gamma = gamma
        self._device = check_device(device)
        self._probe = None if device is None else to_tensor(np.zeros(0, bool), self._device)
        self._draw = first_draw(seed)
        self._seen_filled = False

    @property
    def gamma(self) -> float:
        """The discount. It is applied at sampling, so it may be set at any time."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._gamma = check_float("gamma", gamma, 0.0, 1.0)

    @property
    def n_step(self) -> int:
        """The most steps that a sampled window spans."""
        return self._n_step

    @property
    def device(self) -> Any:
        """The torch device of the samples, or None for NumPy."""
        return self._device

    def __len__(self) -> int:
        """Count the transitions held. On a GPU this waits for the device."""
        return int(self._cursors[HELD].sum())

    def _uses_torch(self) -> bool:
        return self._probe is not None and takes_device_path(self._probe)

    def _tensors(self) -> tuple[Any, Any]:
        """View the cursors and the table as tensors."""
        return to_tensor(self._cursors, self._device), to_tensor(self._table, self._device)

    def _filled_stores(self) -> tuple[Store, Store]:
        """Require a transition. A buffer never empties, so a device is only asked until it has."""
        if self._stores is not None and not self._seen_filled:
            has_no_values = is_tensor(self._table) and self._table.is_meta
            self._seen_filled = has_no_values or len(self) > 0
        if self._stores is None or not self._seen_filled:
            raise ValueError("cannot sample from an empty buffer: add a transition first")
        return self._stores

    def sample(self, batch_size: int) -> dict[str, Batch]:
        """Draw transitions uniformly, with replacement, each with its n-step return.

        A window starts at the transition drawn and ends after `n_step` steps, or earlier at a
        termination, a truncation, an outside reset or the newest step. With k steps,

            reward = r[0] + gamma r[1] + ... + gamma^(k - 1) r[k - 1]
            discount = gamma^k, or 0 after a termination

        so the target is always `reward + discount * Q(next_obs)`.

        Args:
            batch_size: How many to draw.

        Returns:
            New arrays or tensors, [batch_size, ...]: `obs` and `action` of the window's first step;
            `next_obs`, `terminated` and `truncated` (bool) of its last; `reward` and `discount`
            (float32); and `steps` (int64).
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = check_int("batch_size", batch_size, 1)
        observations, actions = self._filled_stores()
        sample = self._sample_on_device if self._uses_torch() else self._sample_on_host
        batch = sample(observations, actions, batch_size)
        self._draw += batch_size
        return batch

    def _sample_on_host(self, observations: Store, actions: Store, count: int) -> dict[str, Batch]:
        obs_rows, action_rows = np.empty(2 * count, _INT64), np.empty(count, _INT64)
        scalars = (
            np.empty(count, _FLOAT32),
            np.empty(count, _BOOL),
            np.empty(count, _BOOL),
            np.empty(count, _FLOAT32),
            np.empty(count, _INT64),
        )
        ring = (self._cursors, self._table, self._slots, self._window, self._gamma, self._draw)
        _host.draw_windows(*ring, obs_rows, action_rows, *scalars)
        if observations.plain is not None:
            obs, next_obs = observations.plain.take_halves(obs_rows)
        else:
            both = {path: c.take_halves(obs_rows) for path, c in observations.columns.items()}
            obs = observations.nest({path: halves[0] for path, halves in both.items()})
            next_obs = observations.nest({path: halves[1] for path, halves in both.items()})
        if actions.plain is not None:
            action = actions.plain.take(action_rows)
        else:
            action = actions.map(lambda column: column.take(action_rows))
        if self._device is not None:
            import torch

            return _batch(obs, action, next_obs, *map(torch.from_numpy, scalars))
        return _batch(obs, action, next_obs, *scalars)

    def _sample_on_device(
        self, observations: Store, actions: Store, count: int
    ) -> dict[str, Batch]:
        from vecprep.replay._device import draw_windows

        obs_rows, action_rows, *scalars = draw_windows(
            *self._tensors(), self._slots, self._window, self._gamma, self._draw, count
        )
        return _batch(
            observations.map(lambda column: column.select(obs_rows[:count])),
            actions.map(lambda column: column.select(action_rows)),
            observations.map(lambda column: column.select(obs_rows[count:])),
            *scalars,
        )

    def _get_state(self) -> State:
        return {"gamma": self._gamma, "draw": self._draw}

    def _prepare_load(self, state: State) -> Commit:
        gamma = check_float("the saved gamma", state["gamma"], 0.0, 1.0)
        draw = check_saved_count("random state", state["draw"])

        def commit() -> None:
            self._gamma, self._draw = gamma, draw

        return commit


def _batch(obs: Batch, action: Batch, next_obs: Batch, *scalars: Array) -> dict[str, Batch]:
    reward, terminated, truncated, discount, steps = scalars
    return {
        "obs": obs,
        "action": action,
        "reward": reward,
        "next_obs": next_obs,
        "terminated": terminated,
        "truncated": truncated,
        "discount": discount,
        "steps": steps,
    }
