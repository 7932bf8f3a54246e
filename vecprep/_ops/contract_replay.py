"""Part of the contract."""

from typing import Any, Protocol

from vecprep._ops.binding import BoundStep
from vecprep._ops.replay_state import ReplayState
from vecprep._ops.slots import SlotsState, SlotsSteps


class Advantages(Protocol):
    """Generalised advantage estimation."""

    def bind(self, axis: int, *example: Any) -> BoundStep:
        """Bind `step(rewards, values, next_values, terminated, truncated, mask, gamma, lambda_)`.

            error[t]     = reward[t] + gamma next_value[t] (not terminated[t]) - value[t]
            advantage[t] = error[t] + gamma lambda advantage[t + 1] (not ended[t])
            return[t]    = advantage[t] + value[t]

        It returns advantages and returns along `axis`: tensors if any argument is one, in float64
        if `values` are and else in float32. Where `mask` is 0, so is the advantage. A term that is
        left out may be NaN. The flags are any numbers, and have the first axes of `rewards`, as far
        as `axis` at least.
        """


class Writing(Protocol):
    """Adding to a replay buffer."""

    def bind(self, state: ReplayState, *example: Any) -> BoundStep:
        """Bind `step(obs, action, reward, next_obs, terminated, truncated, mask, first)`.

        It stores the transition of each env in `mask`, and drops those that this overwrites. With
        a tree, new transitions get the largest mass so far, and dropped ones none. It returns
        `ring.STORED`, or `ring.STORED_BUT_MISMATCHING` if it can tell without waiting for a device.

        For a reward that is not finite, or a stack that has not shifted by one frame, it raises
        and stores nothing. If those values are on a device, it leaves that env out and counts it.
        """


class Replay(Protocol):
    """Sampling from a replay buffer."""

    def bind(self, state: ReplayState) -> BoundStep:
        """Bind `step(count, n_step, length, beta)`, which returns a sample as users get it.

        The generator advances by `count`. Without a tree, draw i takes transition
        `(splitmix(counter + i) >> 1) % held`, counted by env and then oldest first. With one, it
        draws in proportion to mass, and adds `index` and `weight` = (least mass drawn / mass)^beta.

        If `length` is None, each transition is followed for k = `n_step` steps, or as far as it is
        continued: reward = r[0] + gamma r[1] + ... + gamma^(k - 1) r[k - 1], and discount =
        gamma^k, or 0 after a termination. Otherwise the sample has each transition and those that
        continue it, padded with zeros to `length`.
        """


class Priorities(Protocol):
    """Updating the masses of a sum tree: mass = (|priority| + epsilon)^alpha."""

    def bind(self, state: ReplayState, *example: Any) -> BoundStep:
        """Bind `step(index, priorities)`, which returns True.

        It sets the masses of the transitions that are still held; of repeats, the last counts. For
        a priority that is not finite or an index that was never given out, it raises and changes
        nothing. If it would have to wait for a device to tell, it leaves those out and counts them.
        """


class Rollouts(Protocol):
    """Filling the buffer of a rollout or of a phase, and reading it in minibatches."""

    def bind(self, state: SlotsState, *example: Any) -> SlotsSteps:
        """Bind two steps. Only `add` needs an example.

        `add(slot, *batches)` copies one batch to each store, and returns True. In a rollout, `mask`
        and `first` may be None, and a reward on the host that is not finite raises.

        `minibatches(names, extras, order, sizes)` returns an iterator of dicts. Each has the next
        so many rows of `order`, from the named stores and from the extras.
        """
