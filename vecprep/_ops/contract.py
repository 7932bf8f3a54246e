"""The operations that every implementation has. `tests/ops/` holds all three to this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from vecprep._arrays.backend import Array, Batch
from vecprep._arrays.formulas import Constants
from vecprep._ops.binding import BoundStep
from vecprep._ops.frame_ring import FrameState, FrameSteps
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.normalization import Normalization
from vecprep._ops.replay_state import ReplayState
from vecprep._ops.scaler import ScalerState
from vecprep._ops.slots import RolloutState
from vecprep._ops.stage import Apply, Stage


class Implementation(Protocol):
    """One of the folders `numba`, `torch` and `triton`, which has a module for each area."""

    @property
    def moments(self) -> "Moments": ...
    @property
    def returns(self) -> "Returns": ...
    @property
    def advantages(self) -> "Advantages": ...
    @property
    def images(self) -> "Images": ...
    @property
    def resizing(self) -> "Resizing": ...
    @property
    def frames(self) -> "Frames": ...
    @property
    def buffers(self) -> "Buffers": ...


class Moments(Protocol):
    """Learning moments, and normalising by them. `table.py` has their layout and formulas."""

    def bind(
        self, state: Normalization, batch: Batch, mask: Any, out: Any, finals: Any
    ) -> BoundStep:
        """Return `step(batch, mask, out, finals)`, which learns and then returns the output.

        To learn, each feature that is not frozen decays by the samples that offer it, and takes
        their values by `table.combine`. Values beyond `LARGEST` only count as skipped. The output
        is `clip((x - mean) / spread)` or, denormalised, `x spread + mean`. With none it is True.

        `mask` flags the samples to learn from, or their next axes too; a dict has one for each
        path. `finals` is a second batch: both make one update, the mask is that of `finals`, and
        the step returns both outputs. With no output, `out` may be a linear head's weight and bias,
        which are rescaled to keep its denormalised outputs.
        """


class Returns(Protocol):
    """Time-reversed returns, and rewards scaled by their spread.

    Results are of the kind of `rewards`. Flags, of any kind, have its leading axes or are None.
    """

    def bind(
        self, scaler: ScalerState, needs_reset: MirroredArray | None, *example: Any
    ) -> BoundStep:
        """Return `step(rewards, terminated, truncated, mask, learn)`, which gives `Scaled`.

        It is a `rollout` of one step, and then `scale`. `needs_reset` takes the place of `mask`:
        it flags the envs whose step only resets them, and is overwritten with those that ended.
        """

    def rollout(
        self, scaler: ScalerState, rewards: Array, firsts: Any, dones: Any, valid: Any, learn: bool
    ) -> None:
        """Advance the running returns over `[time, ...]`, and learn from them in one update.

        They restart at `firsts` and after `dones`. A step that is not `valid` leaves them alone.
        """

    def scale(self, scaler: ScalerState, rewards: Array, inverse: bool) -> Array:
        """Divide by `sqrt(var + epsilon)` where `var > epsilon` and clip, or multiply back."""

    def accumulate(self, rewards: Array, firsts: Array, gamma: float, start: Any) -> Array:
        """Return `R[t] = rewards[t] + gamma * (0 if firsts[t] else R[t - 1])`; `R[-1] = start`.

        A reward that is not finite adds nothing.
        """


class ImageSteps(NamedTuple):
    """What `Images.bind` returns. The steps trust their arguments, so the caller guards them.

    Attributes:
        draw: `draw(state)` returns float32 parameters, `drawn[sample, column]`, under each key of
            `rules`. It advances SplitMix64's state once a value, column after column. The top 40
            bits are u, from 0 to 1, and the value is `low` plus, in float64:

                with thresholds   how many of them u reaches
                WHOLE             floor(u (span - the value `minus` columns earlier, if set))
                REAL              u span
                NORMAL            (clip(normal quantile of u, -2, 2) + 2) span / 4

        apply: An `apply(images, drawn, out)` for each stage, which takes any strides and returns
            the result. Where `out` is None, that is new, contiguous memory, in which
            `channels_last` and the like are kept unless the stage moves the channels. Parameters
            in host memory must be within their ranges. Those on a device cannot be checked, so any
            value stays in bounds.
        device: Where `draw` puts the parameters. None stands for NumPy arrays.
    """

    draw: Callable[[MirroredArray], dict[Any, Array]]
    apply: Sequence[Apply]
    device: Any


class Images(Protocol):
    """Drawing each sample's parameters, and transforming by them. `stage.py` has the data."""

    def bind(
        self, stages: Sequence[Stage], rules: Mapping[Any, np.ndarray], images: Sequence[Array]
    ) -> ImageSteps:
        """Bind to the image leaves of a batch, which are equally long.

        There is a stage for each leaf, or none at all if the caller only draws. Leaves may share
        their parameters, so there can be fewer arrays of rules.
        """


class Resizing(Protocol):
    """Resizing uint8 images, each given as [height, width x channels]."""

    def resize(self, images: Array, taps: Constants) -> Array:
        """Blend rows and then columns, and round. The caller has checked the images' shape.

        `taps` has the rows to blend, their weights, and the same for columns, as [tap, new index].
        """


class Frames(Protocol):
    """Stacks of each env's last frames."""

    def bind(self, state: FrameState, example: tuple[Any, ...]) -> FrameSteps:
        """Return the operations on `state`. `example` has the arguments that `step` will accept."""


class Advantages(Protocol):
    """Generalised advantage estimation."""

    def bind(self, episodic: bool, axis: int, *example: Any) -> BoundStep:
        """Bind `step(rewards, values, next_values, terminated, truncated, mask, gamma, lambda_)`.

            error[t]     = reward[t] + gamma next_value[t] (not terminated[t]) - value[t]
            advantage[t] = error[t] + gamma lambda advantage[t + 1] (not ended[t])
            return[t]    = advantage[t] + value[t]

        It returns advantages and returns along `axis`: tensors if any argument is one, in float64
        if `values` are and else in float32. Where `mask` is 0, so is the advantage. A term that is
        left out may be NaN. The flags are any numbers, and have the first axes of `rewards`, as far
        as `axis` at least. `gamma` is a float, or broadcasts against `rewards`.

        Unless `episodic`, no flag cuts anything, t + 1 stands for the next unmasked step, and that
        step's value replaces the next value of an end. With no such step, the sum stops.
        """


class Buffers(Protocol):
    """Writing to buffers, and reading from them."""

    def bind_add(self, state: ReplayState | RolloutState, *example: Any) -> BoundStep:
        """Bind `step(obs, action, reward, next_obs, terminated, truncated, mask, first)`.

        Replay stores the transition of each env in `mask`, and drops those that this overwrites.
        With a tree, new transitions get the largest mass so far, and dropped ones none. A rollout
        stores all arguments at its cursors; on the host, its caller knows that there is room.

        With a `Recorder` as `obs`, the step is an env's raw one: `next_obs` is what the envs show,
        `first` their final observations or None, and `mask` None or the envs that have one. Then

        - an env that `needs_reset` makes no transition;
        - under SAME_STEP, an episode's last `next_obs` is its final observation. Without one, a
          termination has `obs`, shifted if a stack, and a truncation moves to the step before;
        - a rollout stores the recorder's `first`;
        - the recorder takes the new observation and both its flags, even if the step is refused.

        It returns True. For the values in `faults.py` it raises, and stores nothing. If they are on
        a device, it leaves those envs out and counts them.
        """

    def bind_sample(self, state: ReplayState) -> BoundStep:
        """Bind `step(count, n_step, length, beta)`, which returns a sample as users get it.

        The generator advances by `count`. Without a tree, draw i takes transition
        `(splitmix(counter + i) >> 1) % held`, counted by env and then oldest first. With one, it
        draws in proportion to mass, and adds `index` and `weight` = (least mass drawn / mass)^beta.

        If `length` is None, each transition is followed for k = `n_step` steps, or as far as it is
        continued: reward = r[0] + gamma r[1] + ... + gamma^(k - 1) r[k - 1], and discount =
        gamma^k, or 0 after a termination. Otherwise the sample has each transition and those that
        continue it, padded with zeros to `length`. `state.n_step` holds `n_step` too.

        With `state.starts` it draws from their tree, and every step of a sequence is real. If that
        is empty, which only a device may find, all steps are padding and the fault is counted.
        """

    def bind_refresh(self, state: ReplayState) -> BoundStep:
        """Bind `step(added, had_any)`, which updates `state.starts` and tells if there are any.

        No env has had more than `added` steps since the last time. If there were starts then, a
        device is not waited for, and the answer is True. The step is safe to repeat.
        """

    def bind_update(self, state: ReplayState, *example: Any) -> BoundStep:
        """Bind `step(index, priorities)`, which returns True.

        It sets the masses of the transitions that are held and have one in the tree; of repeats,
        the last counts. For a priority that is not finite or an index that was never given out, it
        raises and changes nothing. On a device, it leaves those out and counts them.
        """

    def bind_fetch(self, *example: Array) -> BoundStep:
        """Bind `step(*leaves)`, which returns `fetch(rows)`: a copy of those rows of each leaf.

        The leaves are contiguous, and all arrays or all tensors on one device. So are the rows,
        though an array always serves on the host.
        """
