"""What live replay and demonstrations share: transitions in rings, and drawing from them."""

import sys
from typing import Any, Generic

from vecprep._batch.backend import is_tensor
from vecprep._batch.checks import check_float, check_int
from vecprep._batch.stateful import Commit, State, Stateful
from vecprep._batch.types import Device, TorchDevice
from vecprep._ops import host, implementation_for
from vecprep._ops.ring import HELD, Ring
from vecprep.replay._column import check_device
from vecprep.replay._draws import Draws, check_saved_count
from vecprep.replay._rings import Rings
from vecprep.replay._samples import KindT, Sample
from vecprep.replay._store import Store


class TransitionBuffer(Stateful, Generic[KindT]):
    """Holds `Rings` and `Draws`. A subclass says how the rings are filled."""

    _rings: Rings
    _longest: int
    """The most steps that any window can span."""

    def __init__(self, n_step: int, gamma: float, device: Device | None, seed: int | None) -> None:
        self._n_step = check_int("n_step", n_step, 1)
        self.gamma = gamma
        self._device = check_device(device)
        self._draws = Draws(seed, self._device)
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
    def device(self) -> TorchDevice | None:
        """The torch device of the samples, or None for NumPy."""
        return self._device

    def __len__(self) -> int:
        """Count the transitions held. On a GPU this waits for the device."""
        return int(self._rings.cursors[HELD].sum())

    def _implementation(self) -> tuple[Any, Ring]:
        """Give who works on the rings now, and the rings as it takes them."""
        rings = self._rings
        ops = host if self._device is None else implementation_for(rings.on_device.cursors)
        return ops, rings.on_host if ops is host else rings.on_device

    def filled_stores(self) -> tuple[Store, ...]:
        """Require a transition. A buffer never empties, so a device is only asked until it has."""
        if not self._seen_filled:
            records = self._rings.records
            if not self._rings.stores or not (
                (is_tensor(records) and records.is_meta) or len(self)
            ):
                raise ValueError("cannot sample from an empty buffer: add a transition first")
            self._seen_filled = True
        return self._rings.stores

    def sample(self, batch_size: int) -> Sample[KindT]:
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
        observations, actions = self.filled_stores()
        ops, ring = self._implementation()
        rows = ops.replay.pick(ring, self._draws.counter(ops is host), batch_size)
        n_step = min(self._n_step, self._longest)
        obs_rows, *numbers = ops.replay.expand(ring, rows, n_step, self._gamma)
        obs, next_obs = observations.fetch_halves(ops, obs_rows, (batch_size,))
        if ops is host and self._device is not None:
            numbers = list(map(sys.modules["torch"].from_numpy, numbers))
        reward, terminated, truncated, discount, steps = numbers
        return {
            "obs": obs,
            "action": actions.fetch(ops, rows, (batch_size,)),
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
            "discount": discount,
            "steps": steps,
        }

    def _get_state(self) -> State:
        return {"gamma": self._gamma, "draw": self._draws.position}

    def _prepare_load(self, state: State) -> Commit:
        gamma = check_float("the saved gamma", state["gamma"], 0.0, 1.0)
        draw = check_saved_count("random state", state["draw"])

        def commit() -> None:
            self._gamma, self._draws.position = gamma, draw

        return commit
