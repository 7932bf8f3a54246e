"""What live replay and demonstrations share: transitions in rings, and drawing from them."""

import sys
import warnings
from typing import Any, Generic

import numpy as np

from vecprep._arrays.backend import Array, has_float64, is_capturing, is_tensor, refuse_in_capture
from vecprep._arrays.checks import check_float, check_int
from vecprep._arrays.types import Device, TorchDevice
from vecprep._ops import host, implementation_for
from vecprep._ops.ring import HELD, Ring
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State
from vecprep.replay._base import Buffer
from vecprep.replay._draws import Draws, check_saved_count
from vecprep.replay._samples import KindT, Sample, SequenceSample
from vecprep.replay._storage.column import as_tensor, check_device
from vecprep.replay._storage.memory import zeros
from vecprep.replay._storage.rings import Rings
from vecprep.replay._storage.store import Store


class TransitionBuffer(Buffer, Generic[KindT]):
    """Holds `Rings` and `Draws`. A subclass says how the rings are filled."""

    _rings: Rings
    _longest: int
    """The most steps that any window can span."""

    def __init__(self, n_step: int, gamma: float, device: Device | None, seed: int | None) -> None:
        self._n_step, self._n_step_was_set = check_int("n_step", n_step, 1), False
        self._captured_n_step: int | None = None
        self._device = check_device(device)
        precise = "float64" if self._device is None or has_float64(self._device) else "float32"
        self._gamma_array = zeros((1,), precise, self._device)
        self._gamma_tensor = as_tensor(self._gamma_array, self._device)
        self.gamma = gamma
        self._draws = Draws(seed, self._device)
        self._seen_filled = False

    @property
    def gamma(self) -> float:
        """The discount. It is applied at sampling, so it may be set at any time."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        gamma = check_float("gamma", gamma, 0.0, 1.0)
        with self._lock:
            self._gamma = self._gamma_array[:] = gamma

    @property
    def n_step(self) -> int:
        """The most steps that a sampled window spans. It too may be set at any time."""
        return self._n_step

    @n_step.setter
    def n_step(self, n_step: int) -> None:
        n_step = check_int("n_step", n_step, 1)
        if (captured := self._captured_n_step) not in (None, n_step):
            self._captured_n_step = None
            warnings.warn(
                f"a CUDA graph of sample() goes on with n_step={captured}: capture it again",
                RuntimeWarning,
                stacklevel=2,
            )
        with self._lock:
            self._n_step, self._n_step_was_set = n_step, True

    @property
    def device(self) -> TorchDevice | None:
        """The torch device of the samples, or None for NumPy."""
        return self._device

    @property
    def reward_shape(self) -> tuple[int, ...]:
        """The axes of one transition's reward: none, or those of its agents or objectives."""
        return self._rings.reward_shape

    def __len__(self) -> int:
        """Count the transitions held. On a GPU this waits for the device."""
        refuse_in_capture("counting a buffer's transitions", "sample once before the capture")
        return int(self._rings.cursors[HELD].sum())

    def _implementation(self) -> tuple[Any, Ring]:
        """Give who works on the rings now, and the rings as it takes them."""
        rings = self._rings
        ops = host if self._device is None else implementation_for(rings.on_device.cursors)
        return ops, rings.on_host if ops is host else rings.on_device

    def filled_stores(self) -> tuple[Store, ...]:
        """Internal: require a transition. A device is only asked until it has one."""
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
        with self._lock:
            ops, ring, count = self._begin_draw(batch_size)
            rows = ops.replay.pick(ring, self._draws.counter(ops is host), count)
            return self._windows(ops, ring, rows)

    def sample_sequences(self, batch_size: int, length: int) -> SequenceSample[KindT]:
        """Draw runs of single steps, for recurrent agents and world models.

        A sequence starts at any transition held, uniformly. It runs for `length` steps, or until
        its episode's end, an outside reset or the newest step. The rest is zeros.

        Args:
            batch_size: How many to draw.
            length: The steps in each.

        Returns:
            New arrays or tensors, [batch_size, length, ...]: `obs`, `action`, `reward`, `next_obs`,
            `terminated`, `truncated`, and `mask`, which is False on the zeros.
        """
        length = check_int("length", length, 1)
        with self._lock:
            ops, ring, count = self._begin_draw(batch_size)
            rows = ops.replay.pick(ring, self._draws.counter(ops is host), count)
            return self._sequences(ops, ring, rows, length)

    def _begin_draw(self, count: int) -> tuple[Any, Ring, int]:
        """Check all that could fail, before the random numbers move on."""
        if type(count) is not int or count < 1:
            count = check_int("batch_size", count, 1)
        if not self._seen_filled:
            self.filled_stores()
        ops, ring = self._implementation()
        if is_capturing():
            self._refuse_on_host(ops, "sampling from")
            self._captured_n_step = self._n_step
        return ops, ring, count

    def _refuse_on_host(self, ops: Any, doing: str) -> None:
        if ops is host:
            refuse_in_capture(f"{doing} a buffer on the host", "construct it with device='cuda'")

    def _returned(self, numbers: Any) -> Any:
        """Give what an operation made as the kind that the buffer returns."""
        if self._device is None or type(numbers[0]) is not np.ndarray:
            return numbers
        return map(sys.modules["torch"].from_numpy, numbers)

    def _windows(self, ops: Any, ring: Ring, rows: Array) -> Any:
        n_step, bound = min(self._n_step, self._longest), self._rings.bound
        if ops is host and bound is not None and len(rows) <= bound.most_read:
            batch = bound.read(rows, n_step, self._gamma_array)
            if self._device is None:
                return batch
            return dict(zip(batch, self._returned([*batch.values()]), strict=True))
        (observations, actions), leading = self._rings.stores, (len(rows),)
        gamma = self._gamma_array if ops is host else self._gamma_tensor
        windows = ops.replay.expand(ring, rows, n_step, gamma)
        obs, next_obs = observations.fetch_halves(ops, windows[0], leading)
        reward, terminated, truncated, discount, steps = self._returned(windows[1:])
        if reward_shape := self._rings.reward_shape:
            reward = reward.reshape(leading + reward_shape)
        return {
            "obs": obs,
            "action": actions.fetch(ops, rows, leading),
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
            "discount": discount,
            "steps": steps,
        }

    def _sequences(self, ops: Any, ring: Ring, rows: Array, length: int) -> Any:
        (observations, actions), leading = self._rings.stores, (len(rows), length)
        obs_rows, action_rows, *numbers = ops.replay.unroll(ring, rows, length)
        obs, next_obs = observations.fetch_halves(ops, obs_rows, leading, padded=True)
        reward, terminated, truncated, mask = self._returned(numbers)
        return {
            "obs": obs,
            "action": actions.fetch(ops, action_rows, leading, padded=True),
            "reward": reward.reshape(leading + self._rings.reward_shape),
            "next_obs": next_obs,
            "terminated": terminated.reshape(leading),
            "truncated": truncated.reshape(leading),
            "mask": mask.reshape(leading),
        }

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "n_step": self._n_step, "gamma": self._gamma}

    def _get_state(self) -> State:
        # As the constructor gave it, n_step is a setting, and a state loads under any other.
        changed = {"n_step": self._n_step} if self._n_step_was_set else {}
        return {"gamma": self._gamma, "draw": self._draws.position, **changed}

    def _prepare_load(self, state: State) -> Commit:
        gamma = check_float("the saved gamma", state["gamma"], 0.0, 1.0)
        draw = check_saved_count("random state", state["draw"])
        n_step = check_int("the saved n_step", state["n_step"], 1) if "n_step" in state else None

        def commit() -> None:
            self.gamma, self._draws.position = gamma, draw
            if n_step is not None:
                self._n_step, self._n_step_was_set = n_step, True

        return commit
