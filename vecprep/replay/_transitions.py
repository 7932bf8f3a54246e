"""What live replay and demonstrations share: transitions in rings, and drawing from them."""

from functools import partial
from typing import Any, Generic

from vecprep._arrays.backend import refuse_in_capture
from vecprep._arrays.checks import check_float, check_int
from vecprep._arrays.types import Device, TorchDevice
from vecprep._core import HasCore
from vecprep._ops.faults import check_counted
from vecprep._ops.info import split_info
from vecprep._ops.ring import HELD
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.saved import State
from vecprep.replay._base import Buffer, check_saved_count
from vecprep.replay._engines.replay import ReplayEngine
from vecprep.replay._samples import Ends, KindT, Sample, SequenceSample


class TransitionBuffer(Buffer, HasCore[ReplayEngine], Generic[KindT]):
    """Samples transitions from rings. A subclass says how the rings are filled."""

    _longest: int
    """The most steps that any window can span."""

    def __init__(self, n_step: int, gamma: float, device: Device | None, seed: int | None) -> None:
        self._n_step, self._n_step_was_set = check_int("n_step", n_step, 1), False
        super().__init__(device, seed)
        self._core = ReplayEngine(self._lock, self._device, self._generator)
        self.gamma = gamma

    @property
    def gamma(self) -> float:
        """The discount. It is applied at sampling, so it may be set at any time."""
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        gamma = check_float("gamma", gamma, 0.0, 1.0)
        with self._lock:
            self._core.join_host()
            self._gamma = self._core.gamma[:] = gamma

    @property
    def n_step(self) -> int:
        """The most steps that a sampled window spans. It too may be set at any time."""
        return self._n_step

    @n_step.setter
    def n_step(self, n_step: int) -> None:
        with self._lock:
            self._prepare_n_step(check_int("n_step", n_step, 1))()

    def _prepare_n_step(self, n_step: int) -> Commit:
        core, window = self._core, min(n_step, self._longest)
        if core.fixed_n_steps - {window}:
            what = "a change of n_step where torch's operations serve"
            core.order.refuse_change(what, "set it on a copy of the buffer, and capture that")

        def commit() -> None:
            core.join_host()
            self._n_step, self._n_step_was_set, core.n_step[:] = n_step, True, window

        return commit

    @property
    def device(self) -> TorchDevice | None:
        """The torch device of the samples, or None for NumPy."""
        return self._device

    @property
    def reward_shape(self) -> tuple[int, ...]:
        """The axes of one transition's reward: none, or those of its agents or objectives."""
        return self._core.rings.reward_shape

    def __len__(self) -> int:
        """Count the transitions held. On a GPU this waits for the device."""
        refuse_in_capture("counting a buffer's transitions", "sample once before the capture")
        with self._lock:
            self._core.join_host()
            count = int(self._core.rings.counts[HELD].sum())
            check_counted(self._core.faults)
        return count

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
        return self._sample(batch_size, None, None)

    def sample_sequences(
        self, batch_size: int, length: int, *, ends: Ends = "pad"
    ) -> SequenceSample[KindT]:
        """Draw sequences of consecutive steps, for recurrent agents and world models.

        Args:
            batch_size: How many to draw, uniformly among those that `ends` allows.
            length: The steps in each.
            ends: With "pad" a sequence starts at any transition, and is zeros after its episode's
                end, an outside reset or the newest step. With "full" all its steps lie within
                one episode. With "cross" it runs on into its env's next episodes.

        Returns:
            New arrays or tensors, [batch_size, length, ...]: `obs`, `action`, `reward`, `next_obs`,
            `terminated`, `truncated`; `mask`, which is False on the zeros; and `first`, which is
            True where `obs` begins an episode.

        Raises:
            ValueError: The buffer holds no such sequence. A GPU is checked only until it has had
                one. If none is left later, the batch is all masked out, and a later call raises.
        """
        return self._sample(batch_size, check_int("length", length, 1), None, ends)

    def _sample(self, count: int, length: int | None, beta: Any, ends: Ends = "pad") -> Any:
        if type(count) is not int or count < 1:
            count = check_int("batch_size", count, 1)
        with self._lock:
            core = self._core
            check_counted(core.faults)
            core.join()
            if not core.rings.seen_filled:
                core.filled_stores(self.__len__)
            starts = None if length is None else core.find_starts(length, ends)
            steps = (starts or core.rings).sample_steps
            args = count, min(self._n_step, self._longest), length, beta
            if (batch := steps.last(*args)) is None and (batch := steps.lookup(*args)) is None:
                batch = steps.bind(partial(core.bind_sample, starts), *args)
            return batch | split_info(batch["action"]) if type(batch["action"]) is dict else batch

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "n_step": self._n_step, "gamma": self._gamma}

    def _get_state(self) -> State:
        self._core.join_host()
        # n_step is state only once it has been assigned. Until then, the constructor's value holds.
        changed = {"n_step": self._n_step} if self._n_step_was_set else {}
        return {"gamma": self._gamma, "draw": self._generator.state, **changed}

    def _prepare_load(self, state: State) -> Commit:
        gamma = check_float("the saved gamma", state["gamma"], 0.0, 1.0)
        draw = check_saved_count("random state", state["draw"])
        self._core.join_host()
        load_n_step = all_of()
        if "n_step" in state:
            load_n_step = self._prepare_n_step(check_int("the saved n_step", state["n_step"], 1))

        def commit() -> None:
            self.gamma, self._generator.state = gamma, draw
            load_n_step()

        return commit
